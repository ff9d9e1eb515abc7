"""Background searches on real databases, through the loss and the overlap of coordinators."""

import asyncio
import itertools
from contextlib import AsyncExitStack, aclosing

import pytest

from benchmarks.invariants import check_result
from benchmarks.postgresql import PASSWORD
from benchmarks.simulation.cluster import make_query, start_cluster
from benchmarks.simulation.service import _RandomEmbedder
from thoughtbeam.client.base import collect_result
from thoughtbeam.errors import Cancelled, InvalidInput, NotFound, ThoughtbeamError, Unavailable
from thoughtbeam.policies import METHODS, Majority
from thoughtbeam.policies.events import Prune
from thoughtbeam.schema.background import SearchFilter, Submission

pytestmark = pytest.mark.anyio

ENGINE = {"length": 200, "seconds": 0.002}
CALLER = "default"


@pytest.fixture
async def start_coordinator(tokenizer_directory):
    async def start(database_url, engine=ENGINE, **settings):
        engines = [engine] if engine else []
        return await stack.enter_async_context(
            start_cluster(tokenizer_directory, *engines, database_url=database_url, **settings)
        )

    async with AsyncExitStack() as stack:
        yield start


async def submit_search(cluster, **options):
    query = make_query(**{"method": "majority", "traces": 4, "background": True, **options})
    return (await cluster.coordinator.background.submit_search(CALLER, Submission(query=query))).id


async def get_result(cluster, search_id):
    async with asyncio.timeout(30):
        return (
            await collect_result(cluster.coordinator.background.stream_search(CALLER, search_id, 0.02))
        ).unpack()


async def wait_for_checkpoint(cluster, token_count):
    """Return once the newest search has stored at least `token_count` tokens."""
    async with asyncio.timeout(30):
        while True:
            record = (await cluster.coordinator.background.list_searches(CALLER, SearchFilter())).data[0]
            assert record.ended_at is None
            if record.progress and record.progress.usage.generated_tokens >= token_count:
                return record.progress
            await asyncio.sleep(0.005)


def get_counter(cluster, prefix):
    lines = cluster.coordinator.get_metrics().decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"thoughtbeam_{prefix}"))


def list_contents(result):
    return [(trace.status, trace.token_ids, trace.logprobs, trace.thoughts) for trace in result.traces]


async def test_search_resumes_after_a_crash_with_the_result_of_an_undisturbed_one(
    start_coordinator, database_url
):
    first = await start_coordinator(database_url)
    search_id = await submit_search(first, detail=True)
    progress = await wait_for_checkpoint(first, 400)
    await first.coordinator.close()
    second = await start_coordinator(database_url, ENGINE | {"seconds": 0})
    result = await get_result(second, search_id)
    assert second.decoders[0].generated <= result.usage.generated_tokens - progress.usage.generated_tokens
    await second.wait_until(lambda: get_counter(second, "searches_total"))
    assert get_counter(second, "generated_tokens_total") == second.decoders[0].generated
    undisturbed = await second.search(make_query(method="majority", traces=4, detail=True))
    assert list_contents(result) == list_contents(undisturbed) and result.votes == undisturbed.votes
    assert not result.usage.complete


@pytest.mark.parametrize("method", [*sorted(METHODS), "replace-worst:interval=8"])
async def test_every_method_survives_repeated_handovers_with_exact_usage(
    start_coordinator, sqlite_url, method, monkeypatch, caplog
):
    monkeypatch.setattr("thoughtbeam.coordinator.coordinator.Embedder", _RandomEmbedder)
    policies, engine = {"replace-worst": "examples.replace_worst:ReplaceWorst"}, ENGINE | {"length": 130}
    clusters = [await start_coordinator(sqlite_url, engine, policies=policies)]
    search_id = await submit_search(clusters[0], method=method, budget=100_000)
    for _ in range(2):
        await clusters[-1].wait_until(lambda: clusters[-1].decoders[0].generated > 10)
        await clusters[-1].coordinator.drain(0)
        engine["seconds"] *= len(clusters) < 2
        clusters.append(await start_coordinator(sqlite_url, engine, policies=policies))
    result = await get_result(clusters[-1], search_id)
    check_result(result)
    token_counts = [cluster.decoders[0].generated for cluster in clusters]
    assert all(token_counts) and result.usage.generated_tokens == sum(token_counts) and result.usage.complete
    assert "starts again" not in caplog.text


@pytest.mark.parametrize("is_crash", [False, True])
async def test_attempts_share_one_budget(start_coordinator, database_url, is_crash):
    first = await start_coordinator(database_url)
    search_id = await submit_search(first, budget=500, force_answer=False)
    await wait_for_checkpoint(first, 100)
    await (first.coordinator.close() if is_crash else first.coordinator.drain(0))
    second = await start_coordinator(database_url)
    result = await get_result(second, search_id)
    token_count = first.decoders[0].generated + second.decoders[0].generated
    assert (result.stop_reason, result.settings.budget) == ("budget", 500)
    assert token_count <= 500 if is_crash else token_count == result.usage.generated_tokens == 500


