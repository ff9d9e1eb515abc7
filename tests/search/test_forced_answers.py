"""A search in which no trace completes within a limit forces its best traces to answer."""

import asyncio

import pytest

from benchmarks.invariants import check_result
from benchmarks.simulation.cluster import make_query, start_cluster
from benchmarks.simulation.service import rehearse
from tests.support.reasoning_families import FAMILIES

pytestmark = pytest.mark.anyio

ENDLESS_ENGINE = {"length": 10_000, "seconds": 0}
LEAD = "The final answer is $\\boxed{"


def list_forced_traces(result):
    return [trace for trace in result.traces if trace.forced_tokens]


@pytest.mark.parametrize("method", ["majority", "gambit", "auto", "deepconf", "single"])
@pytest.mark.parametrize("limit", [{"max_tokens": 300}, {"budget": 1500}, {"deadline": 1.5}], ids=str)
async def test_answer_is_forced_within_each_limit(tokenizer_directory, method, limit):
    engine = ENDLESS_ENGINE | {"seconds": 0.002 * ("deadline" in limit)}
    async with start_cluster(tokenizer_directory, engine, engine, typical_length=200) as cluster:
        result = await cluster.search(make_query(method=method, traces=4, detail=True, **limit))
        await cluster.wait_until_idle()
    check_result(result)
    assert (result.answer, result.forced) == ("4", True) and f"\n\n{LEAD}4}}" in result.text
    assert result.usage.generated_tokens <= limit.get("budget", 10**9)
    forced_traces = list_forced_traces(result)
    assert result.usage.generated_tokens == sum(decoder.generated for decoder in cluster.decoders)
    for trace in forced_traces:
        assert (
            len(trace.token_ids)
            == len(trace.logprobs)
            == len(trace.confidences)
            == trace.forced_tokens + trace.tokens
        )
        assert cluster.tokenizer.decode(result.lineage(trace)[0]) == trace.text


async def test_best_traces_are_forced_from_the_prefix_cache(tokenizer_directory):
    async with start_cluster(tokenizer_directory, ENDLESS_ENGINE) as cluster:
        result = await cluster.search(make_query(method="majority", traces=12, max_tokens=300))
    ranked_roots = sorted(result.traces[:12], key=lambda trace: -trace.score)
    forced_traces = list_forced_traces(result)
    assert [trace.parent for trace in forced_traces] == [trace.id for trace in ranked_roots[:8]]
    assert all(trace.fork_at - trace.cached_tokens < 32 for trace in forced_traces) and result.forks == 0


@pytest.mark.parametrize(
    "options",
    [
        {"force_answer": False},
        {"instruction": ""},
        {"question": None, "messages": [{"role": "user", "content": "Write a poem."}]},
        {"question": None, "prompt": "Put the answer in \\boxed{}."},
        {"max_tokens": 100},
    ],
    ids=str,
)
async def test_nothing_is_forced_on_other_requests(tokenizer_directory, options):
    async with start_cluster(tokenizer_directory, ENDLESS_ENGINE) as cluster:
        result = await cluster.search(make_query(**{"method": "single", "max_tokens": 300, **options}))
    assert (result.answer, result.forced, len(result.traces)) == (None, False, 1)


async def test_one_completed_trace_releases_the_reserved_budget(tokenizer_directory):
    async with start_cluster(tokenizer_directory, {"length": 100, "seconds": 0}) as cluster:
        query = make_query(method="adaptive-consistency", consensus=1, traces=100, budget=1000)
        result = await cluster.search(query)
    assert (result.usage.generated_tokens, result.forced, list_forced_traces(result)) == (1000, False, [])


@pytest.mark.parametrize("name", FAMILIES)
async def test_thinking_is_closed_in_each_reasoning_format(family_directories, name):
    engine = FAMILIES[name].build_engine_options("") | ENDLESS_ENGINE
    messages = [{"role": "user", "content": "Why?"}]
    async with start_cluster(family_directories[name], engine) as cluster:
        boxed_query = make_query(question=None, messages=messages, method="single", max_tokens=400)
        chat_result = await cluster.search(boxed_query)
        boxed_query = boxed_query.model_copy(
            update={"messages": [boxed_query.messages[0].model_copy(update={"content": "\\boxed{} Why?"})]}
        )
        boxed_result = await cluster.search(boxed_query)
    for result in chat_result, boxed_result:
        check_result(result)
        assert result.forced and set(result.reasoning) <= set("abcdefgh\n") and len(result.reasoning) > 250
    assert boxed_result.answer == "4" and boxed_result.reply.startswith(LEAD)
    assert chat_result.answer is None and chat_result.reply and set(chat_result.reply) <= set("abcdefgh\n")


async def test_cancelling_a_search_frees_its_forced_traces(tokenizer_directory):
    async with start_cluster(tokenizer_directory, ENDLESS_ENGINE) as cluster:
        decoder = cluster.decoders[0]
        add_request = decoder.add_request

        def add_slow_forced_request(key, tokens, *arguments):
            decoder.seconds = 0.2 * (len(tokens) > 200)
            add_request(key, tokens, *arguments)

        decoder.add_request = add_slow_forced_request
        search = cluster.start_search(method="single", max_tokens=300)
        await cluster.wait_until(lambda: decoder.seconds)
        search.cancel()
        await cluster.wait_until_idle()
        with pytest.raises(asyncio.CancelledError):
            await search
    assert decoder.generated < 310


@pytest.mark.parametrize("method", ["gambit", "auto"])
def test_forced_traces_of_a_large_model_get_all_their_tokens_before_the_deadline(method):
    """The simulated GPU never closes the box, so each forced trace needs its whole reserve."""
    options = {"method": method, "deadline": 300}
    rehearsal = rehearse([[(59_000, 1)]], 1, 1, step_count=16, default_options=options)
    (result,), (seconds,) = rehearsal.results, rehearsal.search_seconds
    assert [trace.status for trace in list_forced_traces(result)] == ["truncated"] * 8
    assert 294 < seconds < 300 and min(trace.fork_at for trace in list_forced_traces(result)) > 8000
