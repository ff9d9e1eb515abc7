from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Message(_message.Message):
    __slots__ = ("role", "content")
    ROLE_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    role: str
    content: str
    def __init__(self, role: _Optional[str] = ..., content: _Optional[str] = ...) -> None: ...

class Query(_message.Message):
    __slots__ = ("question", "messages", "prompt_token_ids", "method", "detail", "idempotency_key", "deadline_from_start", "watch", "traces", "max_tokens", "seed", "effort", "deadline", "budget", "n", "stop", "temperature", "top_k", "top_p", "min_p", "explore", "distiller", "fire", "scoring", "stride", "interval", "warmup", "swap", "floor", "child_temperature", "preset", "vote", "variant", "window", "consensus", "similarity", "delay", "instruction", "chat_template_kwargs", "background", "prompt", "voters", "horizon", "concurrency", "score_weight", "reference_score", "length_weight", "forks", "verifier", "passing_traces", "force_answer", "texts", "row")
    QUESTION_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    IDEMPOTENCY_KEY_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_FROM_START_FIELD_NUMBER: _ClassVar[int]
    WATCH_FIELD_NUMBER: _ClassVar[int]
    TRACES_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    EFFORT_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_FIELD_NUMBER: _ClassVar[int]
    BUDGET_FIELD_NUMBER: _ClassVar[int]
    N_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    EXPLORE_FIELD_NUMBER: _ClassVar[int]
    DISTILLER_FIELD_NUMBER: _ClassVar[int]
    FIRE_FIELD_NUMBER: _ClassVar[int]
    SCORING_FIELD_NUMBER: _ClassVar[int]
    STRIDE_FIELD_NUMBER: _ClassVar[int]
    INTERVAL_FIELD_NUMBER: _ClassVar[int]
    WARMUP_FIELD_NUMBER: _ClassVar[int]
    SWAP_FIELD_NUMBER: _ClassVar[int]
    FLOOR_FIELD_NUMBER: _ClassVar[int]
    CHILD_TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    PRESET_FIELD_NUMBER: _ClassVar[int]
    VOTE_FIELD_NUMBER: _ClassVar[int]
    VARIANT_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    CONSENSUS_FIELD_NUMBER: _ClassVar[int]
    SIMILARITY_FIELD_NUMBER: _ClassVar[int]
    DELAY_FIELD_NUMBER: _ClassVar[int]
    INSTRUCTION_FIELD_NUMBER: _ClassVar[int]
    CHAT_TEMPLATE_KWARGS_FIELD_NUMBER: _ClassVar[int]
    BACKGROUND_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    VOTERS_FIELD_NUMBER: _ClassVar[int]
    HORIZON_FIELD_NUMBER: _ClassVar[int]
    CONCURRENCY_FIELD_NUMBER: _ClassVar[int]
    SCORE_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    REFERENCE_SCORE_FIELD_NUMBER: _ClassVar[int]
    LENGTH_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    FORKS_FIELD_NUMBER: _ClassVar[int]
    VERIFIER_FIELD_NUMBER: _ClassVar[int]
    PASSING_TRACES_FIELD_NUMBER: _ClassVar[int]
    FORCE_ANSWER_FIELD_NUMBER: _ClassVar[int]
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    ROW_FIELD_NUMBER: _ClassVar[int]
    question: str
    messages: _containers.RepeatedCompositeFieldContainer[Message]
    prompt_token_ids: _containers.RepeatedScalarFieldContainer[int]
    method: str
    detail: bool
    idempotency_key: str
    deadline_from_start: bool
    watch: bool
    traces: int
    max_tokens: int
    seed: int
    effort: str
    deadline: float
    budget: int
    n: int
    stop: _containers.RepeatedScalarFieldContainer[str]
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    explore: float
    distiller: str
    fire: float
    scoring: str
    stride: int
    interval: int
    warmup: int
    swap: int
    floor: float
    child_temperature: float
    preset: str
    vote: str
    variant: str
    window: int
    consensus: float
    similarity: float
    delay: int
    instruction: str
    chat_template_kwargs: str
    background: bool
    prompt: str
    voters: int
    horizon: float
    concurrency: int
    score_weight: float
    reference_score: float
    length_weight: float
    forks: bool
    verifier: str
    passing_traces: int
    force_answer: bool
    texts: bool
    row: str
    def __init__(self, question: _Optional[str] = ..., messages: _Optional[_Iterable[_Union[Message, _Mapping]]] = ..., prompt_token_ids: _Optional[_Iterable[int]] = ..., method: _Optional[str] = ..., detail: bool = ..., idempotency_key: _Optional[str] = ..., deadline_from_start: bool = ..., watch: bool = ..., traces: _Optional[int] = ..., max_tokens: _Optional[int] = ..., seed: _Optional[int] = ..., effort: _Optional[str] = ..., deadline: _Optional[float] = ..., budget: _Optional[int] = ..., n: _Optional[int] = ..., stop: _Optional[_Iterable[str]] = ..., temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., explore: _Optional[float] = ..., distiller: _Optional[str] = ..., fire: _Optional[float] = ..., scoring: _Optional[str] = ..., stride: _Optional[int] = ..., interval: _Optional[int] = ..., warmup: _Optional[int] = ..., swap: _Optional[int] = ..., floor: _Optional[float] = ..., child_temperature: _Optional[float] = ..., preset: _Optional[str] = ..., vote: _Optional[str] = ..., variant: _Optional[str] = ..., window: _Optional[int] = ..., consensus: _Optional[float] = ..., similarity: _Optional[float] = ..., delay: _Optional[int] = ..., instruction: _Optional[str] = ..., chat_template_kwargs: _Optional[str] = ..., background: bool = ..., prompt: _Optional[str] = ..., voters: _Optional[int] = ..., horizon: _Optional[float] = ..., concurrency: _Optional[int] = ..., score_weight: _Optional[float] = ..., reference_score: _Optional[float] = ..., length_weight: _Optional[float] = ..., forks: bool = ..., verifier: _Optional[str] = ..., passing_traces: _Optional[int] = ..., force_answer: bool = ..., texts: bool = ..., row: _Optional[str] = ...) -> None: ...

