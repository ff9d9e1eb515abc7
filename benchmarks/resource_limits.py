"""Enforces a memory cap and a timeout on the processes that a benchmark has started."""

import time
from collections import Counter
from concurrent.futures import Future, wait
from contextlib import suppress

import psutil

_SAMPLE_INTERVAL_SECONDS = 0.1


class LimitExceeded(Exception):
    """The child processes exceeded the memory cap, or the work exceeded its timeout."""


def get_resident_bytes() -> Counter[str]:
    """Return the resident set size of this process's descendants, by Ray actor class or by executable."""
    sizes: Counter[str] = Counter()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            title, *_ = process.cmdline() or [process.name()]
            name = title.split(".")[0].rpartition(":")[2] if title.startswith("ray::") else process.name()
            sizes[name] += process.memory_info().rss
    return sizes


def wait_within_limits(future: Future, max_megabytes: float, timeout_seconds: float) -> Counter[str]:
    """Wait for `future`, and return the sample of `get_resident_bytes` with the largest total.

    Raises `LimitExceeded` once a sample's total exceeds `max_megabytes`, or after `timeout_seconds`.
    """
    deadline = time.monotonic() + timeout_seconds
    peak_sizes: Counter[str] = Counter()
    while True:
        is_done = bool(wait([future], _SAMPLE_INTERVAL_SECONDS).done)
        peak_sizes = max(peak_sizes, get_resident_bytes(), key=Counter.total)
        if (megabytes := peak_sizes.total() / 1e6) > max_megabytes:
            raise LimitExceeded(
                f"the processes use {megabytes:,.0f} MB, over the cap of {max_megabytes:,g} MB"
            )
        if is_done:
            return peak_sizes
        if time.monotonic() > deadline:
            raise LimitExceeded(f"it did not finish within the timeout of {timeout_seconds:g} s")
