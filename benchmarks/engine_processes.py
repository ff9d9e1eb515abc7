"""Connects a coordinator in this process over gRPC to engines in child processes, with no Ray."""

import asyncio
import multiprocessing
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from multiprocessing.connection import Connection

from thoughtbeam.coordinator.coordinator import Coordinator
from thoughtbeam.engine.engine import Engine
from thoughtbeam.engine.server import EngineServer
from thoughtbeam.models.files import ModelFiles
from thoughtbeam.protos import engine_pb2 as pb
from thoughtbeam.settings import Settings

EngineWorker = Callable[[Connection], Coroutine[None, None, None]]
"""The entry point of a child process. It must pass its pipe to `serve_engines`."""


async def serve_engines(pipe: Connection, id_prefix: str, loaders: Sequence[Callable[[], Engine]]) -> None:
    """Start a server for each of `loaders`, send their `EngineInfo` messages on `pipe`, and serve forever."""
    servers = [EngineServer() for _ in loaders]
    for index, (server, load_engine) in enumerate(zip(servers, loaders, strict=True)):
        await server.start(load_engine, f"{id_prefix}-{index}", "127.0.0.1")
    pipe.send([server.info.SerializeToString() for server in servers])
    await asyncio.Future()


@asynccontextmanager
async def start_engine_processes(
    model_files: ModelFiles, *workers: EngineWorker
) -> AsyncIterator[tuple[Coordinator, list[Connection]]]:
    """Run each worker in a process. Yield a coordinator connected to their engines, and their pipes."""
    async with AsyncExitStack() as stack:
        pipes = []
        for worker in workers:
            parent_pipe, child_pipe = multiprocessing.Pipe()
            process = multiprocessing.get_context("spawn").Process(
                target=_run_worker, args=(worker, child_pipe)
            )
            process.start()
            child_pipe.close()
            stack.callback(process.kill)
            pipes.append(parent_pipe)
        coordinator = Coordinator(model_files, Settings())
        stack.push_async_callback(coordinator.engine_pool.close)
        engines = [pb.EngineInfo.FromString(info) for pipe in pipes for info in pipe.recv()]
        for engine in engines:
            coordinator.engine_pool.register_engine(engine)
        while len(coordinator.engine_pool.engines) < len(engines):
            await asyncio.sleep(0.01)
        yield coordinator, pipes


def _run_worker(worker: EngineWorker, pipe: Connection) -> None:
    asyncio.run(worker(pipe))
