import asyncio
import json
import resource
from contextlib import contextmanager
from pathlib import Path

import pytest

from benchmarks.simulation.cluster import start_cluster
from tests.support.evaluation import run_questions
from thoughtbeam.errors import InvalidInput, ThoughtbeamError, Unavailable
from thoughtbeam.evaluation.journal import LINE, ResultRecord

pytestmark = pytest.mark.anyio


async def test_many_questions_are_in_flight_each_with_its_own_seed(
    simulated_service, load_question_rows, tmp_path
):
    search_counts = []

    def record_search_count(journal):
        search_counts.append(simulated_service.coordinator.get_status().searches)

    lines = await run_questions(
        simulated_service, tmp_path / "out.jsonl", load_question_rows(30), record_search_count
    )
    assert [line.question for line in lines] == [f"Why {index}?" for index in range(30)]
    assert max(search_counts) > 1 and len({line.settings.seed for line in lines}) == 30
    assert all(line.correct == (line.answer == "1") for line in lines)


@pytest.mark.parametrize("partial_length", [0, 5, 300], ids=["between-lines", "at-start", "within"])
async def test_resume_asks_only_unanswered_questions(
    simulated_service, load_question_rows, tmp_path, partial_length
):
    path, questions = tmp_path / "out.jsonl", load_question_rows(8)
    original = await run_questions(simulated_service, path, questions)
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines[:3]) + lines[3][:partial_length])
    simulated_service.decoders[0].samplings.clear()

    resumed = await run_questions(simulated_service, path, questions)
    assert len(simulated_service.decoders[0].samplings) == 5 * 3
    assert path.read_bytes().startswith(b"".join(lines[:3])) and len(path.read_bytes().splitlines()) == 8
    assert [(line.position, line.text) for line in resumed] == [
        (line.position, line.text) for line in original
    ]


async def test_changed_settings_or_questions_are_refused(
    simulated_service, load_question_rows, tmp_path, tokenizer_directory
):
    path = tmp_path / "out.jsonl"
    await run_questions(simulated_service, path, load_question_rows(2))
    before = path.read_bytes()
    with pytest.raises(InvalidInput, match="traces was 3 and is 4"):
        await run_questions(simulated_service, path, load_question_rows(3), traces=4)
    async with start_cluster(tokenizer_directory, {}, vllm={"quantization": "fp8"}) as other:
        with pytest.raises(InvalidInput, match=r"vllm\.quantization was not set and is fp8"):
            await run_questions(other, path, load_question_rows(3))
    with pytest.raises(InvalidInput, match="question 1 is not the one answered"):
        await run_questions(simulated_service, path, load_question_rows([{"question": "How?"}]))
    assert path.read_bytes() == before
    lines = await run_questions(simulated_service, path, load_question_rows(3), accept_changes=True, traces=4)
    assert [line.settings.traces for line in lines] == [3, 3, 4]


async def test_a_failed_question_is_recorded_and_asked_again(simulated_service, load_question_rows, tmp_path):
    questions = load_question_rows(
        [{"question": "Why?"}, {"question": "a" * 9000}, {"prompt_token_ids": [5, 6]}]
    )
    for _ in range(2):
        first, failed, last = await run_questions(simulated_service, tmp_path / "out.jsonl", questions)
        assert isinstance(first, ResultRecord) and last.usage.prompt_tokens == 2
        assert "too long" in failed.error.message and failed.error.code == 400


async def test_an_outage_stops_the_run_and_writes_no_error_line(
    simulated_service, load_question_rows, tmp_path, monkeypatch
):
    async def raise_unavailable(query):
        raise Unavailable("down")

    monkeypatch.setattr(simulated_service, "search", raise_unavailable)
    with pytest.raises(Unavailable):
        await run_questions(simulated_service, tmp_path / "out.jsonl", load_question_rows(50))
    assert not (tmp_path / "out.jsonl").read_bytes()


async def test_an_interrupted_run_frees_the_engines(simulated_service, load_question_rows, tmp_path):
    task = asyncio.create_task(
        run_questions(simulated_service, tmp_path / "out.jsonl", load_question_rows(500))
    )
    await simulated_service.wait_until(lambda: simulated_service.decoders[0].generated)
    task.cancel()
    await simulated_service.wait_until_idle()


async def test_lineage_matches_trace_text(simulated_service, load_question_rows, tmp_path):
    options = {"method": "gambit", "traces": 6, "interval": 8, "warmup": 8, "detail": True}
    (line,) = await run_questions(simulated_service, tmp_path / "out.jsonl", load_question_rows(1), **options)
    assert line.forks and len(line.prompt_token_ids) == line.usage.prompt_tokens
    for trace in line.traces:
        tokens, logprobs = line.lineage(trace)
        assert len(tokens) == len(logprobs) == trace.fork_at - line.usage.prompt_tokens + trace.tokens
        # A trace that ends just after the vote has closed is "stopped", and has its end token too.
        assert simulated_service.tokenizer.decode(tokens).removesuffix("<|end|>") == trace.text
        assert trace.status != "completed" or tokens[-1] == 0


@contextmanager
def limit_file_size(byte_count):
    """Make writes past `byte_count` fail, as they do on a full disk."""
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)


