"""Builds the HTTP responses that carry results."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from thoughtbeam.api.encoding import encode_json, fill_in_traces
from thoughtbeam.coordinator.failures import return_errors
from thoughtbeam.errors import ThoughtbeamError
from thoughtbeam.schema.error_response import ApiError, ApiErrorResponse
from thoughtbeam.schema.options import HEARTBEAT_SECONDS
from thoughtbeam.schema.results import Result

_JSON = "application/json"
_MAX_ANSWER_HEADER_BYTES = 1024  # A proxy refuses a response whose headers exceed a few kilobytes.
# OpenAI's SDKs for Python and for JavaScript send their timeouts, in seconds, in these headers.
_TIMEOUT_HEADERS = "x-stainless-read-timeout", "x-stainless-timeout"
_MIN_TIMEOUT_SECONDS = 0.1


class Reply(NamedTuple):
    document: dict[str, Any]
    """It may hold the placeholder that `dump_without_traces` leaves for the first result's traces."""
    results: Sequence[Result]

    def build_response(self) -> Response:
        if not self.results:
            return Response(encode_json(self.document), media_type=_JSON)
        return StreamingResponse(self.encode_body(), headers=_build_headers(self.results), media_type=_JSON)

    def encode_body(self) -> AsyncIterator[bytes]:
        return fill_in_traces(encode_json(self.document), self.results[0])


class PendingResponse(Response):
    """Sends the reply of a search that may outlast the timeout which the client has declared.

    The client would retry, and so start the search again. Shortly before that timeout, the response therefore
    starts with status 200, and has spaces, which JSON parsers skip, until the reply or an error follows.
    """

    def __init__(self, get_reply: Callable[[], Awaitable[Reply]]) -> None:
        super().__init__()
        self._get_reply = get_reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        timeout_seconds = _read_declared_timeout(Headers(scope=scope))
        task = asyncio.create_task(return_errors(self._get_reply()))
        try:
            await asyncio.wait([task], timeout=timeout_seconds and 0.75 * timeout_seconds)
            if timeout_seconds and not task.done():
                body = _pad_until_done(task, min(HEARTBEAT_SECONDS, timeout_seconds / 4))
                response: Response = StreamingResponse(
                    body, headers={"X-Accel-Buffering": "no"}, media_type=_JSON
                )
            elif isinstance(reply := task.result(), ThoughtbeamError):
                raise reply
            else:
                response = reply.build_response()
            await response(scope, receive, send)
        finally:
            task.cancel()


def _read_declared_timeout(headers: Headers) -> float | None:
    for name in _TIMEOUT_HEADERS:
        with suppress(KeyError, ValueError):
            if 0 < (seconds := float(headers[name])) < 1e7:
                return max(seconds, _MIN_TIMEOUT_SECONDS)
    return None


async def _pad_until_done(
    task: asyncio.Task[Reply | ThoughtbeamError], interval_seconds: float
) -> AsyncIterator[bytes]:
    while not task.done():
        yield b" "
        await asyncio.wait([task], timeout=interval_seconds)
    if isinstance(reply := task.result(), ThoughtbeamError):
        yield encode_json(ApiErrorResponse(error=ApiError.from_error(reply)))
    else:
        async for chunk in reply.encode_body():
            yield chunk


def _build_headers(results: Sequence[Result]) -> dict[str, str]:
    """Many clients drop unknown fields of a body, but pass headers on."""
    values: dict[str, object] = {
        "Prompt-Tokens": sum(result.usage.prompt_tokens for result in results),
        "Generated-Tokens": sum(result.usage.generated_tokens for result in results),
    }
    if len(results) == 1 and results[0].answer is not None:
        values["Confidence"] = results[0].confidence
        if results[0].forced:
            values["Forced"] = "true"
        if len(answer := quote(results[0].answer, errors="replace")) <= _MAX_ANSWER_HEADER_BYTES:
            values["Answer"] = answer
    return {f"X-Thoughtbeam-{name}": str(value) for name, value in values.items()}
