"""The HTTP routes, coordinator, engine logic and autoscaling policy over simulated H100s, in virtual time.

An in-memory stream replaces gRPC, and a loop replaces Serve's controller. Slim-SC's embeddings are random.
"""

import asyncio
import itertools
import random
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import httpx
import numpy as np

from benchmarks.dummy_model import save_tokenizer
from benchmarks.simulation.gpu import (
    GpuCounters,
    SimulatedGpu,
    SimulatedGpuEngine,
    TraceOutcomes,
    Workload,
    format_question,
)
from benchmarks.simulation.virtual_time import VirtualTimeLoop
from thoughtbeam.actors.engine import TARGET_ENGINE_COUNT
from thoughtbeam.api.routes import build_app
from thoughtbeam.cluster.autoscaling import build_autoscaling_config, compute_target_replicas
from thoughtbeam.coordinator.coordinator import Coordinator
from thoughtbeam.models.files import ModelFiles
from thoughtbeam.models.profiles import DEFAULT_GPU_MODEL, get_model_profile
from thoughtbeam.models.tokenizer import load_tokenizer
from thoughtbeam.protos import engine_pb2 as pb
from thoughtbeam.schema.results import Result
from thoughtbeam.settings import Settings

_ENGINE_LOAD_SECONDS = 120
_CONTROL_INTERVAL_SECONDS = 5


@dataclass
class Rehearsal:
    """What one simulated run did."""

    counters: GpuCounters = field(default_factory=GpuCounters)
    results: list[Result] = field(default_factory=list)
    search_seconds: list[float] = field(default_factory=list)
    """For each result, from the request to the reply."""
    busy_engines: float = 0
    """The mean number of busy engines, until the first caller ran out of requests."""
    min_concurrent_searches: int | None = None
    """The fewest searches that ran while others were queued."""
    engine_count: int = 0

    @property
    def searches_per_hour(self) -> float:
        return 3600 * self.busy_engines * len(self.results) / self.counters.busy_seconds

    @property
    def recomputed_fraction(self) -> float:
        return self.counters.recomputed_tokens / self.counters.generated_tokens


class _EngineStream:
    """Steps an engine in virtual time, behind the interface of the gRPC call that a coordinator holds."""

    def __init__(self, engine: SimulatedGpuEngine) -> None:
        self._engine = engine
        self._commands: asyncio.Queue[pb.Commands] = asyncio.Queue()
        self.write = self._commands.put

    async def __aiter__(self) -> AsyncIterator[pb.Report]:
        yield self._engine.build_status_report()
        is_busy = False
        while True:
            while not (is_busy and self._commands.empty()):
                self._engine.apply_commands((await self._commands.get()).commands)
                is_busy = True
            is_busy = self._engine.step()
            await asyncio.sleep(self._engine.decoder.step_seconds)
            if report := self._engine.take_report():
                yield report


class _RandomEmbedder:
    def __init__(self, name: str) -> None:
        self._rng = np.random.default_rng(0)

    def embed(self, texts: list[str]) -> np.ndarray:
        vectors = self._rng.standard_normal((len(texts), 32), np.float32)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


