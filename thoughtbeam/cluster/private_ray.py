"""A private Ray cluster that listens on loopback, contacts no other host, and leaves no process behind."""

import logging
import os
import signal
import site
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from thoughtbeam.client import local_ray
from thoughtbeam.errors import StartupError, Unavailable

_OBJECT_STORE_BYTES = 512 << 20
_ESSENTIAL_PROCESSES = ("gcs_server", "raylet")
_GRPC_ADDRESS_VARIABLE = "THOUGHTBEAM_GRPC_ADDRESS"


@contextmanager
def start_private_ray(host: str = "127.0.0.1", grpc_port: int | None = None) -> Iterator[Path]:
    """Start Ray and yield its log directory. Serve's gRPC proxy listens on `host` at `grpc_port`."""
    with local_ray.use_loopback_environment():
        import ray

        if ray.is_initialized():
            raise StartupError(
                "this process is connected to Ray already, and a service needs a Ray of its own"
            )
        # Workers get the user's home back, for their caches.
        worker_environment = {
            "HOME": str(Path.home()),
            _GRPC_ADDRESS_VARIABLE: f"[{host}]:{grpc_port}" if ":" in host else f"{host}:{grpc_port}",
        }
        unrelated_processes = set(psutil.Process().children())
        ray_processes: set[psutil.Process] | None = None
        try:
            with _preserve_sigterm_handler(), local_ray.set_environment(_build_ray_environment()):
                context = ray.init(
                    address="local",
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    logging_level=logging.CRITICAL,
                    log_to_driver=False,
                    runtime_env={
                        "env_vars": worker_environment,
                        "worker_process_setup_hook": f"{__name__}.listen_on_loopback",
                    },
                )
            ray_processes = set(psutil.Process().children()) - unrelated_processes
            address_file = local_ray.get_address_file(context.address_info["gcs_address"])
            address_file.touch()
            try:
                yield Path(context.address_info["session_dir"]) / "logs"
            finally:
                address_file.unlink(missing_ok=True)
        finally:
            processes_to_kill = _include_descendants(
                ray_processes or set(psutil.Process().children()) - unrelated_processes
            )
            try:
                ray.shutdown()
            finally:
                _kill_processes(processes_to_kill)


def check_ray_processes() -> None:
    """Raise `Unavailable` if a process that the running `private_ray` cannot work without has exited."""
    from ray._private.worker import _global_node as node

    for name, process in node.dead_processes():
        if name in _ESSENTIAL_PROCESSES:
            raise Unavailable(
                f"Ray's {name} process exited with code {process.returncode}; "
                f"the logs are in {node.get_logs_dir_path()}"
            )


def listen_on_loopback() -> None:
    """Bind Serve's gRPC servers to loopback instead of all interfaces. It runs first in every Ray worker."""
    from grpc.aio._server import Server

    add_port = Server.add_insecure_port

    def add_loopback_port(server: Server, address: str) -> int:
        host, _, port = address.rpartition(":")
        if os.environ[_GRPC_ADDRESS_VARIABLE].endswith(f":{port}"):
            return add_port(server, os.environ[_GRPC_ADDRESS_VARIABLE])
        return add_port(server, f"127.0.0.1:{port}" if host in ("[::]", "0.0.0.0") else address)

    Server.add_insecure_port = add_loopback_port


def _build_ray_environment() -> dict[str, str]:
    # Ray probes cloud metadata addresses unless its home has this file. There is no setting for it.
    (local_ray.get_state_directory() / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(local_ray.get_state_directory()),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_prestart_worker_first_driver": "0",
        "RAY_enable_worker_prestart": "0",
        # Without this, a frozen engine keeps its GPU until the graceful shutdown times out.
        "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
        "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "thoughtbeam.cluster.proxy.configure_proxy",
    }


@contextmanager
def _preserve_sigterm_handler() -> Iterator[None]:
    """Restore the caller's SIGTERM handler, which `ray.init` replaces."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _include_descendants(processes: set[psutil.Process]) -> set[psutil.Process]:
    all_processes = set(processes)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            all_processes.update(process.children(recursive=True))
    return all_processes


def _kill_processes(processes: set[psutil.Process]) -> None:
    """Kill `processes`. Ray's workers exit by themselves after a shutdown, but a busy one does so late."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=5)
