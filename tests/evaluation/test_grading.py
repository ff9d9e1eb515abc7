"""Runs, comparisons, exports and scorer training with verifiers and graders."""

import json

import pytest

from benchmarks.simulation.cluster import start_cluster
from tests.support.code_tasks import FUNCTION_TASK, METHOD_TASK, STDIN_TASK, fence_code
from tests.support.evaluation import compare_methods, run_questions, train_scorer, write_file
from thoughtbeam.cli.questions import load_questions
from thoughtbeam.errors import InvalidInput
from thoughtbeam.evaluation.export import Exporter
from thoughtbeam.evaluation.journal import read_lines
from thoughtbeam.evaluation.training_files import write_training_file
from thoughtbeam.settings import Settings

pytestmark = pytest.mark.anyio

SEED = 1  # With it, nine traces have all five endings, and only one has the endless loop.
ENGINE = {"length": 60, "seconds": 0}
VERIFIERS = {
    name: f"tests.support.verifiers:{name}" for name in ("pass_target", "pass_two", "key_by_columns")
}


def load_rows(directory, rows, command, verifier=None, **options):
    path = write_file(directory, "questions.jsonl", rows)
    settings = Settings(verifiers=VERIFIERS)
    return load_questions([str(path)], options, settings, [verifier], command)


def start_service(tokenizer_directory, *names, engine=ENGINE):
    return start_cluster(
        tokenizer_directory, engine, verifiers={name: VERIFIERS.get(name, name) for name in names}
    )


async def test_code_benchmark_runs_from_eval_to_export(tokenizer_directory, tmp_path):
    outside_path = tmp_path / "outside.txt"
    bodies = [
        "return 2 * x",
        "return x * x",  # It passes only the public tests.
        "while True: pass",
        "return len(bytearray(2 << 30)) and 2 * x",
        f"return open({str(outside_path)!r}, 'w').write('a') and 2 * x",
    ]
    engine = ENGINE | {"endings": [fence_code(f"def double(x):\n    {body}") for body in bodies]}
    questions = load_rows(tmp_path, [FUNCTION_TASK], "eval", "code")
    async with start_service(tokenizer_directory, "code", engine=engine) as cluster:
        summaries = await compare_methods(
            cluster, tmp_path, questions, ["majority"], [9], verifier="code", seed=SEED
        )
    ((_, line),) = read_lines(path := tmp_path / "majority_9.jsonl")
    outcomes = {
        (
            body,
            trace.passed,
            trace.id in line.correct_traces,
            (trace.verifier_error or "").split(": ")[-1][:13],
        )
        for trace in line.traces
        for body in bodies
        if body in trace.text
    }
    assert outcomes == {
        (bodies[0], True, True, ""),
        (bodies[1], True, False, ""),
        (bodies[2], False, False, "it was killed"),
        (bodies[3], False, False, "MemoryError"),
        (bodies[4], False, False, repr(str(outside_path))[:13]),
    }
    assert not outside_path.exists()
    assert summaries["majority"]["pass_at"]["1"] == pytest.approx(len(line.correct_traces) / 9)
    assert summaries["majority"]["accuracy"] == line.correct == (bodies[0] in line.text)

    write_training_file(output_path := tmp_path / "train.jsonl", Exporter().read_rows([path]))
    rows = list(map(json.loads, output_path.read_text().splitlines()))
    assert len(rows) == len(line.correct_traces) and {row["id"] for row in rows} == {"Small/0"}
    for row in rows:
        prompt, reply = (message["content"] for message in row["messages"])
        assert FUNCTION_TASK["prompt"].strip() in prompt and "boxed" not in prompt and bodies[0] in reply


def test_code_tasks_keep_their_private_tests_from_the_prompt_and_the_verifier(tmp_path):
    questions = list(load_rows(tmp_path, [FUNCTION_TASK, STDIN_TASK, METHOD_TASK], "eval", "code"))
    assert [question.id for question in questions] == ["Small/0", "small_a", "1"]
    assert [question.row.keys() - question.public_row.keys() for question in questions] == [
        {"test", "canonical_solution"},
        {"private_test_cases"},
        {"private_test_cases"},
    ]
    prompts = [question.prompt["messages"][0]["content"] for question in questions]
    assert "candidate" not in prompts[0] and "standard input" in prompts[1] and "def scale" in prompts[2]
    assert "private_test_cases" not in questions[1].columns


@pytest.mark.parametrize(
    ("command", "options", "expected_columns"),
    [
        ("run", {}, "Final Answer,Hidden Tests,question"),
        ("eval", {}, "Hidden Tests,question"),
        ("run", {"grader": "pass_two", "grader_column": ["hidden_tests"]}, "question"),
    ],
)
async def test_what_grades_a_run_is_withheld_from_its_verifier(
    tokenizer_directory, tmp_path, command, options, expected_columns
):
    rows = [{"question": "Why?", "Final Answer": 1, "Hidden Tests": "secret"}]
    questions = load_rows(tmp_path, rows, command, "key_by_columns", **options)
    async with start_service(tokenizer_directory, "key_by_columns") as cluster:
        (line,) = await run_questions(cluster, tmp_path / "out.jsonl", questions, verifier="key_by_columns")
    assert line.answer == expected_columns


@pytest.mark.parametrize(
    ("verifier", "options", "message"),
    [
        ("code-all-tests", {}, "would both steer the search and grade it"),
        ("pass_two", {"grader": VERIFIERS["pass_two"]}, "would both steer the search and grade it"),
        ("pass_two", {}, "it is a programming task: pass --grader code-all-tests"),
        (None, {"grader": "cod"}, "unknown grader 'cod'"),
        ("code", {"grader_column": ["tests"]}, "no column 'tests', which --grader-column names"),
    ],
)
def test_invalid_grading_is_refused_before_a_search(tmp_path, verifier, options, message):
    with pytest.raises(InvalidInput, match=message):
        load_rows(tmp_path, [FUNCTION_TASK], "eval", verifier, **options)


async def test_run_without_answers_exports_the_traces_that_passed(tokenizer_directory, tmp_path):
    rows = [{"question": "Why?", "goal": "none"}]
    questions, path = load_rows(tmp_path, rows, "run", "pass_two"), tmp_path / "out.jsonl"
    async with start_service(tokenizer_directory, "pass_two") as cluster:
        await run_questions(cluster, path, questions, verifier="pass_two", traces=16, texts=True, seed=0)
        with pytest.raises(InvalidInput, match="question 1 is not the one answered"):
            await run_questions(
                cluster, path, load_rows(tmp_path, [rows[0] | {"goal": "other"}], "run", "pass_two")
            )
    assert {row["answer"] for row in Exporter().read_rows([path])} == {"2"}


@pytest.mark.parametrize(("verifier", "options"), [("pass_two", {}), (None, {"grader": "pass_two"})])
async def test_verdicts_label_the_traces_of_train_scorer(tokenizer_directory, tmp_path, verifier, options):
    rows = [{"question": f"Why {index}?"} for index in range(6)]
    questions = load_rows(tmp_path, rows, "train-scorer", verifier, **options)
    async with start_service(tokenizer_directory, "pass_two") as cluster:
        _, examples = await train_scorer(
            cluster, tmp_path / "scorer.safetensors", questions, verifier=verifier
        )
    lines = {line.position: line for _, line in read_lines(tmp_path / "scorer.features/results.jsonl")}
    answers = [lines[example.question_position].traces[example.trace_id].answer for example in examples]
    assert [example.is_correct for example in examples] == [answer == "2" for answer in answers]
    assert "2" in answers
