"""An engine divides its busy time among the traces that it decodes."""

import pytest

from benchmarks.simulation.service import rehearse


@pytest.mark.parametrize("method", ["gambit", "majority"])
def test_gpu_seconds_of_concurrent_searches_sum_to_the_engines_busy_time(method):
    questions = [[(2000, 1)], [(8000, 1)]]
    options = {"method": method, "traces": 4}
    rehearsal = rehearse(questions, 4, 4, engines=2, typical_length=4000, default_options=options)
    results = sorted(rehearsal.results, key=lambda result: result.usage.generated_tokens)
    seconds = [result.usage.gpu_seconds for result in results]
    assert sum(seconds) == pytest.approx(rehearsal.counters.busy_seconds)
    assert 0 < 4 * max(seconds[:2]) < min(seconds[2:])