async def test_resumed_search_forces_an_answer_within_its_budget(start_coordinator, sqlite_url):
    first = await start_coordinator(sqlite_url)
    search_id = await submit_search(first, method="majority", traces=8, budget=800)
    await wait_for_checkpoint(first, 100)
    await first.coordinator.drain(0)
    second = await start_coordinator(sqlite_url, {"length": 3000})
    result = await get_result(second, search_id)
    token_count = first.decoders[0].generated + second.decoders[0].generated
    assert (result.forced, result.answer) == (
        True,
        "4",
    ) and token_count == result.usage.generated_tokens <= 800


@pytest.mark.slow
async def test_deadline_counts_only_the_time_that_the_search_ran(start_coordinator, sqlite_url):
    first = await start_coordinator(sqlite_url, ENGINE | {"length": 3000})
    search_id = await submit_search(first, deadline=2)
    await wait_for_checkpoint(first, 40)
    await first.coordinator.drain(0)
    await asyncio.sleep(2)
    second = await start_coordinator(sqlite_url, ENGINE | {"length": 3000})
    assert (await get_result(second, search_id)).stop_reason == "deadline" and second.decoders[0].generated


async def test_stale_coordinator_cannot_write_after_losing_its_lease(start_coordinator, database_url):
    stale = await start_coordinator(database_url)
    search_id = await submit_search(stale)
    await wait_for_checkpoint(stale, 40)
    runner = stale.coordinator._runner
    (job,) = runner.jobs.values()
    for loop in runner._loops:  # It keeps running its search, and does not notice that the lease expires.
        loop.cancel()
    stale.decoders[0].seconds = 0.05
    current = await start_coordinator(database_url, ENGINE | {"seconds": 0.005})
    await current.wait_until(lambda: current.decoders[0].generated)
    stale.decoders[0].seconds = 0
    assert await job.task is None
    result = await get_result(current, search_id)
    check_result(result)
    assert result == await get_result(stale, search_id)
    await current.wait_until(lambda: get_counter(current, "searches_total") == 1)
    assert get_counter(stale, "searches_total") == 0


async def test_overlapping_coordinators_run_each_search_once(start_coordinator, database_url, monkeypatch):
    monkeypatch.setattr("thoughtbeam.coordinator.store.searches.LEASE_SECONDS", 60)
    engine = {"length": 20, "slots": 8}
    clusters = [await start_coordinator(database_url, engine) for _ in range(2)]
    search_ids = await asyncio.gather(
        *(submit_search(clusters[index % 2], seed=index) for index in range(30))
    )
    results = [await get_result(clusters[0], search_id) for search_id in search_ids]
    token_counts = [cluster.decoders[0].generated for cluster in clusters]
    assert all(token_counts) and sum(token_counts) == sum(result.usage.generated_tokens for result in results)


async def test_cancel_through_another_coordinator_frees_the_traces(start_coordinator, database_url):
    running = await start_coordinator(database_url, ENGINE | {"length": 3000})
    search_id = await submit_search(running)
    await wait_for_checkpoint(running, 1)
    other = (await start_coordinator(database_url, None)).coordinator.background
    async with aclosing(other.stream_search(CALLER, search_id, 0.02)) as events:
        assert (await anext(events)).running == 4
        assert (await other.cancel_search(CALLER, search_id)).status == "cancelled"
        with pytest.raises(Cancelled):
            await collect_result(events)
    await running.wait_until_idle()
    assert running.decoders[0].generated < 8000


async def test_only_a_service_with_the_same_setup_runs_a_search(start_coordinator, sqlite_url, caplog):
    search_id = await submit_search(await start_coordinator(sqlite_url, None))
    other = await start_coordinator(sqlite_url, {"length": 20}, vllm={"dtype": "float16"})
    await get_result(other, await submit_search(other))
    assert (await other.coordinator.background.get_search(CALLER, search_id)).status == "queued"
    assert "1 stored searches wait" in caplog.text
    compatible = await start_coordinator(sqlite_url, {"length": 20}, max_traces=9, vllm={"max_num_seqs": 9})
    assert (await get_result(compatible, search_id)).answer


async def test_policy_that_is_not_deterministic_starts_again(
    start_coordinator, sqlite_url, monkeypatch, caplog
):
    counter, begin = itertools.count(100), Majority.begin
    monkeypatch.setattr(Majority, "begin", lambda policy: [*begin(policy), Prune(next(counter))])
    first = await start_coordinator(sqlite_url)
    search_id = await submit_search(first)
    await wait_for_checkpoint(first, 40)
    await first.coordinator.drain(0)
    second = await start_coordinator(sqlite_url, ENGINE | {"seconds": 0})
    result = await get_result(second, search_id)
    assert result.usage.generated_tokens == second.decoders[0].generated and not result.usage.complete
    assert "starts again" in caplog.text


