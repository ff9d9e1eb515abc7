import subprocess
import sys
from concurrent.futures import Future

import pytest

from benchmarks.resource_limits import LimitExceeded, get_resident_bytes, wait_within_limits


@pytest.fixture
def initial_megabytes():
    """Return the memory of this process's descendants, and then start one that holds 200 MB."""
    megabytes = get_resident_bytes().total() / 1e6
    program = "import sys; data = b'x' * 200_000_000; print(flush=True); sys.stdin.read()"
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        yield megabytes


def test_memory_over_cap_raises_before_work_finishes(initial_megabytes):
    with pytest.raises(LimitExceeded, match="over the cap"):
        wait_within_limits(Future(), initial_megabytes + 100, timeout_seconds=30)


def test_work_within_limits_returns_peak_memory(initial_megabytes):
    future = Future()
    future.set_result(None)
    peak_sizes = wait_within_limits(future, initial_megabytes + 1000, timeout_seconds=30)
    assert peak_sizes.total() / 1e6 > initial_megabytes + 100


def test_unfinished_work_raises_at_timeout():
    with pytest.raises(LimitExceeded, match=r"timeout of 0\.2 s"):
        wait_within_limits(Future(), float("inf"), timeout_seconds=0.2)
