"""Starts the whole service on this machine."""

import logging
import os
import re
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from thoughtbeam.client import local_ray
from thoughtbeam.client.handle import HandleClient
from thoughtbeam.cluster.private_ray import check_ray_processes, start_private_ray
from thoughtbeam.coordinator.service_options import ServiceOptions
from thoughtbeam.doctor import preflight
from thoughtbeam.engine.environment import Device
from thoughtbeam.errors import StartupError, Unavailable
from thoughtbeam.models import download
from thoughtbeam.models.files import ModelFiles
from thoughtbeam.models.profiles import DEFAULT_MODELS
from thoughtbeam.policies.registry import load_methods
from thoughtbeam.schema.status import Status
from thoughtbeam.settings import Settings, get_default_database_url
from thoughtbeam.verifiers.pool import load_verifiers

logger = logging.getLogger(__name__)

_REGISTRATION_TIMEOUT_SECONDS = 60
_SUSPEND_TIMEOUT_SECONDS = 15


class EmbeddedService(HandleClient):
    """A client that owns its service."""

    def __init__(self, handle: Any, model: str, has_database: bool, stop_ray: Callable[[], None]) -> None:
        super().__init__(handle, stop_ray)
        self.model = model
        self._needs_drain = has_database

    def drain(self, timeout_seconds: float) -> None:
        """Refuse new searches, suspend background ones, and wait up to `timeout_seconds` for the rest."""
        from ray import serve
        from ray.exceptions import RayError

        self._needs_drain, deadline = False, time.monotonic() + timeout_seconds
        with suppress(TimeoutError, RayError, Unavailable):  # A lost coordinator has nothing to save.
            check_ray_processes()
            coordinator = serve.get_deployment_handle("coordinator", local_ray.APPLICATION)
            response = coordinator.drain.remote(timeout_seconds)
            had_callers = response.result(timeout_s=timeout_seconds + _SUSPEND_TIMEOUT_SECONDS)
            if had_callers and time.monotonic() < deadline:
                # Serve stops the gateway only once that has sent its responses.
                serve.delete(local_ray.APPLICATION, _blocking=False)
                while local_ray.APPLICATION in serve.status().applications and time.monotonic() < deadline:
                    time.sleep(0.1)

    def close(self) -> None:
        try:
            if self._needs_drain:
                self.drain(0)
        finally:
            super().close()


def start(
    settings: Settings,
    http: bool,
    on_stage: Callable[[str], None] = logger.info,
    on_download: Callable[[str], None] = logger.info,
    background: bool = False,
) -> EmbeddedService:
    """Start the service, and return once every engine can serve. A failure leaves no process running.

    `on_stage` receives a description of each stage but the download. That one goes to `on_download`, after
    which Hugging Face's client may draw progress bars on standard error. Without `background`, the service
    opens no database, and so runs none of the stored searches.
    """
    database_url = (settings.database_url or get_default_database_url()) if background else None
    settings = settings.model_copy(update={"database_url": database_url})
    ServiceOptions(settings, load_methods(settings.policies))  # Invalid defaults raise before Ray starts.
    for verifier in load_verifiers(settings.verifiers, settings.verifier_timeout).values():
        verifier.close()
    preflight.require_host()
    if settings.grpc_port and not http:
        raise StartupError("'grpc_port' needs an HTTP 'port' too")
    for port in filter(None, [http and settings.port, settings.grpc_port]):
        _check_port_available(settings.host, port)
    with ExitStack() as stack:
        on_stage("Starting Ray")
        log_directory = stack.enter_context(start_private_ray(settings.host, settings.grpc_port))
        import ray

        gpu_count = int(ray.cluster_resources().get("GPU", 0))
        device: Device = "cuda" if gpu_count else "cpu"
        model = settings.model or DEFAULT_MODELS[device]
        engine_count = settings.engines or (1 if settings.max_engines else gpu_count) or 1
        if 0 < gpu_count < (max_engine_count := settings.max_engines or engine_count):
            raise StartupError(f"{max_engine_count} engines need a GPU each, and {gpu_count} are visible")
        on_download(f"Fetching {model}")
        model_files = download.fetch_model_files(model, settings.scorer, revision=settings.revision)
        # This rejects an incompatible scorer half a minute before the engines would.
        preflight.log_model_warnings(model_files, settings)

        settings = settings.model_copy(update={"model": model, "engines": engine_count})
        device_name = "GPU" if gpu_count else "CPU"
        on_stage(f"Loading {model} on {engine_count} {device_name} engine{'s' * (engine_count > 1)}")
        handle = _deploy_application(settings, model_files, device, http, log_directory)
        status = _wait_for_engines(HandleClient(handle), engine_count, log_directory)
        for reason in {engine.attention_reason for engine in status.engines} - {None}:
            logger.warning("Shared-prefix attention is off: %s.", reason)
        for reason in {engine.speculation_reason for engine in status.engines} - {None}:
            logger.warning("Speculative decoding is off: %s.", reason)
        return EmbeddedService(handle, model, background, stack.pop_all().close)


def _wait_for_engines(client: HandleClient, engine_count: int, log_directory: Path) -> Status:
    deadline = time.monotonic() + _REGISTRATION_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(Unavailable):  # On a busy machine, a coordinator that has just started answers late.
            if len((status := client.status()).engines) >= engine_count:
                return status
        time.sleep(0.05)
    raise StartupError(f"the coordinator cannot reach its engines; the logs are in {log_directory}")


def _deploy_application(
    settings: Settings, model_files: ModelFiles, device: Device, http: bool, log_directory: Path
) -> object:
    from ray import serve

    from thoughtbeam.actors.engine import load_vllm
    from thoughtbeam.api.rpc import SERVICER
    from thoughtbeam.cluster.application import bind_deployments

    thread_count = max(1, len(os.sched_getaffinity(0)) // (settings.max_engines or settings.engines or 1))
    application = bind_deployments(
        settings,
        lambda: model_files,
        partial(load_vllm, settings, lambda: model_files, device, thread_count),
        device,
    )
    grpc_options = (
        {"port": settings.grpc_port, "grpc_servicer_functions": [SERVICER]} if settings.grpc_port else None
    )
    logging.getLogger("ray.serve").setLevel(logging.CRITICAL)
    try:
        serve.start(
            proxy_location="HeadOnly" if http else "Disabled",
            http_options={"host": settings.host, "port": settings.port},
            grpc_options=grpc_options,
        )
        return serve.run(application, name=local_ray.APPLICATION)
    except RuntimeError as error:
        # Serve keeps a replica's failure only as the text of its traceback.
        applications = serve.status().applications.values()
        messages = [
            deployment.message
            for application in applications
            for deployment in application.deployments.values()
        ]
        report = "\n".join([str(error), *messages]).strip()
        causes = re.findall(r"^thoughtbeam\.errors\.StartupError: (.*)", report, re.MULTILINE)
        fallback_message = (
            f"the service did not start: {report.splitlines()[-1]} (the logs are in {log_directory})"
        )
        raise StartupError(causes[-1] if causes else fallback_message) from None


def _check_port_available(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise StartupError(
            f"cannot listen on {host} port {port}: {str(error.strerror).partition(' (')[0]}"
        ) from None