async def test_search_fails_after_five_coordinators_are_lost_with_it(
    start_coordinator, sqlite_url, monkeypatch
):
    monkeypatch.setattr("thoughtbeam.coordinator.background_job.CHECKPOINT_SECONDS", 60)
    search_id = await submit_search(await start_coordinator(sqlite_url, None))
    for _ in range(5):
        cluster = await start_coordinator(sqlite_url)
        await cluster.wait_until(lambda cluster=cluster: cluster.decoders[0].generated)
        await cluster.coordinator.close()
    with pytest.raises(ThoughtbeamError, match="5 coordinators in a row"):
        await get_result(await start_coordinator(sqlite_url), search_id)


async def test_query_that_only_an_engine_can_refuse_fails_later(start_coordinator, sqlite_url):
    cluster = await start_coordinator(sqlite_url, None)
    search_id = await submit_search(cluster, question="a" * 5000)
    await cluster.add()
    with pytest.raises(InvalidInput, match="too long"):
        await get_result(cluster, search_id)
    with pytest.raises(InvalidInput, match="too long"):
        await submit_search(cluster, question="a" * 5000)


async def test_background_searches_do_not_fill_the_foreground_queue(start_coordinator, sqlite_url):
    cluster = await start_coordinator(sqlite_url, {"length": 60, "slots": 4}, max_queue=1)
    search_ids = [await submit_search(cluster, seed=seed) for seed in range(12)]
    await cluster.wait_until(lambda: cluster.coordinator.queued_count > 1)
    assert (await cluster.search(make_query(method="majority", traces=4))).answer
    assert (await get_result(cluster, search_ids[-1])).answer


async def test_ended_search_is_removed_after_its_retention(start_coordinator, database_url, monkeypatch):
    monkeypatch.setattr("thoughtbeam.coordinator.background_runner._PURGE_INTERVAL_SECONDS", 0.02)
    cluster = await start_coordinator(database_url, None, retention_days=1e-7)
    background, (queued_id, ended_id) = (
        cluster.coordinator.background,
        [await submit_search(cluster) for _ in "ab"],
    )
    await background.cancel_search(CALLER, ended_id)
    with pytest.raises(NotFound):
        async with asyncio.timeout(10):
            while await background.get_search(CALLER, ended_id):
                pass
    assert (await background.get_search(CALLER, queued_id)).status == "queued"


async def test_drain_refuses_new_searches_and_finishes_foreground_ones(start_coordinator, sqlite_url):
    cluster = await start_coordinator(sqlite_url)
    foreground = cluster.start_search(method="majority")
    await cluster.wait_until(lambda: cluster.decoders[0].generated)
    drain = asyncio.create_task(cluster.coordinator.drain(30))
    for call in (cluster.start_search(), asyncio.create_task(submit_search(cluster))):
        with pytest.raises(Unavailable, match="stopping"):
            await call
    assert await drain and foreground.result().answer


async def test_full_database_refuses_new_searches_and_keeps_accepted_ones(start_coordinator, sqlite_url):
    from sqlalchemy import event

    cluster = await start_coordinator(sqlite_url, None)
    search_id, engine = (
        await submit_search(cluster, detail=True),
        cluster.coordinator._runner.store.database.engine,
    )
    page_limit = 1  # SQLite raises the limit to the current size, and then fails as on a full disk.
    event.listen(
        engine, "checkout", lambda connection, *_: connection.execute(f"PRAGMA max_page_count={page_limit}")
    )
    with pytest.raises(Unavailable, match="is full"):
        await submit_search(cluster, question="a" * 100_000)
    await cluster.add(length=200, seconds=0)
    assert (await cluster.search(make_query())).answer
    await cluster.wait_until(lambda: any(job.is_ending for job in cluster.coordinator._runner.jobs.values()))
    await asyncio.sleep(0.1)
    assert (await cluster.coordinator.background.get_search(CALLER, search_id)).status == "running"
    page_limit = 1 << 20
    assert (await get_result(cluster, search_id)).usage.complete


@pytest.mark.slow
async def test_database_restart_refuses_new_searches_and_loses_no_work(
    start_coordinator, postgresql, sqlite_url, caplog
):
    cluster = await start_coordinator(postgresql.create_database())
    search_id = await submit_search(cluster)
    await wait_for_checkpoint(cluster, 40)
    result = asyncio.create_task(get_result(cluster, search_id))
    await asyncio.sleep(0.05)
    await asyncio.to_thread(postgresql.stop)
    try:
        with pytest.raises(Unavailable, match="database of background searches is unavailable") as error:
            await submit_search(cluster)
        foreground = await cluster.search(make_query(method="majority"))
        await cluster.wait_until(lambda: cluster.coordinator.get_status().database == "unavailable")
    finally:
        await asyncio.to_thread(postgresql.start)
    token_count = (await result).usage.generated_tokens + foreground.usage.generated_tokens
    assert token_count == cluster.decoders[0].generated
    assert "The database failed" in caplog.text
    assert PASSWORD not in caplog.text + str(error.value) + cluster.coordinator.get_status().model_dump_json()
