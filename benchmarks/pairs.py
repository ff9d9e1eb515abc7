"""Compares interleaved timings, so that drift in the machine's speed affects all of them equally."""

import time
from collections.abc import Callable
from statistics import median


def time_call(function: Callable[[], object]) -> float:
    """Call `function`, and return its wall-clock seconds."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def run_interleaved(timers: dict[str, Callable[[], float]], repeat_count: int) -> dict[str, list[float]]:
    """Call each timer `repeat_count` times in alternating order, and collect the seconds it returns."""
    seconds: dict[str, list[float]] = {name: [] for name in timers}
    for repeat in range(repeat_count):
        for name in list(timers)[:: -1 if repeat % 2 else 1]:
            seconds[name].append(timers[name]())
    return seconds


def format_speedup(seconds_taken: list[float], baseline: list[float]) -> str:
    """Format the median and the range of the paired speedups over `baseline`."""
    ratios = [
        baseline_seconds / seconds for seconds, baseline_seconds in zip(seconds_taken, baseline, strict=True)
    ]
    return f"{median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
