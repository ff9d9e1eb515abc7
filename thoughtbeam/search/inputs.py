"""What a search needs besides its policy and its engines."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from thoughtbeam.models.embedder import Embedder
from thoughtbeam.models.tokenizer import ChatTokenizer
from thoughtbeam.models.trace_reader import TraceReader
from thoughtbeam.protos import engine_pb2 as pb
from thoughtbeam.schema.tuning import CalibrationTerm
from thoughtbeam.search.answer_reserve import AnswerReserve
from thoughtbeam.search.sizing import Footprint
from thoughtbeam.verifiers.pool import Verifier


@dataclass(frozen=True)
class SearchInputs:
    id: int
    prompt: list[int]
    choices: tuple[str, ...]
    """The choices of a multiple-choice question, against which replies are read."""
    footprint: Footprint
    features: pb.Features
    reports_confidences: bool
    tokenizer: ChatTokenizer
    reader: TraceReader
    embedder: Embedder | None
    cache_salt: str = ""
    """Searches with different salts share nothing through an engine's prefix cache."""
    spent_tokens: int = 0
    """The part of the budget that a resumed search has spent in earlier attempts."""
    calibration: Mapping[str, CalibrationTerm] = field(default_factory=dict)
    answer_reserve: AnswerReserve | None = None
    """None if the search never forces an answer."""
    verifier: Verifier | None = None
    row: Mapping[str, Any] = field(default_factory=dict)
    """The question's row, which `verifier` receives."""
