"""Builds a search's progress events and its result. Text is decoded outside the event loop."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from itertools import pairwise, zip_longest
from typing import Any, Protocol

from thoughtbeam.errors import InvalidInput, ThoughtbeamError
from thoughtbeam.models.files import ModelFiles
from thoughtbeam.policies.confidence import collect_evidence, estimate_confidence
from thoughtbeam.policies.events import Finished
from thoughtbeam.policies.scores import rank_by_score
from thoughtbeam.policies.tree import Trace
from thoughtbeam.policies.voting import Candidate, count_votes, resolve_groups
from thoughtbeam.schema.options import Query, SearchSettings
from thoughtbeam.schema.results import (
    Lane,
    PackedTraceRecord,
    Progress,
    Result,
    TraceColumns,
    TraceRecord,
    Usage,
    build_thoughts,
)
from thoughtbeam.search.search import Search

MAX_DETAIL_TOKENS = 20_000_000
"""The limit on the tokens of a result with `detail`. It allows 256 traces at a `max_tokens` of 65,536."""

# The trace tokens that one progress event reports as ended, or that one call in a thread decodes.
_BATCH_TOKENS = 50_000
_BACKLOG_INTERVAL_SECONDS = 0.1  # The time between progress events while ended traces wait to be reported.


class WatchedJob(Protocol):
    search: Search | None
    task: asyncio.Task

    @property
    def seconds(self) -> float: ...


def check_result_size(query: Query, settings: SearchSettings) -> None:
    """Raise `InvalidInput` if the search could produce a result that is too large to send."""
    token_count = settings.traces * settings.max_tokens
    if (query.detail or query.texts) and min(token_count, settings.budget or token_count) > MAX_DETAIL_TOKENS:
        raise InvalidInput(
            f"'{'detail' if query.detail else 'texts'}' is limited to {MAX_DETAIL_TOKENS:,} tokens, "
            f"but traces={settings.traces} and "
            f"max_tokens={settings.max_tokens} allow {token_count:,}: lower either, or set 'budget'"
        )


class ProgressBuilder:
    """Builds the progress events of one stream."""

    def __init__(self, includes_lanes: bool) -> None:
        self._includes_lanes = includes_lanes
        self._reported_ids: set[int] = set()
        self.has_unreported_ends = False
        """Whether the last event was full, and showed some ended traces as still running."""

    async def stream_progress(self, job: WatchedJob, interval_seconds: float) -> AsyncIterator[Progress]:
        """Yield an event at once and every `interval_seconds`, until the job's task is done."""
        while not job.task.done():
            yield await self.build_progress(job.search, job.seconds)
            timeout = _BACKLOG_INTERVAL_SECONDS if self.has_unreported_ends else interval_seconds
            await asyncio.wait([job.task], timeout=min(timeout, interval_seconds))

    async def build_progress(self, search: Search | None, seconds: float) -> Progress:
        progress = summarize_search(search, seconds)
        if search is None or not self._includes_lanes:
            return progress
        return progress.model_copy(update={"lanes": await self._build_lanes(search)})

    async def _build_lanes(self, search: Search) -> list[Lane]:
        traces = [trace for trace in search.tree.traces if trace.id not in self._reported_ids]
        batches = _split_into_batches([trace for trace in traces if trace.status])
        self.has_unreported_ends = len(batches) > 1
        lanes = {
            trace.id: Lane(**_get_lane_fields(trace) | {"status": None, "answer": None}) for trace in traces
        }
        if batches:
            self._reported_ids.update(trace.id for trace in batches[0])
            lanes |= await asyncio.to_thread(
                lambda: {trace.id: _build_ended_lane(search, trace) for trace in batches[0]}
            )
        return list(lanes.values())


