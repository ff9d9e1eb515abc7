"""Times a new process until its first token, with the model on disk, and some commands that load no model.

.venv/bin/python -m benchmarks.start
"""

import subprocess
import sys
import time
from functools import partial
from statistics import median

from benchmarks.arguments import build_parser
from benchmarks.pairs import time_call
from benchmarks.processes import THOUGHTBEAM, find_free_port
from thoughtbeam.models.profiles import DEFAULT_CPU_MODEL

_FIRST_TOKEN_PROGRAM = """
import sys, thoughtbeam
with thoughtbeam.start(sys.argv[1], port=int(sys.argv[2])) as client:
    print(client.solve("What is 17 * 6?", method="single", max_tokens=1).usage.generated_tokens, flush=True)
"""
_COMMANDS_WITHOUT_MODEL = {
    "import thoughtbeam": [sys.executable, "-c", "import thoughtbeam"],
    "thoughtbeam --help": [THOUGHTBEAM, "--help"],
    "a client by URL": [sys.executable, "-c", "import thoughtbeam; thoughtbeam.connect('http://127.0.0.1')"],
}


def time_first_token(model: str) -> float:
    start_time = time.perf_counter()
    command = [sys.executable, "-c", _FIRST_TOKEN_PROGRAM, model, str(find_free_port())]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout and process.stdout.readline() == "1\n", "the program did not generate 1 token"
        return time.perf_counter() - start_time


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--model", default=DEFAULT_CPU_MODEL)
    parser.add_argument("--starts", type=int, default=3, help="The number of warm starts after the first.")
    arguments = parser.parse_args()
    for name, command in _COMMANDS_WITHOUT_MODEL.items():
        run_command = partial(subprocess.run, command, check=True, capture_output=True)
        print(f"{name}: {median(time_call(run_command) for _ in range(5)):.2f} s")
    print(f"first start: {time_first_token(arguments.model):.1f} s")
    if seconds := [time_first_token(arguments.model) for _ in range(arguments.starts)]:
        print(f"warm starts: {median(seconds):.1f} s ({min(seconds):.1f}-{max(seconds):.1f})")


if __name__ == "__main__":
    main()
