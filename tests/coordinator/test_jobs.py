"""Tests retries that share a search through an idempotency key."""

import asyncio

import pytest

from benchmarks.simulation.cluster import make_query, start_cluster
from thoughtbeam.errors import InvalidInput

pytestmark = pytest.mark.anyio

SLOW_ENGINE = {"slots": 16, "length": 3000, "seconds": 0.002}


async def test_retry_with_same_idempotency_key_attaches_to_search(tokenizer_directory):
    async with start_cluster(tokenizer_directory, {"seconds": 0.002}) as cluster:
        first = cluster.start_search(idempotency_key="k", seed=None)
        await cluster.wait_until(lambda: cluster.decoders[0].generated)
        first.cancel()
        with pytest.raises(InvalidInput, match="a different request"):
            await cluster.search(make_query(idempotency_key="k", question="How?"))
        results = await asyncio.gather(
            *(cluster.start_search(idempotency_key="k", seed=None) for _ in range(2))
        )
        retried = await cluster.search(make_query(idempotency_key="k", seed=None))
    assert results == [retried, retried] and retried.usage.generated_tokens == cluster.decoders[0].generated


async def test_idempotency_key_keeps_search_for_grace_period_and_never_keeps_error(
    tokenizer_directory, monkeypatch
):
    monkeypatch.setattr("thoughtbeam.coordinator.jobs.GRACE_SECONDS", 0.2)
    async with start_cluster(tokenizer_directory, SLOW_ENGINE) as cluster:
        with pytest.raises(InvalidInput, match="too long"):
            await cluster.search(make_query(idempotency_key="k", question="a" * 5000))
        search = cluster.start_search(idempotency_key="k")
        await cluster.wait_until(lambda: cluster.decoders[0].generated)
        search.cancel()
        await cluster.wait_until_idle()
        assert cluster.decoders[0].generated < 8000
