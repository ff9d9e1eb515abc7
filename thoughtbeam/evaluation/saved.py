"""Reads a saved result (the output of `solve --json`, or a line of `run`'s), and writes its page."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from thoughtbeam.api import page
from thoughtbeam.errors import InvalidInput, format_validation_error
from thoughtbeam.evaluation.journal import ResultRecord
from thoughtbeam.evaluation.outputs import SEARCH_PAGE
from thoughtbeam.schema.results import Result


def read_result(path: Path, question_id: str | None) -> Result:
    try:
        matches = (item for item in _read_objects(path) if question_id in (None, item.get("id")))
        fields = next(matches, None)
        if fields is None:
            raise InvalidInput(
                f"{path} holds no result" + f" with the id '{question_id}'" * bool(question_id)
            )
        if question_id is None and next(matches, None):
            raise InvalidInput(f"{path} holds several results: choose one, as with --id {fields.get('id')}")
        if fields.get("event") == "error":
            raise InvalidInput(f"that question failed, so {path} has no search to show")
        return (ResultRecord if "position" in fields else Result).model_validate(fields)
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        cause = format_validation_error(error)[:200] if isinstance(error, ValidationError) else error
        raise InvalidInput(f"{path} is not a saved result: {cause}") from None


def write_search_page(path: Path, result: Result, inline_assets: bool = True) -> None:
    """Write the page of `result` to `path`, unless a file other than a search page is there."""
    if isinstance(
        result, ResultRecord
    ):  # The page does not show the unused columns, so it must not carry them.
        result = result.model_copy(update={"columns": None})
    SEARCH_PAGE.write(path, page.render_page(result, inline_assets).encode())


def _read_objects(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:
        first_line = next(filter(bytes.strip, file), b"")
        file.seek(0)
        is_indented = not first_line.rstrip().endswith(b"}")
        for text in filter(bytes.strip, [file.read()] if is_indented else file):
            if not isinstance(fields := json.loads(text), dict):
                raise ValueError("it is not a JSON object")
            yield fields
