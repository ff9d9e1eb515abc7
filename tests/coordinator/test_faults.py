"""Tests engines that stall, crash or drain, and coordinators that overlap."""

import asyncio
import socket

import pytest

from benchmarks.simulation.cluster import make_query, start_cluster
from tests.support.checks import check_result
from thoughtbeam.errors import InvalidInput, ThoughtbeamError, Unavailable
from thoughtbeam.protos import engine_pb2 as pb

pytestmark = pytest.mark.anyio


async def test_stalled_engine_loses_its_traces_and_fails_health_check(tokenizer_directory):
    async with start_cluster(tokenizer_directory, {}) as cluster:
        await cluster.add(stall_seconds=0.5, seconds=0.002)
        await asyncio.sleep(0.7)  # Idle time beyond stall_seconds is not a stall.
        search = cluster.start_search(method="majority")
        await cluster.wait_until(lambda: cluster.decoders[1].generated)
        cluster.decoders[1].seconds = 3
        result = await search
        with pytest.raises(TimeoutError, match="a step has taken over"):
            cluster.servers[1].check_health()
    assert {(trace.engine, trace.status) for trace in result.traces} == {("engine0", "completed")}


async def test_search_fails_after_crashing_five_engines(tokenizer_directory):
    async with start_cluster(tokenizer_directory, *[{}] * 6) as cluster:
        for decoder in cluster.decoders:
            decoder.step = lambda decoder=decoder: 1 / 0 if decoder.sequences else None
        with pytest.raises(ThoughtbeamError, match="5 engines in a row"):
            await cluster.search(make_query(method="single"))
        assert len(cluster.coordinator.get_status().engines) == 1


async def test_draining_engine_finishes_its_traces_and_accepts_no_more(tokenizer_directory):
    async with start_cluster(tokenizer_directory, {"seconds": 0.002}, {"seconds": 0.002}) as cluster:
        earlier_search = cluster.start_search(method="majority")
        await cluster.wait_until(lambda: cluster.decoders[0].generated)
        draining = asyncio.create_task(cluster.servers[0].drain())
        await cluster.wait_until(lambda: cluster.coordinator.get_status().engines[0].draining)
        later_search = cluster.start_search()
        await draining
        await cluster.servers[0].stop()
        earlier, later = await earlier_search, await later_search
    assert earlier.usage.complete and {trace.engine for trace in earlier.traces} == {"engine0", "engine1"}
    assert {trace.engine for trace in later.traces} == {"engine1"}


async def test_queued_search_waits_for_replacement_of_last_draining_engine(tokenizer_directory):
    async with start_cluster(tokenizer_directory, {"seconds": 0.001}) as cluster:
        running = cluster.start_search()
        await cluster.wait_until(lambda: cluster.decoders[0].generated)
        draining = asyncio.create_task(cluster.servers[0].drain())
        await cluster.wait_until(lambda: cluster.coordinator.get_status().engines[0].draining)
        queued = cluster.start_search()
        await draining
        await cluster.servers[0].stop()
        assert running.result().forks and running.result().usage.complete and not queued.done()
        await cluster.add()
        assert (await queued).answer


async def test_two_coordinators_share_an_engine(tokenizer_directory):
    async with (
        start_cluster(tokenizer_directory, {"seconds": 0.002}) as old_cluster,
        start_cluster(tokenizer_directory) as new_cluster,
    ):
        (decoder,) = old_cluster.decoders
        first = old_cluster.start_search(method="majority")
        await old_cluster.wait_until(lambda: decoder.generated)
        new_cluster.coordinator.engine_pool.register_engine(old_cluster.servers[0].info)
        second = new_cluster.start_search(method="majority", max_tokens=3000, seed=2, traces=30)
        cancelled_search = old_cluster.start_search(seed=3)
        first = await first
        cancelled_search.cancel()
        await old_cluster.coordinator.engine_pool.close()
        second = await second
        await new_cluster.wait_until_idle()
    for result in (first, second):
        check_result(result)
        assert result.usage.complete and result.stop_reason == "all_completed"


async def test_model_without_prefix_cache_rejects_only_forking_methods(tokenizer_directory):
    async with start_cluster(tokenizer_directory, {}) as cluster:
        cluster.servers[0].info.recomputes_forks = True
        with pytest.raises(InvalidInput, match="gambit forks, and vLLM cannot reuse"):
            await cluster.search(make_query())
        assert (await cluster.search(make_query(method="auto"))).answer


