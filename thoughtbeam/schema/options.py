"""The options that every method takes, the query that carries them, and their resolved form in a result.

A method declares its own options in `Policy.options_model`. Here they are extra fields, which
`policies.registry` validates.
"""

import json
from numbers import Integral, Real
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, JsonValue, field_validator, model_validator
from pydantic_core import from_json

from thoughtbeam.schema.base import StrictModel, Utf8String, declare_option

# Seconds between stream events: PROGRESS_SECONDS when the client displays progress, HEARTBEAT_SECONDS when
# events only keep the connection open.
PROGRESS_SECONDS, HEARTBEAT_SECONDS = 0.5, 5.0
MAX_TRACES = 1024
MAX_MESSAGES = 10_000
MAX_TEMPERATURE = 100.0
EFFORT_SCALES = {"low": 0.5, "medium": 1.0, "high": 2.0}

_MAX_METHOD_OPTIONS, _MAX_METHOD_OPTION_LENGTH = 64, 1000
_MAX_TEMPLATE_ARGUMENTS, _MAX_PROMPT_OPTION_LENGTH = 32, 16_384
_MODEL_DEFAULT = "[The model's](methods.md#model-defaults)"

StopString = Annotated[Utf8String, Field(min_length=1, max_length=256)]
TokenId = Annotated[int, Field(ge=0, lt=2**32, strict=True)]
TemplateValue = bool | int | float | str


class SearchOptions(StrictModel):
    """The options that a result records in its `settings`."""

    model_config = ConfigDict(extra="allow")

    traces: int | None = declare_option(
        16, "[What fits one engine](gpu.md#sizing)", None, ge=1, le=MAX_TRACES
    )
    """The most traces that run at once, and the most that may complete. Greedy sampling allows only 1."""
    effort: Literal["low", "medium", "high"] | None = declare_option(19, "`medium`", None)
    """Scales the default of traces: low 0.5x, high 2x. For auto it scales the stopping rule instead."""
    deadline: float | None = declare_option(20, "The setting `max_deadline`", None, gt=0, le=1e7)
    """The seconds from the request's arrival after which the best answer so far is returned."""
    budget: int | None = declare_option(21, "The setting `max_budget`", None, ge=1, lt=2**53)
    """The most tokens that all traces together may generate. On reaching it, the best answer is returned."""
    max_tokens: int | None = declare_option(17, f"{_MODEL_DEFAULT}, within its context", None, ge=1)
    """The token limit of a trace. Inherited tokens count, and the prompt does not."""
    seed: int | None = declare_option(18, "Random", None, ge=-(2**63), lt=2**63)
    """The seed from which each trace's seed is derived."""
    temperature: float | None = declare_option(24, _MODEL_DEFAULT, None, ge=0, le=MAX_TEMPERATURE)
    """The sampling temperature. 0 is greedy. Filters apply in the order temperature, min_p, top_k, top_p."""
    top_k: int | None = declare_option(25, _MODEL_DEFAULT, None, ge=0, lt=2**31)
    """Sample among this many likeliest tokens. 0 keeps all."""
    top_p: float | None = declare_option(26, _MODEL_DEFAULT, None, gt=0, le=1)
    """Sample among the likeliest tokens that hold this much probability."""
    min_p: float | None = declare_option(27, _MODEL_DEFAULT, None, ge=0, le=1)
    """Drop tokens whose probability is under this fraction of the likeliest token's."""
    explore: float | None = declare_option(28, "0; 0.25 for `esamp`", None, ge=0, le=10)
    """ESamp's beta: how strongly sampling favours what the search has not yet explored."""
    distiller: str | None = declare_option(29, "None", None, min_length=1, max_length=100)
    """Searches that explore at the same time under this name share one distiller."""
    fire: float | None = declare_option(30, "None", None, gt=0, le=MAX_TEMPERATURE)
    """FIRE: the temperature of each trace's first token, usually 10 to 50."""
    scoring: Literal["mean", "position", "random"] | None = declare_option(31, "`mean`", None)
    """How thought scores make a trace's score: their mean, a mean weighted by position, or at random."""
    stride: int | None = declare_option(32, "L / 3, from 16 to 1,024", None, ge=1, lt=2**30)
    """The most tokens in a thought, so that a trace without blank lines is still scored."""
    n: int | None = declare_option(22, "None", None, ge=1, le=128)
    """Return the texts of the n best traces. The search continues until n traces have ended by themselves."""
    stop: Annotated[list[StopString], Field(max_length=16)] | None = declare_option(23, "None", None)
    """A trace's reply ends before the first of these strings. They do not end its reasoning."""
    instruction: Annotated[Utf8String, Field(max_length=_MAX_PROMPT_OPTION_LENGTH)] | None = declare_option(
        45, "For a `question`, to reason step by step and box the answer", None
    )
    """The text that is added to the question, or to the last user message. An empty string adds nothing."""
    chat_template_kwargs: dict[str, TemplateValue] | None = declare_option(46, "None", None)
    """Variables for the model's chat template, as a JSON object such as {"enable_thinking": false}."""
    verifier: str | None = declare_option(70, "None", None, min_length=1, max_length=200)
    """The name of one of the service's verifiers, which judges each completed trace."""
    passing_traces: int | None = declare_option(71, "None", None, ge=1, le=MAX_TRACES)
    """Stop once this many traces with distinct texts have passed the verifier."""
    force_answer: bool | None = declare_option(72, "On", None)
    """If no trace has completed as a limit nears, end the thinking of the best ones and have them answer."""

    @field_validator("chat_template_kwargs", mode="before")
    @classmethod
    def _parse_template_arguments(cls, arguments: Any) -> Any:
        """Also accept JSON text, which the command line and gRPC carry."""
        size_error = ValueError(
            f"is limited to {_MAX_TEMPLATE_ARGUMENTS} names and {_MAX_PROMPT_OPTION_LENGTH:,} bytes of JSON"
        )
        if isinstance(arguments, str):
            if len(arguments) > _MAX_PROMPT_OPTION_LENGTH:
                raise size_error
            try:
                arguments = json.loads(arguments)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"is not a JSON object: {error}") from None
        if not isinstance(arguments, dict):
            return arguments
        if len(arguments) > _MAX_TEMPLATE_ARGUMENTS:
            raise size_error
        for name, value in arguments.items():
            if not (isinstance(name, str) and isinstance(value, TemplateValue)):
                raise ValueError(f"'{str(name)[:100]}' must be a string, a number or a boolean")
        if len(json.dumps(arguments, ensure_ascii=False).encode()) > _MAX_PROMPT_OPTION_LENGTH:
            raise size_error
        return arguments or None

    @property
    def method_options(self) -> dict[str, Any]:
        """The options that belong to a method, without those that are null."""
        return {name: value for name, value in (self.model_extra or {}).items() if value is not None}

    def get_method_option(self, name: str) -> Any:
        return (self.model_extra or {}).get(name)


