"""No command replaces a file of another kind, and files of release 0.1.0 still open and resume."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save

from benchmarks.simulation.cluster import HIDDEN
from tests.support.evaluation import compare_methods, run_questions, train_scorer, write_file
from thoughtbeam.errors import InvalidInput
from thoughtbeam.evaluation.journal import LINE, Journal
from thoughtbeam.evaluation.outputs import replace_atomically
from thoughtbeam.evaluation.questions import Questions
from thoughtbeam.evaluation.saved import read_result, write_search_page
from thoughtbeam.evaluation.summary import Summary
from thoughtbeam.schema.options import Options
from thoughtbeam.sidecars.scorer_file import read_scorer
from thoughtbeam.training import fitting

pytestmark = pytest.mark.anyio

WEIGHTS = np.ones((2, 2), np.float32)


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def serialize_array(array):
    np.save(content := io.BytesIO(), array)
    return content.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        "No newline",
        '{"question": "Why?"}\n',
        '{"position":3}',
        '{"position": 3, "title": "unfinished',
        '{"position":3,"id":"a","title":"unfinished',
        '{"position":3,"id":"a","question":"Why?"}',
        '{"position":3,"id":"a","question":"Why?"} and notes',
        '{"position":3,"id":"a","question":\n"Why?"}',
    ],
)
def test_run_leaves_a_foreign_file_unchanged(load_question_rows, tmp_path, content):
    path = write_file(tmp_path, "out.jsonl", content)
    with pytest.raises(InvalidInput, match="line 1, is not a result"):
        Journal(path, load_question_rows(2), Options())
    assert path.read_text() == content


def test_run_refuses_its_own_source_and_a_locked_file(load_question_rows, tmp_path):
    questions = load_question_rows(2)
    with pytest.raises(InvalidInput, match="is a question file of this run"):
        Journal(tmp_path / "questions.jsonl", questions, Options())
    with (
        Journal(tmp_path / "out.jsonl", questions, Options()),
        pytest.raises(InvalidInput, match="another process"),
    ):
        Journal(tmp_path / "out.jsonl", questions, Options())


async def test_a_line_cut_at_any_byte_is_recognized(simulated_service, load_question_rows, tmp_path):
    questions = load_question_rows([{"id": 'a"\\é😀', "question": "Why?", "answer": 1, "weight": -1.5e-7}])
    await run_questions(simulated_service, path := tmp_path / "out.jsonl", questions, traces=1)
    line = path.read_bytes().rstrip()
    for length in range(len(line)):
        path.write_bytes(line[:length])
        with Journal(path, questions, Options()) as journal:
            assert journal.answered == 0


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("summary.json", '{"run": {"version": 1, "accuracy": 0.5}}'),
        ("summary.json", "{}"),
        ("manifest.json", '{"version": 1, "name": "app"}'),
        ("manifest.json", b"\xff\xfe\x00"),
        ("report.html", "<!doctype html><title>Methods compared on my laptop</title>"),
        ("report.html/notes.txt", "Notes"),
        ("searches", "Notes"),
        ("searches/page.css", "* { box-sizing: border-box; }"),
        ("searches/page.js", "alert(1)"),
        ("searches/single_2.html", "<title>thoughtbeam</title>"),
        ("single.jsonl", '{"position":1}'),
    ],
)
async def test_eval_refuses_a_foreign_file_before_any_search(load_question_rows, tmp_path, name, content):
    questions = load_question_rows(2)
    write_file(tmp_path, name, content)
    files_before = read_all_files(tmp_path)
    with pytest.raises(InvalidInput, match=name.partition("/")[0]):
        await compare_methods(None, tmp_path, questions, ["single"])
    assert read_all_files(tmp_path) == files_before


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("model.safetensors", save({"lm_head.weight": WEIGHTS}, {"format_version": "1"})),
        ("model.safetensors", save({"net.0.weight": WEIGHTS})),
        ("model.safetensors", b"version https://git-lfs"),
        ("model.features/1.npy", serialize_array(WEIGHTS)),
        ("model.features/1.npy", b"Notes"),
        ("model.features/results.jsonl", b"{}\n"),
        ("model.features", b"Notes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_train_scorer_refuses_a_foreign_file_before_any_search(
    load_question_rows, tmp_path, name, content
):
    questions = load_question_rows(2)
    write_file(tmp_path, name, content)
    files_before = read_all_files(tmp_path)
    with pytest.raises(InvalidInput, match=name):
        await train_scorer(None, tmp_path / "model.safetensors", questions)
    assert read_all_files(tmp_path) == files_before


def test_a_search_page_replaces_only_a_search_page(released_files):
    result = read_result(Path("run.jsonl"), "plain").model_copy(update={"columns": {"note": "Private"}})
    Path("link.html").symlink_to(write_file(Path(), "index.html", "<h1>Mine</h1>"))
    files_before = read_all_files(Path())
    for name in ("index.html", "link.html", "comparison/report.html"):
        with pytest.raises(InvalidInput, match="is not a thoughtbeam search page"):
            write_search_page(Path(name), result)
    assert read_all_files(Path()) == files_before
    for name in ("new.html", "new.html", "comparison/searches/majority_1.html"):
        write_search_page(path := Path(name), result)
        assert path.read_bytes() != files_before.get(path) and "Private" not in path.read_text()


def test_atomic_replacement_keeps_the_mode_and_leaves_no_temporary_file(tmp_path):
    (path := write_file(tmp_path, "out.json", "old")).chmod(0o600)
    with pytest.raises(KeyboardInterrupt), replace_atomically(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert read_all_files(tmp_path) == {path: b"old"}
    with replace_atomically(path) as file:
        file.write(b"new")
    assert read_all_files(tmp_path) == {path: b"new"} and path.stat().st_mode & 0o777 == 0o600


async def test_a_released_run_resumes(simulated_service, released_files):
    path, questions = Path("run.jsonl"), Questions(["questions.jsonl"])
    old_lines = sorted(
        map(LINE.validate_json, path.read_bytes().splitlines()), key=lambda line: line.position
    )
    # The row at position 4 has a `question_id` and floating-point noise, which 0.1.0 read differently.
    assert [line.position for line in old_lines if line.digest != questions.digests[line.position]] == [4]
    user_file = write_file(Path(), "run.jsonl.partial", "Mine")

    lines = await run_questions(simulated_service, path, questions, traces=2, seed=0)
    assert (
        len(lines) == 7
        and len(simulated_service.decoders[0].samplings) == 2
        and user_file.read_text() == "Mine"
    )
    assert [lines[index] for index in (0, 1, 2, 5)] == [old_lines[index] for index in (0, 1, 2, 5)]
    assert (lines[4].id, lines[4].expected, lines[4].traces) == ("41", "1", old_lines[4].traces)


async def test_a_released_run_keeps_its_implicit_method_and_its_text_grades(
    simulated_service, released_files
):
    question = "Which?\n(A) 1\n(B) 2"
    line = json.loads(Path("run.jsonl").read_text().splitlines()[1])
    line |= {"question": question, "answer": "1", "correct": True}
    path = write_file(Path(), "old.jsonl", [line])
    rows = [{"id": "plain", "question": question, "answer": 1}, {"question": "Why?"}]
    questions = Questions([str(write_file(Path(), "choices.jsonl", rows))])
    for _ in range(2):
        old, new = await run_questions(simulated_service, path, questions, method=None, traces=2)
        assert (old.expected, old.correct, new.method) == ("1", True, "majority")


async def test_a_released_comparison_opens_and_resumes(simulated_service, released_files):
    old_summary = Summary.model_validate(json.loads(Path("comparison/summary.json").read_text())["majority"])
    questions = Questions(["questions.jsonl"], True, 1)
    summary = (await compare_methods(simulated_service, Path("comparison"), questions, ["majority"], [2]))[
        "majority"
    ]
    assert (summary["accuracy"], summary["tokens"]) == (old_summary.accuracy, old_summary.tokens)
    assert simulated_service.decoders[0].generated == 0


async def test_released_features_train_a_scorer_that_replaces_the_released_one(
    simulated_service, released_files, monkeypatch
):
    monkeypatch.setattr(fitting, "_MAX_EPOCHS", 1)
    path = Path("scorer.safetensors")
    old_content, old_scorer = path.read_bytes(), read_scorer(path, HIDDEN)
    _, examples = await train_scorer(simulated_service, path, Questions(["numbers.jsonl"], True))
    assert (
        len(examples) == 8
        and simulated_service.decoders[0].generated == 0
        and path.read_bytes() != old_content
    )
    assert read_scorer(path, HIDDEN).typical_length == old_scorer.typical_length
