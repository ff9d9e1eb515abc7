"""Times the same traces through each interface, and on a bare engine that gets them all as one batch.

.venv/bin/python -m benchmarks.interfaces
"""

import asyncio
import os
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import grpc
import httpx

from benchmarks.arguments import SMALL_MODEL, build_parser
from benchmarks.bare_engine import configure_engine_process, load_bare_engine, run_until_idle, start_trace
from benchmarks.pairs import format_speedup, run_interleaved, time_call
from benchmarks.result_files import read_results
from benchmarks.service import AUTH_HEADERS, GRPC_METADATA, RunningService, start_service
from thoughtbeam import Client, Result
from thoughtbeam.engine.engine import Engine
from thoughtbeam.evaluation.bulk import answer_questions
from thoughtbeam.evaluation.journal import Journal
from thoughtbeam.evaluation.questions import Questions
from thoughtbeam.models import download
from thoughtbeam.protos import engine_pb2 as pb
from thoughtbeam.protos import search_pb2
from thoughtbeam.protos.search_pb2_grpc import SearchStub
from thoughtbeam.schema.options import Options


class Case(NamedTuple):
    question_count: int
    trace_count: int
    max_tokens: int


MESSAGES = [{"role": "user", "content": "Explain in detail how a rainbow forms."}]
CASES = {"small": Case(1, 1, 16), "large": Case(1, 32, 48), "file": Case(24, 4, 16)}

Calls = dict[str, Callable[[], object]]


def decode_traces(engine: Engine, results: Sequence[Result]) -> None:
    """Generate all the traces of `results` again, from the same prompts and seeds, as one batch."""
    traces = [(result, trace) for result in results for trace in result.traces]
    for key, (result, trace) in enumerate(traces):
        settings = result.settings
        sampling = pb.Sampling(
            seed=trace.seed, temperature=settings.temperature, top_k=settings.top_k, top_p=settings.top_p
        )
        assert result.prompt_token_ids, "the result was not requested with detail=True"
        start_trace(engine, key, result.prompt_token_ids, sampling, settings.max_tokens, settings.stride)
    token_count = sum(len(update.tokens) for update in run_until_idle(engine))
    expected_count = sum(result.usage.generated_tokens for result in results)
    assert token_count == expected_count, (
        f"the bare engine generated {token_count} of {expected_count} tokens"
    )


def run_questions(client: Client, question_count: int, **options: Any) -> Sequence[Result]:
    """Answer generated word problems as `thoughtbeam run` does."""
    questions = Questions([f"word-problems:{question_count}"])
    with tempfile.TemporaryDirectory() as output_directory:
        output_path = Path(output_directory, "results.jsonl")
        with Journal(output_path, questions, Options.parse(options)) as journal:
            asyncio.run(answer_questions(client, journal, lambda journal: None))
        return list(read_results([output_path]))


def build_search_calls(service: RunningService, options: dict) -> tuple[Sequence[Result], Calls]:
    """Return the detailed result of one search, and a call that repeats it through each interface."""
    http = httpx.Client(base_url=f"{service.url}/v1", headers=AUTH_HEADERS, timeout=None)
    stub = SearchStub(grpc.insecure_channel(service.grpc_address))

    def post_request(path: str, **body: object) -> None:
        http.post(path, json={"messages": MESSAGES, **body}).raise_for_status()

    return [service.handle_client.solve(messages=MESSAGES, detail=True, **options)], {
        "Python client": partial(service.handle_client.solve, messages=MESSAGES, **options),
        "Python client, by URL": partial(service.http_client.solve, messages=MESSAGES, **options),
        "gRPC": partial(stub.Solve, search_pb2.Query(messages=MESSAGES, **options), metadata=GRPC_METADATA),
        "/v1/solve": partial(post_request, "/solve", **options),
        "/v1/solve, streamed": partial(post_request, "/solve", **options, stream=True),
        "/v1/chat/completions": partial(post_request, "/chat/completions", search=options),
    }


def build_run_calls(
    service: RunningService, options: dict, question_count: int
) -> tuple[Sequence[Result], Calls]:
    """Return the detailed results of one run, and a call that repeats it through each client."""
    return run_questions(service.handle_client, question_count, detail=True, **options), {
        "run": partial(run_questions, service.handle_client, question_count, **options),
        "run --url": partial(run_questions, service.http_client, question_count, **options),
    }


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--pairs", type=int, default=5)
    arguments = parser.parse_args()
    with start_service(arguments.model) as service:
        configure_engine_process("cpu", len(os.sched_getaffinity(0)))
        engine = load_bare_engine(download.fetch_model_files(arguments.model, None))
        for case_name in arguments.cases:
            question_count, trace_count, max_tokens = CASES[case_name]
            print(f"{question_count} x {trace_count} traces of {max_tokens} tokens")
            options = {"method": "majority", "traces": trace_count, "max_tokens": max_tokens, "seed": 0}
            results, calls = (
                build_search_calls(service, options)
                if question_count == 1
                else build_run_calls(service, options, question_count)
            )
            decode_traces(
                engine, results
            )  # After this, both engines have the prompts in their prefix caches.
            calls = {"bare engine": partial(decode_traces, engine, results), **calls}
            timings = run_interleaved(
                {name: partial(time_call, call) for name, call in calls.items()}, arguments.pairs
            )
            for name, seconds in timings.items():
                speedup = format_speedup(seconds, timings["bare engine"])
                print(f"  {name:22} {median(seconds):6.2f} s  {speedup}", flush=True)


if __name__ == "__main__":
    main()
