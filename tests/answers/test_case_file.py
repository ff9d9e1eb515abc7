"""Checks further cases, from the JSON Lines files that ANSWER_CASES lists, separated by `os.pathsep`."""

import json
import os
from pathlib import Path

import pytest

from thoughtbeam.answers import extract, same

CASE_FILES = [Path(name) for name in os.environ.get("ANSWER_CASES", "").split(os.pathsep) if name]


def check_case(case):
    """Return whether `case` holds. A case with a `kind` accepts any spelling of the expected answer."""
    if "text" not in case:
        return same(case["a"], case["b"]) == same(case["b"], case["a"]) == case["same"]
    answer = extract(case["text"], case.get("choices", ()))
    if "kind" in case and None not in (answer, case["answer"]):
        return same(answer, case["answer"])
    return answer == case["answer"]


@pytest.mark.parametrize("path", CASE_FILES, ids=lambda path: path.name)
def test_each_case_holds(path):
    cases = [json.loads(line) for line in path.read_text().splitlines()]
    assert cases
    assert [case for case in cases if not check_case(case)] == []
