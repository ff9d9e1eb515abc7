"""Tests synchronous rounds, against simulated engines over the real protocol."""

import time

import pytest

from benchmarks.simulation.cluster import make_query, start_cluster
from benchmarks.simulation.paged_decoder import BLOCK_SIZE
from tests.support.checks import check_result, get_forks_on_parent_engine
from thoughtbeam.policies import METHODS, Gambit
from thoughtbeam.policies.events import Prune, RoundClosed

pytestmark = pytest.mark.anyio


@pytest.fixture
def events(monkeypatch):
    """Return the list of all events that Gambit receives."""
    received_events = []

    class RecordingGambit(Gambit):
        def handle(self, event):
            received_events.append(event)
            return super().handle(event)

    monkeypatch.setitem(METHODS, "gambit", RecordingGambit)
    return received_events


async def test_round_ranks_across_engines_and_forks_on_parent_engine(tokenizer_directory):
    async with start_cluster(tokenizer_directory, {}, {}) as cluster:
        result = await cluster.search(make_query(traces=16))
        await cluster.wait_until_idle()
    check_result(result)
    assert result.answer == "1" and result.prunes and result.stop_reason == "all_completed"
    assert result.text.endswith("\\boxed{1}")
    assert {result.traces[trace].engine for trace in result.decisions[0].ranked} == {"engine0", "engine1"}
    assert len(get_forks_on_parent_engine(result)) > result.forks / 2
    assert all(fork.fork_at - fork.cached_tokens <= BLOCK_SIZE for fork in get_forks_on_parent_engine(result))


async def test_round_ranks_one_cut_and_fast_engine_runs_at_most_one_round_ahead(tokenizer_directory, events):
    async with start_cluster(tokenizer_directory, {"seconds": 0}, {"seconds": 0.004}) as cluster:
        result = await cluster.search(make_query(traces=8, interval=20, swap=2, detail=True))
    rounds = [event for event in events if isinstance(event, RoundClosed)]
    fork_rounds = {child: decision.round for decision in result.decisions for child in decision.forked}
    for round_number, closed in enumerate(rounds, 1):
        for standing in closed.cut:
            assert standing.tokens == 20 * (round_number - fork_rounds.get(standing.trace, 0))
    run_ahead_tokens = [
        result.traces[trace].tokens - 20 * (decision.round - fork_rounds.get(trace, 0))
        for decision in result.decisions
        for trace in decision.pruned
    ]
    assert min(run_ahead_tokens) >= 0 and max(run_ahead_tokens) == 20

    # A score in a cut excludes the thoughts that the trace finished after the round end.
    for standing in rounds[2].cut:
        scores, token_count = [], 0
        for thought in result.traces[standing.trace].thoughts:
            token_count += len(cluster.tokenizer.encode(thought.text))
            scores += [thought.score] * (token_count < standing.tokens)
        assert standing.score == pytest.approx(sum(scores) / len(scores))


async def test_trace_that_completes_before_prune_arrives_votes(tokenizer_directory, monkeypatch):
    class SlowPruningGambit(Gambit):
        def on_round(self, event):
            time.sleep(0.5)  # The engine finishes meanwhile.
            return [Prune(standing.trace) for standing in event.cut]

    monkeypatch.setitem(METHODS, "gambit", SlowPruningGambit)
    async with start_cluster(tokenizer_directory, {"length": 300}) as cluster:
        result = await cluster.search(make_query(traces=6, interval=200))
    pruned_traces = [result.traces[trace] for trace in result.decisions[0].pruned]
    assert "completed" in {trace.status for trace in pruned_traces}
    assert sum(vote.count for vote in result.votes) == sum(
        trace.status == "completed" for trace in result.traces
    )


async def test_queued_traces_do_not_stall_rounds(tokenizer_directory, events):
    async with start_cluster(tokenizer_directory, {"slots": 3}) as cluster:
        result = await cluster.search(make_query(traces=8))
    check_result(result)
    assert sorted(standing.tokens for standing in events[0].cut) == [0] * 5 + [16] * 3
    assert result.answer is not None
