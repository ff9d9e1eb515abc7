"""Times grouping 256 answers to one question, and optionally lists the answers that are merged.

    .venv/bin/python -m benchmarks.grouping POOL.jsonl... [--merges]

Each line of a pool is a question, with its `id` and its `traces`, each with an `answer`. Pools whose file
names end in the same `-CONTEST` hold the same questions. Every timing starts with empty caches.
"""

import json
import random
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.arguments import build_parser
from thoughtbeam.answers.equality import compute_cached_key, compute_key
from thoughtbeam.answers.sympy_pool import canonicalize_formula
from thoughtbeam.policies.voting import resolve_groups


def group_answers(answers: list[str]) -> list[str | None]:
    return resolve_groups(map(compute_key, answers))


def print_merges(label: str, answers: list[str]) -> None:
    """Print each group whose answers differ by more than spaces and the spelling of fractions."""
    spellings = defaultdict(set)
    for group, answer in zip(group_answers(answers), answers, strict=True):
        spellings[group].add(answer.replace(" ", "").replace("dfrac", "frac"))
    for group_spellings in spellings.values():
        if len(group_spellings) > 1:
            print(f"{label}: {'  |  '.join(sorted(group_spellings))}")


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("pools", nargs="+", type=Path)
    parser.add_argument("--merges", action="store_true")
    arguments = parser.parse_args()
    answers_by_question = defaultdict(list)
    for path in arguments.pools:
        for question in map(json.loads, path.read_text().splitlines()):
            answers = [trace["answer"] for trace in question["traces"] if trace["answer"]]
            answers_by_question[path.stem.rpartition("-")[2], question["id"]] += answers

    start_time = time.perf_counter()
    compute_key(r"\sqrt{2}")
    print(f"Starting the SymPy worker, once: {time.perf_counter() - start_time:.1f} s")
    timings = defaultdict(list)
    for (contest, question_id), answers in answers_by_question.items():
        if not answers:
            continue
        sample = random.Random(0).choices(answers, k=256)
        canonicalize_formula.cache_clear()
        compute_cached_key.cache_clear()
        start_time = time.perf_counter()
        group_answers(sample)
        timings[contest].append(1000 * (time.perf_counter() - start_time))
        if arguments.merges:
            print_merges(f"{contest} {question_id}", answers)
    for contest, milliseconds in timings.items():
        p50, p90, maximum = np.percentile(milliseconds, [50, 90, 100])
        print(f"{contest}: median {p50:.0f} ms, 90th percentile {p90:.0f} ms, maximum {maximum:.0f} ms")


if __name__ == "__main__":
    main()
