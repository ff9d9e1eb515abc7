"""Tests the allocation of distiller slots. Each simulated engine has two."""

import asyncio

import pytest

from benchmarks.simulation.cluster import start_cluster
from thoughtbeam.schema.options import Query
from thoughtbeam.search.sizing import Resources

pytestmark = pytest.mark.anyio


def start_esamp_search(cluster, **options):
    return asyncio.create_task(
        cluster.search(Query(**{"question": "Why?", "method": "esamp", "traces": 4, **options}))
    )


def list_free_slot_counts(cluster):
    return [engine.free_distillers for engine in cluster.coordinator.get_status().engines]


def get_used_distillers(decoder):
    return {(sampling.distiller.slot, sampling.distiller.id) for sampling in decoder.samplings}


@pytest.mark.parametrize(("slots", "engine_count"), [(8, 1), (5, 2)])
async def test_search_stays_on_one_engine_if_it_fits(tokenizer_directory, slots, engine_count):
    async with start_cluster(tokenizer_directory, {"slots": slots}, {"slots": slots}) as cluster:
        result = await start_esamp_search(cluster, method="gambit", traces=8, explore=0.25)
        assert list_free_slot_counts(cluster) == [2, 2]
    assert (
        result.forks and result.distillers == len({trace.engine for trace in result.traces}) == engine_count
    )
    assert {sampling.explore for decoder in cluster.decoders for sampling in decoder.samplings} == {0.25}


async def test_search_waits_for_slot_and_cancellation_releases_it(tokenizer_directory):
    async with start_cluster(tokenizer_directory, {"length": 1500}) as cluster:
        first, second = start_esamp_search(cluster), start_esamp_search(cluster)
        await cluster.wait_until(lambda: len(cluster.decoders[0].sequences) == 8)
        third = start_esamp_search(cluster, max_tokens=5)
        await start_esamp_search(cluster, method="majority", max_tokens=20)
        assert list_free_slot_counts(cluster) == [0] and not third.done()
        first.cancel()
        await third
        second.cancel()
        await cluster.wait_until_idle()
        assert list_free_slot_counts(cluster) == [2]
    assert sorted(
        slot for slot, distiller_id in get_used_distillers(cluster.decoders[0]) if distiller_id
    ) in ([0, 0, 1], [0, 1, 1])


async def test_large_search_acquires_all_slots_atomically(tokenizer_directory):
    async with start_cluster(tokenizer_directory, {"slots": 20, "length": 1500}, {"slots": 5}) as cluster:
        small_searches = [start_esamp_search(cluster, traces=6), start_esamp_search(cluster, traces=6)]
        await cluster.wait_until(lambda: list_free_slot_counts(cluster) == [0, 2])
        # With ample capacity the search is admitted, so it can only be waiting for distiller slots.
        cluster.coordinator.admission._compute_capacity = lambda: Resources(1000, 10**9)
        large_search = start_esamp_search(cluster, traces=22, max_tokens=5)
        await asyncio.sleep(0.2)
        assert list_free_slot_counts(cluster) == [0, 2] and not large_search.done()
        assert cluster.coordinator.get_status().searches == 3
        for search in small_searches:
            search.cancel()
        assert (await large_search).distillers == 2


async def test_searches_with_same_distiller_name_share_one_slot(tokenizer_directory):
    async with start_cluster(tokenizer_directory, {}, {}) as cluster:
        await asyncio.gather(
            *(start_esamp_search(cluster, question=f"Why {index}?", distiller="batch") for index in range(5))
        )
        assert list_free_slot_counts(cluster) == [2, 2]
    assert sorted(len(get_used_distillers(decoder)) for decoder in cluster.decoders) == [0, 1]


async def test_search_acquires_new_distiller_after_engine_loss(tokenizer_directory):
    async with start_cluster(tokenizer_directory, {"seconds": 0.003}, {}) as cluster:
        search = start_esamp_search(cluster)
        await cluster.wait_until(lambda: cluster.decoders[0].generated)
        cluster.decoders[0].failure = RuntimeError("a simulated crash")
        result = await search
        assert (result.distillers, result.stop_reason, list_free_slot_counts(cluster)) == (
            2,
            "all_completed",
            [2],
        )
