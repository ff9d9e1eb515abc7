"""Size checks that run before a request is parsed, since parsing can expand it a thousandfold."""

from thoughtbeam.errors import InvalidInput, TooLarge

MAX_BODY_BYTES = 8 << 20
MAX_NON_NUMERIC_VALUES = 1 << 16
"""The limit on the strings, lists and objects in a request, including keys."""
MAX_VALUES = (1 << 20) + MAX_NON_NUMERIC_VALUES
"""The limit on all values in a request. It allows `prompt_token_ids` to fill a context of 2**20 tokens."""


def check_body_size(byte_count: int) -> None:
    if byte_count > MAX_BODY_BYTES:
        raise TooLarge(f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB")


def check_value_counts(non_numeric_count: int, total_count: int = 0) -> None:
    if non_numeric_count > MAX_NON_NUMERIC_VALUES:
        raise InvalidInput(f"the request has more than {MAX_NON_NUMERIC_VALUES:,} strings, lists and objects")
    if total_count > MAX_VALUES:
        raise InvalidInput(f"the request has more than {MAX_VALUES:,} values")


def check_json_value_counts(document: str) -> None:
    """Apply `check_value_counts` to a JSON document by counting its delimiters, without parsing it."""
    unescaped = document.replace("\\\\", "").replace('\\"', "")
    string_count = unescaped.count('"') // 2
    check_value_counts(string_count)
    structure = "".join(unescaped.split('"')[::2])
    check_value_counts(string_count + structure.count("{") + structure.count("["), structure.count(","))
