"""Reads the sample files in the directory that QUESTION_LAYOUTS names."""

import os
from pathlib import Path

import pytest

from thoughtbeam import answers
from thoughtbeam.errors import InvalidInput
from thoughtbeam.evaluation.columns import ColumnOptions
from thoughtbeam.evaluation.questions import Questions

pytestmark = pytest.mark.skipif("QUESTION_LAYOUTS" not in os.environ, reason="QUESTION_LAYOUTS is not set")

REFUSALS = {
    "answer-iso-date.csv": "a spreadsheet seems to have turned its answer",
    "answer-short-working.jsonl": "a sentence or a worked solution",
    "choices-gap.csv": "the choice column 'B' is empty",
    "choices-index-with-int-options.jsonl": "'answer' is ambiguous",
    "choices-text-is-a-letter.jsonl": "'answer' is ambiguous",
    "choices-value-taken-as-index.jsonl": "'answer' is ambiguous",
    "latex-unescaped.jsonl": "double each backslash",
}
# A correct reply to each question, then fragments of the first question's id, prompt or warnings.
READINGS = {
    "answer-e-notation.jsonl": (["3\\times10^9", "0.000004"],),
    "answer-float-noise.jsonl": (["0.3"],),
    "answer-float32.parquet": (["0.1"],),
    "answer-list.jsonl": (["3, 2"],),
    "answer-one-sentence-among-many.jsonl": (["4"], "1 of 2 rows cannot be graded", "line 2"),
    "answer-several-boxes.jsonl": (["3, 2"],),
    "answer-unit-in-brackets.jsonl": (["7"],),
    "body-and-question.jsonl": (["9"], "taken away.\\n\\nHow many"),
    "choices-already-lettered.jsonl": (["B"], "(A) 36\\n(B) 42"),
    "choices-arc.jsonl": (["B"], "(B) Neon\\n(C) Salt"),
    "choices-numbered-columns.csv": (["C"], "(A) 9\\n(B) 15\\n(C) 17\\n(D) 21"),
    "choices-one-based.jsonl": (["B", "D"], "pass --answer-format index1"),
    "choices-string-index.jsonl": (["C"], "(C) Tin"),
    "columns.json": (["5", "8"],),
    "input-ideal.jsonl": (["17"], "{'messages': [{'role': 'user'"),
    "input-target.jsonl": (["17"], "{'question': 'What is"),
    "messages-parts.jsonl": (["5"], "[{'role': 'user', 'content': 'What is"),
    "mmlu-pro-from-pandas.csv": (["E"], "id=70 ", "(J) 19"),
    "mmlu-pro.parquet": (["E"], "id=70 ", "(J) 19"),
    "one-question-options-objects.json": (["B"], "(A) 36\\n(B) 42\\n(C) 48"),
    "openai-batch.jsonl": ([None], "id=req-1 ", "{'messages': [{'role': 'user'"),
    "pandas-default.json": (["5", "8"],),
    "problem-idx.jsonl": (["5"], "id=12 "),
    "question-and-prompt.jsonl": (["101"], "are not used in the prompt", "results: prompt"),
    "system-column.jsonl": (["101"], "{'role': 'system', 'content': 'Give every"),
    "verl.parquet": (["17"], "{'messages': [{'role': 'user'"),
    "workbook.xlsx": (["17"], "{'question': 'What is 9 + 8?'}"),
}


def load_sample(name, graded=True, **column_options):
    path = Path(os.environ["QUESTION_LAYOUTS"], name)
    return Questions([str(path)], graded, column_options=ColumnOptions(**column_options))


def test_every_sample_has_an_expectation():
    paths = Path(os.environ["QUESTION_LAYOUTS"]).iterdir()
    assert {path.name for path in paths if path.suffix not in (".md", ".yaml")} == {*REFUSALS, *READINGS}


@pytest.mark.parametrize("name", REFUSALS)
def test_sample_is_refused(name):
    with pytest.raises(InvalidInput, match=REFUSALS[name]):
        load_sample(name)


@pytest.mark.parametrize("name", READINGS)
def test_sample_is_read(name):
    replies, *fragments = READINGS[name]
    questions = load_sample(name, graded=None not in replies)
    for question, reply in zip(questions, replies, strict=True):
        assert question.expected == reply or answers.same(reply, question.expected)
    first = next(iter(questions))
    description = " ".join([f"id={first.id}", str(first.prompt), *questions.warnings])
    assert [fragment for fragment in fragments if fragment not in description] == []


@pytest.mark.parametrize(
    ("name", "answer_format", "expected"),
    [
        ("choices-index-with-int-options.jsonl", "index0", ["C"]),
        ("choices-one-based.jsonl", "index1", ["A", "C"]),
        ("choices-text-is-a-letter.jsonl", "text", ["A"]),
        ("choices-value-taken-as-index.jsonl", "text", ["B"]),
    ],
)
def test_answer_format_resolves_an_ambiguous_sample(name, answer_format, expected):
    assert [question.expected for question in load_sample(name, answer_format=answer_format)] == expected
