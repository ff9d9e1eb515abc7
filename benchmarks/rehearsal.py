"""Runs the whole service over simulated H100s, with recorded trace lengths and no options in any request.

    .venv/bin/python -m benchmarks.rehearsal POOL...

Each POOL is a file that `thoughtbeam replay` reads. All times are simulated.
"""

from pathlib import Path
from statistics import fmean, median

from benchmarks.arguments import build_parser
from benchmarks.simulation.gpu import TraceOutcomes
from benchmarks.simulation.service import Rehearsal, rehearse
from thoughtbeam.evaluation.pools import read_pools
from thoughtbeam.policies import METHODS

_HEADER = (
    "| Method | Engines | Traces | Concurrent | Searches an hour | Median minutes | Sharing "
    "| Evictions | Pauses | Recomputed |"
)


def read_questions(paths: list[Path], length_scale: float = 1) -> list[TraceOutcomes]:
    """Return each recorded trace's length times `length_scale`, and the index of its answer, by question."""
    questions: list[TraceOutcomes] = []
    for pool in (pool for path in paths for pool in read_pools(path)):
        answers = list(dict.fromkeys(trace.answer for trace in pool.traces))
        questions.append(
            [(round(length_scale * trace.tokens), answers.index(trace.answer)) for trace in pool.traces]
        )
    return questions


def format_row(method: str, rehearsal: Rehearsal) -> str:
    results, counters = rehearsal.results, rehearsal.counters
    cells = [
        method,
        rehearsal.engine_count,
        results[0].settings.traces,
        rehearsal.min_concurrent_searches or "all",
        f"{rehearsal.searches_per_hour:.1f}",
        f"{median(rehearsal.search_seconds) / 60:.1f}",
        f"{counters.attended_tokens / counters.distinct_tokens:.2f}",
        f"{fmean(result.evictions for result in results):.1f}",
        f"{fmean(sum(trace.pauses for trace in result.traces) for result in results):.1f}",
        f"{rehearsal.recomputed_fraction:.1%}",
    ]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("pools", metavar="POOL", type=Path, nargs="+")
    parser.add_argument("--methods", nargs="+", default=list(METHODS))
    parser.add_argument("--engines", type=int, nargs="+", default=[1, 2, 8])
    parser.add_argument("--searches", type=int, default=30, help="The number of searches for each engine.")
    parser.add_argument("--length-scale", type=float, default=1, help="A factor on the recorded lengths.")
    parser.add_argument("--typical-length", type=int, help="Overrides the profile's 30,000 tokens.")
    arguments = parser.parse_args()
    questions = read_questions(arguments.pools, arguments.length_scale)[: arguments.searches]
    print(f"Simulated. Evictions and pauses are for each search.\n\n{_HEADER}")
    for method in arguments.methods:
        options = {"default_options": {"method": method}, "typical_length": arguments.typical_length}
        for engine_count in arguments.engines:
            # A method that runs one trace at a time needs many callers to fill an engine.
            caller_count = engine_count * (12 if method in ("single", "adaptive-consistency") else 3)
            search_count = engine_count * len(questions)
            rehearsal = rehearse(questions, caller_count, search_count, engines=engine_count, **options)
            print(format_row(method, rehearsal), flush=True)
        sequential = rehearse(questions, 1, 5, max_engines=8, **options)
        assert sequential.engine_count == 1, f"one sequential caller of {method} added an engine"


if __name__ == "__main__":
    main()
