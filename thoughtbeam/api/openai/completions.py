"""Converts results to OpenAI's chat completions and completions.

They are dicts, because importing `openai.types` loads the whole SDK. The tests validate them against it.
"""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from fastapi.sse import format_sse_event

from thoughtbeam.api.encoding import dump_without_traces
from thoughtbeam.api.openai.requests import ChoicesRequest
from thoughtbeam.api.sse import HEARTBEAT_COMMENT, format_json_event
from thoughtbeam.schema.results import Progress, Result, TraceRecord

Json = dict[str, Any]

# The summary omits these fields of a result, since the choices carry the texts.
_CHOICE_FIELDS = {"event", "text", "reasoning", "reply"}


class ChoicesBuilder(ABC):
    id_prefix: ClassVar[str]
    object_type: ClassVar[str]
    chunk_type: ClassVar[str]

    def __init__(self, request: ChoicesRequest, served_model: str) -> None:
        self._request = request
        self._common_fields = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": request.model or served_model,
        }

    def build_completion(self, results: Sequence[Result]) -> Json:
        """With several results, one for each prompt, only the choices have a `search` field."""
        best_traces = [(result, trace_id) for result in results for trace_id in result.best]
        choices = [
            _build_choice(index, **self._build_content(_get_texts(*trace)), **_build_finish_fields(*trace))
            for index, trace in enumerate(best_traces)
        ]
        completion = {**self._common_fields, "object": self.object_type, "choices": choices}
        summary = {"search": build_summary(results[0])} if len(results) == 1 else {}
        return {**completion, "usage": _build_usage(results), **summary}

    def format_event(self, event: Progress | Result) -> bytes:
        if isinstance(event, Result):
            return b"".join(map(format_json_event, self._build_chunks(event))) + format_sse_event(
                data_str="[DONE]"
            )
        if not self._request.includes_progress:
            return HEARTBEAT_COMMENT
        return format_json_event(self._build_chunk([], progress=event.model_dump(exclude={"event"})))

    @abstractmethod
    def _build_content(self, texts: Result | TraceRecord) -> Json:
        """Return the fields of a choice that hold its text."""

    @abstractmethod
    def _split_content(self, texts: Result | TraceRecord) -> list[Json]:
        """Return those fields for each chunk of a streamed choice. The last chunk gets the finish reason."""

    def _build_chunks(self, result: Result) -> list[Json]:
        chunks = []
        for index, trace_id in enumerate(result.best):
            *parts, last_part = self._split_content(_get_texts(result, trace_id))
            choices = [_build_choice(index, **part, finish_reason=None) for part in parts]
            choices.append(_build_choice(index, **last_part, **_build_finish_fields(result, trace_id)))
            chunks += [self._build_chunk([choice]) for choice in choices]
        chunks[-1]["search"] = summary = build_summary(result)
        if self._request.stream_options.include_usage:
            chunks.append(self._build_chunk([], usage=_build_usage([result]), search=summary))
        return chunks

    def _build_chunk(self, choices: list[Json], **extra_fields: Any) -> Json:
        return {**self._common_fields, "object": self.chunk_type, "choices": choices, **extra_fields}


class ChatCompletionBuilder(ChoicesBuilder):
    id_prefix, object_type, chunk_type = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _build_content(self, texts: Result | TraceRecord) -> Json:
        reasoning = dict.fromkeys(("reasoning", "reasoning_content"), texts.reasoning)
        return {"message": {"role": "assistant", "content": texts.reply, **reasoning}}

    def _split_content(self, texts: Result | TraceRecord) -> list[Json]:
        message = self._build_content(texts)["message"]
        parts = ("role",), ("reasoning", "reasoning_content"), ("content",)
        deltas = [{name: message[name] for name in part} for part in parts if message[part[0]] is not None]
        return [{"delta": delta} for delta in [*deltas, {}]]


class TextCompletionBuilder(ChoicesBuilder):
    id_prefix, object_type, chunk_type = "cmpl", "text_completion", "text_completion"

    def _build_content(self, texts: Result | TraceRecord) -> Json:
        return {"text": texts.text}

    def _split_content(self, texts: Result | TraceRecord) -> list[Json]:
        return [self._build_content(texts)]


def build_summary(result: Result) -> Json:
    """Return the `search` field. It includes the traces if they have texts that the choices lack."""
    has_detail = result.prompt_token_ids is not None
    if has_detail or (not result.settings.n and result.traces[0].text is not None):
        return dump_without_traces(result, exclude=_CHOICE_FIELDS)
    return result.model_dump(exclude={*_CHOICE_FIELDS, "traces", "decisions"})


def _get_texts(result: Result, trace_id: int) -> Result | TraceRecord:
    return result if trace_id == result.text_trace else result.traces[trace_id]


def _build_choice(index: int, **fields: Any) -> Json:
    return {"index": index, "logprobs": None, **fields}


def _build_finish_fields(result: Result, trace_id: int) -> Json:
    record = result.traces[trace_id]
    return {
        "finish_reason": "stop" if record.status == "completed" and not record.forced_tokens else "length",
        "search": {"trace": trace_id, "answer": record.answer, "voted": record.answer is not None},
    }


def _build_usage(results: Sequence[Result]) -> Json:
    prompt = sum(result.usage.prompt_tokens for result in results)
    generated = sum(result.usage.generated_tokens for result in results)
    return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
