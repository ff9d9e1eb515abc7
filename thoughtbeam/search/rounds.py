"""The barrier between a search's rounds, and the cut that a policy ranks there."""

from collections import defaultdict
from collections.abc import Sequence

from thoughtbeam.policies.events import Standing
from thoughtbeam.search.engine_client import EngineClient
from thoughtbeam.search.live_trace import LiveTrace


def is_round_complete(running: Sequence[LiveTrace]) -> bool:
    return any(live.has_reached_round_end for live in running) and all(
        live.skips_round_barrier or live.has_reached_round_end for live in running
    )


def snapshot_trace(live: LiveTrace) -> Standing:
    """Return the trace as it was at its round end, although its engine may have decoded further."""
    trace = live.trace
    boundary = trace.find_last_boundary(live.round_end_position)
    is_forkable = boundary.position > trace.fork_at and not live.is_concluding()
    own_tokens = min(trace.length, live.round_end_position) - trace.fork_at
    return Standing(trace.id, own_tokens, boundary.score, is_forkable, trace.inherited_token_count)


def start_next_round(running: Sequence[LiveTrace], round_tokens: int) -> None:
    round_ends: dict[EngineClient, dict[int, int]] = defaultdict(dict)
    for live in running:
        live.skips_round_barrier = live.is_queued
        if live.has_reached_round_end and not live.requested_status and live.engine:
            live.round_end_position += round_tokens
            round_ends[live.engine][live.key] = live.round_end_position
    for engine, positions_by_key in round_ends.items():
        engine.set_round_ends(positions_by_key)
