"""The base model and the field helpers of every request, response and setting."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import PydanticUndefined

from thoughtbeam.errors import InvalidInput, format_validation_error

PROTO_NUMBER, DEFAULT_TEXT = "x-proto-number", "x-default"


class StrictModel(BaseModel):
    """A frozen model that rejects unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @classmethod
    def parse(cls, values: Any) -> Self:
        """Validate a user's input. Raises `InvalidInput` with a message that names the invalid fields."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InvalidInput(format_validation_error(error)) from None


def declare_option(
    proto_number: int, default_text: str, default: Any = PydanticUndefined, **constraints: Any
) -> Any:
    """Return the field of a public option, from which `make generate` writes search.proto and the reference.

    `proto_number` must never change or be reused. `default_text` describes the default for the reference.
    """
    return Field(
        default, json_schema_extra={PROTO_NUMBER: proto_number, DEFAULT_TEXT: default_text}, **constraints
    )


def declare_setting(default_text: str, default: Any = None, **constraints: Any) -> Any:
    """Return the field of a setting whose default the reference describes with `default_text`."""
    return Field(default, json_schema_extra={DEFAULT_TEXT: default_text}, **constraints)


def _validate_utf8(text: str) -> str:
    text.encode()  # A lone surrogate raises a ValueError here. It would crash the tokenizer.
    return text


Utf8String = Annotated[str, AfterValidator(_validate_utf8)]
