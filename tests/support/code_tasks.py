"""Programming tasks in the layouts of HumanEval and LiveCodeBench."""

import base64
import json
import pickle
import zlib


def encode_private_tests(content):
    return base64.b64encode(zlib.compress(pickle.dumps(content))).decode()


def format_tests(test_type, *pairs):
    return json.dumps([{"input": text, "output": output, "testtype": test_type} for text, output in pairs])


def fence_code(code):
    return f"Here it is:\n```python\n{code}\n```\nDone."


FUNCTION_TASK = {
    "task_id": "Small/0",
    "prompt": 'import math\n\n\ndef double(x):\n    """Return twice x.\n    >>> double(2)\n    4\n'
    '    >>> double(0) == 0\n    """\n',
    "entry_point": "double",
    "canonical_solution": "    return 2 * x\n",
    "test": "def check(candidate):\n    assert candidate(3) == 6\n    assert candidate(-1) == -2\n",
}
STDIN_TASK = {
    "question_id": "small_a",
    "question_content": "Print twice the input, and then half of it.",
    "starter_code": "",
    "public_test_cases": format_tests("stdin", ("2\n", "4\n1.0\n")),
    "private_test_cases": encode_private_tests(format_tests("stdin", ("3\n", "6\n1.5\n"))),
    "metadata": "{}",
}
METHOD_TASK = {
    "question_id": "1",
    "question_content": "Return nums, each multiplied by k.",
    "starter_code": "class Solution:\n    def scale(self, nums: List[int], k: int) -> List[int]:\n        ",
    "public_test_cases": format_tests("functional", ("[1, 2]\n2", "[2, 4]")),
    "private_test_cases": format_tests("functional", ("[1]\n3", "[3]")),
    "metadata": json.dumps({"func_name": "scale"}),
}
