"""Tests each method on a real engine. The random model's traces end after about a hundred tokens."""

import asyncio
from statistics import fmean

import numpy as np
import pytest
import torch

from benchmarks.invariants import check_result
from benchmarks.simulation.cluster import start_cluster
from tests.support import tiny
from thoughtbeam.schema.options import Query
from thoughtbeam.sidecars.scorer_file import read_scorer

pytestmark = pytest.mark.anyio

SMALL_KV_CACHE = {"num_gpu_blocks_override": 49, "max_model_len": 512}


def make_query(method, **options):
    sampling = {"temperature": 1, "top_k": 0, "top_p": 1, "seed": 3}
    return Query(
        **{
            "question": "Why?",
            "method": method,
            "traces": 8,
            "max_tokens": 120,
            "detail": True,
            **sampling,
            **options,
        }
    )


@pytest.fixture(scope="module")
async def service(load_tiny_engine, tiny_model, tiny_scorer):
    async with start_cluster(
        tiny_model, {"load": lambda: load_tiny_engine(tiny_scorer)}, embedder=str(tiny_model)
    ) as test_cluster:
        test_cluster.decoders[0].stop_token_ids = [tiny.EOS_TOKEN_ID, 1, 2]
        yield test_cluster


def get_thought_scores(trace):
    return [thought.score for thought in trace.thoughts if thought.score is not None]


async def test_methods_in_one_batch_are_independent(service):
    baseline = await service.search(make_query("majority", max_tokens=15))
    methods = ["majority", "esamp", "single", "step"]
    majority, esamp, single, step = await asyncio.gather(
        *(service.search(make_query(name, max_tokens=15)) for name in methods)
    )
    assert [trace.text for trace in majority.traces] == [trace.text for trace in baseline.traces]
    assert [trace.text for trace in step.traces] == [trace.text for trace in baseline.traces]
    assert [trace.text for trace in single.traces] == [baseline.traces[0].text]
    assert (
        sum(
            explored.text != plain.text for explored, plain in zip(esamp.traces, baseline.traces, strict=True)
        )
        > 4
    )
    assert (esamp.distillers, esamp.settings.explore, majority.distillers) == (1, 0.25, 0)


async def test_majority_weights_votes_by_score(service):
    result = await service.search(make_query("majority", vote="score", stride=1))
    assert result.votes
    for vote in result.votes:
        assert vote.weight == pytest.approx(
            sum(trace.score for trace in result.traces if trace.answer == vote.answer)
        )


async def test_gambit_supports_child_temperature_position_scoring_and_exploration(service):
    result = await service.search(
        make_query("gambit", child_temperature=10, scoring="position", explore=0.25, warmup=16, floor=0)
    )
    check_result(result)
    roots, children = result.traces[:8], result.traces[8:]
    assert children and {trace.temperature for trace in children} <= {10, 100} and result.distillers == 1
    likelihoods = [
        fmean(logprob for trace in traces for logprob in trace.logprobs) for traces in (roots, children)
    ]
    assert likelihoods[0] > likelihoods[1] + 0.5
    for trace in roots:
        if scores := get_thought_scores(trace):
            assert trace.score == pytest.approx(np.average(scores, weights=range(1, len(scores) + 1)))


async def test_random_scoring_replaces_scorer_and_is_reported(service):
    real, control = [
        await service.search(make_query("majority", scoring=name, max_tokens=40, stride=2))
        for name in ("mean", "random")
    ]
    assert (real.scorer, control.scorer) == ("tiny.safetensors", "random")
    scores = [
        [score for trace in result.traces for score in get_thought_scores(trace)]
        for result in (real, control)
    ]
    assert abs(np.corrcoef(scores)[0, 1]) < 0.3 and np.std(scores[1]) > 0.25