class SearchSettings(SearchOptions):
    """The options that ran, with defaults resolved. The options of other built-in methods are null."""

    traces: int
    max_tokens: int
    seed: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    stride: int
    explore: float = 0
    scoring: Literal["mean", "position", "random"] = "mean"


class Options(SearchOptions):
    """How to search. The service resolves the options that are omitted."""

    method: str | None = declare_option(
        4,
        "[`auto`, `gambit` or `majority`](methods.md#the-default-method)",
        None,
        min_length=1,
        max_length=100,
    )
    """The search method, as NAME or as NAME:OPTION=VALUE,OPTION=VALUE."""
    detail: bool = declare_option(5, "Off", False)
    """Return each trace's text, thoughts, token ids and log-probabilities."""
    texts: bool = declare_option(73, "Off", False)
    """Return the text and the reply of each completed trace."""

    @model_validator(mode="before")
    @classmethod
    def _expand_method_spec(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        if isinstance(spec := values.get("method"), str) and "=" in spec:
            name, overrides = parse_method_spec(spec)
            if repeated_names := [option for option in overrides if values.get(option) is not None]:
                raise ValueError(f"'{repeated_names[0]}' is given both in 'method' and by itself")
            values = {**values, **overrides, "method": name}
        extra_names = [name for name in values if name not in cls.model_fields]
        if len(extra_names) > _MAX_METHOD_OPTIONS:
            raise ValueError(f"unknown option '{str(extra_names[-1])[:100]}'")
        return values | {name: _convert_method_option(name, values[name]) for name in extra_names}


def _convert_method_option(name: str, value: Any) -> bool | int | float | str | None:
    """Return `value` as a JSON scalar. Raises `ValueError` if it is of another type, or too long."""
    if isinstance(value, Real) and not isinstance(value, bool):  # This includes NumPy's numbers.
        value = int(value) if isinstance(value, Integral) else float(value)
    if not isinstance(value, int | float | str | None) or len(f"{name}{value}") > _MAX_METHOD_OPTION_LENGTH:
        raise ValueError(
            f"unknown option '{str(name)[:100]}', or its value is not a number, a boolean or a short string"
        )
    return value


def parse_method_spec(spec: str) -> tuple[str, dict[str, str]]:
    """Split NAME:OPTION=VALUE,... into the name and the options. Raises `ValueError` if it is malformed."""
    name, colon, assignments = spec.partition(":")
    overrides: dict[str, str] = {}
    for assignment in assignments.split(",", _MAX_METHOD_OPTIONS) if colon else ():
        option, _, value = map(str.strip, assignment.partition("="))
        if not (option and value):
            raise ValueError(f"write '{spec[:200]}' as NAME or as NAME:OPTION=VALUE,OPTION=VALUE")
        if (option := option.replace("-", "_")) in overrides:
            raise ValueError(f"'{spec[:200]}' sets '{option[:100]}' twice: give one --method for each value")
        overrides[option] = value
    return name, overrides


class Message(StrictModel):
    role: Literal["system", "user", "assistant"]
    content: Utf8String


class Query(Options):
    """A prompt, and the options with which to search it."""

    question: Utf8String | None = declare_option(1, "", None)
    """A question. The service adds `instruction` and the chat template."""
    messages: (
        Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)] | None
    ) = declare_option(2, "", None)
    """A conversation. The service adds the chat template, and `instruction` only if the request gives it."""
    prompt_token_ids: Annotated[list[TokenId], Field(min_length=1, fail_fast=True)] | None = declare_option(
        3, "", None
    )
    """The whole prompt. The service adds nothing."""
    prompt: Annotated[Utf8String, Field(min_length=1)] | None = declare_option(48, "", None)
    """The whole prompt as text, in which control tokens take effect. The service adds no chat template."""
    background: bool = declare_option(47, "Off", False)
    """Store the search and return its id at once. It then needs no connection, and survives restarts."""
    idempotency_key: Annotated[Utf8String, Field(min_length=1, max_length=255)] | None = declare_option(
        6, "None", None
    )
    """The same query with this key joins the search, while it is stored or for a minute after its caller."""
    deadline_from_start: bool = declare_option(7, "Off; on in batches, `run` and `eval`", False)
    """Do not count the wait in the queue against the deadline."""
    watch: bool = declare_option(8, "Off", False)
    """Include the traces in each progress event as lanes, and their thoughts once they end."""
    row: dict[str, JsonValue] | None = declare_option(74, "Only the `question`", None)
    """The question's row, which the verifier receives, as a JSON object."""

    @field_validator("row", mode="before")
    @classmethod
    def _parse_row(cls, row: Any) -> Any:
        """Also accept JSON text, which the command line and gRPC carry."""
        return from_json(row) if isinstance(row, str) else row

    @field_validator("question", mode="before")
    @classmethod
    def _validate_question(cls, question: Any) -> Any:
        if isinstance(question, str) and not question.strip():
            raise ValueError("is empty")
        return question

    @model_validator(mode="after")
    def _validate_prompt_count(self) -> Self:
        if [self.question, self.messages, self.prompt, self.prompt_token_ids].count(None) != 3:
            raise ValueError("give either 'question', 'messages', 'prompt' or 'prompt_token_ids'")
        if self.has_whole_prompt and (self.instruction or self.chat_template_kwargs):
            name = "prompt" if self.prompt else "prompt_token_ids"
            raise ValueError(f"'instruction' and 'chat_template_kwargs' cannot change '{name}'")
        return self

    @property
    def has_whole_prompt(self) -> bool:
        return bool(self.prompt or self.prompt_token_ids)

    def get_question_text(self) -> str:
        """Return the question or the last user message, or "" for a whole prompt."""
        user_texts = [message.content for message in self.messages or () if message.role == "user"]
        return self.question or "".join(user_texts[-1:])


class FeatureOptions(Options):
    every_token: bool = False
    """Keep the hidden state of every token, and not only of each boundary."""


class FeatureQuery(Query, FeatureOptions):
    """A query whose result includes the hidden states of its thoughts. Only a Ray handle can carry it."""
