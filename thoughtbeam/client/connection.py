"""Selects the transport for an address. Each is imported on use, since Ray is slow to import."""

from thoughtbeam.client.base import Client
from thoughtbeam.errors import InvalidInput
from thoughtbeam.settings import read_api_key_from_environment


def connect(address: str | None = None, api_key: str | None = None) -> Client:
    """Return a client of a running service.

    With a URL it uses HTTP, and `api_key` or else THOUGHTBEAM_API_KEY. Otherwise it uses a Ray handle: on
    the cluster that this process is connected to, or the one at `address`, or that of this user's latest
    `thoughtbeam serve` on this machine.
    """
    if address and address.lower().startswith(("http://", "https://")):
        from thoughtbeam.client.http import HttpClient

        return HttpClient(address, api_key or read_api_key_from_environment())
    if api_key is not None:
        raise InvalidInput("'api_key' requires an http:// or https:// address")
    from thoughtbeam.client.handle import connect_to_ray

    return connect_to_ray(address)
