"""Tests replays that use recorded thought scores and confidences, and the pool files that carry them."""

import random
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.evaluation import run_questions, write_file
from tests.support.settings import make_search_settings
from thoughtbeam.cli import evaluation
from thoughtbeam.errors import InvalidInput
from thoughtbeam.evaluation.pools import RecordedTrace, build_pool, read_pools
from thoughtbeam.evaluation.replay import replay_pools
from thoughtbeam.evaluation.simulation import Simulation
from thoughtbeam.policies import METHODS, DeepConf, Majority, Policy, Step
from thoughtbeam.policies.events import Fork, Prune, Start
from thoughtbeam.policies.scores import rank_by_score
from thoughtbeam.schema.options import Options


class PruneWorst(Policy):
    """Prunes the worst trace in the first round, and records that round's cut."""

    defaults: ClassVar = {"interval": 30}
    cuts: ClassVar = []

    def on_round(self, event):
        if event.cut[0].tokens > self.settings.interval:
            return []
        self.cuts.append([(standing.trace, standing.tokens, standing.score) for standing in event.cut])
        return [Prune(rank_by_score(event.cut)[-1].trace)]


class ForkBest(Policy):
    defaults: ClassVar = {"interval": 2}

    def on_round(self, event):
        return [Fork(standing.trace) for standing in event.cut if standing.forkable]


class ReplaceEnded(Policy):
    width = 2

    def on_finished(self, event):
        return [Start()] * (len(self.completed) + 2 <= self.settings.traces)


def make_trace(tokens, answer, *scores, confidences=None):
    """Return a trace whose first tokens each end a thought."""
    ends = list(range(1, len(scores) + 1))
    return RecordedTrace(
        tokens=tokens, answer=answer, thought_ends=ends, thought_scores=scores, confidences=confidences
    )


def replay_method(pools, method, kv_tokens=None, **options):
    methods = METHODS | {"prune": PruneWorst, "fork": ForkBest}
    arms = {method: Options(method=method, **options)}
    return replay_pools(pools, arms, methods, 3, 0, lambda *_: None, kv_tokens)[method]


@given(st.lists(st.integers(1, 12), min_size=2, max_size=7), st.integers(0, 9), st.integers(1, 60))
def test_reads_equal_a_step_by_step_count(lengths, prompt_tokens, budget):
    waiting, running, read_count, token_count = lengths[2:], [(0, length) for length in lengths[:2]], 0, 0
    while running and token_count + len(running) <= budget:
        token_count += len(running)
        read_count += prompt_tokens + sum(count for count, _ in running)
        running = [(count + 1, length) for count, length in running if count + 1 < length]
        while waiting and len(running) < 2:
            running.append((0, waiting.pop(0)))
    pool = build_pool("1", [make_trace(length, "1") for length in lengths], prompt_tokens)
    outcome = Simulation(ReplaceEnded(make_search_settings(traces=len(lengths), budget=budget)), pool).run()
    assert (outcome.tokens, outcome.kv_reads) == (token_count, read_count)


def test_step_evicts_by_the_score_so_far_and_keeps_its_last_trace():
    # The first trace has the best final score, but not after the 3 steps that fit.
    traces = [make_trace(9, "2", 0.1, 0.1, *[1] * 6), make_trace(20, "1", 0.5), make_trace(5, "3", 0.3)]
    pool, settings = build_pool("1", traces, prompt_tokens=4), make_search_settings(traces=3, vote="score")
    assert Simulation(Step(settings), pool).run().answer == "2"
    outcome = Simulation(Step(settings), pool, kv_tokens=14).run()
    assert (outcome.answer, outcome.tokens, [trace.group for trace in outcome.ended]) == (
        "1",
        3 + 20 + 5,
        [pool.groups[a] for a in "31"],
    )
    assert Simulation(Majority(settings), pool, kv_tokens=14).run().tokens == 34
    summary = replay_method([pool], "step", kv_tokens=14)
    assert (summary.accuracy, summary.note) == (1, None)


def test_deepconf_prunes_a_trace_whose_confidence_drops():
    traces = [make_trace(length, "1", confidences=[5] * length) for length in (10, 10, 50)]
    traces.insert(2, make_trace(900, "2", confidences=[9] * 20 + [1] * 880))
    settings = make_search_settings(traces=4, stride=16, window=4, variant="low", consensus=0.95)
    outcome = Simulation(DeepConf(settings), build_pool("1", traces)).run()
    # Three confidences of 1 take the window's mean under 5, and the report after them is at 24 tokens.
    assert (outcome.answer, outcome.tokens, outcome.candidates[0].vote.weight) == ("1", 70 + 24, 15)