class SearchSettings(_message.Message):
    __slots__ = ("custom_options", "traces", "max_tokens", "seed", "effort", "deadline", "budget", "n", "stop", "temperature", "top_k", "top_p", "min_p", "explore", "distiller", "fire", "scoring", "stride", "interval", "warmup", "swap", "floor", "child_temperature", "preset", "vote", "variant", "window", "consensus", "similarity", "delay", "instruction", "chat_template_kwargs", "voters", "horizon", "concurrency", "score_weight", "reference_score", "length_weight", "forks", "verifier", "passing_traces", "force_answer")
    class CustomOptionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    CUSTOM_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    TRACES_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    EFFORT_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_FIELD_NUMBER: _ClassVar[int]
    BUDGET_FIELD_NUMBER: _ClassVar[int]
    N_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    EXPLORE_FIELD_NUMBER: _ClassVar[int]
    DISTILLER_FIELD_NUMBER: _ClassVar[int]
    FIRE_FIELD_NUMBER: _ClassVar[int]
    SCORING_FIELD_NUMBER: _ClassVar[int]
    STRIDE_FIELD_NUMBER: _ClassVar[int]
    INTERVAL_FIELD_NUMBER: _ClassVar[int]
    WARMUP_FIELD_NUMBER: _ClassVar[int]
    SWAP_FIELD_NUMBER: _ClassVar[int]
    FLOOR_FIELD_NUMBER: _ClassVar[int]
    CHILD_TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    PRESET_FIELD_NUMBER: _ClassVar[int]
    VOTE_FIELD_NUMBER: _ClassVar[int]
    VARIANT_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    CONSENSUS_FIELD_NUMBER: _ClassVar[int]
    SIMILARITY_FIELD_NUMBER: _ClassVar[int]
    DELAY_FIELD_NUMBER: _ClassVar[int]
    INSTRUCTION_FIELD_NUMBER: _ClassVar[int]
    CHAT_TEMPLATE_KWARGS_FIELD_NUMBER: _ClassVar[int]
    VOTERS_FIELD_NUMBER: _ClassVar[int]
    HORIZON_FIELD_NUMBER: _ClassVar[int]
    CONCURRENCY_FIELD_NUMBER: _ClassVar[int]
    SCORE_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    REFERENCE_SCORE_FIELD_NUMBER: _ClassVar[int]
    LENGTH_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    FORKS_FIELD_NUMBER: _ClassVar[int]
    VERIFIER_FIELD_NUMBER: _ClassVar[int]
    PASSING_TRACES_FIELD_NUMBER: _ClassVar[int]
    FORCE_ANSWER_FIELD_NUMBER: _ClassVar[int]
    custom_options: _containers.ScalarMap[str, str]
    traces: int
    max_tokens: int
    seed: int
    effort: str
    deadline: float
    budget: int
    n: int
    stop: _containers.RepeatedScalarFieldContainer[str]
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    explore: float
    distiller: str
    fire: float
    scoring: str
    stride: int
    interval: int
    warmup: int
    swap: int
    floor: float
    child_temperature: float
    preset: str
    vote: str
    variant: str
    window: int
    consensus: float
    similarity: float
    delay: int
    instruction: str
    chat_template_kwargs: str
    voters: int
    horizon: float
    concurrency: int
    score_weight: float
    reference_score: float
    length_weight: float
    forks: bool
    verifier: str
    passing_traces: int
    force_answer: bool
    def __init__(self, custom_options: _Optional[_Mapping[str, str]] = ..., traces: _Optional[int] = ..., max_tokens: _Optional[int] = ..., seed: _Optional[int] = ..., effort: _Optional[str] = ..., deadline: _Optional[float] = ..., budget: _Optional[int] = ..., n: _Optional[int] = ..., stop: _Optional[_Iterable[str]] = ..., temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., explore: _Optional[float] = ..., distiller: _Optional[str] = ..., fire: _Optional[float] = ..., scoring: _Optional[str] = ..., stride: _Optional[int] = ..., interval: _Optional[int] = ..., warmup: _Optional[int] = ..., swap: _Optional[int] = ..., floor: _Optional[float] = ..., child_temperature: _Optional[float] = ..., preset: _Optional[str] = ..., vote: _Optional[str] = ..., variant: _Optional[str] = ..., window: _Optional[int] = ..., consensus: _Optional[float] = ..., similarity: _Optional[float] = ..., delay: _Optional[int] = ..., instruction: _Optional[str] = ..., chat_template_kwargs: _Optional[str] = ..., voters: _Optional[int] = ..., horizon: _Optional[float] = ..., concurrency: _Optional[int] = ..., score_weight: _Optional[float] = ..., reference_score: _Optional[float] = ..., length_weight: _Optional[float] = ..., forks: bool = ..., verifier: _Optional[str] = ..., passing_traces: _Optional[int] = ..., force_answer: bool = ...) -> None: ...

