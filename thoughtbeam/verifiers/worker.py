"""A verifier's process. For each row and text on stdin, it prints the outcome as a line of JSON."""

import json
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable
from typing import Any

from thoughtbeam.errors import InvalidInput
from thoughtbeam.verifiers.verdict import convert_to_verdict
from thoughtbeam.workers import READY

_MAX_MESSAGE_LENGTH = 300


def load_function(import_path: str) -> Callable[[dict[str, Any], str], Any]:
    sys.path.append(os.curdir)
    function = pkgutil.resolve_name(import_path)
    if not callable(function):
        raise TypeError("it is not a function")
    return function


def call_verifier(function: Callable[[dict[str, Any], str], Any], request: str) -> dict[str, Any]:
    try:
        return {"verdict": convert_to_verdict(function(*json.loads(request)))}
    except InvalidInput as error:
        return {"invalid_row": str(error)[:_MAX_MESSAGE_LENGTH]}
    except (Exception, SystemExit) as error:  # This is the operator's code.
        traceback.print_exc()
        return {"exception": _format_error(error)}


def _format_error(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:_MAX_MESSAGE_LENGTH]


def main() -> None:
    # The verifier may print, or read stdin, so the protocol moves to descriptors that it does not know.
    requests, replies = open(os.dup(0), encoding="utf-8"), open(os.dup(1), "w", errors="replace")  # noqa: PTH123, SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    try:
        function = load_function(sys.argv[1])
    except Exception as error:  # Importing runs the operator's code.
        return print(_format_error(error), file=replies, flush=True)
    print(READY, file=replies, flush=True)
    for request in requests:
        print(json.dumps(call_verifier(function, request)), file=replies, flush=True)


if __name__ == "__main__":
    main()
