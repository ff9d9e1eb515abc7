"""Runs the same Gambit searches on two real CPU engines, with cost-based and with round-robin placement.

.venv/bin/python -m benchmarks.placement
"""

import asyncio
import itertools
import os
import time
from collections.abc import Sequence
from functools import partial
from multiprocessing.connection import Connection
from statistics import mean
from unittest.mock import patch

from benchmarks.arguments import SMALL_MODEL, build_parser
from benchmarks.bare_engine import configure_engine_process, load_bare_engine
from benchmarks.engine_processes import serve_engines, start_engine_processes
from benchmarks.forks import ForkPrefix, list_fork_prefixes
from benchmarks.pairs import format_speedup
from thoughtbeam.models import download
from thoughtbeam.models.files import ModelFiles
from thoughtbeam.policies.tree import Trace
from thoughtbeam.schema.options import Query
from thoughtbeam.search.engine_client import EngineClient
from thoughtbeam.search.placement import EngineAssignment, Placement

TOPICS = ["a rainbow forms", "bread rises", "tides work", "vaccines work", "glass is made", "birds navigate"]
OPTIONS = {"method": "gambit", "traces": 8, "max_tokens": 128, "warmup": 48, "swap": 2, "stride": 16}


async def run_engine(model_files: ModelFiles, id_prefix: str, pipe: Connection) -> None:
    configure_engine_process("cpu", max(1, len(os.sched_getaffinity(0)) // 2))
    await serve_engines(pipe, id_prefix, [partial(load_bare_engine, model_files)])


async def compare_placements(model: str, pair_count: int) -> None:
    model_files = download.fetch_model_files(model, None)
    select_by_cost, trace_indices, request_ids = Placement.select_engine, itertools.count(), itertools.count()

    def select_round_robin(
        placement: Placement, trace: Trace, engines: Sequence[EngineClient]
    ) -> EngineAssignment:
        return select_by_cost(placement, trace, [engines[next(trace_indices) % len(engines)]])

    selectors = {"cost-based": select_by_cost, "round-robin": select_round_robin}
    seconds_per_token: dict[str, list[float]] = {name: [] for name in selectors}
    prefixes: dict[str, list[ForkPrefix]] = {name: [] for name in selectors}
    workers = [partial(run_engine, model_files, id_prefix) for id_prefix in "ab"]
    async with start_engine_processes(model_files, *workers) as (coordinator, _):
        await coordinator.solve(Query(question="Warm up.", method="majority", traces=4, max_tokens=4))
        for pair_index in range(pair_count):
            for name in list(selectors)[:: -1 if pair_index % 2 else 1]:
                # The id makes each prompt unique, so that no search hits the prefix cache of another.
                content = f"{next(request_ids)}. Explain in detail how {TOPICS[pair_index % len(TOPICS)]}."
                query = Query.parse(
                    {"messages": [{"role": "user", "content": content}], "seed": pair_index, **OPTIONS}
                )
                with patch.object(Placement, "select_engine", selectors[name]):
                    start_time = time.perf_counter()
                    result = await coordinator.solve(query)
                    seconds = time.perf_counter() - start_time
                seconds_per_token[name].append(seconds / result.usage.generated_tokens)
                prefixes[name] += list_fork_prefixes(result)
    for name in selectors:
        recomputed_tokens = sum(prefix.inherited_tokens - prefix.cached_tokens for prefix in prefixes[name])
        print(
            f"{name:12} {1000 * mean(seconds_per_token[name]):.1f} ms a token; "
            f"{len(prefixes[name])} forks recomputed {recomputed_tokens} tokens"
        )
    print("speedup over round-robin:", format_speedup(*seconds_per_token.values()))


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--pairs", type=int, default=5)
    arguments = parser.parse_args()
    asyncio.run(compare_placements(arguments.model, arguments.pairs))


if __name__ == "__main__":
    main()
