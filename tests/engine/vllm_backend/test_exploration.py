"""Tests ESamp and FIRE sampling in a real engine."""

import numpy as np
import pytest
import torch

from tests.support import tiny
from tests.support.engine_commands import make_prompt, make_start_command, run_until_idle
from thoughtbeam.protos import engine_pb2 as pb

PROMPT = make_prompt(20)


@pytest.fixture(scope="module")
def engine(load_tiny_engine, tiny_scorer):
    engine = load_tiny_engine(tiny_scorer, async_scheduling=True)
    engine.decoder.stop_token_ids = []
    return engine


@pytest.fixture
def distiller_calls(engine, monkeypatch):
    """Record each step's arguments to `compute_residuals`, followed by its result and its slot's loss."""
    distillers, recorded_calls = engine.decoder.runner.exploration.distillers, []
    compute_residuals = distillers.compute_residuals

    def record_call(*arguments):
        residuals, slots = compute_residuals(*arguments), arguments[2]
        recorded_calls.append((*arguments, residuals.clone(), distillers.losses[slots[0]]))
        return residuals

    monkeypatch.setattr(distillers, "compute_residuals", record_call)
    return recorded_calls


def make_exploration_params(distiller_id, beta=1.0, **overrides):
    return {"explore": beta, "distiller": pb.Distiller(id=distiller_id), **overrides}


def get_tokens(updates, keys):
    return [list(updates[key].tokens) for key in keys]


def test_zero_beta_samples_plainly_in_batch_with_exploring_traces(engine):
    plain = run_until_idle(engine, *(make_start_command(key, PROMPT, 12) for key in range(4)))
    mixed = run_until_idle(
        engine,
        *(
            make_start_command(key, PROMPT, 12, sampling=make_exploration_params(1, beta=key // 2))
            for key in range(4)
        ),
    )
    assert get_tokens(mixed, [0, 1]) == get_tokens(plain, [0, 1])
    assert get_tokens(mixed, [2, 3]) != get_tokens(plain, [2, 3])


def test_distiller_reads_first_layer_and_skips_training_on_prompt(
    engine, run_reference, distiller_calls, tolerance
):
    update = run_until_idle(engine, make_start_command(0, PROMPT, 6, sampling=make_exploration_params(2)))[0]
    states = run_reference.model(
        torch.tensor([[*PROMPT, *update.tokens]]), output_hidden_states=True
    ).hidden_states
    assert [bool(train_mask[0]) for *_, train_mask, _, _ in distiller_calls] == [False] + [True] * 5
    for index, (first_layer_states, hidden, *_) in enumerate(distiller_calls, len(PROMPT) - 1):
        torch.testing.assert_close(
            first_layer_states[0].float().cpu(), states[1][0, index], atol=tolerance, rtol=0.01
        )
        torch.testing.assert_close(hidden[0].float().cpu(), states[-1][0, index], atol=tolerance, rtol=0.01)


def test_bias_applies_after_filters_and_leaves_scores_and_logprobs_unchanged(
    engine, run_reference, distiller_calls, tolerance
):
    update = run_until_idle(
        engine,
        make_start_command(
            0, PROMPT, 40, 0.02, stride=3, sampling=make_exploration_params(4, beta=3, top_k=5)
        ),
    )[0]
    hidden, logprobs = run_reference([*PROMPT, *update.tokens])
    logprobs, ranks = logprobs[len(PROMPT) - 1 :], []
    for token, raw_logprobs, (*_, residuals, _) in zip(
        update.tokens, logprobs, distiller_calls, strict=False
    ):
        top = raw_logprobs.topk(5)
        assert raw_logprobs[token] >= top.values[-1] - tolerance
        biased_logprobs = raw_logprobs + 3 * run_reference.model.lm_head(residuals[0].cpu())
        assert biased_logprobs[token] >= biased_logprobs[top.indices].max() - 0.2 - tolerance
        ranks.append(int((raw_logprobs > raw_logprobs[token]).sum()))
    assert np.count_nonzero(ranks) > 5
    scores = (
        tiny.build_random_scorer(tiny.HIDDEN_SIZE)
        .net(hidden[[index - 1 for index in update.boundaries]])
        .sigmoid()[:, 0]
    )
    assert update.scores == pytest.approx(scores.tolist(), abs=tolerance)
    assert update.logprobs == pytest.approx(
        [float(logprobs[index, token]) for index, token in enumerate(update.tokens)], abs=tolerance
    )


def test_loss_decreases_while_decoding_and_new_distiller_id_resets_slot(engine, distiller_calls):
    def run_search(distiller_id):
        return get_tokens(
            run_until_idle(
                engine,
                *(
                    make_start_command(key, PROMPT, 120, sampling=make_exploration_params(distiller_id, 0.25))
                    for key in range(8)
                ),
            ),
            range(8),
        )

    first_tokens = run_search(5)
    losses = np.array([loss for *_, loss in distiller_calls if np.isfinite(loss)])
    assert losses[-10:].mean() < 0.8 * losses[:10].mean()
    assert run_search(5) != first_tokens
    assert run_search(6) == first_tokens


def test_fire_temperature_applies_only_to_first_token(engine, run_reference, tolerance):
    fire = {"first_position": len(PROMPT), "first_temperature": 30, "top_k": 20}
    updates = run_until_idle(
        engine, *(make_start_command(key, PROMPT, 4, temperature=0, sampling=fire) for key in range(16))
    )
    assert len({update.tokens[0] for update in updates.values()}) > 6
    for update in updates.values():
        max_logprobs = run_reference([*PROMPT, *update.tokens])[1][len(PROMPT) : -1].amax(1)
        assert update.logprobs[1:] == pytest.approx(max_logprobs.tolist(), abs=tolerance)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_exploration_adds_no_host_sync(engine):
    engine.apply_commands(
        [
            make_start_command(key, PROMPT, 30, sampling=make_exploration_params(7 + key % 3))
            for key in range(8)
        ]
    )
    for _ in range(5):
        engine.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(run_until_idle(engine)) == 8
    finally:
        torch.cuda.set_sync_debug_mode("default")
