"""The environment for starting or joining a Ray cluster that runs only on this machine.

By default Ray reports its usage, finds its address by a route to a public DNS server, listens on that
address, and runs code for anyone who reaches it. This module uses Ray's internals to prevent that.
"""

import os
import secrets
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from thoughtbeam.settings import get_cache_directory

APPLICATION = "thoughtbeam"


def get_state_directory() -> Path:
    """Return the private directory that holds Ray's token and an address file for each running service."""
    directory = get_cache_directory() / "ray"
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory


def get_address_file(address: str) -> Path:
    return get_state_directory() / f"{address}.service"


def list_service_addresses() -> list[str]:
    """Return this user's service addresses, newest first. Those of killed services are included."""
    return [
        address_file.stem
        for address_file in sorted(
            get_state_directory().glob("*.service"), key=os.path.getmtime, reverse=True
        )
    ]


@contextmanager
def set_environment(variables: Mapping[str, str]) -> Iterator[None]:
    previous_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def use_loopback_environment() -> Iterator[None]:
    """Make Ray listen on loopback, send no usage statistics, and require this user's token."""
    variables = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _get_or_create_token(),
    }
    with set_environment(variables):
        if "ray" in sys.modules:  # Ray reads these variables at import.
            import ray

            ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
            ray._raylet.Config.initialize("")
            ray._raylet.AuthenticationTokenLoader.instance().reset_cache()
        yield


def _get_or_create_token() -> str:
    path = get_state_directory() / "token"
    if not path.exists():
        temporary_path = path.with_suffix(f".{os.getpid()}")
        temporary_path.write_text(secrets.token_hex())
        with suppress(FileExistsError):  # Another process created the token first.
            path.hardlink_to(temporary_path)
        temporary_path.unlink()
    return path.read_text()
