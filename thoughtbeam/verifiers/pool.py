"""Calls a verifier in worker processes, off the event loop and with a timeout."""

import asyncio
import json
import os
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from thoughtbeam.errors import InvalidInput, StartupError, ThoughtbeamError
from thoughtbeam.verifiers.verdict import Verdict
from thoughtbeam.workers import WorkerError, WorkerPool, WorkerStartError

CODE_VERIFIER, CODE_GRADER = "code", "code-all-tests"
BUILTIN_VERIFIERS = {
    CODE_VERIFIER: "thoughtbeam.verifiers.code:run_public_tests",
    CODE_GRADER: "thoughtbeam.verifiers.code:run_all_tests",
}

_MAX_WORKERS = 16
_EXCEPTION_PREFIX = "the verifier raised "


def resolve_import_path(reference: str) -> str:
    """Return the 'module:function' of `reference`, which is that or the name of a built-in verifier."""
    return BUILTIN_VERIFIERS.get(reference, reference)


class Verifier:
    def __init__(self, name: str, reference: str, timeout_seconds: float) -> None:
        """Raises `StartupError` if the function cannot be imported."""
        self.name, self.import_path = name, resolve_import_path(reference)
        self._timeout_seconds = timeout_seconds
        worker_count = min(_MAX_WORKERS, len(os.sched_getaffinity(0)))
        self._pool = WorkerPool(worker_count, "thoughtbeam.verifiers.worker", self.import_path)
        self._executor = ThreadPoolExecutor(worker_count, "verifier")
        try:
            self._pool.start_worker()
        except WorkerStartError as error:
            raise StartupError(f"cannot load the verifier '{reference}': {error}") from None

    async def verify_trace(self, row: Mapping[str, Any], text: str) -> Verdict:
        """An exception or a timeout fails only this trace. Raises `InvalidInput` if `row` is refused."""
        return await asyncio.get_running_loop().run_in_executor(self._executor, self._call_worker, row, text)

    def check_errors(self, errors: Collection[str | None]) -> None:
        """Raise if the verifier raised an exception for every trace of a question. It is then at fault."""
        if errors and all(error and error.startswith(_EXCEPTION_PREFIX) for error in errors):
            cause = str(next(iter(errors))).removeprefix(_EXCEPTION_PREFIX)
            raise ThoughtbeamError(f"the verifier '{self.name}' failed on every trace: {cause}")

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
        self._pool.close()

    def _call_worker(self, row: Mapping[str, Any], text: str) -> Verdict:
        try:
            outcome = json.loads(self._pool.call(json.dumps([row, text]), self._timeout_seconds))
        except WorkerError as error:
            return Verdict(passed=False, error=f"the verifier failed: {error}")
        except WorkerStartError as error:
            raise ThoughtbeamError(f"cannot load the verifier '{self.name}': {error}") from None
        if cause := outcome.get("invalid_row"):
            raise InvalidInput(f"the verifier '{self.name}' refuses the row: {cause}")
        if cause := outcome.get("exception"):
            return Verdict(passed=False, error=_EXCEPTION_PREFIX + cause)
        return Verdict(*outcome["verdict"])


def load_verifiers(references: Mapping[str, str], timeout_seconds: float) -> dict[str, Verifier]:
    return {name: Verifier(name, reference, timeout_seconds) for name, reference in references.items()}
