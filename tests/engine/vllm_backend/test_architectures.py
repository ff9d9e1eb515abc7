"""Tests sliding-window, recurrent, mixture-of-experts and image-wrapped models against transformers."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks.invariants import check_result
from benchmarks.simulation.cluster import start_cluster
from tests.support import tiny
from tests.support.engine_commands import make_prompt, make_start_command, run_until_idle
from tests.support.flash import run_reference_flash
from thoughtbeam.engine.protocol import unpack_tokens
from thoughtbeam.kernels.gpu.attention import FlashAttention, GpuAttention
from thoughtbeam.models.families import Evidence, find_family
from thoughtbeam.models.files import ModelFiles
from thoughtbeam.protos import engine_pb2 as pb
from thoughtbeam.schema.options import Query
from thoughtbeam.search.sizing import KvCost
from thoughtbeam.settings import Settings

FAST_ARCHITECTURES = "gemma3_text", "lfm2"

needs_float32 = pytest.mark.skipif(
    torch.cuda.is_available(), reason="half precision may break ties otherwise"
)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=() if name in FAST_ARCHITECTURES else pytest.mark.slow)
        for name in tiny.ARCHITECTURES
    ],
)
def model(request, tmp_path_factory, load_tiny_engine, tiny_scorer, device):
    dtype = "bfloat16" if device.type == "cuda" else "float32"  # vLLM refuses Gemma in float16.
    directory = tmp_path_factory.mktemp(request.param)
    tiny.save_architecture(directory, request.param)

    def load_engine(**vllm):
        engine = load_tiny_engine(
            tiny_scorer,
            directory,
            recreates_groups=True,
            **{"async_scheduling": True, "dtype": dtype, **vllm},
        )
        engine.decoder.stop_token_ids = []
        engine.decoder.draft_controller.forced_length = 1
        return engine

    return SimpleNamespace(
        directory=directory, load_engine=load_engine, run_reference=tiny.load_reference(directory)
    )


@pytest.fixture(scope="module")
def tolerance(device):
    return 0.5 if device.type == "cuda" else 1e-3


@pytest.fixture(scope="module")
def engine(model):
    return model.load_engine()


@pytest.fixture(scope="module")
def small_engine(model, engine):
    """An engine that holds about eight traces of 100 tokens, and fails if vLLM preempts one."""
    blocks_per_token = engine.decoder.core.scheduler.kv_cache_config.num_blocks / engine.info.kv_tokens
    kv_tokens = 8 * KvCost.from_info(engine.info).count_kv_tokens(100)
    small_engine = model.load_engine(
        num_gpu_blocks_override=int(kv_tokens * blocks_per_token), max_model_len=-1
    )
    small_engine.decoder.core.scheduler._preempt_request = lambda *_, **__: 1 / 0
    return small_engine


def make_query(method, **options):
    return Query(question="Why?", method=method, temperature=1, top_k=0, seed=3, detail=True, **options)


def assert_logprobs_match(model, prompt, tokens, logprobs, tolerance):
    expected = model.run_reference([*prompt, *tokens])[1][len(prompt) - 1 : -1][
        range(len(tokens)), list(tokens)
    ]
    assert list(logprobs) == pytest.approx(expected.tolist(), abs=tolerance)


async def run_search(model, engine, query, monkeypatch):
    """Return the result, the prompt, and the `Start` of each trace by its seed."""
    starts, apply_commands = {}, engine.apply_commands

    def record_starts(commands):
        starts.update({command.start.sampling.seed: command.start for command in commands})
        apply_commands(commands)

    with monkeypatch.context() as patch:
        patch.setattr(engine, "apply_commands", record_starts)
        async with start_cluster(model.directory, {"load": lambda: engine}) as service:
            result = await service.search(query)
            await service.wait_until_idle()  # All KV blocks are free again.
            assert not service.coordinator.get_status().engines[0].fork_warning
    check_result(result)
    return result, list(unpack_tokens(starts[result.traces[0].seed].tokens)), starts


@needs_float32
def test_greedy_tokens_and_boundary_states_match_transformers(model, engine, tolerance):
    assert (engine.info.attention, engine.info.speculation) == ("shared-prefix", "siblings")
    assert not any("vis" in name for name, _ in engine.decoder.runner.model.named_parameters())
    prompts = [make_prompt(150)[:length] for length in (150, 100, 3)]
    sampling = {"features": pb.FEATURES_BOUNDARIES}
    updates = run_until_idle(
        engine,
        *(
            make_start_command(key, prompt, 40, temperature=0, stride=6, sampling=sampling)
            for key, prompt in enumerate(prompts)
        ),
    )
    for key, prompt in enumerate(prompts):
        update = updates[key]
        hidden, logprobs = model.run_reference([*prompt, *update.tokens])
        assert list(update.tokens) == logprobs[len(prompt) - 1 : -1].argmax(1).tolist()
        assert_logprobs_match(model, prompt, update.tokens, update.logprobs, tolerance)
        states = np.stack([np.frombuffer(states.hidden[0], np.float16) for states in update.features])
        assert len(states) >= 6
        np.testing.assert_allclose(states, hidden[np.array(update.boundaries) - 1], atol=tolerance, rtol=1e-3)


def test_doctor_predicts_the_cache_from_the_configuration(model, engine, device):
    from thoughtbeam.engine.vllm_backend.inspection import summarize_model

    config = engine.decoder.core.vllm_config
    settings = Settings(vllm={"dtype": config.model_config.dtype, "block_size": 16})
    summary = summarize_model(settings, ModelFiles("tiny", model.directory, None), device.type)
    assert KvCost.from_info(
        pb.EngineInfo(cache_shape=summary.cache_shape, block_size=summary.attention_shape.block_size)
    ) == KvCost.from_info(engine.info)
    kv_tokens = config.cache_config.kv_cache_memory_bytes / summary.kv_bytes_per_token
    assert engine.info.kv_tokens == pytest.approx(kv_tokens, rel=0.01)
    assert find_family(summary.model_type).evidence == Evidence.TINY_MODEL
    layers = config.compilation_config.static_forward_context.values()
    assert summary.attention_shape.has_sinks == any(getattr(layer, "has_sink", False) for layer in layers)


def test_esamp_reads_first_layer_and_lm_head(model, engine, monkeypatch, tolerance):
    runner, prompt, first_layer_states = engine.decoder.runner, make_prompt(20), []
    compute_residuals = runner.exploration.distillers.compute_residuals
    monkeypatch.setattr(
        runner.exploration.distillers,
        "compute_residuals",
        lambda states, *arguments: (
            first_layer_states.append(states[0]),
            compute_residuals(states, *arguments),
        )[1],
    )
    sampling = {"explore": 1, "distiller": pb.Distiller(id=1)}
    plain, explored = (
        run_until_idle(engine, make_start_command(0, prompt, 8, sampling=params))[0]
        for params in ({}, sampling)
    )
    assert plain.tokens != explored.tokens
    reference = model.run_reference.model
    expected = reference(
        torch.tensor([[*prompt, *explored.tokens]]), output_hidden_states=True
    ).hidden_states[1]
    torch.testing.assert_close(
        torch.stack(first_layer_states).float().cpu(),
        expected[0, len(prompt) - 1 : -1],
        atol=tolerance,
        rtol=0.01,
    )
    torch.testing.assert_close(
        runner._lm_head_weight.float().cpu(), reference.lm_head.weight, atol=1e-6, rtol=0
    )


@needs_float32
@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_drafts_change_no_output(model, is_async, tolerance):
    """Draft lengths change at every step, while traces start with prefills of every short length."""
    engine = model.load_engine(
        async_scheduling=is_async, speculative_config={"method": "siblings", "num_speculative_tokens": 3}
    )
    controller, rng, prompt = engine.decoder.draft_controller, random.Random(0), make_prompt(80)
    commands = [make_start_command(key, prompt[: 65 + key], 45) for key in range(6)]
    controller.forced_length = 0
    expected = run_until_idle(engine, *commands)
    engine.apply_commands(commands)
    for step in itertools.count():
        controller.forced_length = rng.choice([0, 1, 3, 3])
        if step < 24:
            engine.apply_commands([make_start_command(10 + step, make_prompt(2 + step % 3, step), 1)])
        if not engine.step():
            break
    updates = {update.key: update for update in engine.take_report().updates}
    assert sum(update.accepted_drafts for update in updates.values()) > 60
    for key in expected:
        assert updates[key].tokens == expected[key].tokens
        assert list(updates[key].logprobs) == pytest.approx(list(expected[key].logprobs), abs=1e-4)

    # The blocks that drafts completed hold the right windows and states. The first run cached them too.
    engine.decoder.core.reset_prefix_cache()
    controller.forced_length = 3
    tokens = [*prompt[:65], *run_until_idle(engine, commands[0])[0].tokens]
    fork = run_until_idle(engine, make_start_command(0, tokens[:100], 3))[0]
    assert fork.cached_tokens == 96
    assert_logprobs_match(model, tokens[:100], fork.tokens, fork.logprobs, tolerance)


@needs_float32
@pytest.mark.anyio
async def test_gambit_forks_hit_a_full_cache_and_continue_as_uncached_copies(
    model, engine, small_engine, monkeypatch, tolerance
):
    query = make_query("gambit", traces=10, max_tokens=160, warmup=96, interval=16, stride=8, swap=3, floor=0)
    result, _, starts = await run_search(model, small_engine, query, monkeypatch)
    forks = [
        trace
        for trace in result.traces
        if trace.parent is not None and trace.tokens and not trace.forced_tokens
    ]
    assert result.evictions and len(forks) >= 3
    recomputed_counts = [len(unpack_tokens(starts[fork.seed].tokens)) - fork.cached_tokens for fork in forks]
    assert max(recomputed_counts) <= small_engine.info.block_size

    inherited_tokens = [list(unpack_tokens(starts[fork.seed].tokens)) for fork in forks]
    copies = run_until_idle(
        engine,
        *(
            make_start_command(
                key,
                tokens,
                fork.tokens,
                fork.temperature,
                fork.seed,
                sampling={"cache_salt": f"{key}", "top_p": result.settings.top_p},
            )
            for key, (fork, tokens) in enumerate(zip(forks[-5:], inherited_tokens[-5:], strict=True))
        ),
    )
    for key, fork in enumerate(forks[-5:]):
        assert (copies[key].cached_tokens, list(copies[key].tokens)) == (0, fork.token_ids[-fork.tokens :])
        assert list(copies[key].logprobs) == pytest.approx(fork.logprobs[-fork.tokens :], abs=tolerance)


@pytest.mark.anyio
async def test_majority_traces_are_paused_and_recomputed(model, small_engine, monkeypatch, tolerance):
    query = make_query("majority", traces=11, max_tokens=90)
    result, prompt, _ = await run_search(model, small_engine, query, monkeypatch)
    paused = [trace for trace in result.traces if trace.pauses]
    assert paused and {trace.tokens for trace in result.traces} == {90}
    for trace in paused:
        assert_logprobs_match(model, prompt, trace.token_ids, trace.logprobs, tolerance)


@pytest.mark.slow
@needs_float32
def test_gpu_attention_runs_beside_other_cache_groups(
    model, engine, device, interpreted_kernels, monkeypatch, tolerance
):
    for _, builder in engine.decoder.runner._metadata_builders:
        attention = GpuAttention(FlashAttention(run_reference_flash, version=3), 32, 128, 65, device)
        monkeypatch.setattr(builder, "_gpu_attention", attention)
    prompts = [make_prompt(110, seed=7)[:length] for length in (110, 100)]
    updates = run_until_idle(engine, *(make_start_command(key, prompts[key], 4) for key in range(2)))
    assert updates[1].cached_tokens == 96
    for key, update in updates.items():
        assert_logprobs_match(model, prompts[key], update.tokens, update.logprobs, tolerance)


@pytest.mark.slow
def test_bfloat16_is_close_to_transformers(model):
    prompt = make_prompt(70)
    update = run_until_idle(model.load_engine(dtype="bfloat16"), make_start_command(0, prompt, 16))[0]
    expected = model.run_reference([*prompt, *update.tokens])[1][69:-1][range(16), list(update.tokens)]
    assert (torch.tensor(update.logprobs) - expected).abs().median() < 0.15


def test_fork_point_stays_cached_while_other_traces_reuse_all_free_blocks(model, small_engine, tolerance):
    prompt, fields = make_prompt(30, seed=8), {"stride": 8, "round_end_position": 70, "interval": 40}
    update = run_until_idle(small_engine, make_start_command(0, prompt, 200, **fields))[0]
    fork_position = max(position for position in update.boundaries if position < 70)
    run_until_idle(small_engine, pb.Command(advance=pb.Advance(keys=[0], round_end_positions=[110])))
    for seed in range(100, 100 + small_engine.info.kv_tokens // 100):
        run_until_idle(small_engine, make_start_command(1, make_prompt(200, seed), 1))
    tokens = [*prompt, *update.tokens][:fork_position]
    fork = run_until_idle(small_engine, make_start_command(1, tokens, 3))[1]
    run_until_idle(small_engine, pb.Command(stop=pb.Stop(key=0)))
    assert fork_position - fork.cached_tokens <= small_engine.info.block_size
    assert_logprobs_match(model, tokens, fork.tokens, fork.logprobs, tolerance)
    assert small_engine.decoder.count_free_kv_tokens() == small_engine.info.kv_tokens


def test_trace_with_rounds_can_fill_the_context(small_engine):
    """Its prefill exceeds what the window groups could hold at once, and its fork point stays far behind."""
    length = small_engine.info.context_length
    command = make_start_command(0, make_prompt(length - 40), 40, round_end_position=length, interval=1)
    command.start.scored_to = 20
    update = run_until_idle(small_engine, command)[0]
    assert (update.end, update.pauses) == (pb.END_TRUNCATED, 0)


def test_forks_that_wait_for_a_new_state_displace_no_trace(engine):
    """Each waits a step for the state that the first one computes, which is no lack of memory."""
    prompt = make_prompt(70, seed=5)
    updates = run_until_idle(
        engine, *(make_start_command(key, prompt, 4, displaces=True, evictable=True) for key in range(4))
    )
    assert [(update.end, update.pauses) for update in updates.values()] == [(pb.END_TRUNCATED, 0)] * 4
    assert sorted(update.cached_tokens for update in updates.values()) == [0, 64, 64, 64]
