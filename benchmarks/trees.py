"""Builds the batches that benchmarks time, as one list of tokens for each trace. The command

    thoughtbeam solve QUESTION --method gambit --traces 64 --json | python -m benchmarks.trees

prints the tree of a real search, in the form of the files in `recorded/`.
"""

import json
import random
import sys
from pathlib import Path

TokenLists = list[list[int]]


def build_balanced_tree(trace_count: int, *levels: tuple[int, int]) -> TokenLists:
    """Build traces from `levels`, each a number of equal groups and the tokens that a group shares."""
    rng = random.Random(repr((trace_count, levels)))
    parts = [
        [make_random_tokens(rng, token_count) for _ in range(group_count)]
        for group_count, token_count in levels
    ]
    return [
        [token for part in parts for token in part[trace_index * len(part) // trace_count]]
        for trace_index in range(trace_count)
    ]


def load_recorded_tree(name: str, mean_length: int) -> TokenLists:
    """Return the running traces of a recorded search, scaled to a mean length of `mean_length`."""
    nodes = json.loads((Path(__file__).with_name("recorded") / f"{name}.json").read_bytes())["traces"]
    running = [length for *_, length, is_running in nodes if is_running]
    scale, rng = mean_length * len(running) / sum(running), random.Random(name)
    prompt = make_random_tokens(rng, round(scale * nodes[0][1]))
    token_lists: TokenLists = []
    for parent, fork_at, length, _ in nodes:
        inherited = prompt if parent is None else token_lists[parent][: round(scale * fork_at)]
        token_lists.append(inherited + make_random_tokens(rng, round(scale * length) - len(inherited)))
    return [tokens for tokens, node in zip(token_lists, nodes, strict=True) if node[3]]


def make_random_tokens(rng: random.Random, count: int) -> list[int]:
    return rng.choices(range(100, 300), k=count)


def build_block_tables(traces: TokenLists, block_size: int) -> list[list[int]]:
    """Return the block tables that a prefix cache would assign. A trace's last block is never shared."""
    block_ids: dict[tuple, int] = {}
    tables = []
    for trace_index, tokens in enumerate(traces):
        table = [-1]
        for start in range(0, len(tokens), block_size):
            is_last = start + block_size >= len(tokens)
            content = trace_index if is_last else tuple(tokens[start : start + block_size])
            table.append(block_ids.setdefault((table[-1], content), len(block_ids)))
        tables.append(table[1:])
    return tables


def compute_sharing_factor(traces: TokenLists) -> float:
    """Return the mean number of traces that read each block."""
    blocks = [block for table in build_block_tables(traces, 16) for block in table]
    return len(blocks) / len(set(blocks))


def _extract_tree(result: dict) -> dict:
    """Return the tree at the middle forking round, as rows of (parent, fork_at, length, is_running)."""
    decisions, interval = result["decisions"], result["settings"]["interval"]
    middle_decision = decisions[len(decisions) // 2]
    fork_rounds = {child: decision["round"] for decision in decisions for child in decision["forked"]}
    rows = []
    for trace in result["traces"]:
        if (rounds := middle_decision["round"] - fork_rounds.get(trace["id"], 0)) > 0:
            length = trace["fork_at"] + min(trace["tokens"], rounds * interval)
            rows.append([trace["parent"], trace["fork_at"], length, trace["id"] in middle_decision["ranked"]])
    return {
        "model": result["model"],
        "settings": result["settings"],
        "round": middle_decision["round"],
        "traces": rows,
    }


if __name__ == "__main__":
    print(json.dumps(_extract_tree(json.load(sys.stdin))))