async def test_unreachable_engine_is_not_ready_and_gets_no_traces(tokenizer_directory):
    async with start_cluster(tokenizer_directory, {}) as cluster:
        # This listener accepts connections and never responds.
        with socket.create_server(("127.0.0.1", 0)) as listener:
            unreachable = pb.EngineInfo()
            unreachable.CopyFrom(cluster.servers[0].info)
            unreachable.id, unreachable.address = "unreachable", f"127.0.0.1:{listener.getsockname()[1]}"
            cluster.coordinator.engine_pool.register_engine(unreachable)
            assert [engine.id for engine in cluster.coordinator.get_status().engines] == ["engine0"]
            result = await cluster.search(make_query(method="majority"))
    assert result.usage.complete and {trace.engine for trace in result.traces} == {"engine0"}


async def test_overlapping_coordinators_do_not_overcommit_kv_memory(tokenizer_directory):
    async with (
        start_cluster(tokenizer_directory, {"kv_tokens": 2200}) as old_cluster,
        start_cluster(tokenizer_directory) as new_cluster,
    ):
        await new_cluster.register(old_cluster.servers[0].info)
        results = await asyncio.gather(
            *(
                cluster.start_search(method="majority", traces=8, seed=seed)
                for seed, cluster in enumerate((old_cluster, new_cluster))
            )
        )
    for result in results:
        assert result.stop_reason == "all_completed" and not any(trace.pauses for trace in result.traces)


async def test_overlapping_coordinators_never_share_a_distiller_slot(tokenizer_directory):
    async with (
        start_cluster(tokenizer_directory, {"seconds": 0.002}) as old_cluster,
        start_cluster(tokenizer_directory) as new_cluster,
    ):
        await new_cluster.register(old_cluster.servers[0].info)
        (decoder,) = old_cluster.decoders
        searches = asyncio.gather(
            *(
                cluster.start_search(method="esamp", traces=2)
                for cluster in (old_cluster, new_cluster, old_cluster, new_cluster)
            )
        )
        max_distiller_count = 0
        while not searches.done():
            distillers = [sequence.sampling.distiller for sequence in list(decoder.sequences.values())]
            ids = {distiller.id for distiller in distillers}
            assert len({distiller.slot for distiller in distillers}) == len(ids)
            max_distiller_count = max(max_distiller_count, len(ids))
            await asyncio.sleep(0.005)
    assert max_distiller_count == 2 and all(result.answer for result in searches.result())


@pytest.mark.parametrize("survivor_count", [0, 1])
async def test_traces_of_lost_engine_resume_on_another(tokenizer_directory, survivor_count):
    async with start_cluster(tokenizer_directory, {}) as cluster:
        baseline = await cluster.search(make_query(method="majority", detail=True))
    async with start_cluster(tokenizer_directory, *[{"seconds": 0.005}] * (1 + survivor_count)) as cluster:
        searches = asyncio.gather(
            *(cluster.search(make_query(method=name, detail=True)) for name in ("majority", "gambit"))
        )
        await cluster.wait_until(lambda: cluster.decoders[0].generated > 600)
        cluster.decoders[0].failure = RuntimeError("a simulated crash")
        await cluster.wait_until(lambda: len(cluster.coordinator.get_status().engines) == survivor_count)
        if not survivor_count:
            await cluster.add()
        majority, gambit = await searches
        with pytest.raises(RuntimeError, match="a simulated crash"):
            cluster.servers[0].check_health()
    assert [trace.token_ids for trace in majority.traces] == [trace.token_ids for trace in baseline.traces]
    assert [trace.score for trace in majority.traces] == [trace.score for trace in baseline.traces]
    assert not majority.usage.complete and not gambit.usage.complete and gambit.answer is not None
    check_result(gambit)


async def test_engine_frees_traces_of_lost_coordinator(tokenizer_directory, monkeypatch):
    monkeypatch.setattr("thoughtbeam.coordinator.engine_pool.ENGINE_WAIT_SECONDS", 0.1)
    async with start_cluster(tokenizer_directory, {"length": 2000}) as cluster:
        search = cluster.start_search(method="majority")
        await cluster.wait_until(lambda: cluster.decoders[0].generated)
        await cluster.coordinator.engine_pool.close()
        await cluster.wait_until(lambda: not cluster.decoders[0].sequences)
        assert cluster.decoders[0].generated < 8000
        with pytest.raises(Unavailable, match="no engine"):
            await search