def summarize_search(search: Search | None, seconds: float) -> Progress:
    """Return a progress event without lanes. `search` is None while the search waits for an engine."""
    if search is None:
        counts = dict.fromkeys(("rounds", "prunes", "forks", "evictions", "running", "completed"), 0)
        usage = Usage(prompt_tokens=0, generated_tokens=0, decode_steps=0, gpu_seconds=0)
        return Progress(**counts, votes=[], usage=usage, seconds=seconds, queued=True)
    status_counts = Counter(trace.status for trace in search.tree.traces)
    return Progress(
        **_compute_statistics(search, _count_candidates(search), seconds),
        queued=not search.tree.traces,
        running=status_counts[None],
        completed=status_counts["completed"],
    )


async def build_result(
    search: Search, query: Query, model_files: ModelFiles, scorer: str, seconds: float
) -> Result:
    """Return the result. With `detail` or `watch`, it is packed."""
    assert search.stop_reason is not None
    traces, candidates = search.tree.traces, _count_candidates(search)
    if not traces:
        raise ThoughtbeamError("the policy started no trace")
    best_ids = _rank_traces(search, candidates)[: search.settings.n or 1]

    def build_records(batch: list[Trace]) -> list[TraceRecord]:
        return [
            _build_record(search, trace, query, bool(search.settings.n) and trace.id in best_ids)
            for trace in batch
        ]

    # One call for each batch lets other searches use the thread pool in between.
    records = []
    for batch in _split_into_batches(traces):
        records += await asyncio.to_thread(build_records, batch)
    best_text = await asyncio.to_thread(search.decode_trace, traces[best_ids[0]])
    return Result(
        **_compute_statistics(search, candidates, seconds),
        question=query.question,
        answer=candidates[0].vote.answer if candidates else None,
        forced=bool(traces[best_ids[0]].forced_token_count),
        text=best_text.text,
        **best_text.parts._asdict(),
        text_trace=best_ids[0],
        best=best_ids,
        model=model_files.name,
        revision=model_files.revision,
        instruction_role=search.tokenizer.prompt_encoder.instruction_role,
        needs_thinking_field=search.tokenizer.needs_thinking_field,
        method=str(query.method),
        scorer="random" if search.settings.scoring == "random" else scorer,
        # A retry runs with the remainder of the budget, but the result describes the whole request.
        settings=search.settings.model_copy(update={"budget": query.budget}),
        stop_reason=search.stop_reason,
        distillers=search.engine_source.distiller_count,
        traces=records,
        decisions=search.decisions,
        prompt_token_ids=search.tree.prompt.tolist() if query.detail else None,
    )


def _split_into_batches(traces: list[Trace]) -> list[list[Trace]]:
    """Split `traces` in order, starting a new batch once the current one has `_BATCH_TOKENS` tokens."""
    batches: list[list[Trace]] = []
    token_count = _BATCH_TOKENS
    for trace in traces:
        if token_count >= _BATCH_TOKENS:
            batches.append([])
            token_count = 0
        batches[-1].append(trace)
        token_count += trace.length
    return batches


def _count_candidates(search: Search) -> list[Candidate]:
    return count_votes(search.vote_policy.completed, search.vote_policy.weights())


def _compute_statistics(search: Search, candidates: list[Candidate], seconds: float) -> dict[str, Any]:
    traces = search.tree.traces
    return {
        "rounds": search.round_count,
        "prunes": sum(trace.status == "pruned" for trace in traces),
        "forks": sum(trace.parent is not None and not trace.forced_token_count for trace in traces),
        "evictions": sum(trace.status == "evicted" for trace in traces),
        "votes": [candidate.vote for candidate in candidates],
        **(_compute_vote_confidence(search, candidates) if candidates else {}),
        "usage": Usage(
            prompt_tokens=len(search.tree.prompt),
            generated_tokens=sum(trace.generated_token_count for trace in traces),
            decode_steps=sum(trace.generated_token_count - trace.accepted_drafts for trace in traces),
            gpu_seconds=sum(trace.busy_seconds for trace in traces),
            complete=not search.has_unreported_work,
        ),
        "seconds": seconds,
    }