class Vote(_message.Message):
    __slots__ = ("answer", "weight", "count", "traces")
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    TRACES_FIELD_NUMBER: _ClassVar[int]
    answer: str
    weight: float
    count: int
    traces: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, answer: _Optional[str] = ..., weight: _Optional[float] = ..., count: _Optional[int] = ..., traces: _Optional[_Iterable[int]] = ...) -> None: ...

class Thought(_message.Message):
    __slots__ = ("text", "tokens", "score")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    text: str
    tokens: int
    score: float
    def __init__(self, text: _Optional[str] = ..., tokens: _Optional[int] = ..., score: _Optional[float] = ...) -> None: ...

class Lane(_message.Message):
    __slots__ = ("id", "parent", "fork_at", "engine", "status", "tokens", "score", "answer", "thoughts")
    ID_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    FORK_AT_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    THOUGHTS_FIELD_NUMBER: _ClassVar[int]
    id: int
    parent: int
    fork_at: int
    engine: str
    status: str
    tokens: int
    score: float
    answer: str
    thoughts: _containers.RepeatedCompositeFieldContainer[Thought]
    def __init__(self, id: _Optional[int] = ..., parent: _Optional[int] = ..., fork_at: _Optional[int] = ..., engine: _Optional[str] = ..., status: _Optional[str] = ..., tokens: _Optional[int] = ..., score: _Optional[float] = ..., answer: _Optional[str] = ..., thoughts: _Optional[_Iterable[_Union[Thought, _Mapping]]] = ...) -> None: ...

class TraceRecord(_message.Message):
    __slots__ = ("id", "parent", "fork_at", "cached_tokens", "engine", "status", "tokens", "score", "answer", "seed", "temperature", "pauses", "text", "thoughts", "token_ids", "logprobs", "reasoning", "reply", "forced_tokens", "passed", "verifier_score", "verifier_error", "confidences")
    ID_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    FORK_AT_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    PAUSES_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    THOUGHTS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    REASONING_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    FORCED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PASSED_FIELD_NUMBER: _ClassVar[int]
    VERIFIER_SCORE_FIELD_NUMBER: _ClassVar[int]
    VERIFIER_ERROR_FIELD_NUMBER: _ClassVar[int]
    CONFIDENCES_FIELD_NUMBER: _ClassVar[int]
    id: int
    parent: int
    fork_at: int
    cached_tokens: int
    engine: str
    status: str
    tokens: int
    score: float
    answer: str
    seed: int
    temperature: float
    pauses: int
    text: str
    thoughts: _containers.RepeatedCompositeFieldContainer[Thought]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedScalarFieldContainer[float]
    reasoning: str
    reply: str
    forced_tokens: int
    passed: bool
    verifier_score: float
    verifier_error: str
    confidences: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, id: _Optional[int] = ..., parent: _Optional[int] = ..., fork_at: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., engine: _Optional[str] = ..., status: _Optional[str] = ..., tokens: _Optional[int] = ..., score: _Optional[float] = ..., answer: _Optional[str] = ..., seed: _Optional[int] = ..., temperature: _Optional[float] = ..., pauses: _Optional[int] = ..., text: _Optional[str] = ..., thoughts: _Optional[_Iterable[_Union[Thought, _Mapping]]] = ..., token_ids: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[float]] = ..., reasoning: _Optional[str] = ..., reply: _Optional[str] = ..., forced_tokens: _Optional[int] = ..., passed: bool = ..., verifier_score: _Optional[float] = ..., verifier_error: _Optional[str] = ..., confidences: _Optional[_Iterable[float]] = ...) -> None: ...

