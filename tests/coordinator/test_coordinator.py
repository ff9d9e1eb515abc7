"""Tests the request path: validation, streaming and cancellation."""

import asyncio
from contextlib import aclosing

import pytest

from benchmarks.simulation.cluster import make_query, start_cluster
from thoughtbeam.errors import InvalidInput
from thoughtbeam.schema.options import Query
from thoughtbeam.schema.results import Progress, Result

pytestmark = pytest.mark.anyio


async def test_n_above_trace_count_is_rejected(tokenizer_directory):
    async with start_cluster(tokenizer_directory, {}) as cluster:
        with pytest.raises(InvalidInput, match="n is 2, but the search has at most 1"):
            await cluster.search(Query(question="Why?", method="single", n=2))


@pytest.mark.parametrize("generated_token_count", [0, 1, 600])
async def test_cancellation_frees_traces_and_queue_entries(tokenizer_directory, generated_token_count):
    async with start_cluster(tokenizer_directory, {"slots": 8, "length": 1000}) as cluster:
        running, queued = (cluster.start_search(warmup=16) for _ in range(2))
        await cluster.wait_until(
            lambda: (
                cluster.coordinator.get_status().queued_searches
                and cluster.decoders[0].generated >= generated_token_count
            )
        )
        queued.cancel()
        running.cancel()
        await asyncio.wait([running, queued])
        await asyncio.sleep(0.1)
        await cluster.wait_until_idle()
        assert (
            running.cancelled() and not cluster.decoders[0].sequences and cluster.decoders[0].generated < 4000
        )


async def test_stream_yields_progress_and_closing_it_cancels_search(tokenizer_directory):
    async with start_cluster(tokenizer_directory, {"seconds": 0.005}) as cluster:
        *progress, result = [event async for event in cluster.coordinator.stream(make_query())]
        assert isinstance(result, Result) and all(isinstance(event, Progress) for event in progress)
        assert (
            progress[0].running == 8
            and 0 < progress[-1].usage.generated_tokens <= result.usage.generated_tokens
        )

        async with aclosing(cluster.coordinator.stream(make_query())) as stream:
            await anext(stream)
            await cluster.wait_until(lambda: cluster.decoders[0].sequences)
        await cluster.wait_until(lambda: not cluster.decoders[0].sequences)
        assert cluster.decoders[0].generated < 1.2 * result.usage.generated_tokens


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"question": "a" * 5000}, "5,0.. tokens, is too long for the model's context of 4,096"),
        ({"question": "a" * 5_000_000}, "characters, is too long"),
        ({"max_tokens": 4090}, "max_tokens is 4,090, but the prompt leaves"),
    ],
)
async def test_request_that_exceeds_context_is_rejected(tokenizer_directory, options, message):
    async with start_cluster(tokenizer_directory, {}) as cluster:
        with pytest.raises(InvalidInput, match=message):
            await cluster.search(make_query(**options))
