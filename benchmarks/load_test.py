"""Measures the service's response to a disconnect, to ten times its capacity, and to the loss of an engine.

.venv/bin/python -m benchmarks.load_test [disconnect] [overload] [kill]
"""

import asyncio
import json
import os
import random
import signal
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from benchmarks.arguments import SMALL_MODEL, build_parser
from benchmarks.service import (
    RunningService,
    count_live_traces,
    encode_http_request,
    start_service,
    wait_for_status,
)

# At this temperature a trace almost never samples its end token.
LONG_QUERY: dict[str, Any] = {
    "question": "Write a long story.",
    "method": "majority",
    "temperature": 5,
    "top_k": 0,
    "seed": 0,
}
SOLVE = "POST /v1/solve"


class Response(NamedTuple):
    status_code: int
    latency_seconds: float


@asynccontextmanager
async def open_request(
    service: RunningService, method_and_path: str, body: dict | None = None
) -> AsyncIterator[asyncio.StreamReader]:
    """Send a request on a raw socket, since an HTTP library would use more CPU than the gateway does."""
    reader, writer = await asyncio.open_connection("127.0.0.1", service.port)
    try:
        writer.write(encode_http_request(method_and_path, json.dumps(body).encode() if body else b""))
        yield reader
    finally:
        writer.close()


async def time_request(service: RunningService, method_and_path: str, body: dict | None = None) -> Response:
    start_time = time.monotonic()
    async with open_request(service, method_and_path, body) as reader:
        status_code = int((await reader.readline()).split()[1])
    return Response(status_code, time.monotonic() - start_time)


async def measure_disconnect(service: RunningService, repeat_count: int) -> None:
    seconds = []
    for stream in (False, True) * repeat_count:
        async with open_request(service, SOLVE, {**LONG_QUERY, "traces": 8, "stream": stream}):
            await wait_for_status(service, lambda status: count_live_traces(status) == 8)
        start_time = time.monotonic()
        await wait_for_status(service, lambda status: not count_live_traces(status))
        seconds.append(time.monotonic() - start_time)
    print(
        f"A disconnect frees 8 traces in {median(seconds):.2f} s "
        f"(at most {max(seconds):.2f} s, of {len(seconds)})"
    )


async def measure_throughput(service: RunningService, clients: list[Coroutine], seconds: float) -> float:
    """Run `clients`, and return the tokens a second over `seconds`, after a warmup of a quarter of that."""

    async def sample_token_counter() -> tuple[float, float]:
        async with open_request(service, "GET /metrics") as reader:
            await reader.readuntil(b"\nthoughtbeam_generated_tokens_total ")
            return float(await reader.readline()), time.monotonic()

    tasks = [asyncio.create_task(client) for client in clients]
    await asyncio.sleep(seconds / 4)
    initial_count, start_time = await sample_token_counter()
    await asyncio.sleep(seconds)
    final_count, end_time = await sample_token_counter()
    for task in tasks:
        task.cancel()
    await wait_for_status(
        service, lambda status: not count_live_traces(status) and not status.queued_searches
    )
    return (final_count - initial_count) / (end_time - start_time)


async def measure_overload(service: RunningService, repeat_count: int, seconds: float) -> None:
    query = {**LONG_QUERY, "traces": 8, "max_tokens": 24}
    responses: list[Response] = []
    health_responses: list[Response] = []

    async def send_requests_forever() -> None:
        while True:
            await time_request(service, SOLVE, query)

    async def poll_health() -> None:
        while True:
            health_responses.append(await time_request(service, "GET /healthz"))
            await asyncio.sleep(1)

    async def record_response() -> None:
        responses.append(await time_request(service, SOLVE, query))

    async def send_poisson_arrivals(requests_per_second: float) -> None:
        rng = random.Random(0)
        async with asyncio.TaskGroup() as group:
            while True:
                group.create_task(record_response())
                await asyncio.sleep(rng.expovariate(requests_per_second))

    for _ in range(repeat_count):
        responses.clear()
        health_responses.clear()
        peak_throughput = await measure_throughput(
            service, [send_requests_forever() for _ in range(24)], seconds
        )
        request_rate = 10 * peak_throughput / (query["traces"] * query["max_tokens"])
        overload_throughput = await measure_throughput(
            service, [send_poisson_arrivals(request_rate), poll_health()], seconds
        )
        status_codes = {response.status_code for response in responses}
        assert status_codes == {200, 429}, f"/v1/solve returned {status_codes}, not 200 and 429"
        assert {response.status_code for response in health_responses} == {200}, "/healthz failed"
        rejection_seconds = [latency for status_code, latency in responses if status_code == 429]
        p50, p99 = 1000 * np.percentile(rejection_seconds, [50, 99])
        print(
            f"Peak {peak_throughput:.0f} tokens a second; at {request_rate:.1f} requests a second, "
            f"{overload_throughput / peak_throughput:.2f} of it\n"
            f"  {len(rejection_seconds)} rejections: median {p50:.0f} ms, p99 {p99:.0f} ms\n"
            f"  /healthz: at most {1000 * max(latency for _, latency in health_responses):.0f} ms",
            flush=True,
        )


async def measure_engine_loss(service: RunningService, repeat_count: int) -> None:
    """Compare a search that loses one of two engines halfway with a baseline that keeps both."""
    query = {**LONG_QUERY, "traces": 4, "max_tokens": 100}
    for _ in range(repeat_count):
        engines = (await wait_for_status(service, lambda status: len(status.engines) == 2)).engines
        baseline = await service.handle_client.asolve(**query)
        search = asyncio.create_task(service.handle_client.asolve(**query))
        await asyncio.sleep(baseline.seconds / 2)
        os.kill(engines[0].pid, signal.SIGKILL)
        start_time = time.monotonic()
        await wait_for_status(
            service, lambda status: [engine.live_traces for engine in status.engines] == [4]
        )
        failover_seconds, result = time.monotonic() - start_time, await search
        assert not result.usage.complete, "usage.complete is true although an engine was killed"
        print(
            f"A search of {baseline.seconds:.1f} s takes {result.seconds:.1f} s if an engine is killed "
            f"halfway; its traces are on the other engine after {failover_seconds:.1f} s",
            flush=True,
        )


def main() -> None:
    default_repeats = {"disconnect": 5, "overload": 2, "kill": 3}
    parser = build_parser(__doc__)
    parser.add_argument("cases", nargs="*", default=list(default_repeats), help=", ".join(default_repeats))
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--repeats", type=int, help=f"The default depends on the case: {default_repeats}.")
    parser.add_argument("--seconds", type=float, default=40, help="The duration of a throughput measurement.")
    arguments = parser.parse_args()
    if unknown_cases := set(arguments.cases) - default_repeats.keys():
        parser.error(f"unknown case {min(unknown_cases)}")
    cases: dict[str, Any] = {
        "disconnect": measure_disconnect,
        "overload": partial(measure_overload, seconds=arguments.seconds),
        "kill": measure_engine_loss,
    }
    with start_service(arguments.model, engines=2, max_queue=16) as service:
        for name in arguments.cases:
            asyncio.run(cases[name](service, arguments.repeats or default_repeats[name]))


if __name__ == "__main__":
    main()
