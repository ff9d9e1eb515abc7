"""Evaluates formulas in worker processes, with a timeout."""

from functools import lru_cache

from thoughtbeam.workers import WorkerPool

TIMEOUT_SECONDS = 2.0
WORKER_COUNT = 4  # With several workers, a formula that times out delays no other.

_pool = WorkerPool(WORKER_COUNT, "thoughtbeam.answers.sympy_worker")


@lru_cache(maxsize=65_536)
def canonicalize_formula(formula: str) -> str | None:
    """Return the canonical form of one line of LaTeX, or None if the parser rejects it.

    Raises `WorkerError` on a timeout, so that the cache holds only real results.
    """
    return _pool.call(formula, TIMEOUT_SECONDS) or None
