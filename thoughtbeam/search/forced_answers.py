"""Has the best unfinished traces answer, after a search has ended with no completed trace."""

import asyncio
from dataclasses import replace

from thoughtbeam.models.trace_reader import TraceReader
from thoughtbeam.policies.policy import Policy
from thoughtbeam.policies.tree import Trace
from thoughtbeam.search.search import Search
from thoughtbeam.search.sizing import Footprint


class _ForcedVote(Policy):
    """Counts the votes of the forced traces, by score if the search's own method does."""

    @property
    def round_tokens(self) -> int:
        return 0


class _BoxWatcher:
    """Ends a forced trace once it has closed the box that was opened for it."""

    def __init__(self, reader: TraceReader) -> None:
        self._reader = reader

    def has_stopped(self, trace: Trace) -> bool:
        depth = 1
        for character in self._reader.decode(trace.tokens[trace.forced_token_count :]).text:
            if not (depth := depth + (character == "{") - (character == "}")):
                return True
        return False


async def force_answers(search: Search, deadline: float | None) -> None:
    """Add the forced traces to the tree of `search`, which has run, and make their vote its `vote_policy`."""
    reserve, tree = search.inputs.answer_reserve, search.tree
    is_late = deadline is not None and asyncio.get_running_loop().time() >= deadline
    if reserve is None or search.policy.completed or search.is_suspended or is_late:
        return
    starts = await asyncio.to_thread(reserve.select_starts, tree, search.settings.max_tokens)
    if not (starts := starts[: await search.grant_remaining_budget(reserve.trace_tokens, len(starts))]):
        return
    settings = search.settings.model_copy(update={"traces": len(starts), "budget": None, "n": None})
    # The parents' memory has just been freed, so the forced traces must not wait for a reservation.
    inputs = replace(search.inputs, answer_reserve=None, footprint=Footprint(0, 1))
    forced_search = Search(_ForcedVote(settings), inputs, search.engine_source, continued_search=search)
    search.vote_policy = forced_search.policy
    for parent, position, forced_tokens in starts:
        trace = tree.add_forced_trace(parent, position, forced_tokens, inputs.reports_confidences)
        live = forced_search.add_live_trace(trace)
        live.max_length = position + reserve.trace_tokens
        if reserve.lead:
            live.stop_watcher = _BoxWatcher(inputs.reader)
    await forced_search.run(deadline, lambda: None, lambda _: None)
    search.has_unreported_work |= forced_search.has_unreported_work
