from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Protocol(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PROTOCOL_UNSPECIFIED: _ClassVar[Protocol]
    PROTOCOL_CURRENT: _ClassVar[Protocol]

class Features(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FEATURES_NONE: _ClassVar[Features]
    FEATURES_BOUNDARIES: _ClassVar[Features]
    FEATURES_TOKENS: _ClassVar[Features]

class Scoring(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SCORING_MEAN: _ClassVar[Scoring]
    SCORING_POSITION: _ClassVar[Scoring]
    SCORING_RANDOM: _ClassVar[Scoring]

class End(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    END_NONE: _ClassVar[End]
    END_COMPLETED: _ClassVar[End]
    END_TRUNCATED: _ClassVar[End]
    END_EVICTED: _ClassVar[End]
    END_STOPPED: _ClassVar[End]
PROTOCOL_UNSPECIFIED: Protocol
PROTOCOL_CURRENT: Protocol
FEATURES_NONE: Features
FEATURES_BOUNDARIES: Features
FEATURES_TOKENS: Features
SCORING_MEAN: Scoring
SCORING_POSITION: Scoring
SCORING_RANDOM: Scoring
END_NONE: End
END_COMPLETED: End
END_TRUNCATED: End
END_EVICTED: End
END_STOPPED: End

class ReasoningFormat(_message.Message):
    __slots__ = ("name", "opening", "closing", "label", "header_end", "reply_header")
    NAME_FIELD_NUMBER: _ClassVar[int]
    OPENING_FIELD_NUMBER: _ClassVar[int]
    CLOSING_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    HEADER_END_FIELD_NUMBER: _ClassVar[int]
    REPLY_HEADER_FIELD_NUMBER: _ClassVar[int]
    name: str
    opening: str
    closing: str
    label: str
    header_end: str
    reply_header: str
    def __init__(self, name: _Optional[str] = ..., opening: _Optional[str] = ..., closing: _Optional[str] = ..., label: _Optional[str] = ..., header_end: _Optional[str] = ..., reply_header: _Optional[str] = ...) -> None: ...

class CacheShape(_message.Message):
    __slots__ = ("has_full_attention", "window", "window_ratio", "state_kv_tokens", "draft_states")
    HAS_FULL_ATTENTION_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    WINDOW_RATIO_FIELD_NUMBER: _ClassVar[int]
    STATE_KV_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_STATES_FIELD_NUMBER: _ClassVar[int]
    has_full_attention: bool
    window: int
    window_ratio: float
    state_kv_tokens: int
    draft_states: int
    def __init__(self, has_full_attention: bool = ..., window: _Optional[int] = ..., window_ratio: _Optional[float] = ..., state_kv_tokens: _Optional[int] = ..., draft_states: _Optional[int] = ...) -> None: ...

class EngineInfo(_message.Message):
    __slots__ = ("protocol", "id", "address", "secret", "pid", "device", "attention", "attention_reason", "scorer", "scores_are_probabilities", "typical_length", "context_length", "block_size", "kv_tokens", "max_traces", "distillers", "recomputes_forks", "scorer_is_validated", "speculation", "speculation_reason", "cache_shape", "reasoning_format")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_REASON_FIELD_NUMBER: _ClassVar[int]
    SCORER_FIELD_NUMBER: _ClassVar[int]
    SCORES_ARE_PROBABILITIES_FIELD_NUMBER: _ClassVar[int]
    TYPICAL_LENGTH_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    KV_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_TRACES_FIELD_NUMBER: _ClassVar[int]
    DISTILLERS_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTES_FORKS_FIELD_NUMBER: _ClassVar[int]
    SCORER_IS_VALIDATED_FIELD_NUMBER: _ClassVar[int]
    SPECULATION_FIELD_NUMBER: _ClassVar[int]
    SPECULATION_REASON_FIELD_NUMBER: _ClassVar[int]
    CACHE_SHAPE_FIELD_NUMBER: _ClassVar[int]
    REASONING_FORMAT_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    id: str
    address: str
    secret: str
    pid: int
    device: str
    attention: str
    attention_reason: str
    scorer: str
    scores_are_probabilities: bool
    typical_length: int
    context_length: int
    block_size: int
    kv_tokens: int
    max_traces: int
    distillers: int
    recomputes_forks: bool
    scorer_is_validated: bool
    speculation: str
    speculation_reason: str
    cache_shape: CacheShape
    reasoning_format: ReasoningFormat
    def __init__(self, protocol: _Optional[int] = ..., id: _Optional[str] = ..., address: _Optional[str] = ..., secret: _Optional[str] = ..., pid: _Optional[int] = ..., device: _Optional[str] = ..., attention: _Optional[str] = ..., attention_reason: _Optional[str] = ..., scorer: _Optional[str] = ..., scores_are_probabilities: bool = ..., typical_length: _Optional[int] = ..., context_length: _Optional[int] = ..., block_size: _Optional[int] = ..., kv_tokens: _Optional[int] = ..., max_traces: _Optional[int] = ..., distillers: _Optional[int] = ..., recomputes_forks: bool = ..., scorer_is_validated: bool = ..., speculation: _Optional[str] = ..., speculation_reason: _Optional[str] = ..., cache_shape: _Optional[_Union[CacheShape, _Mapping]] = ..., reasoning_format: _Optional[_Union[ReasoningFormat, _Mapping]] = ...) -> None: ...

class Commands(_message.Message):
    __slots__ = ("commands",)
    COMMANDS_FIELD_NUMBER: _ClassVar[int]
    commands: _containers.RepeatedCompositeFieldContainer[Command]
    def __init__(self, commands: _Optional[_Iterable[_Union[Command, _Mapping]]] = ...) -> None: ...

class Command(_message.Message):
    __slots__ = ("start", "stop", "advance", "allow")
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    ADVANCE_FIELD_NUMBER: _ClassVar[int]
    ALLOW_FIELD_NUMBER: _ClassVar[int]
    start: Start
    stop: Stop
    advance: Advance
    allow: Allow
    def __init__(self, start: _Optional[_Union[Start, _Mapping]] = ..., stop: _Optional[_Union[Stop, _Mapping]] = ..., advance: _Optional[_Union[Advance, _Mapping]] = ..., allow: _Optional[_Union[Allow, _Mapping]] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("temperature", "top_k", "top_p", "min_p", "seed", "explore", "distiller", "first_temperature", "first_position", "features", "search", "cache_salt")
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    EXPLORE_FIELD_NUMBER: _ClassVar[int]
    DISTILLER_FIELD_NUMBER: _ClassVar[int]
    FIRST_TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    FIRST_POSITION_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    SEARCH_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    explore: float
    distiller: Distiller
    first_temperature: float
    first_position: int
    features: Features
    search: int
    cache_salt: str
    def __init__(self, temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., seed: _Optional[int] = ..., explore: _Optional[float] = ..., distiller: _Optional[_Union[Distiller, _Mapping]] = ..., first_temperature: _Optional[float] = ..., first_position: _Optional[int] = ..., features: _Optional[_Union[Features, str]] = ..., search: _Optional[int] = ..., cache_salt: _Optional[str] = ...) -> None: ...

class Distiller(_message.Message):
    __slots__ = ("id", "slot")
    ID_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    id: int
    slot: int
    def __init__(self, id: _Optional[int] = ..., slot: _Optional[int] = ...) -> None: ...

class Start(_message.Message):
    __slots__ = ("key", "search", "tokens", "sampling", "limit", "evictable", "stride", "scored_to", "score", "thoughts", "round_end_position", "interval", "scoring", "scorer_state", "reports_confidences", "displaces", "budget_position", "reserved_kv_tokens")
    KEY_FIELD_NUMBER: _ClassVar[int]
    SEARCH_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    EVICTABLE_FIELD_NUMBER: _ClassVar[int]
    STRIDE_FIELD_NUMBER: _ClassVar[int]
    SCORED_TO_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    THOUGHTS_FIELD_NUMBER: _ClassVar[int]
    ROUND_END_POSITION_FIELD_NUMBER: _ClassVar[int]
    INTERVAL_FIELD_NUMBER: _ClassVar[int]
    SCORING_FIELD_NUMBER: _ClassVar[int]
    SCORER_STATE_FIELD_NUMBER: _ClassVar[int]
    REPORTS_CONFIDENCES_FIELD_NUMBER: _ClassVar[int]
    DISPLACES_FIELD_NUMBER: _ClassVar[int]
    BUDGET_POSITION_FIELD_NUMBER: _ClassVar[int]
    RESERVED_KV_TOKENS_FIELD_NUMBER: _ClassVar[int]
    key: int
    search: int
    tokens: bytes
    sampling: Sampling
    limit: int
    evictable: bool
    stride: int
    scored_to: int
    score: float
    thoughts: int
    round_end_position: int
    interval: int
    scoring: Scoring
    scorer_state: bytes
    reports_confidences: bool
    displaces: bool
    budget_position: int
    reserved_kv_tokens: int
    def __init__(self, key: _Optional[int] = ..., search: _Optional[int] = ..., tokens: _Optional[bytes] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., limit: _Optional[int] = ..., evictable: bool = ..., stride: _Optional[int] = ..., scored_to: _Optional[int] = ..., score: _Optional[float] = ..., thoughts: _Optional[int] = ..., round_end_position: _Optional[int] = ..., interval: _Optional[int] = ..., scoring: _Optional[_Union[Scoring, str]] = ..., scorer_state: _Optional[bytes] = ..., reports_confidences: bool = ..., displaces: bool = ..., budget_position: _Optional[int] = ..., reserved_kv_tokens: _Optional[int] = ...) -> None: ...

class Stop(_message.Message):
    __slots__ = ("key",)
    KEY_FIELD_NUMBER: _ClassVar[int]
    key: int
    def __init__(self, key: _Optional[int] = ...) -> None: ...

class Advance(_message.Message):
    __slots__ = ("keys", "round_end_positions")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    ROUND_END_POSITIONS_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[int]
    round_end_positions: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, keys: _Optional[_Iterable[int]] = ..., round_end_positions: _Optional[_Iterable[int]] = ...) -> None: ...

class Allow(_message.Message):
    __slots__ = ("key", "budget_position")
    KEY_FIELD_NUMBER: _ClassVar[int]
    BUDGET_POSITION_FIELD_NUMBER: _ClassVar[int]
    key: int
    budget_position: int
    def __init__(self, key: _Optional[int] = ..., budget_position: _Optional[int] = ...) -> None: ...

class Update(_message.Message):
    __slots__ = ("key", "tokens", "logprobs", "boundaries", "scores", "cached_tokens", "queued", "pauses", "end", "confidences", "scorer_states", "features", "accepted_drafts", "busy_seconds")
    KEY_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    BOUNDARIES_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    PAUSES_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    CONFIDENCES_FIELD_NUMBER: _ClassVar[int]
    SCORER_STATES_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_DRAFTS_FIELD_NUMBER: _ClassVar[int]
    BUSY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    key: int
    tokens: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedScalarFieldContainer[float]
    boundaries: _containers.RepeatedScalarFieldContainer[int]
    scores: _containers.RepeatedScalarFieldContainer[float]
    cached_tokens: int
    queued: bool
    pauses: int
    end: End
    confidences: _containers.RepeatedScalarFieldContainer[float]
    scorer_states: _containers.RepeatedScalarFieldContainer[bytes]
    features: _containers.RepeatedCompositeFieldContainer[States]
    accepted_drafts: int
    busy_seconds: float
    def __init__(self, key: _Optional[int] = ..., tokens: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[float]] = ..., boundaries: _Optional[_Iterable[int]] = ..., scores: _Optional[_Iterable[float]] = ..., cached_tokens: _Optional[int] = ..., queued: bool = ..., pauses: _Optional[int] = ..., end: _Optional[_Union[End, str]] = ..., confidences: _Optional[_Iterable[float]] = ..., scorer_states: _Optional[_Iterable[bytes]] = ..., features: _Optional[_Iterable[_Union[States, _Mapping]]] = ..., accepted_drafts: _Optional[int] = ..., busy_seconds: _Optional[float] = ...) -> None: ...

class States(_message.Message):
    __slots__ = ("hidden",)
    HIDDEN_FIELD_NUMBER: _ClassVar[int]
    hidden: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, hidden: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("updates", "free_kv_tokens", "live_traces", "draining")
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    FREE_KV_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LIVE_TRACES_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    updates: _containers.RepeatedCompositeFieldContainer[Update]
    free_kv_tokens: int
    live_traces: int
    draining: bool
    def __init__(self, updates: _Optional[_Iterable[_Union[Update, _Mapping]]] = ..., free_kv_tokens: _Optional[int] = ..., live_traces: _Optional[int] = ..., draining: bool = ...) -> None: ...
