"""Reads from a result how much of each fork's prefix was in the prefix cache."""

from typing import NamedTuple

from thoughtbeam.schema.results import Result


class ForkPrefix(NamedTuple):
    cached_tokens: int
    inherited_tokens: int


def list_fork_prefixes(result: Result) -> list[ForkPrefix]:
    """Return the prefix of each fork that generated at least one token."""
    return [
        ForkPrefix(trace.cached_tokens or 0, trace.fork_at)
        for trace in result.traces
        if trace.parent is not None and trace.tokens and not trace.forced_tokens
    ]
