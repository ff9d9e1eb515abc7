"""Which columns form the prompt, the choices, the answer and the id."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.evaluation import format_choices, read_pairs, write_file
from thoughtbeam import answers
from thoughtbeam.errors import InvalidInput
from thoughtbeam.evaluation.columns import ColumnOptions
from thoughtbeam.evaluation.questions import Questions
from thoughtbeam.models.tokenizer import INSTRUCTION

COLORS = ["red", "blue", "green"]
COLOR_PROMPT = format_choices("Why?", *COLORS)
USER = {"role": "user", "content": "Why?"}
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture
def read_rows(tmp_path):
    return lambda *rows, **options: read_pairs(write_file(tmp_path, "q.jsonl", list(rows)), **options)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"question": "Why?", "Context": "It rains."}, "It rains.\n\nWhy?"),
        ({"question": "Why?", "passages": ["One.", "Two."]}, "One.\n\nTwo.\n\nWhy?"),
        ({"question": "Why?", "storyText": "It rains.", "context_id": 4}, "It rains.\n\nWhy?"),
        ({"instruction": "Double it.", "input": 21}, "Double it.\n\n21"),
        ({"input": "Why?", "context": "It rains."}, "It rains.\n\nWhy?"),
        ({"problem": "It rains on all of Spain. Why?", "body": "It rains on all of Spain."}, None),
        (
            {"question": "Why?", "system_prompt": "Be brief."},
            [SYSTEM, USER | {"content": f"Why?\n\n{INSTRUCTION}"}],
        ),
        ({"messages": [USER], "system": "Be brief."}, [SYSTEM, USER]),
        ({"messages": [SYSTEM, USER], "system": "Be brief."}, [SYSTEM, USER]),
        ({"messages": [SYSTEM | {"role": "developer"}, USER | {"name": None}]}, [SYSTEM, USER]),
        ({"input": [USER | {"content": [{"type": "text", "text": "Why?"}]}]}, [USER]),
        ({"messages": [USER], "context": "It rains."}, [USER | {"content": "It rains.\n\nWhy?"}]),
        ({"messages": [USER], "choices": COLORS}, [USER | {"content": COLOR_PROMPT}]),
        (
            {"messages": [USER | {"content": COLOR_PROMPT}], "choices": COLORS},
            [USER | {"content": COLOR_PROMPT}],
        ),
        ({"body": {"model": "m", "system": "Be brief.", "messages": [USER]}}, [SYSTEM, USER]),
        ({"prompt": repr([USER])}, [USER]),
        ({"question": "Why?", "a": 3, "b": 4, "n": 5}, "Why?"),
    ],
)
def test_question_parts_are_used(read_rows, row, expected):
    assert read_rows(row, graded=False) == [(expected or row["problem"], None)]


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("context", {"title": ["A"], "sentences": [["B"]]}),
        ("retrieved_context", "It rains."),
        ("Answer Choices Text", "red or blue"),
        ("answer1", "red"),
        ("image", "cat.png"),
        ("hint", "Look up."),
        ("target_scores", {"red": 1, "blue": 0}),
        ("options", "a ) red , b ) blue"),
        ("options", "['red' 'blue']"),
        ("choices", ["red", None, "blue"]),
        ("choices", list("abcdefghijk")),
    ],
)
def test_an_unusable_question_part_is_refused_by_name_unless_ignored(tmp_path, column, value):
    path = write_file(tmp_path, "q.jsonl", [{"question": "Why?", column: value}])
    with pytest.raises(InvalidInput, match=f"line 1: (in )?the column '{column}'"):
        Questions([str(path)])
    (question,) = Questions([str(path)], column_options=ColumnOptions(ignored_columns=[column]))
    assert (question.prompt, question.columns) == ({"question": "Why?"}, {column: value})


@pytest.mark.parametrize(
    "cells", [{"picks": COLORS}, {"picks_a": "red", "picks_b": "blue"}, {"picks1": 4, "picks2": 5}]
)
def test_a_letter_answer_beside_unrecognized_choice_columns_is_refused(read_rows, cells):
    assert read_rows({"question": "Is it point A or B?", "answer": "B", **cells})[0][1] == "B"
    with pytest.raises(InvalidInput, match="the column 'picks"):
        read_rows({"question": "Why?", "answer": "B", **cells})


COLUMN_NAMES = ["question", "prompt", "input", "context", "Body", "system", "choices", "A", "B", "C"]
COLUMN_NAMES += ["answer", "solution", "id", "topic", "hint"]


@given(st.lists(st.sampled_from(COLUMN_NAMES), unique=True, min_size=1))
def test_no_column_is_dropped_silently(tmp_path_factory, names):
    row = {name: f"value{index}x" for index, name in enumerate(names)}
    try:
        questions = Questions([str(write_file(tmp_path_factory.getbasetemp(), "columns.jsonl", [row]))])
    except InvalidInput as error:
        assert "it has no question" in str(error) or any(f"'{name}'" in str(error) for name in names)
        return
    (question,) = questions
    for name, value in row.items():
        is_reported = question.columns.get(name) == value and name in " ".join(questions.warnings)
        assert is_reported or value in json.dumps([question.prompt, question.expected, question.id])


def test_text_beside_a_json_files_rows_applies_to_each(tmp_path):
    content = json.dumps({"instruction": "Use base 2.", "examples": [{"input": "Why?", "target": 1}]})
    assert read_pairs(write_file(tmp_path, "q.json", content)) == [("Use base 2.\n\nWhy?", "1")]


def test_a_json_object_of_equally_long_lists_may_be_one_question(tmp_path):
    content = json.dumps({"messages": [SYSTEM, USER], "choices": ["red", "blue"]})
    ((messages, _),) = read_pairs(write_file(tmp_path, "q.json", content), graded=False)
    assert messages == [SYSTEM, USER | {"content": format_choices("Why?", "red", "blue")}]


def test_named_columns_may_be_nested_and_joined(read_rows, tmp_path):
    row = {
        "item": {"Turns": ["Hello.", "Why?"], "options": COLORS},
        "intro": "Look.",
        "context": [{"gold": "B"}],
    }
    options = {"question_columns": ["intro", "item.turns[1]"], "answer_column": "context.0.gold"}
    assert read_rows(row, **options) == [(f"Look.\n\n{COLOR_PROMPT}", "B")]
    assert read_rows({"query": "Why?", "body": "7"}, answer_column="body") == [("Why?", "7")]
    path = write_file(tmp_path, "q.csv", "Title\nFrage;meta\nWhy?;{'gold': 7}")
    assert read_pairs(path, question_columns=["Frage"], answer_column="meta.gold") == [("Why?", "7")]


@pytest.mark.parametrize("options", [{"question_columns": ["question", "typo"]}, {"answer_column": "typo"}])
def test_a_mistyped_column_is_refused(read_rows, options):
    with pytest.raises(InvalidInput, match=r"it has no (question|answer) in typo"):
        read_rows({"question": "Why?", "answer": 1}, graded=False, **options)


def test_verl_batch_and_inspect_layouts(tmp_path):
    rows = [
        {
            "prompt": [USER],
            "reward_model": {"style": "rule", "ground_truth": "5"},
            "extra_info": {"index": 3},
        },
        {"custom_id": "r9", "body": {"messages": [USER], "max_tokens": 9}},
        {"id": 8.0, "input": "Why?", "choices": COLORS, "target": ["C"], "metadata": {"year": 1999}},
    ]
    questions = Questions([str(write_file(tmp_path, "q.jsonl", rows))])
    assert [(item.id, item.prompt, item.expected, item.columns) for item in questions] == [
        ("1", {"messages": [USER]}, "5", {"reward_model.style": "rule", "extra_info": {"index": 3}}),
        ("r9", {"messages": [USER]}, None, {"body.max_tokens": 9}),
        ("8", {"question": COLOR_PROMPT}, "C", {"metadata": {"year": 1999}}),
    ]


@pytest.mark.parametrize(
    "cells",
    [
        {"choices": COLORS, "answer": 1},
        {"choices": COLORS, "label": "1"},
        {"choices": COLORS, "answer": "(b)"},
        {"choices": COLORS, "answer": "B. blue"},
        {"choices": [*COLORS, None], "answer": "Blue"},
        {"options": repr(COLORS), "answer_index": 1.0},
        {"options": ["(A) red", "B. blue", "c)green"], "correct": "B"},
        {"options": {"B": "blue", "A": "red", "C": "green", "D": None}, "answer_idx": "B"},
        {"choices": {"text": COLORS, "label": ["1", "2", "3"]}, "answerKey": "2"},
        {"question": {"stem": "Why?", "choices": [{"text": text} for text in COLORS]}, "answer": "B"},
        {"A": "red", "B": "blue", "C": "green", "D": "", "answer": "blue"},
        {"Option A": "red", "optionB": "blue", "option-c": "green", "answer": "B"},
        {"Option 1": "red", "Option 2": "blue", "Option 3": "green", "answer": 2},
        {"(A)": "red", "(B)": "blue", "(C)": "green", "answer": "B"},
        {"1": "red", "2": "blue", "3": "green", "answer": 2},
        {"ending0": "red", "ending1": "blue", "ending2": "green", "label": 1},
    ],
)
def test_choice_layouts(read_rows, cells):
    assert read_rows({"question": "Why?", **cells}) == [(COLOR_PROMPT, "B")]


@pytest.mark.parametrize(
    ("cells", "column"),
    [
        ({"A": "", "B": "x", "C": "y"}, "A"),
        ({"A": "x", "B": "y", "D": "z"}, "c"),
        ({"choice1": "x", "choice2": None, "choice3": "y"}, "choice2"),
    ],
)
def test_a_gap_among_choice_columns_is_refused(read_rows, cells, column):
    with pytest.raises(InvalidInput, match=f"the choice column '{column}' is empty or missing"):
        read_rows({"question": "Why?", "answer": "A", **cells})


@pytest.mark.parametrize("header", ["Incorrect Answer {}", "distractor{}"])
def test_the_correct_answer_gets_a_varying_index_among_distractors(tmp_path, header):
    lines = [",".join(["Question", "Correct Answer", *map(header.format, "123")])]
    lines += [f"Why {index}?,yes,no,never,none" for index in range(40)]
    pairs = read_pairs(write_file(tmp_path, "q.csv", "\n".join(lines)))
    assert all(f"({letter}) yes\n" in question and question.count(") n") == 3 for question, letter in pairs)
    assert {letter for _, letter in pairs} == set("ABCD")


@pytest.mark.parametrize("answer", ["blue", "B", "So it is \\boxed{\\text{blue}}."])
def test_an_answer_to_choices_listed_in_the_question_becomes_a_letter(read_rows, answer):
    rows = [{"question": COLOR_PROMPT}, {"messages": [USER | {"content": COLOR_PROMPT}]}]
    assert [expected for _, expected in read_rows(*(row | {"answer": answer} for row in rows))] == ["B", "B"]


def make_choice_rows(*pairs):
    return [{"question": "Why?", "choices": list(choices), "answer": answer} for choices, answer in pairs]


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        ([("123", 1), (COLORS, 0)], "BA"),
        ([("123", 1), ("789", 8)], "AB"),
        ([("312", 1), (COLORS, 3)], "AC"),
        ([("BCA", "B"), (COLORS, "C")], "BC"),
        ([("BCA", "B"), (COLORS, "green")], "AC"),
        ([(COLORS, "A"), (COLORS, "green")], "AC"),
        ([*[(COLORS, 0)] * 9, (COLORS, 3), (COLORS, "pink")], "A" * 9),
    ],
)
def test_the_answer_format_is_decided_by_the_whole_file(read_rows, pairs, expected):
    rows = make_choice_rows(*pairs)
    assert "".join(letter for _, letter in read_rows(*rows)) == expected
    assert read_rows(*rows, limit=1)[0][1] == expected[0]


@pytest.mark.parametrize(
    ("pairs", "answer_format", "expected"),
    [
        ([([3, 1, 2], 2), ([1, 7, 8], 1)], "text", "CA"),
        ([("BCA", "B")], "letter", "B"),
        ([(COLORS, 0), (COLORS, 1), (COLORS, 3), (COLORS, 3)], "index1", "ACC"),
    ],
)
def test_an_ambiguous_answer_column_needs_a_format(read_rows, pairs, answer_format, expected):
    rows = make_choice_rows(*pairs)
    with pytest.raises(InvalidInput, match=rf"line \d: the column 'answer' is ambiguous.*{answer_format}"):
        read_rows(*rows)
    assert "".join(letter for _, letter in read_rows(*rows, answer_format=answer_format)) == expected


def test_indices_without_a_zero_give_a_warning(load_question_rows):
    assert load_question_rows(make_choice_rows((COLORS, 0), (COLORS, 2))).warnings == []
    (warning,) = load_question_rows(make_choice_rows((COLORS, 1), (COLORS, 2))).warnings
    assert "--answer-format index1" in warning


@given(
    st.lists(st.tuples(st.permutations("01234AB"), st.integers(0, 3)), min_size=1, max_size=8),
    st.sampled_from(["letter", "text", "index0", "index1"]),
)
def test_a_consistent_file_is_never_misread_silently(tmp_path_factory, rows, answer_format):
    pairs = [
        (texts[:4], {"letter": "ABCD"[i], "text": texts[i], "index0": i, "index1": i + 1}[answer_format])
        for texts, i in rows
    ]
    path = write_file(tmp_path_factory.getbasetemp(), "choices.jsonl", make_choice_rows(*pairs))
    try:
        questions = Questions([str(path)], graded=True)
    except InvalidInput as error:
        assert re.search(f"is ambiguous.*{answer_format}", str(error))
        return
    is_correct = [question.expected for question in questions] == ["ABCD"[i] for _, i in rows]
    assert is_correct or (answer_format == "index1" and "index1" in questions.warnings[0])


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ({"answer": "She has 9 * 2 = 18.\n#### 1,018"}, "1,018"),
        ({"solution": "So it is $\\boxed{x^{2}}$."}, "x^{2}"),
        ({"solution": "We get \\boxed{4}. To repeat, \\boxed{4}."}, "4"),
        ({"solution": "They are $\\boxed{-1}$, $\\boxed{4}$ and $\\boxed{5}$."}, "-1, 4, 5"),
        ({"solution": "The answer is 12."}, "12"),
        ({"answer": "3x + 2 = 5"}, "3x + 2 = 5"),
        ({"answer": 18.0}, "18"),
        ({"answer": 0}, "0"),
        ({"answer": 1.1 * 3}, "3.3"),
        ({"answer": "2.299999952316284"}, "2.3"),
        ({"answer": 1 / 3}, "0.3333333333333333"),
        ({"answer": 2.0**-20}, "0.00000095367431640625"),
        ({"answer": 1e15 + 1}, "1000000000000001"),
        ({"answer": ["7"]}, "7"),
        ({"answer": [4, 5.0]}, "4, 5"),
        ({"ideal": ["0.5", "1/2"]}, "0.5"),
    ],
)
def test_answer_forms(read_rows, cells, expected):
    ((_, actual),) = read_rows({"question": "Why?", **cells})
    assert answers.same(actual, expected) if "solution" in cells else actual == expected


@pytest.mark.parametrize(
    "cells",
    [
        {},
        {"solution": "Half of 8 equals 4"},
        {"solution": "3 + 4 * 2 = 11"},
        {"solution": "The triangle is isosceles."},
        {"solution": "The area is \\boxed{4}, so the side is \\boxed{2}."},
        {"target": ["Paris", "Lutetia"]},
        {"answer": {"value": 4}},
        {"answer": []},
        {"answer": "Answer:" + " " * 200_000 + "4\n5"},
        {"answer": "N/A"},
        {"choices": COLORS, "answer": "pink"},
    ],
)
def test_an_ungradable_row_is_counted_and_named(load_question_rows, cells):
    rows = [{"question": "Why?", **cells}, {"question": "How?", "answer": 1}]
    for graded, expected in {True: [(1, "1")], False: [(0, None), (1, "1")]}.items():
        questions = load_question_rows(rows, graded)
        assert [(question.position, question.expected) for question in questions] == expected
        assert re.search(r"1 of 2 rows cannot be graded.*\n.*line 1: ", questions.warnings[-1])
    with pytest.raises(InvalidInput, match="line 1: "):
        load_question_rows(rows[:1], graded=True)


def test_spreadsheet_answers(tmp_path):
    assert read_pairs(write_file(tmp_path, "q.csv", "question,answer\nWhy?,1.25E+04")) == [("Why?", "12500")]
    path = write_file(tmp_path, "q.csv", "question;answer\nRoots?;['4', '5']\nRange?;[4, 5]")
    assert read_pairs(path) == [("Roots?", "4, 5"), ("Range?", "[4, 5]")]
    path = write_file(tmp_path, "q.csv", "question,answer\nWhen?,1969-07-20")
    assert read_pairs(path, answer_format="text") == [("When?", "1969-07-20")]
