"""Encodes responses as JSON. A packed result is encoded one trace at a time, which bounds the memory."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from typing import Any

from pydantic_core import to_json

from thoughtbeam.schema.results import Result, TraceRecord

_TRACES_PLACEHOLDER = secrets.token_hex()


def encode_json(value: Any) -> bytes:
    # ASCII, since some event stream parsers also split lines at U+2028 and other Unicode separators.
    return to_json(value, ensure_ascii=True)


def dump_without_traces(result: Result, exclude: set[str] | None = None) -> dict[str, Any]:
    """Dump `result` with a placeholder for its traces, which `fill_in_traces` replaces after encoding."""
    return result.model_dump(exclude={"traces", *(exclude or ())}) | {"traces": _TRACES_PLACEHOLDER}


async def fill_in_traces(document: bytes, result: Result) -> AsyncIterator[bytes]:
    """Yield `document` in chunks, with the JSON of `result.traces` in place of each placeholder."""
    placeholder = encode_json(_TRACES_PLACEHOLDER)
    if not result.is_packed:
        yield document.replace(placeholder, await asyncio.to_thread(encode_json, result.traces))
        return
    head, *tails = document.split(placeholder)
    yield head
    for tail in tails:
        for index, trace in enumerate(result.traces):
            yield (b"," if index else b"[") + await asyncio.to_thread(_encode_trace, trace)
        yield b"]" + tail


def _encode_trace(trace: TraceRecord) -> bytes:
    return encode_json(trace.unpack())