def _compute_vote_confidence(search: Search, candidates: list[Candidate]) -> dict[str, float]:
    traces, votes = search.tree.traces, [candidate.vote for candidate in candidates]
    truncated = [
        Finished(trace.standing, True, None, None) for trace in traces if trace.status == "truncated"
    ]
    ended = [
        (traces[trace.standing.trace].root.id, trace) for trace in [*search.vote_policy.completed, *truncated]
    ]
    total_weight = sum(vote.weight for vote in votes)
    return {
        "share": votes[0].weight / total_weight if total_weight else 1 / len(votes),
        "confidence": estimate_confidence(collect_evidence(ended, candidates[0]), search.inputs.calibration),
    }


def _rank_traces(search: Search, candidates: list[Candidate]) -> list[int]:
    """Return trace ids by their answer's rank in the vote, then completed before truncated, then by score."""
    traces = search.tree.traces
    vote_ranks = {candidate.group: rank for rank, candidate in enumerate(candidates)}
    completed = search.vote_policy.completed
    completed_ids = [finished.standing.trace for finished in completed]
    groups = dict(zip(completed_ids, resolve_groups(finished.group for finished in completed), strict=True))

    def get_sort_key(trace: int) -> tuple[bool, int, int, bool]:
        is_winner = bool(candidates) and trace == candidates[0].best_trace
        status_rank = {"completed": 0, "truncated": 1}.get(traces[trace].status or "", 2)
        return (
            not is_winner,
            vote_ranks.get(groups.get(trace), len(vote_ranks)),
            status_rank,
            not traces[trace].forced_token_count,
        )

    by_score = rank_by_score([trace.standing for trace in traces])
    return sorted((standing.trace for standing in by_score), key=get_sort_key)


def _get_lane_fields(trace: Trace) -> dict[str, Any]:
    return {
        "id": trace.id,
        "parent": trace.parent.id if trace.parent else None,
        "fork_at": trace.fork_at,
        "engine": trace.engine,
        "status": trace.status,
        "tokens": trace.generated_token_count,
        "score": trace.score,
        "answer": trace.answer,
    }


def _build_ended_lane(search: Search, trace: Trace) -> Lane:
    return Lane(**_get_lane_fields(trace), thoughts=build_thoughts(_build_thought_columns(search, trace)))


def _build_record(search: Search, trace: Trace, query: Query, is_requested: bool) -> TraceRecord:
    is_requested |= query.texts and trace.status == "completed"
    includes_text = is_requested or search.policy.returns_samples
    fields = _get_lane_fields(trace) | {
        "cached_tokens": trace.cached_inherited_tokens,
        "seed": trace.seed,
        "temperature": trace.temperature,
        "pauses": trace.pauses,
        "forced_tokens": trace.forced_token_count,
        "passed": trace.passed,
        "verifier_score": trace.verifier_score,
        "verifier_error": trace.verifier_error,
    }
    if includes_text:
        trace_text = search.decode_trace(trace)
        fields |= {"text": trace_text.text, **(trace_text.parts._asdict() if is_requested else {})}
    if not (query.detail or query.watch):
        return TraceRecord(**fields)
    columns = _build_thought_columns(search, trace)
    if query.detail:
        columns = columns._replace(
            text=search.decode_trace(trace).text,
            token_ids=trace.tokens,
            logprobs=trace.logprobs,
            confidences=trace.confidences,
        )
    return PackedTraceRecord(**fields, compressed_columns=columns.compress())


def _build_thought_columns(search: Search, trace: Trace) -> TraceColumns:
    offsets = [*trace.get_thought_offsets(), len(trace.tokens) - trace.has_end_token]
    inherited_count = trace.fork_at - len(search.tree.prompt)
    texts = search.tokenizer.decode_segments(
        trace.get_output_tokens(), [inherited_count + offset for offset in offsets]
    )
    columns = TraceColumns([], [], [], [])
    for (start, stop), text, score, hidden_states in zip_longest(
        pairwise(offsets), texts, trace.scores, trace.features
    ):
        if start < stop:
            columns.thought_texts.append(text)
            columns.thought_token_counts.append(stop - start)
            columns.thought_scores.append(score)
            columns.thought_hidden_states.append(hidden_states)
    return columns
