"""File formats: the same rows give the same questions however they are saved."""

import csv
import datetime
import json
import os
import re
from pathlib import Path

import openpyxl
import pandas
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.evaluation import read_pairs, write_file
from thoughtbeam.errors import InvalidInput
from thoughtbeam.evaluation.questions import Questions

CLEAN = [("What is 1, plus 2?", "3"), ('Halve "é".\nThen?', "\\frac{1}{2}")]
ROWS = [{"question": question, "answer": answer} for question, answer in CLEAN]
QUOTED = '"Halve ""é"".\nThen?"'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("q.jsonl", "\n".join(map(json.dumps, ROWS))),
        ("q.JSONL", "\ufeff\r\n" + "\r\n \r\n".join(map(json.dumps, ROWS))),
        ("q.json", json.dumps(ROWS, indent=2)),
        ("q.json", json.dumps({"name": "Mine", "data": [{"Problem": q, "ANSWER": a} for q, a in CLEAN]})),
        ("q.csv", f'question,answer\n"What is 1, plus 2?",3\n{QUOTED},\\frac{{1}}{{2}}'),
        (
            "q.csv",
            f"\ufeffQuestion;Answer\r\nWhat is 1, plus 2?;3\r\n;\r\n\r\n{QUOTED};\\frac{{1}}{{2}}\r\n;\r\n",
        ),
        (
            "q.csv",
            f'Mine,,\n,,\n, Prompt , Final Answer\n1, "What is 1, plus 2?", 3\n2,{QUOTED},\\frac{{1}}{{2}}',
        ),
        (
            "q.csv",
            f"sep=;\nanswer;question\n3;What is 1, plus 2?\nanswer;question\n\\frac{{1}}{{2}};{QUOTED}",
        ),
        ("q.tsv", f"question\tanswer\rWhat is 1, plus 2?\t3\r{QUOTED}\t\\frac{{1}}{{2}}\r"),
    ],
)
def test_text_file_variants_give_the_same_questions(tmp_path, name, content):
    assert read_pairs(write_file(tmp_path, name, content)) == CLEAN


@pytest.mark.parametrize("orient", ["columns", "records", "split", "index", "table", "list"])
def test_json_as_pandas_writes_it(tmp_path, orient):
    frame = pandas.DataFrame(ROWS)
    content = json.dumps(frame.to_dict("list")) if orient == "list" else frame.to_json(orient=orient)
    assert read_pairs(write_file(tmp_path, "q.json", content)) == CLEAN


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
        sheet["B9"].number_format = "0%"
    workbook.save(path)
    return path


def test_workbook_with_a_title_typed_cells_and_a_date(tmp_path):
    typed_rows = [("Sum?", 0.1 + 0.2), ("Ratio?", datetime.date(2031, 1, 2)), ("Count?", 7), ("Rate?", 0.07)]
    rows = [["Quiz"], [], ["Question", "Answer"], *CLEAN, *typed_rows]
    path = write_workbook(tmp_path / "q.xlsx", Notes=[["Read me"]], Quiz=rows)
    assert read_pairs(path) == [*CLEAN, ("Sum?", "0.3"), ("Count?", "7"), ("Rate?", "7%")]
    assert "sheet 'Quiz', row 7: a spreadsheet seems" in Questions([str(path)]).ungradable_rows[0]


def test_workbook_with_several_question_sheets_needs_a_subset(tmp_path):
    header = ["question", "answer"]
    path = write_workbook(tmp_path / "q.xlsx", Easy=[header, CLEAN[0]], Hard=[header, CLEAN[1]])
    assert read_pairs(path, subset="Hard") == CLEAN[1:]
    with pytest.raises(InvalidInput, match="sheets Easy, Hard: choose one with --subset"):
        read_pairs(path)


def test_cells_without_a_header_are_kept(tmp_path):
    path = write_workbook(tmp_path / "q.xlsx", Quiz=[[None, "question"], ["x", "Why?", None, "y"]])
    (question,) = Questions([str(path)])
    assert question.columns == {"column 1": "x", "column 4": "y"}


def test_parquet_types_reach_the_answer_and_the_results(tmp_path):
    columns = {"day": [datetime.date(2031, 1, 2)], "blob": [b"\xff"], "scores": [[float("nan")]]}
    table = pyarrow.table({"question": ["Why?"], "answer": pyarrow.array([12345.6], "float32"), **columns})
    pyarrow.parquet.write_table(table, tmp_path / "q.parquet")
    (question,) = Questions([str(tmp_path / "q.parquet")])
    assert question.expected == "12345.6"
    assert question.columns == {"day": "2031-01-02", "blob": "_w==", "scores": [None]}


def test_parquet_and_a_data_set(tmp_path, monkeypatch):
    for variable in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE"):
        monkeypatch.setenv(variable, "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    (directory := tmp_path / "set").mkdir()
    for split, rows in {"train": ROWS[:1], "test": ROWS}.items():
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), directory / f"{split}.parquet")
    assert read_pairs(directory / "test.parquet") == read_pairs(directory, split="test") == CLEAN
    with pytest.raises(InvalidInput, match="has the splits train, test: choose one with --split"):
        read_pairs(directory)