async def test_a_full_disk_gives_one_error_and_the_run_resumes_in_place(
    simulated_service, load_question_rows, tmp_path
):
    rows = [{"prompt_token_ids": [10**6]}, *({"question": f"Why {index}?"} for index in range(11))]
    path, questions = tmp_path / "out.jsonl", load_question_rows(rows)
    with (
        pytest.raises(ThoughtbeamError, match=r"cannot write to .*out\.jsonl") as error,
        limit_file_size(9000),
    ):
        await run_questions(simulated_service, path, questions)
    assert error.value.__context__.__context__ is None
    events = [json.loads(line)["event"] for line in path.read_bytes().splitlines()]
    assert events[0] == "error" and events[-1] == "result"

    inode = path.stat().st_ino
    await run_questions(simulated_service, path, questions)
    assert sorted(json.loads(line)["position"] for line in path.read_bytes().splitlines()) == list(range(12))
    assert path.stat().st_ino == inode and len(list(tmp_path.iterdir())) == 2


async def test_a_result_without_its_final_newline_is_kept(simulated_service, load_question_rows, tmp_path):
    await run_questions(simulated_service, path := tmp_path / "out.jsonl", load_question_rows(1))
    first_line = path.read_bytes()
    path.write_bytes(first_line.rstrip())
    assert len(await run_questions(simulated_service, path, load_question_rows(2))) == 2
    assert path.read_bytes().startswith(first_line)


async def test_a_corrected_answer_is_regraded_only_with_accept_changes(
    simulated_service, load_question_rows, tmp_path
):
    path = tmp_path / "out.jsonl"
    (line,) = await run_questions(
        simulated_service, path, load_question_rows([{"question": "Why?", "answer": 9}])
    )
    corrected, generated = (
        load_question_rows([{"question": "Why?", "answer": line.answer}]),
        simulated_service.decoders[0].generated,
    )
    with pytest.raises(InvalidInput, match="its id or expected answer differs"):
        await run_questions(simulated_service, path, corrected)
    (regraded,) = await run_questions(simulated_service, path, corrected, accept_changes=True)
    assert (line.correct, regraded.correct, regraded.text) == (False, True, line.text)
    assert await run_questions(simulated_service, path, corrected) == [regraded]
    assert simulated_service.decoders[0].generated == generated


async def test_unused_columns_and_ungradable_answers_reach_the_results(
    simulated_service, load_question_rows, tmp_path
):
    program = "def f():\n    return 1"
    rows = [
        {
            "question": "Why?",
            "answer": 1,
            "Topic Name": "logic",
            "meta": {"tags": ["a"]},
            "text_trace": "mine",
        },
        {"question": "Write f.", "solution": program},
    ]
    await run_questions(simulated_service, path := tmp_path / "out.jsonl", load_question_rows(rows))
    lines = sorted(map(json.loads, path.read_bytes().splitlines()), key=lambda line: line["position"])
    assert [(line["expected"], line["columns"]) for line in lines] == [
        ("1", {"Topic Name": "logic", "meta": {"tags": ["a"]}, "text_trace": "mine"}),
        (None, {"solution": program}),
    ]


async def test_lines_of_a_run_give_each_trace_its_whole_lineage(
    simulated_service, load_question_rows, tmp_path, monkeypatch
):
    """Release 0.1.0 documents `LINE` and `lineage`."""
    monkeypatch.chdir(tmp_path)
    questions = load_question_rows(
        [*({"question": f"Why {n}?", "answer": 1} for n in range(4)), {"question": "How?"}]
    )
    options = {"method": "gambit", "traces": 8, "interval": 8, "warmup": 8, "max_tokens": 25, "detail": True}
    lines = await run_questions(simulated_service, Path("answers.jsonl"), questions, **options)
    traces = [trace for line in lines[:4] for trace in line.traces]
    assert {"pruned", "truncated"} <= {trace.status for trace in traces}
    assert {"1", "2"} <= {trace.answer for trace in traces if trace.status == "completed"}

    results = list(map(LINE.validate_json, Path("answers.jsonl").read_text().splitlines()))
    texts = [
        simulated_service.tokenizer.decode(result.lineage(trace)[0])
        for result in results
        if result.expected
        for trace in result.traces
        if trace.status == "completed" and trace.answer == "1"
    ]
    assert len(texts) == sum(trace.status == "completed" and trace.answer == "1" for trace in traces)
    assert all(text.endswith("\\boxed{1}<|end|>") for text in texts)


async def test_resumed_run_keeps_the_method_that_was_the_default(
    tokenizer_directory, load_question_rows, tmp_path
):
    path, engine = tmp_path / "out.jsonl", {"length": 60, "seconds": 0}
    async with start_cluster(tokenizer_directory, engine) as cluster:
        await run_questions(cluster, path, load_question_rows(1), method=None)
        cluster.coordinator.engine_pool.engines[0].info.scorer_is_validated = False
        assert (await cluster.start_search(method=None)).method == "majority"
        lines = await run_questions(cluster, path, load_question_rows(2), method=None)
    assert [line.method for line in lines] == ["gambit", "gambit"]
