"""The engines that are connected to the coordinator."""

import asyncio
from collections.abc import Callable

from thoughtbeam.engine.protocol import generate_coordinator_id
from thoughtbeam.errors import Unavailable
from thoughtbeam.protos import engine_pb2 as pb
from thoughtbeam.search.engine_client import EngineClient

ENGINE_WAIT_SECONDS = 600.0  # A replacement engine needs this long to load a large model.


class EnginePool:
    """Tracks the connected engines, and is the `EngineSource` of every search that does not explore."""

    distiller_count = 0

    def __init__(self, on_ready: Callable[[], None], on_lost: Callable[[], None]) -> None:
        self.coordinator_id = generate_coordinator_id()
        self._on_ready, self._on_lost = on_ready, on_lost
        self._connections: dict[str, tuple[EngineClient, asyncio.Task[None]]] = {}
        self._has_ready_engine = asyncio.Event()

    @property
    def ready_engines(self) -> list[EngineClient]:
        """The engines that have reported. One that has registered but cannot be reached is not among them."""
        return [engine for engine, _ in self._connections.values() if engine.is_ready]

    @property
    def engines(self) -> list[EngineClient]:
        """The engines that take new traces. Draining engines do so only if there are no others."""
        ready_engines = self.ready_engines
        return [engine for engine in ready_engines if not engine.draining] or ready_engines

    def register_engine(self, info: pb.EngineInfo) -> None:
        """Connect to an engine unless it is connected. Engines repeat this to restore broken streams."""
        if info.protocol != pb.PROTOCOL_CURRENT:
            raise Unavailable(f"the coordinator speaks protocol {pb.PROTOCOL_CURRENT}, not {info.protocol}")
        if info.id not in self._connections:
            engine = EngineClient(info, self.coordinator_id, self._handle_engine_ready)
            self._connections[info.id] = engine, asyncio.create_task(self._run_connection(engine))

    async def wait_for_engines(self) -> list[EngineClient]:
        try:
            async with asyncio.timeout(ENGINE_WAIT_SECONDS):
                while not self.ready_engines:
                    await self._has_ready_engine.wait()
        except TimeoutError:
            raise Unavailable(f"no engine has been available for {ENGINE_WAIT_SECONDS:.0f} seconds") from None
        return self.engines

    def get_distiller(self, engine: EngineClient) -> None:
        return None

    async def close(self) -> None:
        tasks = [task for _, task in self._connections.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _handle_engine_ready(self) -> None:
        self._has_ready_engine.set()
        self._on_ready()

    async def _run_connection(self, engine: EngineClient) -> None:
        try:
            await engine.run_stream()
        finally:
            del self._connections[engine.id]
            if not self.ready_engines:
                self._has_ready_engine.clear()
            if engine.is_ready and not engine.draining:
                self._on_lost()
            engine.notify_engine_lost()