@pytest.mark.anyio
async def test_a_replayed_round_sees_the_scores_of_the_live_round(
    simulated_service, load_question_rows, tmp_path, monkeypatch
):
    monkeypatch.setitem(simulated_service.coordinator._methods, "prune", PruneWorst)
    monkeypatch.setattr(PruneWorst, "cuts", [])
    monkeypatch.setattr(PruneWorst, "defaults", {"interval": 12})
    questions, options = load_question_rows(1), {"seed": 3, "traces": 6, "stride": 4}
    await run_questions(simulated_service, tmp_path / "pool.jsonl", questions, detail=True, **options)
    (live,) = await run_questions(
        simulated_service, tmp_path / "a.jsonl", questions, method="prune", **options
    )
    (pool,) = read_pools(tmp_path / "pool.jsonl")
    outcome = Simulation(PruneWorst(live.settings), pool).run()
    live_cut, replayed_cut = PruneWorst.cuts
    assert len(live_cut) > 2 and replayed_cut == live_cut
    assert len([trace.group for trace in outcome.ended]) == 5 and outcome.tokens < sum(
        trace.tokens for trace in pool.traces
    )


@pytest.mark.anyio
async def test_a_detail_run_replays_deepconf_with_the_live_weights(
    simulated_service, load_question_rows, tmp_path
):
    questions, options = load_question_rows(1), {"seed": 3, "traces": 8}
    await run_questions(simulated_service, tmp_path / "pool.jsonl", questions, detail=True, **options)
    (live,) = await run_questions(
        simulated_service, tmp_path / "a.jsonl", questions, method="deepconf", **options
    )
    (pool,) = read_pools(tmp_path / "pool.jsonl")
    vote = Simulation(DeepConf(live.settings), pool).run().candidates[0].vote
    assert (vote.answer, vote.traces) == (live.answer, live.votes[0].traces)
    assert vote.weight == pytest.approx(live.votes[0].weight, rel=1e-3)


@pytest.mark.parametrize(
    ("method", "trace", "kv_tokens", "message"),
    [
        ("prune", RecordedTrace(tokens=99), None, "prune cannot be replayed: it needs thought scores"),
        ("step", RecordedTrace(tokens=99, score=1), 9, "step cannot be replayed: it needs thought scores"),
        ("deepconf", make_trace(99, "1", 1), None, "deepconf cannot be replayed: it needs confidences"),
        ("fork", make_trace(99, "1", 1), None, "fork cannot be replayed: it forks"),
        ("majority", make_trace(99, "1", 1), 9, "applies only to methods that evict"),
    ],
)
def test_a_missing_signal_or_a_fork_is_refused(method, trace, kv_tokens, message):
    complete_trace = make_trace(99, "1", 1, confidences=[1] * 99)
    with pytest.raises(InvalidInput, match=message):
        replay_method([build_pool("1", [complete_trace, trace])], method, kv_tokens)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"thought_ends": [1]}, "differ in length"),
        ({"thought_ends": [1, 3], "thought_scores": [1, 1]}, "must ascend"),
        ({"confidences": [1]}, "1 confidences for 2 tokens"),
        ({"confidences": [1, None]}, "must be a list of numbers"),
        ({"confidences": [1, 1e9]}, "must be a list of numbers"),
    ],
)
def test_inconsistent_signals_are_refused(tmp_path, fields, message):
    path = write_file(tmp_path, "pool.jsonl", [{"answer": 1, "traces": [{"tokens": 2, **fields}]}])
    with pytest.raises(InvalidInput, match=f"line 1.*{message}"):
        list(read_pools(path))


def test_a_compact_pool_replays_as_its_source(tmp_path):
    rng = random.Random(0)

    def generate_trace():
        token_count = rng.randint(40, 90)
        return {
            "tokens": token_count,
            "answer": rng.choice(["1", "2", None]),
            "truncated": rng.random() < 0.1,
            "thought_ends": [9, 20],
            "thought_scores": [rng.random(), rng.random()],
            "confidences": [rng.uniform(5, 20) for _ in range(token_count)],
        }

    rows = [
        {"answer": 1, "prompt_tokens": 7, "traces": [generate_trace() for _ in range(8)]} for _ in range(3)
    ]
    source, compact = write_file(tmp_path, "pool.jsonl", rows), tmp_path / "pool.parquet"
    evaluation.pool([source], compact)
    evaluation.pool([compact], compact)
    assert compact.stat().st_size < source.stat().st_size / 3
    confidences = next(read_pools(compact)).traces[0].confidences
    assert np.allclose(confidences, rows[0]["traces"][0]["confidences"], rtol=1e-3)
    for method in "deepconf", "prune", "step":
        expected, actual = (replay_method(list(read_pools(path)), method) for path in (source, compact))
        assert actual == expected


def test_other_parquet_files_are_neither_read_nor_replaced(tmp_path):
    source = write_file(tmp_path, "pool.jsonl", [{"answer": 1, "traces": [{"tokens": 2}]}])
    table = pa.table({"answer": [1]})
    pq.write_table(table, other := tmp_path / "other.parquet")
    pq.write_table(table.replace_schema_metadata({"thoughtbeam.pool": "2"}), tmp_path / "new.parquet")
    write_file(tmp_path, "text.parquet", "Mine")
    for name, message in {"other": "is not a pool", "new": "of version 2", "text": "cannot read"}.items():
        with pytest.raises(InvalidInput, match=message):
            list(read_pools(tmp_path / f"{name}.parquet"))
    for output, message in {other: "will not be replaced", source: "must end in .parquet"}.items():
        with pytest.raises(InvalidInput, match=message):
            evaluation.pool([source], output)
    assert pq.read_table(other) == table