class Decision(_message.Message):
    __slots__ = ("round", "ranked", "pruned", "forked")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    RANKED_FIELD_NUMBER: _ClassVar[int]
    PRUNED_FIELD_NUMBER: _ClassVar[int]
    FORKED_FIELD_NUMBER: _ClassVar[int]
    round: int
    ranked: _containers.RepeatedScalarFieldContainer[int]
    pruned: _containers.RepeatedScalarFieldContainer[int]
    forked: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, round: _Optional[int] = ..., ranked: _Optional[_Iterable[int]] = ..., pruned: _Optional[_Iterable[int]] = ..., forked: _Optional[_Iterable[int]] = ...) -> None: ...

class Usage(_message.Message):
    __slots__ = ("prompt_tokens", "generated_tokens", "complete", "decode_steps", "gpu_seconds")
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    GENERATED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    COMPLETE_FIELD_NUMBER: _ClassVar[int]
    DECODE_STEPS_FIELD_NUMBER: _ClassVar[int]
    GPU_SECONDS_FIELD_NUMBER: _ClassVar[int]
    prompt_tokens: int
    generated_tokens: int
    complete: bool
    decode_steps: int
    gpu_seconds: float
    def __init__(self, prompt_tokens: _Optional[int] = ..., generated_tokens: _Optional[int] = ..., complete: bool = ..., decode_steps: _Optional[int] = ..., gpu_seconds: _Optional[float] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("rounds", "prunes", "forks", "evictions", "votes", "share", "confidence", "usage", "seconds", "queued", "running", "completed", "lanes")
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    PRUNES_FIELD_NUMBER: _ClassVar[int]
    FORKS_FIELD_NUMBER: _ClassVar[int]
    EVICTIONS_FIELD_NUMBER: _ClassVar[int]
    VOTES_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    CONFIDENCE_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    COMPLETED_FIELD_NUMBER: _ClassVar[int]
    LANES_FIELD_NUMBER: _ClassVar[int]
    rounds: int
    prunes: int
    forks: int
    evictions: int
    votes: _containers.RepeatedCompositeFieldContainer[Vote]
    share: float
    confidence: float
    usage: Usage
    seconds: float
    queued: bool
    running: int
    completed: int
    lanes: _containers.RepeatedCompositeFieldContainer[Lane]
    def __init__(self, rounds: _Optional[int] = ..., prunes: _Optional[int] = ..., forks: _Optional[int] = ..., evictions: _Optional[int] = ..., votes: _Optional[_Iterable[_Union[Vote, _Mapping]]] = ..., share: _Optional[float] = ..., confidence: _Optional[float] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ..., seconds: _Optional[float] = ..., queued: bool = ..., running: _Optional[int] = ..., completed: _Optional[int] = ..., lanes: _Optional[_Iterable[_Union[Lane, _Mapping]]] = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("rounds", "prunes", "forks", "evictions", "votes", "share", "confidence", "usage", "seconds", "version", "answer", "text", "text_trace", "best", "model", "method", "scorer", "settings", "stop_reason", "distillers", "traces", "decisions", "prompt_token_ids", "question", "reasoning", "reply", "revision", "forced", "instruction_role", "needs_thinking_field")
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    PRUNES_FIELD_NUMBER: _ClassVar[int]
    FORKS_FIELD_NUMBER: _ClassVar[int]
    EVICTIONS_FIELD_NUMBER: _ClassVar[int]
    VOTES_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    CONFIDENCE_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TEXT_TRACE_FIELD_NUMBER: _ClassVar[int]
    BEST_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    SCORER_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    STOP_REASON_FIELD_NUMBER: _ClassVar[int]
    DISTILLERS_FIELD_NUMBER: _ClassVar[int]
    TRACES_FIELD_NUMBER: _ClassVar[int]
    DECISIONS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    QUESTION_FIELD_NUMBER: _ClassVar[int]
    REASONING_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    FORCED_FIELD_NUMBER: _ClassVar[int]
    INSTRUCTION_ROLE_FIELD_NUMBER: _ClassVar[int]
    NEEDS_THINKING_FIELD_FIELD_NUMBER: _ClassVar[int]
    rounds: int
    prunes: int
    forks: int
    evictions: int
    votes: _containers.RepeatedCompositeFieldContainer[Vote]
    share: float
    confidence: float
    usage: Usage
    seconds: float
    version: int
    answer: str
    text: str
    text_trace: int
    best: _containers.RepeatedScalarFieldContainer[int]
    model: str
    method: str
    scorer: str
    settings: SearchSettings
    stop_reason: str
    distillers: int
    traces: _containers.RepeatedCompositeFieldContainer[TraceRecord]
    decisions: _containers.RepeatedCompositeFieldContainer[Decision]
    prompt_token_ids: _containers.RepeatedScalarFieldContainer[int]
    question: str
    reasoning: str
    reply: str
    revision: str
    forced: bool
    instruction_role: str
    needs_thinking_field: bool
    def __init__(self, rounds: _Optional[int] = ..., prunes: _Optional[int] = ..., forks: _Optional[int] = ..., evictions: _Optional[int] = ..., votes: _Optional[_Iterable[_Union[Vote, _Mapping]]] = ..., share: _Optional[float] = ..., confidence: _Optional[float] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ..., seconds: _Optional[float] = ..., version: _Optional[int] = ..., answer: _Optional[str] = ..., text: _Optional[str] = ..., text_trace: _Optional[int] = ..., best: _Optional[_Iterable[int]] = ..., model: _Optional[str] = ..., method: _Optional[str] = ..., scorer: _Optional[str] = ..., settings: _Optional[_Union[SearchSettings, _Mapping]] = ..., stop_reason: _Optional[str] = ..., distillers: _Optional[int] = ..., traces: _Optional[_Iterable[_Union[TraceRecord, _Mapping]]] = ..., decisions: _Optional[_Iterable[_Union[Decision, _Mapping]]] = ..., prompt_token_ids: _Optional[_Iterable[int]] = ..., question: _Optional[str] = ..., reasoning: _Optional[str] = ..., reply: _Optional[str] = ..., revision: _Optional[str] = ..., forced: bool = ..., instruction_role: _Optional[str] = ..., needs_thinking_field: bool = ...) -> None: ...

class SearchId(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class ApiError(_message.Message):
    __slots__ = ("message", "type", "code", "status")
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    message: str
    type: str
    code: str
    status: int
    def __init__(self, message: _Optional[str] = ..., type: _Optional[str] = ..., code: _Optional[str] = ..., status: _Optional[int] = ...) -> None: ...

class BackgroundSearch(_message.Message):
    __slots__ = ("id", "status", "created_at", "ended_at", "question", "progress", "result", "error")
    ID_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    CREATED_AT_FIELD_NUMBER: _ClassVar[int]
    ENDED_AT_FIELD_NUMBER: _ClassVar[int]
    QUESTION_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    id: str
    status: str
    created_at: float
    ended_at: float
    question: str
    progress: Progress
    result: Result
    error: ApiError
    def __init__(self, id: _Optional[str] = ..., status: _Optional[str] = ..., created_at: _Optional[float] = ..., ended_at: _Optional[float] = ..., question: _Optional[str] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ..., result: _Optional[_Union[Result, _Mapping]] = ..., error: _Optional[_Union[ApiError, _Mapping]] = ...) -> None: ...

class SearchFilter(_message.Message):
    __slots__ = ("status", "limit", "after")
    STATUS_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    status: str
    limit: int
    after: str
    def __init__(self, status: _Optional[str] = ..., limit: _Optional[int] = ..., after: _Optional[str] = ...) -> None: ...

class SearchPage(_message.Message):
    __slots__ = ("data", "has_more")
    DATA_FIELD_NUMBER: _ClassVar[int]
    HAS_MORE_FIELD_NUMBER: _ClassVar[int]
    data: _containers.RepeatedCompositeFieldContainer[BackgroundSearch]
    has_more: bool
    def __init__(self, data: _Optional[_Iterable[_Union[BackgroundSearch, _Mapping]]] = ..., has_more: bool = ...) -> None: ...

class Event(_message.Message):
    __slots__ = ("progress", "result")
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    progress: Progress
    result: Result
    def __init__(self, progress: _Optional[_Union[Progress, _Mapping]] = ..., result: _Optional[_Union[Result, _Mapping]] = ...) -> None: ...
