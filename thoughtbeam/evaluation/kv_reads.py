"""Counts the context tokens that a search's decode steps attend to, with a shared prefix once a step.

A step generates one token of each running trace, and reads all the tokens before it.
"""

import heapq
from collections import defaultdict
from collections.abc import Sequence

from thoughtbeam.engine.protocol import TOKEN_COST_IN_KV_READS
from thoughtbeam.schema.results import Lane


def estimate_cost(kv_reads: float, token_count: float) -> float:
    """Return a measure of engine time. Reads dominate it for long traces, and tokens for short ones."""
    return kv_reads + TOKEN_COST_IN_KV_READS * token_count


def count_segment_reads(start: int, stop: int, end: int) -> int:
    """Return the reads of the positions from `start` to `stop` by a trace that grows to the length `end`."""
    return (stop - start) * (2 * end - start - stop - 1) // 2


def count_tree_reads(traces: Sequence[Lane], prompt_tokens: int, concurrency: int) -> int:
    """Return the reads of `traces`, in which each parent precedes its children.

    Results have no timing, so all traces decode at one speed. A fork starts when its parent reaches the
    fork point. Roots start in order, with at most `concurrency` of them and their descendants at once.
    """
    read_count = 0
    # For each parent id, the fork point of each child and the greatest length in that child's subtree.
    subtrees: dict[int | None, list[tuple[int, int]]] = defaultdict(list)
    for trace in reversed(traces):
        stop = end = trace.fork_at + trace.tokens
        for fork_at, subtree_end in sorted(subtrees.pop(trace.id, []), reverse=True):
            read_count += count_segment_reads(fork_at, stop, end)
            stop, end = fork_at, max(end, subtree_end)
        read_count += count_segment_reads(trace.fork_at, stop, end)
        subtrees[trace.parent].append((trace.fork_at, end))
    slot_end_steps = [0] * concurrency
    for fork_at, end in reversed(subtrees[None]):
        heapq.heapreplace(slot_end_steps, slot_end_steps[0] + end - fork_at)
    return read_count + prompt_tokens * max(slot_end_steps)
