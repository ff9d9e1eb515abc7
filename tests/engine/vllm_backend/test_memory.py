"""Tests searches on a real engine whose KV cache is too small for them."""

import pytest

from benchmarks.invariants import check_result
from benchmarks.simulation.cluster import start_cluster
from tests.support.engine_commands import make_prompt, make_start_command, run_until_idle
from thoughtbeam.protos import engine_pb2 as pb
from thoughtbeam.schema.options import Query

SMALL_KV_CACHE = {"num_gpu_blocks_override": 49, "max_model_len": 512}


def make_query(method):
    return Query(
        question="Why?", method=method, traces=20, max_tokens=200, temperature=1, top_k=0, seed=3, detail=True
    )


@pytest.mark.anyio
@pytest.mark.parametrize("async_scheduling", [False, True])
async def test_memory_pressure_evicts_gambit_traces_and_recomputes_majority_traces(
    load_tiny_engine, tiny_model, tiny_scorer, run_reference, tolerance, async_scheduling
):
    async with start_cluster(
        tiny_model,
        {"load": lambda: load_tiny_engine(tiny_scorer, async_scheduling=async_scheduling, **SMALL_KV_CACHE)},
    ) as service:
        preempted = []
        scheduler = service.decoders[0].core.scheduler
        preempt = scheduler._preempt_request
        scheduler._preempt_request = lambda *args, **kwargs: (
            preempted.append(args),
            preempt(*args, **kwargs),
        )
        gambit = await service.search(make_query("gambit"))
        majority = await service.search(make_query("majority"))
        await service.wait_until_idle()
        prompt_tokens = service.coordinator._tokenizer.prompt_encoder.encode(make_query("majority"), 512)

    check_result(gambit)
    assert gambit.evictions and gambit.forks and not any(trace.pauses for trace in gambit.traces)
    assert not preempted

    check_result(majority)
    assert {trace.status for trace in majority.traces} <= {"completed", "truncated"}
    paused = [trace for trace in majority.traces if trace.pauses]
    assert paused
    for trace in paused:
        logprobs = run_reference(prompt_tokens + trace.token_ids)[1][len(prompt_tokens) - 1 :]
        expected = [float(logprobs[index, token]) for index, token in enumerate(trace.token_ids)]
        assert trace.logprobs == pytest.approx(expected, abs=tolerance)


def test_one_trace_can_fill_context_length_derived_from_kv_cache(load_tiny_engine):
    engine = load_tiny_engine(kv_cache_memory_bytes=1 << 19)
    engine.decoder.stop_token_ids = []
    assert engine.info.context_length < 1024
    updates = run_until_idle(
        engine,
        *(
            make_start_command(key, make_prompt(100, key), engine.info.context_length - 100)
            for key in range(2)
        ),
    )
    assert [update.end for update in updates.values()] == [pb.END_TRUNCATED] * 2
