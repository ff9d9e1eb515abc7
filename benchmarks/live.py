"""Summarizes live results: their accuracy, their forks, and their forced answers.

.venv/bin/python -m benchmarks.live RESULTS...
"""

from pathlib import Path

import numpy as np

from benchmarks.arguments import build_parser
from benchmarks.result_files import read_results
from thoughtbeam.evaluation.intervals import bootstrap_interval, estimate_bounded_mean
from thoughtbeam.evaluation.journal import ResultRecord


def format_accuracy(results: list[ResultRecord]) -> str:
    estimate = estimate_bounded_mean(np.array([bool(result.correct) for result in results], float))
    return "{} questions, {:.1%} correct ({:.1%} to {:.1%})".format(
        len(results), estimate.mean, *estimate.interval
    )


def print_forks(results: list[ResultRecord]) -> None:
    """Compare the completed forks of each search with its completed roots."""
    rows, agreements = [], []
    for result in results:
        completed = [
            trace for trace in result.traces if trace.status == "completed" and not trace.forced_tokens
        ]
        forks = [trace for trace in completed if trace.parent is not None]
        roots = [trace for trace in completed if trace.parent is None]
        if forks and roots:
            rows.append(
                [np.mean([(result.grade_trace(t), t.tokens) for t in group], 0) for group in (forks, roots)]
            )
        for fork in forks:
            parent = result.traces[fork.parent]
            if parent.status == "completed" and not result.grade_trace(parent):
                others = [root.answer == parent.answer for root in roots if root.id != parent.id]
                agreements.append((fork.answer == parent.answer, np.mean(others or [0])))
    if not rows:
        return
    means, gains = np.mean(rows, 0), np.array(rows)[:, 0, 0] - np.array(rows)[:, 1, 0]
    print(
        f"In {len(rows)} searches, a fork takes {means[0, 1]:.0f} tokens and a root {means[1, 1]:.0f}.",
        "A fork is correct {:+.1%} more often ({:+.1%} to {:+.1%}).".format(
            gains.mean(), *bootstrap_interval(gains)
        ),
        "It repeats a parent's wrong answer {:.0%} of the time, and another root {:.0%}.".format(
            *np.mean(agreements, 0)
        ),
    )


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    results = list(read_results(parser.parse_args().files))
    mean_tokens = np.mean([result.usage.generated_tokens for result in results])
    print(f"All: {format_accuracy(results)}, {mean_tokens:,.0f} tokens each")
    if forced := [result for result in results if result.forced]:
        print(f"Forced: {format_accuracy(forced)}")
        print(f"Not forced: {format_accuracy([result for result in results if not result.forced])}")
    print_forks(results)


if __name__ == "__main__":
    main()
