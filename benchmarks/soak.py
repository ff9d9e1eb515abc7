"""Runs mixed searches through every interface, while clients cancel and the service's replicas are killed.

    .venv/bin/python -m benchmarks.soak [--searches 1000] [--kills 20] [--freezes 3] [--coordinator-kills 3]

The engines are real, with a tiny model of random weights. It exits with an error if a request fails, if a
resource is not freed, or if a replica's memory grows by 25%.
"""

import asyncio
import random
import signal
import time
from collections import Counter
from typing import Any

import grpc
import openai
import psutil

from benchmarks.arguments import build_parser
from benchmarks.invariants import check_result
from benchmarks.service import (
    API_KEY,
    GRPC_METADATA,
    TIMEOUT_SECONDS,
    RunningService,
    count_live_traces,
    get_replica_pids,
    start_tiny_service,
    wait_for_status,
)
from thoughtbeam import Client, Result
from thoughtbeam.protos import search_pb2 as pb
from thoughtbeam.protos.search_pb2_grpc import SearchStub
from thoughtbeam.schema.status import Status
from thoughtbeam.settings import Settings

METHODS = "auto", "gambit", "step", "esamp", "majority", "deepconf", "adaptive-consistency", "single"
QUESTION = "Why?"
ENGINE_COUNT = 2
SUCCEEDED, CANCELLED = "returned one result", "cancelled by the client"


class Interfaces:
    """Each method in `calls` sends one request through one interface, and returns the results received."""

    def __init__(self, service: RunningService) -> None:
        self._service = service
        self._openai_client = openai.AsyncOpenAI(base_url=f"{service.url}/v1", api_key=API_KEY, max_retries=0)
        self._stub = SearchStub(grpc.aio.insecure_channel(service.grpc_address))
        self.calls = [
            self.call_handle,
            self.stream_handle,
            self.stream_http,
            self.call_chat,
            self.stream_chat,
            self.call_grpc,
            self.stream_grpc,
        ]

    async def call_handle(self, options: dict) -> list:
        return [await self._service.handle_client.asolve(QUESTION, **options)]

    async def stream_handle(self, options: dict) -> list:
        return await self._collect_results(self._service.handle_client, options)

    async def stream_http(self, options: dict) -> list:
        return await self._collect_results(self._service.http_client, options)

    async def call_chat(self, options: dict) -> list:
        return (await self._create_completion(options, stream=False)).choices

    async def stream_chat(self, options: dict) -> list:
        async with await self._create_completion(options, stream=True) as chunks:
            return [chunk async for chunk in chunks if chunk.choices[0].finish_reason]

    async def call_grpc(self, options: dict) -> list:
        return [await self._stub.Solve(pb.Query(question=QUESTION, **options), metadata=GRPC_METADATA)]

    async def stream_grpc(self, options: dict) -> list:
        events = self._stub.Stream(pb.Query(question=QUESTION, **options), metadata=GRPC_METADATA)
        return [event async for event in events if event.HasField("result")]

    async def _collect_results(self, client: Client, options: dict) -> list:
        return [event async for event in client.astream(QUESTION, **options) if event.event == "result"]

    async def _create_completion(self, options: dict, stream: bool) -> Any:
        return await self._openai_client.chat.completions.create(
            model=self._service.model,
            messages=[{"role": "user", "content": QUESTION}],
            stream=stream,
            extra_body={"search": options},
        )


async def send_random_request(interfaces: Interfaces, rng: random.Random) -> str:
    """Return `SUCCEEDED`, `CANCELLED`, or a description of the failure."""
    options = {
        "method": rng.choice(METHODS),
        "traces": rng.choice([2, 4, 8, 24]),
        "max_tokens": rng.randint(8, 100),
    }
    if options["method"] == "adaptive-consistency":
        options["traces"] = 2
    options |= rng.choice([{}, {}, {"budget": rng.randint(50, 500)}])
    call, should_cancel = rng.choice(interfaces.calls), rng.random() < 0.25
    timeout_seconds = rng.uniform(0, 0.6) if should_cancel else TIMEOUT_SECONDS
    try:
        results = await asyncio.wait_for(call(options), timeout_seconds)
    except TimeoutError:
        return CANCELLED if should_cancel else f"FAILED: {call.__name__} timed out after {timeout_seconds} s"
    except Exception as error:
        return f"FAILED: {call.__name__} raised {error!r}"
    if len(results) != 1:
        return f"FAILED: {call.__name__} returned {len(results)} results"
    if isinstance(results[0], Result):
        check_result(results[0])
    return SUCCEEDED


