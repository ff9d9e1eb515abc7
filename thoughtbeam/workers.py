"""Runs calls in worker processes, because only a process can be killed during a computation."""

import os
import select
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import suppress

READY = "ready"
"""The first line that a worker prints. It then prints one line for each line that it reads."""

_START_TIMEOUT_SECONDS = 120


class WorkerError(Exception):
    """A worker timed out or exited. The same call may succeed on another attempt."""


class WorkerStartError(RuntimeError):
    """A worker printed another first line than `READY`, which is the message, or none."""


class Worker:
    def __init__(self, module: str, *arguments: str) -> None:
        command = [sys.executable, "-P", "-m", module, *arguments]
        # A new session keeps Ctrl-C from reaching the worker, which exits when its stdin closes.
        self.process = subprocess.Popen(
            command,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(path or os.curdir for path in sys.path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
        self.stop = weakref.finalize(self, _stop_process, self.process)
        try:
            first_line = self._read_line(_START_TIMEOUT_SECONDS)
        except WorkerError:
            first_line = f"the worker did not start: run `{' '.join(command)}` to see why"
        if first_line != READY:
            self.stop()
            raise WorkerStartError(first_line)

    def call(self, line: str, timeout_seconds: float) -> str:
        with suppress(BrokenPipeError):  # Reading then reports the exit.
            print(line, file=self.process.stdin, flush=True)
        return self._read_line(timeout_seconds)

    def kill(self) -> None:
        """Unlike `stop`, this leaves the pipes open, since another thread may be reading one."""
        _kill_process_group(self.process)

    def _read_line(self, timeout_seconds: float) -> str:
        assert self.process.stdout is not None
        poller = select.poll()
        poller.register(self.process.stdout, select.POLLIN)
        if not poller.poll(1000 * timeout_seconds):
            raise WorkerError(f"it gave no result within {timeout_seconds:g} seconds")
        if not (line := self.process.stdout.readline()):
            raise WorkerError("its process exited")
        return line.strip()


class WorkerPool:
    """Runs up to `worker_count` workers, as `python -m module arguments`. It is thread-safe."""

    def __init__(self, worker_count: int, module: str, *arguments: str) -> None:
        self._command = module, *arguments
        self._slots = threading.Semaphore(worker_count)
        self._workers: weakref.WeakSet[Worker] = weakref.WeakSet()
        self.idle_workers: list[Worker] = []

    def start_worker(self) -> None:
        """Start a worker ahead of the first call. Raises `WorkerStartError`."""
        self.idle_workers.append(self._create_worker())

    def call(self, line: str, timeout_seconds: float) -> str:
        """Return a worker's reply to `line`. Raises `WorkerError`, after killing that worker."""
        with self._slots:
            try:
                worker = self.idle_workers.pop()
            except IndexError:
                worker = self._create_worker()
            try:
                reply = worker.call(line, timeout_seconds)
            except WorkerError:
                worker.stop()
                raise
            self.idle_workers.append(worker)
            return reply

    def close(self) -> None:
        """Kill every worker. A call in progress raises `WorkerError`."""
        for worker in list(self._workers):
            worker.kill()
        self.idle_workers.clear()

    def _create_worker(self) -> Worker:
        self._workers.add(worker := Worker(*self._command))
        return worker


def _kill_process_group(process: subprocess.Popen[str]) -> None:
    if process.returncode is None:  # Once it is reaped, its id may be another process's.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def _stop_process(process: subprocess.Popen[str]) -> None:
    _kill_process_group(process)
    with suppress(BrokenPipeError), process:  # This closes the pipes, and waits.
        pass
