"""Defines the engine's Serve deployment, which has one replica for each GPU."""

import asyncio
import gc
import logging
from collections.abc import Callable

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from thoughtbeam.doctor import preflight
from thoughtbeam.engine import environment
from thoughtbeam.engine.engine import Engine
from thoughtbeam.engine.server import EngineServer
from thoughtbeam.models.files import ModelFiles
from thoughtbeam.settings import Settings

logger = logging.getLogger(__name__)

TARGET_ENGINE_COUNT = "target_engine_count"

_REGISTER_INTERVAL_SECONDS, _REGISTER_TIMEOUT_SECONDS = 1.0, 10.0


def load_vllm(
    settings: Settings, fetch_model_files: Callable[[], ModelFiles], device: environment.Device, threads: int
) -> Engine:
    if device == "cuda":
        preflight.require_host()
    model_files = fetch_model_files()
    environment.configure_process(device, threads)
    gc.disable()  # Importing vLLM creates millions of long-lived objects, and scanning them takes seconds.
    from thoughtbeam.engine.vllm_backend.loader import load_engine

    gc.freeze()
    gc.enable()
    preflight.log_model_warnings(model_files, settings)
    return load_engine(settings, model_files, device)


@serve.deployment(
    name="engine", health_check_period_s=1, health_check_timeout_s=10, max_constructor_retry_count=1
)
class EngineReplica:
    """Hosts an `EngineServer`. Work arrives over gRPC, because a Serve handle cannot target a replica."""

    async def __init__(  # type: ignore[misc]
        self, load_engine: Callable[[], Engine], stall_seconds: float, coordinator: DeploymentHandle
    ) -> None:
        self._target_engine_count: int | None = None
        server = EngineServer(stall_seconds)
        await server.start(
            load_engine, serve.get_replica_context().replica_id.unique_id, ray.util.get_node_ip_address()
        )
        self._server = server
        self._registration_task = asyncio.create_task(self._register_periodically(coordinator))

    def check_health(self) -> None:
        self._server.check_health()

    def record_autoscaling_stats(self) -> dict[str, float]:
        """Relay the coordinator's target, because Serve scales a deployment only on its own metrics."""
        return {} if self._target_engine_count is None else {TARGET_ENGINE_COUNT: self._target_engine_count}

    async def __del__(self) -> None:
        if hasattr(self, "_registration_task"):
            self._registration_task.cancel()
            await self._server.drain()
            await self._server.stop()

    async def _register_periodically(self, coordinator: DeploymentHandle) -> None:
        """Register repeatedly, so that a restarted coordinator also discovers this engine."""
        while self._server.is_alive:
            try:
                async with asyncio.timeout(_REGISTER_TIMEOUT_SECONDS):
                    self._target_engine_count = await coordinator.register_engine.remote(
                        self._server.info.SerializeToString()
                    )
            except Exception as error:
                logger.warning("Could not register with the coordinator: %r", error)
            await asyncio.sleep(_REGISTER_INTERVAL_SECONDS)
