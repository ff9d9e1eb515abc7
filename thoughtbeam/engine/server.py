"""Serves an engine over gRPC. It runs on its own thread, so that steps do not block the event loop."""

import asyncio
import logging
import os
import secrets
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue

import grpc

from thoughtbeam.engine import protocol
from thoughtbeam.engine.engine import Engine
from thoughtbeam.protos import engine_pb2 as pb
from thoughtbeam.protos.engine_pb2_grpc import add_EngineServicer_to_server

logger = logging.getLogger(__name__)

_REPORT_INTERVAL_SECONDS = 0.5
_DRAIN_IDLE_SECONDS = 1.0  # A search may briefly have no trace on this engine, and then start more.


@dataclass(eq=False)
class _Connection:
    """Represents one coordinator's `Link` stream."""

    coordinator_id: int
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    reports: asyncio.Queue[pb.Report | None] = field(default_factory=asyncio.Queue)

    def send_report(self, report: pb.Report | None) -> None:
        """Queue `report` from any thread. None closes the stream."""
        self.loop.call_soon_threadsafe(self.reports.put_nowait, report)


class EngineServer:
    """Accepts one connection for each coordinator, so that an old one can finish during an upgrade."""

    def __init__(self, stall_seconds: float = float("inf")) -> None:
        self.info = pb.EngineInfo()
        self._stall_seconds = stall_seconds
        self._task_queue: SimpleQueue[Callable[[Engine], None]] = SimpleQueue()
        self._connections: dict[int, _Connection] = {}  # Only the engine's thread uses it.
        self._open_rpcs: set[_Connection] = set()  # Only the event loop uses it.
        self._is_running = True
        self._is_draining = False
        self._step_start_time: float | None = None
        self._idle_start_time: float | None = time.monotonic()
        self._finished: Future[None] = Future()

    async def start(self, load_engine: Callable[[], Engine], engine_id: str, host: str) -> None:
        """Load the engine and listen on a free port of `host`. Exceptions from `load_engine` propagate."""
        info_future: Future[pb.EngineInfo] = Future()
        threading.Thread(
            target=self._run_engine_thread, args=(load_engine, info_future), name="engine", daemon=True
        ).start()
        self.info = await asyncio.wrap_future(info_future)
        self._server = grpc.aio.server(options=protocol.SERVER_OPTIONS)
        add_EngineServicer_to_server(self, self._server)
        host = f"[{host}]" if ":" in host else host
        port = self._server.add_insecure_port(f"{host}:0")
        identity = {
            "id": engine_id,
            "address": f"{host}:{port}",
            "secret": secrets.token_hex(),
            "pid": os.getpid(),
        }
        self.info.MergeFrom(pb.EngineInfo(protocol=pb.PROTOCOL_CURRENT, **identity))  # type: ignore[arg-type]
        await self._server.start()
        self._monitor_task = asyncio.create_task(self._monitor_engine())

    async def drain(self) -> None:
        """Ask the coordinators to assign new traces to other engines, and wait until this one has none."""
        self._is_draining = True
        self._task_queue.put(self._send_status)
        while (
            self.is_alive
            and time.monotonic() - (self._idle_start_time or time.monotonic()) < _DRAIN_IDLE_SECONDS
        ):
            await asyncio.sleep(0.1)

    async def stop(self) -> None:
        self._is_running = False
        self._task_queue.put(Engine.abort_traces)
        await self._server.stop(grace=None)
        await self._monitor_task

    @property
    def is_alive(self) -> bool:
        return not self._finished.done()

    def check_health(self) -> None:
        """Raise the exception that stopped the engine, if there is one."""
        if not self.is_alive:
            self._finished.result()

    async def Link(
        self, command_batches: AsyncIterator[pb.Commands], context: grpc.aio.ServicerContext
    ) -> AsyncIterator[pb.Report]:
        metadata = dict(context.invocation_metadata())
        if (
            error_message := protocol.validate_metadata(metadata, self.info)
            if self.is_alive
            else "the engine has failed"
        ):
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, error_message)
        connection = _Connection(int(metadata[protocol.COORDINATOR_ID_KEY]))
        self._open_rpcs.add(connection)
        self._task_queue.put(partial(self._open_connection, connection))
        reader_task = asyncio.create_task(self._read_commands(command_batches, connection))
        try:
            while (report := await connection.reports.get()) is not None:
                yield report
        finally:
            reader_task.cancel()
            self._open_rpcs.remove(connection)
            self._task_queue.put(partial(self._close_connection, connection))

    async def _read_commands(
        self, command_batches: AsyncIterator[pb.Commands], connection: _Connection
    ) -> None:
        try:
            async for batch in command_batches:
                self._task_queue.put(partial(self._apply_commands, connection, batch))
        finally:
            connection.send_report(None)

    async def _monitor_engine(self) -> None:
        """Close the connections once the engine fails or stalls, so that coordinators move its traces."""
        finished = asyncio.wrap_future(self._finished)
        while not (await asyncio.wait([finished], timeout=min(1, self._stall_seconds)))[0]:
            if time.monotonic() - (self._step_start_time or time.monotonic()) > self._stall_seconds:
                self._mark_finished(TimeoutError(f"a step has taken over {self._stall_seconds:g} seconds"))
        if error := finished.exception():
            logger.error("The engine has failed.", exc_info=error)
        for connection in self._open_rpcs:
            connection.send_report(None)

    def _mark_finished(self, error: BaseException | None) -> None:
        self._is_running = False
        with suppress(InvalidStateError):  # A step that timed out may still return later.
            self._finished.set_exception(error) if error else self._finished.set_result(None)

    def _apply_commands(self, connection: _Connection, batch: pb.Commands, engine: Engine) -> None:
        if self._connections.get(connection.coordinator_id) is connection:
            engine.apply_commands(batch.commands)

    def _open_connection(self, connection: _Connection, engine: Engine) -> None:
        if previous_connection := self._connections.get(connection.coordinator_id):
            self._close_connection(previous_connection, engine)
        self._connections[connection.coordinator_id] = connection
        self._send_status(engine)

    def _close_connection(self, connection: _Connection, engine: Engine) -> None:
        if self._connections.get(connection.coordinator_id) is connection:
            self._connections.pop(connection.coordinator_id).send_report(None)
            engine.abort_traces(connection.coordinator_id)
            self._send_status(engine)

    def _send_status(self, engine: Engine) -> None:
        self._broadcast_report(engine.build_status_report())

    def _broadcast_report(self, report: pb.Report) -> None:
        report.draining = self._is_draining
        for coordinator_id, connection in self._connections.items():
            filtered_report = report
            if len(self._connections) > 1:
                filtered_report = pb.Report(
                    updates=[
                        update
                        for update in report.updates
                        if protocol.get_coordinator_id(update.key) == coordinator_id
                    ],
                    free_kv_tokens=report.free_kv_tokens,
                    live_traces=report.live_traces,
                    draining=report.draining,
                )
            connection.send_report(filtered_report)

    def _run_engine_thread(
        self, load_engine: Callable[[], Engine], info_future: Future[pb.EngineInfo]
    ) -> None:
        try:
            engine = load_engine()
        except BaseException as error:
            info_future.set_exception(error)
            return
        info_future.set_result(engine.info)
        try:
            self._run_busy_loop(engine)
        except BaseException as error:
            self._mark_finished(error)
        else:
            self._mark_finished(None)

    def _run_busy_loop(self, engine: Engine) -> None:
        is_busy, last_report_time = False, time.monotonic()
        while self._is_running:
            if not is_busy:
                self._step_start_time = None
                self._task_queue.get()(engine)
            self._step_start_time = time.monotonic()
            while not self._task_queue.empty():
                self._task_queue.get()(engine)
            is_busy = engine.step()
            self._idle_start_time = None if engine.trace_count else self._idle_start_time or time.monotonic()
            is_due = (
                engine.is_report_due
                or not is_busy
                or time.monotonic() - last_report_time > _REPORT_INTERVAL_SECONDS
            )
            if is_due and (report := engine.take_report()):
                self._broadcast_report(report)
                last_report_time = time.monotonic()
