"""The service's Prometheus metrics."""

import asyncio
import collections
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from thoughtbeam.errors import Cancelled, Expired, InvalidInput, Overloaded
from thoughtbeam.schema.results import Result
from thoughtbeam.schema.status import Status
from thoughtbeam.search.search import Search

_BUCKET_SECONDS = 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000
_SEARCH_COUNTERS = {
    "generated_tokens": "Tokens that traces generated.",
    "prunes": "Traces that a method pruned.",
    "evictions": "Traces evicted for KV memory.",
    "forks": "Forks that have begun to decode.",
    "fork_inherited_tokens": "Tokens that those forks inherited.",
    "fork_cached_tokens": "Inherited tokens that were in the prefix cache.",
}
_KEY_COUNTERS = {
    "searches": "Requests that have ended, by the name of their API key.",
    "prompt_tokens": "Prompt tokens of the searches that have started, by the name of their API key.",
    "generated_tokens": "Tokens that traces generated, by the name of their search's API key.",
}
_ENGINE_GAUGES = {
    "live_traces": "Traces on an engine.",
    "kv_tokens": "The size of an engine's KV cache, in tokens.",
    "free_kv_tokens": "The KV tokens that no trace holds.",
}
_FAILURE_REASONS = {
    InvalidInput: "invalid",
    Overloaded: "refused",
    Expired: "expired",
    Cancelled: "cancelled",
    asyncio.CancelledError: "cancelled",
}


@dataclass
class RequestOutcome:
    method: str
    result: Result | None = None


class Metrics:
    def __init__(self, known_methods: Container[str]) -> None:
        self._known_methods = known_methods
        self._registry = CollectorRegistry()
        common: dict[str, Any] = {"namespace": "thoughtbeam", "registry": self._registry}

        def create_histogram(name: str, description: str) -> Histogram:
            return Histogram(name, description, buckets=_BUCKET_SECONDS, **common)

        self.round_time = create_histogram("round_seconds", "The time between the closes of two rounds.")
        self.lost_engines = Counter("lost_engines", "Engine streams that broke.", **common)
        self._queue_wait = create_histogram(
            "queue_wait_seconds", "The time from arrival to the search's start."
        )
        self._search_time = create_histogram("search_seconds", "The time from arrival to the result.")
        self._ended_requests = Counter(
            "searches", "Requests that have ended, by stop reason or error.", ["method", "reason"], **common
        )
        self._current_searches = Gauge("current_searches", "Searches that run or wait.", ["state"], **common)
        self._counters = {name: Counter(name, text, **common) for name, text in _SEARCH_COUNTERS.items()}
        self._gauges = {
            name: Gauge(name, text, ["engine"], **common) for name, text in _ENGINE_GAUGES.items()
        }
        self._key_counters = {
            name: Counter(f"key_{name}", text, ["key"], **common) for name, text in _KEY_COUNTERS.items()
        }
        self._reported_counts: dict[Search, tuple[str, collections.Counter[str]]] = {}

    @contextmanager
    def record_request(self, method: str | None, caller: str) -> Iterator[RequestOutcome]:
        outcome = RequestOutcome(method or "")
        try:
            yield outcome
        except BaseException as error:
            self.count_outcome(outcome.method, caller, error)
            raise
        assert outcome.result is not None
        self.count_outcome(outcome.method, caller, outcome.result)

    def count_outcome(self, method: str, caller: str, outcome: Result | BaseException) -> None:
        """Count how a request ends. An unknown method gets the label "", to bound the label values."""
        if isinstance(outcome, Result):
            reason = outcome.stop_reason
            self._search_time.observe(outcome.seconds)
        else:
            reasons = (reason for cause, reason in _FAILURE_REASONS.items() if isinstance(outcome, cause))
            reason = next(reasons, "failed")
        self._ended_requests.labels(method if method in self._known_methods else "", reason).inc()
        self._key_counters["searches"].labels(caller).inc()

    @contextmanager
    def record_search(self, search: Search, caller: str, queue_seconds: float) -> Iterator[None]:
        """Include the tokens, prunes and forks of `search` in each scrape while it runs.

        What a resumed search did before its last checkpoint is not counted again.
        """
        if not search.tree.traces:
            self._queue_wait.observe(queue_seconds)
            self._key_counters["prompt_tokens"].labels(caller).inc(len(search.tree.prompt))
        self._reported_counts[search] = caller, _count_work(search)
        try:
            yield
        finally:
            self._update_counters(search)
            del self._reported_counts[search]

    def render(self, status: Status) -> bytes:
        for search in self._reported_counts:
            self._update_counters(search)
        self._current_searches.labels("running").set(status.searches)
        self._current_searches.labels("queued").set(status.queued_searches)
        for name, gauge in self._gauges.items():
            gauge.clear()
            for engine in status.engines:
                gauge.labels(engine.id).set(getattr(engine, name))
        return generate_latest(self._registry)

    def _update_counters(self, search: Search) -> None:
        (caller, reported_counts), counts = self._reported_counts[search], _count_work(search)
        increases = counts - reported_counts
        for name, increase in increases.items():
            self._counters[name].inc(increase)
        self._key_counters["generated_tokens"].labels(caller).inc(increases["generated_tokens"])
        self._reported_counts[search] = caller, counts


def _count_work(search: Search) -> collections.Counter[str]:
    traces = search.tree.traces
    forks = [
        trace
        for trace in traces
        if trace.parent is not None and trace.tokens and not trace.forced_token_count
    ]
    return collections.Counter(
        generated_tokens=sum(trace.generated_token_count for trace in traces),
        prunes=sum(trace.status == "pruned" for trace in traces),
        evictions=sum(trace.status == "evicted" for trace in traces),
        forks=len(forks),
        fork_inherited_tokens=sum(fork.fork_at for fork in forks),
        fork_cached_tokens=sum(fork.cached_inherited_tokens for fork in forks),
    )