class _SimulatedService:
    def __init__(
        self, model_directory: Path, questions: Sequence[TraceOutcomes], settings: Settings, step_count: int
    ) -> None:
        self.rehearsal = Rehearsal()
        self._settings, self._step_count = settings, step_count
        self._workload = Workload(load_tokenizer(model_directory), questions)
        profile = get_model_profile(DEFAULT_GPU_MODEL)
        self._coordinator = Coordinator(
            ModelFiles(DEFAULT_GPU_MODEL, model_directory, None, profile), settings
        )
        self._engines: dict[str, SimulatedGpuEngine] = {}

    @asynccontextmanager
    async def open_stream(self, info: pb.EngineInfo, coordinator_id: int) -> AsyncIterator[_EngineStream]:
        yield _EngineStream(self._engines[info.id])

    async def run(self, caller_count: int, search_count: int) -> None:
        for _ in range(self._settings.engines or 1):
            self._add_engine()
        await asyncio.sleep(0.001)
        control_loop = asyncio.create_task(self._run_control_loop())
        transport = httpx.ASGITransport(build_app(self._coordinator, self._settings))
        indices = iter(range(search_count))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            await asyncio.gather(*(self._send_requests(client, indices) for _ in range(caller_count)))
        self.rehearsal.engine_count = len(self._engines)
        if control_loop.done():
            control_loop.result()
        control_loop.cancel()
        await self._coordinator.engine_pool.close()

    async def _send_requests(self, client: httpx.AsyncClient, indices) -> None:
        rehearsal, now = self.rehearsal, asyncio.get_running_loop().time
        for index in indices:
            start_time = now()
            response = await client.post("/v1/solve", json={"question": format_question(index)})
            rehearsal.results.append(Result.model_validate_json(response.raise_for_status().content))
            rehearsal.search_seconds.append(now() - start_time)
        rehearsal.busy_engines = rehearsal.busy_engines or rehearsal.counters.busy_seconds / now()

    def _add_engine(self) -> None:
        block_size = 16 * max(1, self._step_count // 64)
        decoder = SimulatedGpu(self._workload, self.rehearsal.counters, self._step_count, block_size)
        engine = SimulatedGpuEngine(self._workload, decoder)
        engine.info.id = f"engine{len(self._engines)}"
        self._engines[engine.info.id] = engine
        self._coordinator.engine_pool.register_engine(engine.info)

    async def _run_control_loop(self) -> None:
        """Sample the concurrency, and add engines as Serve would for the autoscaling policy's decisions."""
        loop, admission, rehearsal = asyncio.get_running_loop(), self._coordinator.admission, self.rehearsal
        target_count, exceeded_since = len(self._engines), None
        for tick in itertools.count():
            await asyncio.sleep(_CONTROL_INTERVAL_SECONDS)
            if admission.waiting:
                running_count = len(admission.running)
                rehearsal.min_concurrent_searches = min(
                    running_count, rehearsal.min_concurrent_searches or running_count
                )
            if not self._settings.max_engines:
                continue
            config = build_autoscaling_config(self._settings)
            sample = SimpleNamespace(timestamp=tick, value=admission.compute_target_engine_count())
            context = SimpleNamespace(
                raw_metrics={TARGET_ENGINE_COUNT: {"engine0": [sample]}}, target_num_replicas=target_count
            )
            decision = min(config.max_replicas, compute_target_replicas(context)[0])
            exceeded_since = (exceeded_since or loop.time()) if decision > target_count else None
            if exceeded_since and loop.time() - exceeded_since >= config.upscale_delay_s:
                for _ in range(decision - target_count):
                    loop.call_later(_ENGINE_LOAD_SECONDS, self._add_engine)
                target_count = decision


def rehearse(
    questions: Sequence[TraceOutcomes], caller_count: int, search_count: int, step_count: int = 50, **settings
) -> Rehearsal:
    """Have `caller_count` sequential callers send `search_count` requests in all, each with no options."""
    with (
        tempfile.TemporaryDirectory() as directory,
        patch("thoughtbeam.coordinator.coordinator.Embedder", _RandomEmbedder),
        patch("secrets.randbits", random.Random(0).getrandbits),
    ):
        save_tokenizer(directory)
        service_settings = Settings.parse({"model": DEFAULT_GPU_MODEL, **settings})
        service = _SimulatedService(Path(directory), questions, service_settings, step_count)
        with (
            patch("thoughtbeam.search.engine_client.open_stream", service.open_stream),
            asyncio.Runner(loop_factory=VirtualTimeLoop) as runner,
        ):
            runner.run(service.run(caller_count, search_count))
    return service.rehearsal