async def inject_fault(service: RunningService, fault: str, rng: random.Random) -> None:
    """Kill or freeze a replica while traces are running, and return once it has been replaced."""
    await asyncio.sleep(rng.uniform(0.5, 2))
    status = await wait_for_status(service, count_live_traces)
    pid = rng.choice([engine.pid for engine in status.engines if engine.live_traces])
    if fault == "coordinator kill":
        (pid,) = await asyncio.to_thread(get_replica_pids, "coordinator")
    process, start_time = psutil.Process(pid), time.monotonic()
    process.send_signal(signal.SIGSTOP if fault == "freeze" else signal.SIGKILL)
    await wait_for_status(
        service, lambda status: len({engine.pid for engine in status.engines} - {pid}) == ENGINE_COUNT
    )
    print(f"{fault}: recovered after {time.monotonic() - start_time:.0f} s", flush=True)
    assert not process.is_running(), f"the replaced process {pid} is still running"


def get_resident_megabytes() -> dict[str, int]:
    """Return the resident set size of the first replica of each deployment."""
    return {
        deployment: psutil.Process(get_replica_pids(deployment)[0]).memory_info().rss >> 20
        for deployment in ("gateway", "coordinator", "engine")
    }


def is_idle(status: Status) -> bool:
    distiller_count = Settings().distillers
    return not (status.searches or status.queued_searches or count_live_traces(status)) and all(
        engine.free_kv_tokens == engine.kv_tokens and engine.free_distillers == distiller_count
        for engine in status.engines
    )


async def run_soak_test(service: RunningService, search_count: int, faults: list[str]) -> None:
    rng, interfaces = random.Random(0), Interfaces(service)
    outcomes: Counter[str] = Counter()
    rng.shuffle(faults)

    async def send_request_after(delay_seconds: float) -> str:
        await asyncio.sleep(delay_seconds)
        return await send_random_request(interfaces, rng)

    async def run_clients(client_count: int) -> None:
        requests = [send_request_after(rng.uniform(0, 3)) for _ in range(client_count)]
        outcomes.update(await asyncio.gather(*requests))

    batch_size = search_count // (len(faults) + 2)
    await run_clients(batch_size)
    initial_sizes = await asyncio.to_thread(get_resident_megabytes)
    for fault in faults:
        await asyncio.gather(run_clients(batch_size), inject_fault(service, fault, rng))
    await run_clients(search_count - outcomes.total())

    status = await wait_for_status(service, is_idle, 10)
    print(*(f"{count:5} {outcome}" for outcome, count in outcomes.items()), sep="\n")
    print(f"Idle: no searches, and all traces, blocks and slots of {len(status.engines)} engines are free")
    final_sizes = await asyncio.to_thread(get_resident_megabytes)
    changes = [f"{name} {initial_sizes[name]} to {size}" for name, size in final_sizes.items()]
    print("Megabytes:", ", ".join(changes))
    assert outcomes.keys() <= {SUCCEEDED, CANCELLED}, "some requests failed"
    for name, size in final_sizes.items():
        assert size < 1.25 * initial_sizes[name], f"the {name}'s memory grew by 25% or more"


def main() -> None:
    parser = build_parser(__doc__)
    for name, default in {"searches": 1000, "kills": 20, "freezes": 3, "coordinator-kills": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    faults = (
        ["engine kill"] * arguments.kills
        + ["freeze"] * arguments.freezes
        + ["coordinator kill"] * arguments.coordinator_kills
    )
    with start_tiny_service(engines=ENGINE_COUNT) as service:
        asyncio.run(run_soak_test(service, arguments.searches, faults))


if __name__ == "__main__":
    main()