@given(
    st.lists(st.text("ab ,;|\t\"'\n\\é", min_size=1).map(str.strip).filter(bool), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
)
def test_csv_round_trip(tmp_path_factory, questions, separator):
    path = tmp_path_factory.getbasetemp() / "property.csv"
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows(
            [("question", "answer"), *((question, 1) for question in questions)]
        )
    assert read_pairs(path) == [(question, "1") for question in questions]


def test_a_prompt_may_be_messages_or_token_ids(tmp_path):
    messages = [{"role": "user", "content": "Why?"}]
    lines = [{"messages": messages}, {"prompt": messages}, {"prompt_token_ids": [5, 6]}]
    questions = Questions([str(write_file(tmp_path, "q.jsonl", "\n".join(map(json.dumps, lines))))])
    assert [question.prompt for question in questions] == [lines[0], lines[0], lines[2]]


VALID_LINE = '{"question": "Why?", "answer": 1}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("q.jsonl", VALID_LINE + VALID_LINE.strip() + VALID_LINE, "line 2: more follows the first value"),
        ("q.jsonl", VALID_LINE + '\n{"question": "Why?",}', "line 3: it is not valid JSON"),
        ("q.jsonl", VALID_LINE + '{"text": "Why?"}', "line 2: it has no question"),
        ("q.jsonl", '{"question": "Why?"}', "line 1: it has no answer"),
        (
            "q.jsonl",
            VALID_LINE + r'{"question": "Why?", "answer": "\ud800"}',
            "line 2: its id or answer has an",
        ),
        (
            "q.jsonl",
            VALID_LINE + r'{"question": "Why?", "topic": "\ud800"}',
            "line 2: its columns cannot be copied",
        ),
        ("q.jsonl", r'{"question": "2 \times 3?", "answer": 6}', r'LaTeX command "\times"'),
        ("q.jsonl", r'{"question": "Why?", "solution": "\boxed{6}"}', "'solution' has a control character"),
        (
            "q.json",
            r'[{"question": "Why?", "choices": ["1", "\frac12"]}]',
            "'choices' has a control character",
        ),
        (
            "q.jsonl",
            VALID_LINE + '{"question": 5, "answer": 1}',
            "line 2: the column 'question' must be text",
        ),
        ("q.jsonl", VALID_LINE + "[" * 100_000, "line 2: it nests too deeply"),
        ("q.jsonl", json.dumps(ROWS, indent=1), "line 1: its value continues on the next line"),
        ("q.csv", "question;answer\nWhy?;1\xa0250,5", "may have a decimal comma"),
        ("q.jsonl", "\n", "holds no questions"),
        ("q.json", '["Why?"]', "item 1: it must be an object"),
        ("q.csv", 'question,answer\n"Two\nlines",1\nWhat is 1, plus 2?,3', "line 4: it has more cells"),
        ("q.csv", 'question,answer\nWhy?,1\n"Why not?,2\n', "line 3: a quote is left open"),
        *(
            ("q.csv", f"question,answer\nWhy?,{answer}", "line 2: a spreadsheet seems to have turned")
            for answer in (
                "02-Jan",
                "1.23457E+14",
                "(7)",
                "7-",
                "2031-05-06",
                "6.5.2031",
                "5/6/31 0:00",
                "03:04:00",
                "#N/A",
                "#DIV/0!",
                "NaN",
            )
        ),
        ("q.csv", "question;answer\nHalve 1.;0,5", "line 2: its answer '0,5' may have a decimal comma"),
        ("q.csv", "question,answer,Answer\nWhy?,1,2", "line 2: two columns are named 'answer'"),
        ("q.csv", "Why?,1", "has no header"),
        ("q.csv", "question,answer\né,1".encode("utf-16"), "is not UTF-8"),
        ("q.parquet", "question", "as Parquet"),
        ("q.xlsx", "question", "as an Excel workbook"),
        ("q.txt", "", "its name must end in"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, name, content, message):
    with pytest.raises(InvalidInput, match=re.escape(message)):
        Questions([str(write_file(tmp_path, name, content))], graded=True)


def test_file_change_during_a_run_is_detected(tmp_path):
    questions = Questions([str(write_file(tmp_path, "q.jsonl", VALID_LINE))])
    write_file(tmp_path, "q.jsonl", VALID_LINE.replace("1", "2"))
    with pytest.raises(InvalidInput, match="was changed"):
        list(questions)


def test_generated_problems_are_seeded_and_their_answers_follow_from_their_text():
    problems = read_pairs("word-problems:300:5")
    assert problems[:9] == read_pairs("word-problems:9:5") != read_pairs("word-problems:9:6")
    for question, answer in problems:
        first_sentence, *changes = question.split(" Then ")
        first, second = map(int, re.findall(r"\d+", first_sentence))
        signed = [int(re.search(r"\d+", change)[0]) * (1 if " more " in change else -1) for change in changes]
        assert int(answer) == first * second + sum(signed) > 0


@pytest.mark.skipif(
    "QUESTION_FILES" not in os.environ, reason="QUESTION_FILES names a directory of public sets"
)
def test_public_question_files_load_as_they_are():
    paths = list(Path(os.environ["QUESTION_FILES"]).glob("*.jsonl"))
    assert paths
    for path in paths:
        assert len(Questions([str(path)], graded=True)) == len(path.read_bytes().strip().splitlines())