async def test_deepconf_prunes_and_weights_by_lowest_group_confidence(
    service, run_reference, tolerance, monkeypatch
):
    monkeypatch.setattr("thoughtbeam.engine.server._REPORT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("thoughtbeam.search.signals.extract_with_unit", lambda text, *_: str(len(text)))
    result = await service.search(make_query("deepconf", variant="high", window=4, traces=16, max_tokens=400))
    prompt = service.coordinator._tokenizer.prompt_encoder.encode(make_query("deepconf"), 1024)

    def compute_min_group_confidence(trace):
        confidences = (
            -run_reference(prompt + trace.token_ids)[1][len(prompt) - 1 : -1].topk(20).values.mean(1)
        )
        return float(confidences.unfold(0, min(4, trace.tokens), 1).mean(1).min())

    threshold = np.percentile(
        [compute_min_group_confidence(trace) for trace in result.traces[:8] if trace.answer], 10
    )
    pruned = [trace for trace in result.traces if trace.status == "pruned"]
    assert pruned and all(
        trace.id >= 8 and compute_min_group_confidence(trace) < threshold + tolerance for trace in pruned
    )
    for vote in result.votes:
        weights = [
            compute_min_group_confidence(trace) for trace in result.traces if trace.answer == vote.answer
        ]
        assert vote.weight == pytest.approx(
            sum(weight for weight in weights if weight > threshold - tolerance), abs=4 * tolerance
        )
    monkeypatch.setattr("thoughtbeam.search.signals.extract_with_unit", lambda text, *_: "7")
    assert (await service.search(make_query("deepconf", variant="low", traces=16))).stop_reason == "consensus"


async def test_slim_sc_prunes_similar_traces_except_last(service, monkeypatch):
    monkeypatch.setattr("thoughtbeam.engine.server._REPORT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(service.decoders[0], "stop_token_ids", [])
    similar_result = await service.search(
        make_query("slim-sc", temperature=1e-4, stride=30, max_tokens=400, traces=4)
    )
    assert similar_result.prunes == 3
    assert (await service.search(make_query("slim-sc", stride=30, traces=4))).prunes == 0


async def test_adaptive_consistency_stops_after_four_equal_answers(service, monkeypatch):
    monkeypatch.setattr("thoughtbeam.search.signals.extract_with_unit", lambda text, *_: "7")
    result = await service.search(make_query("adaptive-consistency", traces=20, max_tokens=400))
    assert (result.stop_reason, result.votes[0].count) == ("consensus", 4)


async def test_step_evicts_under_memory_pressure_and_paper_preset_evicts_for_forks(
    load_tiny_engine, tiny_model, tiny_scorer
):
    async with start_cluster(
        tiny_model, {"load": lambda: load_tiny_engine(tiny_scorer, **SMALL_KV_CACHE)}
    ) as service:
        unconstrained, constrained = [
            await service.search(make_query("step", traces=traces, stride=4)) for traces in (3, 20)
        ]
        paper = await service.search(
            make_query("gambit", preset="paper", traces=20, warmup=30, interval=16, stride=8)
        )
        await service.wait_until_idle()
    assert unconstrained.evictions == 0 < constrained.evictions and len(constrained.traces) == 20
    assert not any(trace.pauses for trace in constrained.traces + paper.traces)
    evicted = [trace.score for trace in constrained.traces if trace.status == "evicted"]
    assert fmean(evicted) < fmean(trace.score for trace in constrained.traces if trace.status == "truncated")
    check_result(paper)
    assert paper.evictions and any(trace.tokens for trace in paper.traces[20:])


async def test_fork_inherits_parent_scorer_state(
    load_tiny_engine, tiny_model, tmp_path, run_reference, tolerance
):
    tiny.save_history_scorer(path := tmp_path / "history.safetensors", tiny.HIDDEN_SIZE)
    async with start_cluster(tiny_model, {"load": lambda: load_tiny_engine(path)}) as service:
        query = make_query("gambit", warmup=16, stride=6, max_tokens=80)
        result, prompt = (
            await service.search(query),
            service.coordinator._tokenizer.prompt_encoder.encode(query, 1024),
        )
        texts = [service.tokenizer.decode([token]) for token in range(tiny.VOCABULARY_SIZE)]
    children = [trace for trace in result.traces[8:] if trace.parent < 8 and get_thought_scores(trace)]
    assert children
    for child in children:
        tokens = (prompt + result.traces[child.parent].token_ids)[: child.fork_at] + child.token_ids
        boundary_indices = [len(prompt) - 1]
        for index in range(len(prompt), len(tokens) - 1):
            if (
                index - boundary_indices[-1] == 6
                or "\n\n" in texts[tokens[index - 1]][-1] + texts[tokens[index]]
            ):
                boundary_indices.append(index)
        expected = torch.sigmoid(
            read_scorer(path, tiny.HIDDEN_SIZE).network(run_reference(tokens)[0][boundary_indices[1:]])
        )
        assert get_thought_scores(child) == pytest.approx(
            expected[-len(get_thought_scores(child)) :].tolist(), abs=2 * tolerance
        )
        assert child.score == pytest.approx(float(expected.mean()), abs=2 * tolerance)
