"""Tests the votes, usage, seeds and settings of a result."""

import pytest

from benchmarks.simulation.cluster import make_query, start_cluster
from tests.support.checks import check_result
from tests.support.embedder import ConstantModel
from thoughtbeam.policies import METHODS

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("method", ["auto", "gambit", "adaptive-consistency", "deepconf", "majority"])
async def test_every_method_returns_n_completed_traces_with_winners_first(tokenizer_directory, method):
    async with start_cluster(tokenizer_directory, {"seconds": 0, "length": 80}) as cluster:
        result = await cluster.search(make_query(method=method, n=12))
    check_result(result)
    best = [result.traces[trace] for trace in result.best]
    assert len(set(result.best)) == 12 and best[0].text == result.text
    assert all(trace.status == "completed" and trace.text.endswith(f"{{{trace.answer}}}") for trace in best)
    is_winner = [trace.answer == result.answer for trace in best]
    assert is_winner == sorted(is_winner, reverse=True)


@pytest.mark.parametrize("prompt_field", ["question", "messages"])
async def test_multiple_choice_replies_vote_by_letter(tokenizer_directory, prompt_field):
    question = "Which is prime?\n(A) 4\n(B) 7\n(C) 9"
    prompt = question if prompt_field == "question" else [{"role": "user", "content": question}]
    async with start_cluster(tokenizer_directory, {"ending": "\\boxed{7}"}) as cluster:
        result = await cluster.search(
            make_query(**{"question": None, prompt_field: prompt}, method="majority", traces=3)
        )
    assert [(vote.answer, vote.count) for vote in result.votes] == [("B", 3)]


@pytest.mark.parametrize("method", ["gambit", "majority"])
async def test_usage_counts_each_generated_token_once(tokenizer_directory, method):
    async with start_cluster(
        tokenizer_directory, {"kv_tokens": 1500}, {"kv_tokens": 1500, "seconds": 0.002}
    ) as cluster:
        result = await cluster.search(make_query(method=method, traces=24))
    assert result.usage.generated_tokens == sum(decoder.generated for decoder in cluster.decoders)
    assert result.usage.complete
    check_result(result)


async def test_truncated_traces_do_not_vote(tokenizer_directory):
    async with start_cluster(
        tokenizer_directory, {"ending": "\\boxed{5}" + "".join(map(str, range(200))), "length": 20}
    ) as cluster:
        result = await cluster.search(make_query(traces=4, max_tokens=100))
    check_result(result)
    assert result.answer is None and result.votes == []
    truncated = [trace for trace in result.traces if trace.status == "truncated"]
    assert "\\boxed{5}" in result.text
    assert result.text_trace == max(truncated, key=lambda trace: trace.score).id


async def test_seed_reproduces_independent_traces_that_all_differ(tokenizer_directory):
    async def generate_token_ids(seed, *engines):
        async with start_cluster(tokenizer_directory, *engines) as cluster:
            result = await cluster.search(make_query(method="majority", traces=6, seed=seed, detail=True))
        return [tuple(trace.token_ids) for trace in result.traces]

    first = await generate_token_ids(1, {})
    assert len(set(first)) == 6
    assert await generate_token_ids(1, {"kv_tokens": 700}, {}) == first
    assert not set(await generate_token_ids(2, {})) & set(first)


async def test_result_records_method_scorer_and_settings(tokenizer_directory):
    async with start_cluster(tokenizer_directory, {}) as cluster:
        majority = await cluster.search(make_query(method="majority", top_k=0, seed=None))
        gambit = await cluster.search(make_query(warmup=0))
    assert (majority.method, majority.scorer, majority.model) == ("majority", "simulated", "tiny")
    assert (majority.rounds, majority.forks, majority.settings.interval, majority.settings.top_k) == (
        0,
        0,
        None,
        0,
    )
    assert all(vote.weight == vote.count for vote in majority.votes)
    assert (gambit.method, gambit.settings.warmup, gambit.settings.floor) == ("gambit", 0, 0.1)
    for vote in gambit.votes:
        assert vote.weight == pytest.approx(
            sum(trace.score for trace in gambit.traces if trace.answer == vote.answer)
        )


@pytest.mark.parametrize("method", METHODS)
async def test_settings_of_result_are_valid_options(tokenizer_directory, monkeypatch, method):
    monkeypatch.setattr("thoughtbeam.models.embedder._load_model", lambda name: ConstantModel())
    async with start_cluster(tokenizer_directory, {"length": 40, "seconds": 0}) as cluster:
        first = await cluster.search(make_query(method=method, seed=None))
        second = await cluster.search(make_query(method=first.method, **first.settings.model_dump()))
    assert (second.settings, second.traces[0].seed) == (first.settings, first.traces[0].seed)
