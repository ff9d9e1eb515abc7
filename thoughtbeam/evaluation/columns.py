"""Tracks which columns of a row have been used, so that none is dropped silently."""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from thoughtbeam.errors import InvalidInput
from thoughtbeam.evaluation import AnswerFormat
from thoughtbeam.evaluation.tables import Row, is_empty, normalize_column_name

# In JSON, \b, \f, \n, \r and \t are control characters, so "\frac" parses as a form feed and "rac".
_UNESCAPED_LATEX = re.compile(
    r"[\b\f][a-z]{2,}|\t(?:imes|ext(?:bf|it|rm)?\{|heta|an[\\^]|frac|riangle|ilde)"
    r"|\r(?:ight(?:arrow|[\\)\]|])|angle|floor|ceil)|\n(?:eq ?[\d\\]|abla|otin\b)"
)


class ColumnOptions(NamedTuple):
    """The user's overrides of how a question file is read. A column may be a path, such as `a.b.0`."""

    question_columns: Sequence[str] = ()
    answer_column: str | None = None
    ignored_columns: Sequence[str] = ()
    answer_format: AnswerFormat | None = None


@lru_cache(maxsize=256)
def normalize_column_path(path: str) -> str:
    return ".".join(map(normalize_column_name, re.sub(r"\[(\d+)\]", r".\1", path).split(".")))


class RowColumns:
    """A row's unused columns. Reading a path such as `a.b` replaces the column `a` with `a.b`, `a.c`, …"""

    def __init__(self, row: Row, ignored_columns: Iterable[str]) -> None:
        self.header = row.header
        self.unused = dict(row.cells)
        self.spellings = dict(row.header.spellings)
        self._ignored: dict[str, Any] = {}
        for name in map(normalize_column_path, ignored_columns):
            if self.find_first([name]):
                self.set_aside(name, self.unused.pop(name))

    def find_first(self, names: Iterable[str]) -> str | None:
        """Return the first of `names` that is an unused column."""
        for name in names:
            if "." in name:
                self._expand_parent(name)
            if name in self.unused:
                return name
        return None

    def take(self, name: str) -> Any:
        """Return the value of the column `name`, and mark the column as used."""
        value = self.unused.pop(name)
        self._check_escapes(name, value)
        return value

    def set_aside(self, name: str, value: Any) -> None:
        """Copy a column to the results, without offering it for the prompt."""
        self._ignored[name] = value

    def describe(self, name: str) -> str:
        """Return the column's name as the file spells it, quoted for a message."""
        return f"'{self.spellings.get(name, name)[:100]}'"

    def export_unused(self) -> dict[str, Any]:
        """Return the unused and ignored columns as JSON values, under the names that the file gives them."""
        values = {self.spellings[name]: value for name, value in (self.unused | self._ignored).items()}
        try:
            return from_json(to_json(values, bytes_mode="base64", inf_nan_mode="null", fallback=str))
        except ValueError as error:
            raise InvalidInput(f"its columns cannot be copied to the results: {error}") from None

    def _expand_parent(self, path: str) -> None:
        parent = path.rpartition(".")[0]
        if not self.find_first([parent]):
            return
        value = parse_literal(self.unused[parent])
        if isinstance(value, dict | list):
            del self.unused[parent]
            for key, child in value.items() if isinstance(value, dict) else enumerate(value):
                name = f"{parent}.{normalize_column_name(str(key))}"
                self.spellings[name] = f"{self.spellings[parent]}.{key}"
                if not is_empty(child):
                    self.unused[name] = child

    def _check_escapes(self, name: str, value: Any) -> None:
        pending = [value]
        while pending:
            item = pending.pop()
            if isinstance(item, dict | list):
                pending += item.values() if isinstance(item, dict) else item
            elif isinstance(item, str) and (match := _UNESCAPED_LATEX.search(item)):
                raise InvalidInput(
                    f"the column {self.describe(name)} has a control character where the LaTeX command "
                    f"{json.dumps(match[0][:20])} was probably meant: double each backslash in JSON"
                )


def parse_literal(value: Any) -> Any:
    """Parse a list or an object that was saved as JSON or Python text. Return any other `value` unchanged."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            try:
                with warnings.catch_warnings(action="ignore"):  # Python warns of escapes such as "\p".
                    return parse(value)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value
