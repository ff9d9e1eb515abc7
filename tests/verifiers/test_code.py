import asyncio
import os

import pytest

from tests.support.code_tasks import FUNCTION_TASK, METHOD_TASK, STDIN_TASK, encode_private_tests, fence_code
from thoughtbeam.errors import InvalidInput, StartupError
from thoughtbeam.verifiers.code import run_all_tests, run_public_tests
from thoughtbeam.verifiers.pool import Verifier

METHOD = "class Solution:\n    def scale(self, nums: List[int], k: int) -> List[int]:\n        return {}"


@pytest.mark.parametrize(
    ("row", "text", "passes_public", "passes_all"),
    [
        (FUNCTION_TASK, fence_code("def double(x):\n    return math.floor(2 * x)"), True, True),
        (FUNCTION_TASK, fence_code("    return x + x"), True, True),
        (FUNCTION_TASK, "def double(x): return 2 * x", True, True),
        (FUNCTION_TASK, fence_code("def double(x): return 2 * x") + "\n```\n4\n```", True, True),
        (
            FUNCTION_TASK,
            fence_code("def double(x): return 2 * x\nif __name__ == '__main__': input()"),
            True,
            True,
        ),
        (
            FUNCTION_TASK,
            fence_code("from __future__ import annotations\ndef double(x: Any): return 2 * x"),
            True,
            True,
        ),
        (FUNCTION_TASK, fence_code("def double(x): return x * x"), True, False),
        (FUNCTION_TASK, fence_code("def double(x): return 4"), False, False),
        (FUNCTION_TASK, fence_code("import sys\nsys.exit(0)"), False, False),
        (FUNCTION_TASK, "I cannot do that.", False, False),
        (FUNCTION_TASK, "", False, False),
        (
            STDIN_TASK,
            fence_code("n = int(input())\nprint(2 * n, '')\nprint(f'{n / 2:.9f}')\nexit()"),
            True,
            True,
        ),
        (STDIN_TASK, fence_code("print(4)\nprint(1)"), True, False),
        (STDIN_TASK, fence_code("print(4, 1.0)"), False, False),
        (STDIN_TASK, fence_code("print(4.0)\nprint(1.0)"), False, False),
        (METHOD_TASK, fence_code(METHOD.format("tuple(k * x for x in nums)")), True, True),
        (METHOD_TASK, fence_code(METHOD.format("[2 * x for x in nums]")), True, False),
        (METHOD_TASK, fence_code(METHOD.format("print('[2, 4]')")), False, False),
    ],
)
def test_program_is_judged_by_public_or_all_tests(row, text, passes_public, passes_all):
    assert (run_public_tests(row, text).passed, run_all_tests(row, text).passed) == (
        passes_public,
        passes_all,
    )


def test_programs_that_differ_only_in_comments_and_layout_share_a_key():
    programs = "def double(x): return 2*x", "def double(x):\n  # Twice.\n  return (2 * x)"
    assert {run_public_tests(FUNCTION_TASK, fence_code(program)).key for program in programs} == {
        "def double(x):\n    return 2 * x"
    }


def test_private_tests_cannot_run_code_when_they_are_unpickled(tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    with pytest.raises(InvalidInput, match="private_test_cases are not in LiveCodeBench's layout"):
        run_all_tests(STDIN_TASK | {"private_test_cases": encode_private_tests(CreatesDirectory())}, "pass")
    assert not (tmp_path / "created").exists()


def test_row_in_neither_layout_is_refused():
    verifier = Verifier("code", "code", 60)
    with pytest.raises(InvalidInput, match="needs HumanEval's columns"):
        asyncio.run(verifier.verify_trace({"question": "Why?"}, "pass"))
    verifier.close()


@pytest.mark.parametrize("script", [None, "#!/bin/sh\necho 'bwrap: no namespaces' >&2\nexit 1\n"])
def test_verifier_does_not_load_without_a_sandbox(tmp_path, monkeypatch, script):
    if script:
        (tmp_path / "bwrap").write_text(script)
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(StartupError, match="only in a sandbox.*" + ("no namespaces" if script else "bwrap")):
        Verifier("code", "code", 60)
