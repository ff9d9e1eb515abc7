"""Tests admission: the queue, the bypass for small searches, and the target engine count."""

import asyncio

import pytest

from benchmarks.simulation.cluster import make_query, start_cluster
from tests.support.checks import check_result
from thoughtbeam.errors import Overloaded

pytestmark = pytest.mark.anyio

SLOW_ENGINE = {"slots": 16, "length": 3000, "seconds": 0.002}


async def test_full_queue_rejects_and_recovers(tokenizer_directory):
    async with start_cluster(tokenizer_directory, SLOW_ENGINE, max_queue=2) as cluster:
        accepted = [cluster.start_search(traces=16) for _ in range(3)]
        await cluster.wait_until(lambda: cluster.coordinator.get_status().queued_searches == 2)
        with pytest.raises(Overloaded, match="holds 2 searches") as caught:
            await anext(cluster.coordinator.stream(make_query(traces=16)))
        assert caught.value.retry_after >= 1
        for search in accepted:
            search.cancel()
        await cluster.wait_until_idle()
        assert (await cluster.search(make_query(max_tokens=5))).usage.generated_tokens


async def test_queue_is_bounded_without_engines(tokenizer_directory):
    async with start_cluster(tokenizer_directory, max_queue=1) as cluster:
        first = cluster.start_search()
        await cluster.wait_until(lambda: cluster.coordinator.get_status().queued_searches)
        with pytest.raises(Overloaded):
            await cluster.search(make_query())
        await cluster.add()
        assert (await first).answer


@pytest.mark.parametrize("method", ["majority", "gambit"])
async def test_small_search_bypasses_large_searches(tokenizer_directory, method):
    async with start_cluster(tokenizer_directory, SLOW_ENGINE, max_queue=2) as cluster:
        large = [cluster.start_search(method=method, traces=40) for _ in range(3)]
        await cluster.wait_until(
            lambda: cluster.coordinator.get_status().queued_searches == 2 and cluster.decoders[0].generated
        )
        small = await cluster.search(make_query(method="majority", traces=2, max_tokens=20))
        assert small.usage.generated_tokens == 40 and not any(search.done() for search in large)
        assert cluster.decoders[0].generated < 5000
        for search in large:
            search.cancel()
        await cluster.wait_until_idle()


async def test_small_searches_do_not_starve_a_large_one(tokenizer_directory):
    async def send_requests_forever():
        while True:
            await cluster.search(make_query(method="single", max_tokens=30))

    async with start_cluster(tokenizer_directory, SLOW_ENGINE) as cluster:
        callers = [asyncio.create_task(send_requests_forever()) for _ in range(24)]
        await cluster.wait_until(lambda: cluster.coordinator.get_status().queued_searches)
        async with asyncio.timeout(20):
            assert (
                await cluster.search(make_query(method="majority", traces=16, max_tokens=9))
            ).usage.generated_tokens == 144
        for caller in callers:
            caller.cancel()


async def test_target_engine_count_follows_kv_demand(tokenizer_directory):
    async with start_cluster(
        tokenizer_directory, {**SLOW_ENGINE, "slots": 64, "kv_tokens": 10_000}
    ) as cluster:
        searches = [cluster.start_search(method="majority", traces=4) for _ in range(3)]
        await cluster.wait_until(lambda: cluster.coordinator.get_status().queued_searches == 2)
        assert cluster.coordinator.admission.compute_target_engine_count() == 3  # 12 traces of 2,048 tokens
        for search in searches:
            search.cancel()
        await cluster.wait_until(lambda: cluster.coordinator.admission.compute_target_engine_count() == 0)


async def test_concurrent_searches_share_engines_and_queue(tokenizer_directory):
    async with start_cluster(tokenizer_directory, {"kv_tokens": 2000}, {"kv_tokens": 2000}) as cluster:
        queries = [
            make_query(question=f"Why {index}?", traces=6, method=("gambit", "majority")[index % 2])
            for index in range(12)
        ]
        searches = asyncio.gather(*map(cluster.search, queries))
        await cluster.wait_until(
            lambda: (status := cluster.coordinator.get_status()).searches > 1 and status.queued_searches
        )
        results = await searches
        await cluster.wait_until_idle()
    for result in results:
        check_result(result)
        assert result.answer is not None
        assert result.method == "gambit" or all(trace.status == "completed" for trace in result.traces)
    assert sum(result.usage.generated_tokens for result in results) == sum(
        decoder.generated for decoder in cluster.decoders
    )
