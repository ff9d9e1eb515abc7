"""Tests `deadline` in each phase of a search."""

import asyncio
import threading

import numpy as np
import pytest

from benchmarks.simulation.cluster import make_query, start_cluster
from tests.support.checks import check_result
from thoughtbeam.errors import Expired, InvalidInput

pytestmark = pytest.mark.anyio

SLOW_ENGINE = {"slots": 16, "length": 3000, "seconds": 0.002}


class StalledEmbedder:
    """An embedder that blocks until `released` is set."""

    released = threading.Event()

    def __init__(self, name):
        pass

    def embed(self, texts):
        self.released.wait(30)
        return np.eye(len(texts), 64)


async def test_max_deadline_is_default_and_limit(tokenizer_directory):
    async with start_cluster(tokenizer_directory, SLOW_ENGINE, max_deadline=0.3) as cluster:
        assert (await cluster.search(make_query())).stop_reason == "deadline"
        with pytest.raises(InvalidInput, match=r"deadline is 1, but this service allows at most 0\.3"):
            await cluster.search(make_query(deadline=1))


async def test_deadline_returns_partial_vote(tokenizer_directory):
    async with start_cluster(tokenizer_directory, {"length": 30, "seconds": 0.002}) as cluster:
        query = make_query(method="adaptive-consistency", consensus=1, traces=1000, deadline=1)
        result = await cluster.search(query)
        await cluster.wait_until_idle()
    check_result(result)
    assert result.stop_reason == "deadline" and result.seconds >= 1 and result.answer is not None
    assert result.share == result.votes[0].count / sum(vote.count for vote in result.votes)
    assert 0 < result.confidence < 1


async def test_deadline_holds_after_last_engine_is_lost(tokenizer_directory):
    async with start_cluster(tokenizer_directory, {"length": 3000}) as cluster:
        search = cluster.start_search(deadline=0.5)
        await cluster.wait_until(lambda: cluster.decoders[0].generated)
        cluster.decoders[0].failure = RuntimeError("a simulated crash")
        assert (await search).stop_reason == "deadline"
        with pytest.raises(Expired):
            await cluster.search(make_query(deadline=0.1))


async def test_queue_time_counts_against_deadline_unless_deadline_from_start(tokenizer_directory):
    async with start_cluster(tokenizer_directory, {"slots": 8, "length": 3000, "seconds": 0.002}) as cluster:
        first = cluster.start_search(deadline=1.5)
        await cluster.wait_until(lambda: cluster.decoders[0].generated)
        with pytest.raises(Expired, match="before the search could start"):
            await cluster.search(make_query(deadline=0.1))
        queued_result = await cluster.search(make_query(deadline=0.5, deadline_from_start=True))
        assert first.done() and queued_result.usage.generated_tokens


async def test_deadline_holds_while_embedder_blocks(tokenizer_directory, monkeypatch):
    monkeypatch.setattr("thoughtbeam.coordinator.coordinator.Embedder", StalledEmbedder)
    async with start_cluster(tokenizer_directory, {"length": 3000, "seconds": 0.001}) as cluster:
        try:
            async with asyncio.timeout(10):
                result = await cluster.search(make_query(method="slim-sc", deadline=1))
        finally:
            StalledEmbedder.released.set()
    assert result.stop_reason == "deadline"


async def test_deadline_holds_while_answer_key_is_pending(tokenizer_directory, monkeypatch):
    monkeypatch.setattr("thoughtbeam.search.signals.compute_answer_key", lambda *_: asyncio.Future())
    async with start_cluster(tokenizer_directory, {"length": 30}) as cluster, asyncio.timeout(10):
        result = await cluster.search(make_query(method="majority", deadline=0.5))
    check_result(result)
    assert (result.stop_reason, result.answer) == ("deadline", None)
