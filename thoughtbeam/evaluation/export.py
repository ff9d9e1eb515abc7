"""Selects the completed, correct and distinct traces of saved results, as rows of training data."""

from collections import Counter
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from thoughtbeam.errors import InvalidInput
from thoughtbeam.evaluation import ThinkingLayout
from thoughtbeam.evaluation.conversations import build_prompt_messages, build_reply_message
from thoughtbeam.evaluation.journal import ErrorRecord, Line, ResultRecord, read_lines
from thoughtbeam.schema.results import TraceRecord


class Exporter:
    """Holds one result at a time, and a digest of each row."""

    def __init__(self, thinking: ThinkingLayout = "auto", includes_token_ids: bool = False) -> None:
        if includes_token_ids and thinking == "omit":
            raise InvalidInput("--token-ids would keep the thinking that --thinking omit removes")
        self._thinking, self._includes_token_ids = thinking, includes_token_ids
        self._digests: set[bytes] = set()
        self.skipped_counts: Counter[str] = Counter()

    @property
    def row_count(self) -> int:
        return len(self._digests)

    def read_rows(self, paths: Sequence[Path]) -> Iterator[dict[str, Any]]:
        """Yield a row for each selected trace. Raises `InvalidInput` at the end if there is none."""
        for path in paths:
            for line in _read_records(path):
                if isinstance(line, ErrorRecord):
                    self.skipped_counts["failed questions"] += 1
                elif (
                    all(line.grade_trace(trace) is None for trace in line.traces)
                    and not line.settings.verifier
                ):
                    self.skipped_counts["questions without an expected answer"] += 1
                else:
                    try:
                        yield from self._build_rows(line)
                    except InvalidInput as error:
                        raise InvalidInput(f"{path}, question {line.id}: {error}") from None
        if not self.row_count:
            raise InvalidInput(f"there is no trace to export. {self.format_skipped()}".strip())

    def format_skipped(self) -> str:
        counts = "; ".join(f"{reason}: {count:,}" for reason, count in self.skipped_counts.most_common())
        return counts and f"Skipped {counts}."

    def _build_rows(self, result: ResultRecord) -> Iterator[dict[str, Any]]:
        prompt_messages = build_prompt_messages(result)
        if not prompt_messages and not self._includes_token_ids:
            raise InvalidInput("its prompt is token ids, which have no messages: pass --token-ids")
        for trace, text in self._select_correct_traces(result):
            reply_message = build_reply_message(result, text, self._thinking)
            content = to_json([prompt_messages or result.question, reply_message])
            if (digest := blake2b(content, digest_size=16).digest()) in self._digests:
                self.skipped_counts["duplicate traces"] += 1
                continue
            self._digests.add(digest)
            yield {
                "id": result.id,
                "messages": [*prompt_messages, reply_message],
                "answer": trace.answer or "",
                "expected": result.expected or "",
                "sampling": _describe_sampling(result, trace),
                "columns": result.columns or {},
                "chat_template_kwargs": result.settings.chat_template_kwargs or {},
                **(_build_token_fields(result, trace) if self._includes_token_ids else {}),
            }

    def _select_correct_traces(self, result: ResultRecord) -> Iterator[tuple[TraceRecord, str]]:
        for trace in result.traces:
            text = trace.text or (result.text if trace.id == result.text_trace else None)
            if trace.status != "completed":
                self.skipped_counts["unfinished traces"] += 1
            elif trace.forced_tokens:
                self.skipped_counts["forced answers"] += 1
            elif not result.grade_trace(trace):
                self.skipped_counts["incorrect traces"] += 1
            elif not text:
                self.skipped_counts["correct traces whose text was not stored (run with --texts)"] += 1
            else:
                yield trace, text


def _read_records(path: Path) -> Iterator[Line]:
    try:
        yield from (line for _, line in read_lines(path) if line)
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None


def _describe_sampling(result: ResultRecord, trace: TraceRecord) -> dict[str, Any]:
    settings = result.settings
    return {
        "model": result.model,
        "revision": result.revision or "",
        "method": result.method,
        "trace": trace.id,
        "seed": trace.seed,
        "temperature": trace.temperature,
        **settings.model_dump(include={"top_k", "top_p", "min_p", "explore"}),
        "tokens": trace.fork_at - result.usage.prompt_tokens + trace.tokens,
        "inherited_tokens": trace.fork_at - result.usage.prompt_tokens,
        "scorer": result.scorer,
        "score": trace.score,
        "settings": settings.model_dump_json(exclude_none=True),
    }


def _build_token_fields(result: ResultRecord, trace: TraceRecord) -> dict[str, Any]:
    """Return the columns of a tokenized data set, under the names that TRL reads."""
    if result.prompt_token_ids is None:
        raise InvalidInput("--token-ids needs a run with --detail")
    if result.settings.stop:
        raise InvalidInput("--token-ids cannot be used with 'stop', since the tokens continue past the text")
    token_ids, logprobs = result.lineage(trace)
    return {
        "input_ids": result.prompt_token_ids + token_ids,
        "assistant_masks": [0] * len(result.prompt_token_ids) + [1] * len(token_ids),
        "logprobs": logprobs,
    }
