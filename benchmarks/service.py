"""Starts a whole service with every interface, for the benchmarks that send requests to one."""

import asyncio
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import thoughtbeam
from benchmarks import dummy_model
from benchmarks.processes import find_free_port
from thoughtbeam.schema.status import Status

API_KEY = "sesame"
AUTH_HEADERS = {"authorization": f"Bearer {API_KEY}"}
GRPC_METADATA = tuple(AUTH_HEADERS.items())
TIMEOUT_SECONDS = 300


class RunningService(NamedTuple):
    model: str
    handle_client: thoughtbeam.Client
    http_client: thoughtbeam.Client
    url: str
    port: int
    grpc_address: str


@contextmanager
def start_service(model: str, **settings: Any) -> Iterator[RunningService]:
    """Serve `model` on the CPU, with HTTP and gRPC on free loopback ports."""
    os.environ.update(CUDA_VISIBLE_DEVICES="", VLLM_LOGGING_LEVEL="ERROR")
    port, grpc_port = find_free_port(), find_free_port()
    with thoughtbeam.start(model, port=port, grpc_port=grpc_port, api_key=API_KEY, **settings) as client:
        url = f"http://127.0.0.1:{port}"
        yield RunningService(
            model, client, thoughtbeam.connect(url, API_KEY), url, port, f"127.0.0.1:{grpc_port}"
        )


@contextmanager
def start_tiny_service(**settings: Any) -> Iterator[RunningService]:
    """Serve a two-layer model with random weights."""
    with tempfile.TemporaryDirectory() as model_directory:
        dummy_model.save_model(Path(model_directory))
        with start_service(model_directory, vllm={"kv_cache_memory_bytes": 16 << 20}, **settings) as service:
            yield service


async def wait_for_status(
    service: RunningService, condition: Callable[[Status], object], timeout_seconds: float = TIMEOUT_SECONDS
) -> Status:
    """Poll the status until it meets `condition`, also while the coordinator restarts, and return it."""
    async with asyncio.timeout(timeout_seconds):
        while True:
            with suppress(thoughtbeam.Unavailable):
                if condition(status := await service.handle_client.astatus()):
                    return status
            await asyncio.sleep(0.05)


def count_live_traces(status: Status) -> int:
    return sum(engine.live_traces for engine in status.engines)


def get_replica_pids(deployment: str) -> list[int]:
    from ray.serve.context import _get_global_client

    deployments = _get_global_client().get_serve_details()["applications"]["thoughtbeam"]["deployments"]
    return [replica["pid"] for replica in deployments[deployment]["replicas"]]


def encode_http_request(method_and_path: str, body: bytes = b"") -> bytes:
    """Return an authenticated HTTP/1.1 request with a JSON `body`, to write to a raw socket."""
    headers = {"host": "localhost", "content-type": "application/json", "content-length": len(body)}
    header_lines = "".join(f"{name}: {value}\r\n" for name, value in (headers | AUTH_HEADERS).items())
    return f"{method_and_path} HTTP/1.1\r\n{header_lines}\r\n".encode() + body
