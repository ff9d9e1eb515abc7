"""The verifiers `code` and `code-all-tests`. Importing this module raises if there is no sandbox."""

import ast
import json
import math
import re
import secrets
import textwrap
import warnings
from collections.abc import Sequence
from decimal import Decimal, InvalidOperation
from typing import Any

from thoughtbeam.verifiers.code_tasks import (
    CodeTest,
    Row,
    is_function_task,
    list_all_tests,
    list_public_tests,
)
from thoughtbeam.verifiers.sandbox import check_sandbox, run_program
from thoughtbeam.verifiers.verdict import Verdict

_CODE_BLOCK = re.compile(r"^[ \t]*```[ \t]*(\w*)[^\n`]*\n(.*?)^[ \t]*```", re.MULTILINE | re.DOTALL)
_PYTHON_LABELS = "", "python", "python3", "py"
_TOLERANCE = 1e-6
# LiveCodeBench's starter code uses such names without importing them, as LeetCode allows.
_CONTEST_PRELUDE = """
import bisect, collections, functools, heapq, itertools, math, operator, random, re, string, sys
from bisect import *
from collections import *
from functools import *
from heapq import *
from itertools import *
from math import *
from operator import *
from string import *
from typing import *
from builtins import *
sys.setrecursionlimit(50_000)
"""

check_sandbox()


def run_public_tests(row: Row, text: str) -> Verdict:
    """Run the program in `text` on the tests that the task shows. Its key is the program, normalized."""
    return _run_tests(row, text, list_public_tests(row))


def run_all_tests(row: Row, text: str) -> Verdict:
    return _run_tests(row, text, list_all_tests(row))


def extract_program(text: str, function_name: str | None) -> str:
    """Return the last Python block, or the last that defines `function_name`. With none, return `text`."""
    blocks = [code for label, code in _CODE_BLOCK.findall(text) if label.lower() in _PYTHON_LABELS]
    definitions = [code for code in blocks if function_name and f"def {function_name}(" in code]
    return (definitions or blocks or [text])[-1]


def _run_tests(row: Row, text: str, tests: Sequence[CodeTest]) -> Verdict:
    prelude, function_name = _CONTEST_PRELUDE, None
    if is_function_task(row):
        prelude, function_name = row["prompt"], row["entry_point"]
    elif match := re.search(r"^\s*def (\w+)\(self", row.get("starter_code") or "", re.MULTILINE):
        function_name = match[1]
    program = extract_program(text, function_name)
    if is_function_task(row) and program[:1].isspace() and f"def {function_name}(" not in program:
        program = f"{prelude.rstrip()}\n{program}"  # The reply is only the function's body.
    try:
        with warnings.catch_warnings(action="ignore"):
            program = ast.unparse(ast.parse(textwrap.dedent(program)))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return Verdict(passed=False, error=f"it is not a Python program: {error!s:.100}")
    for number, test in enumerate(tests, 1):
        if error_message := _run_test([prelude, program], test):
            return Verdict(passed=False, error=f"test {number} of {len(tests)}: {error_message}")
    return Verdict(passed=bool(program), key=program)


def _run_test(sources: list[str], test: CodeTest) -> str | None:
    """Return why the test fails. The comparison is outside the sandbox, so an early exit cannot pass it."""
    if test.driver is None:
        output = run_program(_build_script(sources, "__main__"), test.stdin)
        return output.error or (None if _match_outputs(output.stdout, test.expected) else "wrong output")
    marker = secrets.token_hex(16)
    report = f"import json\nprint('\\n{marker}', json.dumps(namespace['result']))"
    output = run_program(_build_script([*sources, test.driver], "solution") + report, test.stdin)
    _, has_result, result = output.stdout.rpartition(marker)
    if output.error or not has_result:
        return output.error or "it exited before the test ended"
    return None if _match_values(json.loads(result.partition("\n")[0]), test.expected) else "wrong result"


def _build_script(sources: list[str], module_name: str) -> str:
    """Each source is compiled alone, so that a `from __future__` import stays first in its own."""
    return (
        f"import sys, types\nmodule = sys.modules[{module_name!r}] = types.ModuleType({module_name!r})\n"
        f"import site\nsite.setquit()\nnamespace = vars(module)\nfor source in {sources!r}:\n"
        "    exec(compile(source, 'solution.py', 'exec'), namespace)\n"
    )


def _match_outputs(actual: str, expected: str) -> bool:
    """Compare line by line, ignoring the amount of whitespace."""
    actual_lines, expected_lines = (
        [line.split() for line in text.strip().splitlines()] for text in (actual, expected)
    )
    return list(map(len, actual_lines)) == list(map(len, expected_lines)) and all(
        map(_match_words, actual.split(), expected.split())
    )


def _match_words(actual: str, expected: str) -> bool:
    """Only an expected decimal fraction has a tolerance. Integers must match digit for digit."""
    if actual == expected or "." not in expected:
        return actual == expected
    try:
        return _match_values(float(Decimal(actual)), float(Decimal(expected)))
    except (InvalidOperation, ValueError):
        return False


def _match_values(actual: Any, expected: Any) -> bool:
    if isinstance(expected, float) and isinstance(actual, int | float):
        return math.isclose(actual, expected, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    if isinstance(expected, list) and isinstance(actual, list):
        return len(actual) == len(expected) and all(map(_match_values, actual, expected))
    return bool(actual == expected)
