"""Reads recorded independent traces from a pool file or from the results of `majority`."""

import random
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PlainValidator, ValidationError, model_validator

from thoughtbeam.answers.equality import compute_key, match_keys
from thoughtbeam.errors import InvalidInput, format_validation_error
from thoughtbeam.evaluation import compact_pools
from thoughtbeam.evaluation.journal import ResultRecord
from thoughtbeam.evaluation.tables import read_json_lines
from thoughtbeam.policies.scores import update_mean_score
from thoughtbeam.schema.results import TraceRecord

_MAX_CONFIDENCE = float(np.finfo(np.float16).max)


def _convert_confidences(values: Any) -> np.ndarray:
    """As float16, the confidences of 256 traces of 30,000 tokens take 15 MB. As a list they take 250 MB."""
    array = np.asarray(values)
    if array.ndim != 1 or array.dtype.kind not in "iuf" or not (np.abs(array) <= _MAX_CONFIDENCE).all():
        raise ValueError(f"must be a list of numbers of magnitude at most {_MAX_CONFIDENCE:,.0f}")
    return array.astype(np.float16)


class RecordedTrace(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    tokens: int = Field(ge=0)
    answer: str | None = None
    truncated: bool = False
    score: float | None = None
    thought_ends: list[int] | None = None
    """For each scored thought, the trace's tokens up to and including its boundary."""
    thought_scores: list[float] | None = None
    confidences: Annotated[np.ndarray, PlainValidator(_convert_confidences)] | None = None
    """The confidence of each token."""

    @model_validator(mode="after")
    def _validate_signals(self) -> Self:
        ends = self.thought_ends or []
        if len(ends) != len(self.thought_scores or ()):
            raise ValueError("thought_ends and thought_scores differ in length")
        if ends != sorted(ends) or (ends and not 0 < ends[0] <= ends[-1] <= self.tokens):
            raise ValueError(f"thought_ends must ascend from 1 to tokens, which is {self.tokens}")
        if self.confidences is not None and len(self.confidences) != self.tokens:
            raise ValueError(f"there are {len(self.confidences)} confidences for {self.tokens} tokens")
        return self

    def get_score(self, token_count: int) -> float | None:
        """Return the score after `token_count` tokens. A boundary is scored one token after it is sampled."""
        if token_count < self.tokens:
            return self._mean_scores[bisect_left(self.thought_ends or (), token_count)]
        return self._mean_scores[-1] if self.score is None else self.score

    @cached_property
    def _mean_scores(self) -> list[float | None]:
        """The trace's score after each number of thoughts, from 0."""
        means = [0.0]
        for index, score in enumerate(self.thought_scores or ()):
            means.append(update_mean_score(means[-1], index, score, by_position=False))
        return [None, *means[1:]]


class _PoolLine(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    version: Literal[1] = 1
    answer: str
    prompt_tokens: int = Field(0, ge=0)
    traces: list[RecordedTrace] = Field(min_length=1)


class Pool(NamedTuple):
    """The recorded traces of one question."""

    traces: list[RecordedTrace]
    groups: dict[str, str]
    """The key of each answer in `traces`."""
    expected: str
    expected_key: str
    prompt_tokens: int

    def is_correct(self, answer: str | None) -> bool:
        """Return whether `answer`, which one of `traces` gave, is the same as the expected answer."""
        return answer is not None and match_keys(self.groups[answer], self.expected_key)

    def draw_orders(self, seed: str, count: int) -> Iterator["Pool"]:
        """Yield `count` copies of this pool, each with its traces in a random order."""
        for index in range(count):
            yield self._replace(traces=random.Random(f"{seed}/{index}").sample(self.traces, len(self.traces)))

    def build_row(self) -> dict[str, Any]:
        """Return the fields that a pool file stores."""
        traces = [
            {name: getattr(trace, name) for name in RecordedTrace.model_fields} for trace in self.traces
        ]
        return {"answer": self.expected, "prompt_tokens": self.prompt_tokens, "traces": traces}


def build_pool(expected: str, traces: list[RecordedTrace], prompt_tokens: int = 0) -> Pool:
    groups = {answer: compute_key(answer) for answer in {trace.answer for trace in traces} if answer}
    return Pool(traces, groups, expected, compute_key(expected), prompt_tokens)


def convert_result_to_pool(result: ResultRecord) -> Pool:
    if result.method != "majority" or result.settings.explore:
        kind = "searches that explore" if result.settings.explore else result.method
        raise InvalidInput(f"the traces of {kind} are not independent samples: record them with majority")
    if result.settings.verifier or result.correct_traces is not None:
        raise InvalidInput("the votes or grades of a verifier cannot be replayed")
    if result.expected is None:
        raise InvalidInput("the result has no expected answer")
    traces = [_convert_trace(trace) for trace in result.traces if not trace.forced_tokens]
    return build_pool(result.expected, traces, result.usage.prompt_tokens)


def _convert_trace(trace: TraceRecord) -> RecordedTrace:
    thoughts = [thought for thought in trace.thoughts or () if thought.score is not None]
    has_thoughts = trace.thoughts is not None
    return RecordedTrace(
        tokens=trace.tokens,
        answer=trace.answer,
        truncated=trace.status != "completed",
        score=trace.score,
        thought_ends=list(accumulate(thought.tokens for thought in thoughts)) if has_thoughts else None,
        thought_scores=[thought.score for thought in thoughts] if has_thoughts else None,
        confidences=trace.confidences,
    )


def read_pools(path: Path) -> Iterator[Pool]:
    has_pools = False
    is_compact = path.suffix.lower() == compact_pools.SUFFIX
    for location, cells, *_ in compact_pools.read_rows(path) if is_compact else read_json_lines(path):
        try:
            if "event" not in cells:
                line = _PoolLine.model_validate(cells)
                yield build_pool(line.answer, line.traces, line.prompt_tokens)
            elif cells["event"] == "result":
                nulls = dict.fromkeys(("expected", "correct", "answer")) | {"text": ""}  # Rows omit them.
                yield convert_result_to_pool(ResultRecord.model_validate(nulls | cells))
            else:
                continue
        except ValidationError as error:
            raise InvalidInput(
                f"{location}: it is not a pool of traces ({format_validation_error(error)[:200]})"
            ) from None
        except InvalidInput as error:
            raise InvalidInput(f"{location}: {error}") from None
        has_pools = True
    if not has_pools:
        raise InvalidInput(f"{path} holds no traces")


def read_recording_digests(paths: Sequence[Path]) -> dict[str, str]:
    """Return the digests of the model and scorer that made the results in `paths`. Pool files have none."""
    digests: dict[str, str] = {}
    for path in (path for path in paths if path.suffix.lower() != compact_pools.SUFFIX):
        _, cells, *_ = next(read_json_lines(path))
        for name in cells.get("service", {}).keys() & {"model files", "scorer file"}:
            if digests.setdefault(name, cells["service"][name]) != cells["service"][name]:
                raise InvalidInput(f"{path} was recorded with another {name.split()[0]} than {paths[0]}")
    return digests
