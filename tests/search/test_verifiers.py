"""A verifier's verdicts decide the vote of a search."""

from contextlib import asynccontextmanager

import pytest

from benchmarks.invariants import check_result
from benchmarks.simulation.cluster import make_query, start_cluster
from thoughtbeam.errors import InvalidInput, StartupError, ThoughtbeamError

pytestmark = pytest.mark.anyio


@pytest.fixture
def start_service(tokenizer_directory):
    @asynccontextmanager
    async def start_service(function, engine=None, **settings):
        """Yield a function that searches with `function` as its verifier."""
        verifiers = {"check": f"tests.support.verifiers:{function}"}
        engine = {"length": 100, "seconds": 0, **(engine or {})}
        async with start_cluster(tokenizer_directory, engine, verifiers=verifiers, **settings) as cluster:

            async def search(**options):
                defaults = {"method": "majority", "traces": 16, "verifier": "check", "texts": True}
                result = await cluster.search(make_query(**defaults | options))
                check_result(result)
                return result

            yield search
            await cluster.wait_until_idle()

    return start_service


@pytest.mark.parametrize("method", ["majority", "gambit", "auto"])
async def test_only_passing_traces_vote(start_service, method):
    async with start_service("pass_target") as search:
        result = await search(method=method, row='{"target": 2}')
    completed = [trace for trace in result.traces if trace.status == "completed"]
    assert [vote.answer for vote in result.votes] == ["2"] and result.text.endswith("{2}")
    assert {(trace.passed, trace.reply.endswith("{2}")) for trace in completed} == {
        (True, True),
        (False, False),
    }


async def test_scores_weigh_the_votes(start_service):
    async with start_service("score_digit") as search:
        result = await search()
    assert result.answer == "3" and result.votes[0].count < max(vote.count for vote in result.votes)
    assert {trace.verifier_score for trace in result.traces} == {0.01, 0.02, 1}


async def test_keys_replace_answers_and_none_abstains(start_service):
    async with start_service("key_by_parity") as search:
        result = await search()
    (vote,) = result.votes
    assert vote.answer == "odd" and vote.count == sum(trace.text[-2] != "2" for trace in result.traces) < 16


async def test_passing_reply_without_an_answer_is_its_own_answer(start_service):
    async with start_service("pass_slowly", {"ending": "hg"}) as search:
        result = await search(traces=2, row={"seconds": 0})
    assert result.answer == result.text.strip() and len(result.votes) == 2


async def test_search_stops_at_enough_distinct_passing_traces(start_service):
    async with start_service("pass_target") as search:
        result = await search(traces=40, row={"target": 1}, passing_traces=3)
        assert (result.stop_reason, result.votes[0].count) == ("enough_passed", 3)
        assert result.confidence == pytest.approx(3 / 4) and any(
            trace.passed is False for trace in result.traces
        )
    async with start_service("pass_target") as search:
        options = {"question": None, "prompt": "Why?" * 60 + "\n\n", "row": {"target": 1}}
        duplicates = await search(**options, passing_traces=2)
        assert {trace.text for trace in duplicates.traces if trace.passed} == {"\\boxed{1}"}
        assert duplicates.stop_reason == "all_completed" and duplicates.votes[0].count > 2


async def test_timeout_and_crash_fail_only_their_own_traces(start_service):
    async with start_service("fail_by_digit", verifier_timeout=0.5) as search:
        result = await search(traces=14)
    assert {(trace.text[-2], trace.passed, trace.verifier_error) for trace in result.traces} == {
        ("1", True, None),
        ("2", False, "the verifier failed: it gave no result within 0.5 seconds"),
        ("3", False, "the verifier failed: its process exited"),
    }


async def test_exception_fails_its_trace_and_fails_the_search_only_if_every_trace_raises(start_service):
    async with start_service("raise_on_one") as search:
        result = await search()
        assert result.answer in ("2", "3") and any(
            "ZeroDivisionError" in str(trace.verifier_error) for trace in result.traces
        )
    async with start_service("return_answer_as_number") as search:
        with pytest.raises(ThoughtbeamError, match=r"every trace.*42.*a vote key is a string"):
            await search(traces=2)


async def test_slow_verifier_delays_neither_rounds_nor_the_deadline(start_service):
    options = {"method": "gambit", "traces": 2, "interval": 2, "warmup": 1000}
    async with start_service("pass_slowly") as search:
        expected_lengths = [trace.tokens for trace in (await search(**options, verifier=None)).traces]
        result = await search(**options, row={"seconds": 50}, deadline=2)
    assert (result.stop_reason, result.answer) == ("deadline", None) and result.seconds < 20
    assert max(expected_lengths) - min(expected_lengths) > 4
    assert [trace.tokens for trace in result.traces[:2]] == expected_lengths


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "the verifier 'check' refuses the row: it has no target"),
        ({"verifier": "os:system"}, "unknown verifier 'os:system': the setting 'verifiers' has check"),
        ({"verifier": None, "passing_traces": 1}, "'passing_traces' needs a 'verifier'"),
        ({"passing_traces": 17}, "passing_traces is 17, but the search has at most 16"),
    ],
)
async def test_invalid_request_is_refused(start_service, options, message):
    async with start_service("pass_target") as search:
        with pytest.raises(InvalidInput, match=message):
            await search(**options)


async def test_missing_function_stops_the_service_from_starting(start_service):
    with pytest.raises(StartupError, match=r"cannot load the verifier .*no attribute 'missing'"):
        async with start_service("missing"):
            pass
