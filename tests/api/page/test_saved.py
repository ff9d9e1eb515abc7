"""Saved pages and the comparison report, in headless Chromium."""

import itertools
import json
import math

import pytest
from playwright.async_api import expect

from benchmarks.processes import THOUGHTBEAM, run_command
from benchmarks.simulation.cluster import make_query
from thoughtbeam.api.page import format_question, render_page
from thoughtbeam.evaluation.arms import parse_method_specs
from thoughtbeam.evaluation.comparison import Comparison
from thoughtbeam.evaluation.questions import Questions
from thoughtbeam.policies import METHODS

pytestmark = pytest.mark.anyio

MARKUP = "</script><img src=x onerror=alert(1)>"


async def open_result(page, result, directory):
    (directory / "search.html").write_text(render_page(result), encoding="utf-8")
    await page.goto((directory / "search.html").as_uri())


async def open_report(page, service, directory, methods):
    arms = parse_method_specs(methods, [3], {"seed": 0}, METHODS)
    with Comparison(directory, Questions(["word-problems:2"], True), arms) as comparison:
        await comparison.run(service, lambda key, journal: None)
    await page.goto((directory / "report.html").as_uri())


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        (
            [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}],
            "system: Be brief.\nuser: Why?",
        ),
        ([5, 8], "Token ids: 5 8"),
        (None, "The result does not record its question."),
    ],
)
def test_every_kind_of_question_is_readable(question, expected):
    assert format_question(question) == expected


async def test_view_shows_question_and_draws_only_visible_rows_of_2000_traces(
    start_http_service, page, tmp_path
):
    service = await start_http_service({"ending": f"{MARKUP} \\boxed{{7}}", "seconds": 0})
    result = (await service.search(make_query(question=f"Why {MARKUP}?", detail=True))).model_dump()
    result["traces"] += [{**result["traces"][-1], "id": id} for id in range(len(result["traces"]), 2000)]
    (tmp_path / "result.json").write_text(json.dumps(result, indent=1))
    assert (
        run_command(THOUGHTBEAM, "view", tmp_path / "result.json", "-o", tmp_path / "search.html").returncode
        == 0
    )
    await page.goto((tmp_path / "search.html").as_uri())
    await expect(page.locator("#asked")).to_have_text(f"Why {MARKUP}?")
    await expect(page.locator("#counts")).to_contain_text("2,000 traces")
    await expect(page.locator("#thoughts")).to_contain_text(MARKUP)
    count_rows = (
        "() => { let count = 0; view.chart.drawLane = () => count++; view.chart.draw(); return count; }"
    )
    assert 20 < await page.evaluate(count_rows) < 100
    is_first = await page.evaluate("view.chart.rowIndexes[view.chart.selectedId] === 0")
    await page.locator("#lanes").press("ArrowDown" if is_first else "ArrowUp")
    await expect(page.locator("#trace-title")).not_to_have_text(f"Trace {result['text_trace']}")


async def test_trace_filtered_by_deepconf_is_not_marked_as_voter(
    start_http_service, page, click_lane, tmp_path
):
    service = await start_http_service()
    result = await service.search(make_query(method="deepconf", variant="low", traces=16, detail=True))
    voter_ids = {trace_id for vote in result.votes for trace_id in vote.traces}
    completed_ids = {trace.id for trace in result.traces if trace.status == "completed"}
    filtered_ids = completed_ids - voter_ids
    await open_result(page, result, tmp_path)
    markers = await page.evaluate("view.state.traces.map(trace => getEndMarker(view.state, trace)[0])")
    assert {index for index, marker in enumerate(markers) if "●" in marker} == voter_ids
    assert {index for index, marker in enumerate(markers) if "filtered" in marker} == filtered_ids
    await click_lane(min(filtered_ids))
    await expect(page.locator("#trace-status")).to_contain_text("but it was filtered from the vote")
    await click_lane(min(voter_ids))
    await expect(page.locator("#trace-status")).not_to_contain_text("filtered")


async def test_paragraphs_break_only_at_blank_lines_across_strides_and_forks(
    start_http_service, page, tmp_path
):
    service = await start_http_service({"length": 120, "ending": "7 + 8 = 15 → 十五 \\boxed{15}"})
    result = await service.search(make_query(stride=3, traces=8, detail=True))
    assert result.forks
    await open_result(page, result, tmp_path)
    paragraphs_by_trace = await page.evaluate(
        """view.state.traces.map(trace => {
            view.selectTrace(trace.id);
            return Array.from(document.querySelectorAll("#thoughts p"), paragraph => paragraph.textContent);
        })"""
    )
    for trace, paragraphs in zip(result.traces, paragraphs_by_trace, strict=True):
        expected = [paragraph.rstrip() for paragraph in trace.text.split("\n\n")]
        assert list(filter(None, paragraphs)) == list(filter(None, expected))


async def test_report_keeps_words_whole_and_equal_points_visible(start_http_service, page, tmp_path):
    methods = ["majority", "majority:vote=score", "majority:vote=count", "deepconf:variant=high,window=16"]
    await open_report(
        page, await start_http_service({"ending": "\\boxed{1}", "length": 30}), tmp_path, methods
    )
    plots = await page.locator("svg").evaluate_all(
        """plots => plots.map(plot => Array.from(plot.querySelectorAll("circle"), circle => ({
            centre: [circle.cx.baseVal.value, circle.cy.baseVal.value],
            radius: circle.r.baseVal.value,
            fill: getComputedStyle(circle).fill,
        })))"""
    )
    for markers in plots:
        assert {marker["fill"] for marker in markers} == {"none"}
        pairs = itertools.combinations(markers, 2)
        coincident = [(a, b) for a, b in pairs if math.dist(a["centre"], b["centre"]) < 3]
        assert len(coincident) >= 3 and all(abs(a["radius"] - b["radius"]) >= 3 for a, b in coincident)

    find_broken_words = r"""cells => cells.flatMap(cell => {
        const walker = document.createTreeWalker(cell, NodeFilter.SHOW_TEXT), broken = [];
        for (let node; (node = walker.nextNode()); ) {
            for (const match of node.data.matchAll(/\w+/g)) {
                const range = new Range();
                range.setStart(node, match.index);
                range.setEnd(node, match.index + match[0].length);
                if (range.getClientRects().length > 1) broken.push(match[0]);
            }
        }
        return broken;
    })"""
    for width in 1200, 700, 360:
        await page.set_viewport_size({"width": width, "height": 700})
        assert await page.locator("th, td").evaluate_all(find_broken_words) == []
        assert await page.evaluate("document.documentElement.scrollWidth") <= width


async def test_report_links_to_each_search_and_view_finds_one_in_a_run(start_http_service, page, tmp_path):
    await open_report(page, await start_http_service(), tmp_path, ["majority", "majority:vote=score"])
    link = page.locator("#questions a").last
    answer = await link.inner_text()
    await link.click()
    await expect(page.locator("#answer")).to_contain_text(f"Answer: {answer}")
    await expect(page.locator("#asked")).to_contain_text("How many")

    results = tmp_path / "majority_3.jsonl"
    for arguments, expected_error in {
        (results, "-o", tmp_path / "a.html"): "choose one, as with --id",
        (results, "--id=2", "-o", results): "must end in .html",
        (tmp_path / "summary.json", "-o", tmp_path / "a.html"): "is not a saved result",
        (results, "--id=2", "-o", tmp_path / "a.html"): "",
    }.items():
        process = run_command(THOUGHTBEAM, "view", *arguments)
        assert process.returncode == 2 * bool(expected_error) and expected_error in process.stderr
