"""Starts a service for a command, or connects to the one at --url."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from thoughtbeam.cli.display import ProgressDisplay
from thoughtbeam.cli.options import select_provided_options
from thoughtbeam.client.base import Client
from thoughtbeam.errors import InvalidInput
from thoughtbeam.schema.options import Options
from thoughtbeam.settings import Settings, load_settings, read_api_key_from_environment
from thoughtbeam.verifiers.pool import BUILTIN_VERIFIERS

if TYPE_CHECKING:
    from thoughtbeam.cluster.embedded import EmbeddedService

DEFAULT_URL = f"http://{Settings().host}:{Settings().port}"

Config = Annotated[
    Path | None, typer.Option(help="A YAML file of settings. Options override it.", rich_help_panel="Service")
]
Url = Annotated[
    str | None,
    typer.Option(help="Use the service at this URL instead of starting one.", rich_help_panel="Service"),
]

FILE_ONLY = ("version", "vllm", "policies", "verifiers", "api_key", "api_keys", "default_options")
OMITTED_UNLESS_SERVING = (
    *FILE_ONLY,
    "host",
    "port",
    "grpc_port",
    "max_engines",
    "scale_down_seconds",
    "max_queue",
    "max_deadline",
    "max_traces",
    "max_budget",
    "database_url",
    "retention_days",
    "drain_seconds",
)


def start_service(
    settings: Settings, display: ProgressDisplay, is_serving: bool = False
) -> "EmbeddedService":
    """Only a service that `is_serving` answers HTTP and runs background searches."""
    from thoughtbeam.cluster import embedded

    return embedded.start(
        settings, is_serving, display.show_status, display.log_status, background=is_serving
    )


def connect_to_url(url: str) -> Client:
    from thoughtbeam.client.http import HttpClient

    return HttpClient(url, read_api_key_from_environment())


def resolve_settings(url: str | None, config: Path | None, values: dict[str, Any]) -> Settings:
    flags = select_provided_options(Settings, values)
    if url is not None and (config or flags):
        raise InvalidInput(f"--{next(iter(flags), 'config')} cannot change the running service at --url")
    return load_settings(config, **flags)


def add_verifiers(settings: Settings, names: Iterable[str | None]) -> Settings:
    """Add each of `names` that is a built-in verifier or a 'module:function', for a private service."""
    references = {name: name for name in names if name and (name in BUILTIN_VERIFIERS or ":" in name)}
    return settings.model_copy(update={"verifiers": references | settings.verifiers})


@contextmanager
def open_client(
    url: str | None, settings: Settings, searches: Collection[Options], display: ProgressDisplay
) -> Iterator[Client]:
    """Yield a client of `url`, or else of a new service. `searches` are validated before a model loads."""
    if url is None:
        from thoughtbeam.coordinator.service_options import ServiceOptions
        from thoughtbeam.policies.registry import load_methods

        settings = add_verifiers(settings, [options.verifier for options in searches])
        service_options = ServiceOptions(settings, load_methods(settings.policies))
        for options in searches:
            service_options.apply_defaults(options)
        with start_service(settings, display) as client:
            yield client
    else:
        yield connect_to_url(url)
