"""The Python client, over HTTP or a Ray handle."""
