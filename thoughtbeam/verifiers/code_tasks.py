"""Reads programming tasks in the layouts of HumanEval and LiveCodeBench."""

import ast
import base64
import doctest
import io
import json
import pickle
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from thoughtbeam.errors import InvalidInput

Row = Mapping[str, Any]

PRIVATE_COLUMNS = frozenset({"test", "private_test_cases", "canonical_solution"})
"""The columns that grade a task, and so must not steer its search."""

_MAX_TEST_BYTES = 1 << 30
_REPLY_FORMAT = "Reply with the whole {} in one ```python code block."


class CodeTest(NamedTuple):
    """The program runs as a script that reads `stdin`, or else as a module followed by `driver`."""

    driver: str | None = None
    """Statements that assign `result`."""
    stdin: str = ""
    expected: Any = None
    """The script's output, or the value of `result`."""


def is_function_task(row: Row) -> bool:
    return all(isinstance(row.get(name), str) for name in ("prompt", "entry_point"))


def is_contest_task(row: Row) -> bool:
    return isinstance(row.get("question_content"), str) and "public_test_cases" in row


def build_code_prompt(row: Row) -> str | None:
    """Return the prompt of a task in either layout, or None if `row` is in neither."""
    if is_function_task(row):
        return f"Complete this function. {_REPLY_FORMAT.format('function')}\n\n{_fence_code(row['prompt'])}"
    if not is_contest_task(row):
        return None
    if starter_code := row.get("starter_code"):
        task = f"Complete this code. {_REPLY_FORMAT.format('class')}\n\n{_fence_code(starter_code)}"
    else:
        task = f"Write a Python program that reads standard input. {_REPLY_FORMAT.format('program')}"
    return f"{row['question_content'].strip()}\n\n{task}"


def list_public_tests(row: Row) -> list[CodeTest]:
    """Return the tests that the task shows to the model. HumanEval's are the examples in its docstring."""
    if is_function_task(row):
        return [*_read_examples(row), CodeTest(f"result = callable({row['entry_point']})", expected=True)]
    return _read_contest_tests(row, "public_test_cases")


def list_all_tests(row: Row) -> list[CodeTest]:
    """HumanEval's examples are omitted, since some contradict its tests."""
    if not is_function_task(row):
        return _read_contest_tests(row, "public_test_cases") + _read_contest_tests(row, "private_test_cases")
    if not isinstance(row.get("test"), str):
        raise InvalidInput("it has no column 'test'")
    return [CodeTest(f"{row['test']}\n\ncheck({row['entry_point']})\nresult = True", expected=True)]


def _read_examples(row: Row) -> Iterator[CodeTest]:
    """Yield each `>>>` example that has a literal value, or that is a comparison."""
    try:
        functions = [node for node in ast.parse(row["prompt"]).body if isinstance(node, ast.FunctionDef)]
        docstrings = [ast.get_docstring(node) or "" for node in functions if node.name == row["entry_point"]]
        examples = doctest.DocTestParser().get_examples("\n".join(docstrings))
    except (SyntaxError, ValueError):
        return
    for example in examples:
        with suppress(SyntaxError, ValueError, TypeError):
            expression = ast.parse(example.source, mode="eval").body
            is_comparison = isinstance(expression, ast.Compare) and not example.want
            value = True if is_comparison else ast.literal_eval(example.want.strip())
            yield CodeTest(f"result = {ast.unparse(expression)}", expected=json.loads(json.dumps(value)))


def _read_contest_tests(row: Row, column: str) -> list[CodeTest]:
    if not is_contest_task(row):
        raise InvalidInput(
            "it needs HumanEval's columns prompt and entry_point, "
            "or LiveCodeBench's question_content and public_test_cases"
        )
    if column not in row:
        raise InvalidInput(f"it has no column '{column}'")
    try:
        return [_convert_test_case(case, row) for case in _decode_cell(row[column])]
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        EOFError,
        zlib.error,
        pickle.PickleError,
    ) as error:
        raise InvalidInput(f"its {column} are not in LiveCodeBench's layout: {error!r:.100}") from None


def _convert_test_case(case: Row, row: Row) -> CodeTest:
    if case.get("testtype") != "functional":
        return CodeTest(stdin=case["input"], expected=case["output"])
    arguments = [json.loads(line) for line in case["input"].splitlines() if line.strip()]
    method = f"getattr(Solution(), {_decode_cell(row['metadata'])['func_name']!r})"
    driver = f"import json, sys\nresult = {method}(*json.load(sys.stdin))"
    return CodeTest(driver, json.dumps(arguments), json.loads(case["output"]))


def _decode_cell(cell: Any) -> Any:
    """LiveCodeBench stores JSON text, and private tests as that text pickled, compressed and in base64."""
    if not isinstance(cell, str):
        return cell
    if not cell.lstrip().startswith(("[", "{")):
        pickled = zlib.decompressobj().decompress(base64.b64decode(cell), _MAX_TEST_BYTES)
        cell = _DataUnpickler(io.BytesIO(pickled)).load()
    return json.loads(cell)


class _DataUnpickler(pickle.Unpickler):
    """Loads only built-in data, so that a question file cannot run code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


def _fence_code(code: str) -> str:
    return f"```python\n{code.strip()}\n```"
