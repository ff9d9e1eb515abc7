"""Tests that `budget` covers all generated tokens, including those that a lost process never reported."""

import asyncio

import pytest

from benchmarks.invariants import check_result
from benchmarks.simulation.cluster import make_query, start_cluster
from thoughtbeam import Unavailable

pytestmark = pytest.mark.anyio

BUDGET = 2000


class MemoryStore(dict):
    async def get(self, key):
        return super().get(key)

    async def put(self, key, value):
        await asyncio.sleep(0.002)
        self[key] = value

    async def delete(self, key):
        self.pop(key, None)


async def run_attempt(directory, store, query, request_id, lost_after_token_count=None):
    """Run `query` on a new coordinator. Return its result, if any, and its engine's token count."""
    async with start_cluster(directory, {"length": 60, "seconds": 0}) as cluster:
        cluster.coordinator._jobs._spending_store = store
        (decoder,) = cluster.decoders
        search = asyncio.create_task(cluster.coordinator.solve(query, request_id))
        if lost_after_token_count is None:
            return await search, decoder.generated
        await cluster.wait_until(lambda: decoder.generated >= lost_after_token_count)
        search.cancel()
    return None, decoder.generated


@pytest.mark.parametrize("method", ["auto", "gambit", "majority", "deepconf", "adaptive-consistency"])
async def test_budget_is_nearly_spent_and_never_exceeded(tokenizer_directory, method):
    async with start_cluster(tokenizer_directory, {"seconds": 0}, {"slots": 3}) as cluster:
        for budget in (1, 100, 400):
            initial_token_count = sum(decoder.generated for decoder in cluster.decoders)
            result = await cluster.search(make_query(method=method, traces=8, budget=budget))
            check_result(result)
            assert result.stop_reason == "budget"
            assert (
                result.usage.generated_tokens
                == sum(decoder.generated for decoder in cluster.decoders) - initial_token_count
                <= budget
            )
        assert result.usage.generated_tokens > 200
        await cluster.wait_until_idle()


async def test_tight_budget_returns_partial_vote_and_ample_budget_changes_nothing(tokenizer_directory):
    async with start_cluster(tokenizer_directory, {}) as cluster:
        unlimited = await cluster.start_search(method="majority")
        ample = await cluster.start_search(method="majority", budget=10**6)
        tight = await cluster.start_search(
            method="majority", budget=unlimited.usage.generated_tokens - 10, traces=8
        )
        resized = await cluster.start_search(method="majority", budget=900)
    assert (ample.votes, ample.usage.generated_tokens) == (unlimited.votes, unlimited.usage.generated_tokens)
    assert tight.stop_reason == "budget" and 0 < sum(vote.count for vote in tight.votes) < 8
    assert (resized.settings.traces, resized.stop_reason) == (2, "all_completed")


@pytest.mark.parametrize("idempotency_key", [None, "key"])
async def test_attempts_share_one_budget_and_last_attempt_answers(tokenizer_directory, idempotency_key):
    store, token_counts = MemoryStore(), []
    options = {"method": "adaptive-consistency", "consensus": 1, "traces": 1000, "budget": BUDGET}
    query = make_query(**options, idempotency_key=idempotency_key)
    for index, lost_after_token_count in enumerate([200, 500, None]):
        # With an idempotency key, each attempt can come through a different gateway.
        request_id = str(index if idempotency_key else 0)
        result, token_count = await run_attempt(
            tokenizer_directory, store, query, request_id, lost_after_token_count
        )
        token_counts.append(token_count)
        assert sum(token_counts) <= sum(store.values())
    assert 0.8 * BUDGET < sum(token_counts) <= BUDGET
    assert result.answer and (result.stop_reason, result.settings.budget) == ("budget", BUDGET)


async def test_retry_without_remaining_budget_fails(tokenizer_directory):
    with pytest.raises(Unavailable, match="spent its budget of 2,000"):
        await run_attempt(
            tokenizer_directory, MemoryStore(request=BUDGET), make_query(budget=BUDGET), "request"
        )


async def test_ledger_is_deleted_after_grace_period(tokenizer_directory, monkeypatch):
    monkeypatch.setattr("thoughtbeam.coordinator.jobs.GRACE_SECONDS", 0.01)
    store = MemoryStore()
    for idempotency_key in (None, "key"):
        await run_attempt(
            tokenizer_directory, store, make_query(budget=50, idempotency_key=idempotency_key), "request"
        )
    await asyncio.sleep(0.05)
    assert store == {}


async def test_unreported_tokens_of_lost_engine_count_as_spent(tokenizer_directory):
    async with start_cluster(tokenizer_directory, {"length": 3000}) as cluster:
        search = cluster.start_search(method="majority", traces=4, budget=BUDGET)
        await cluster.wait_until(lambda: cluster.decoders[0].generated > 600)
        cluster.decoders[0].failure = RuntimeError()
        await cluster.add(length=3000)
        assert not (await search).usage.complete
        assert sum(decoder.generated for decoder in cluster.decoders) <= BUDGET
