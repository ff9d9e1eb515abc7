"""Reads the files that `thoughtbeam run` writes."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from thoughtbeam.evaluation.journal import LINE, ResultRecord


def read_results(paths: Iterable[Path]) -> Iterator[ResultRecord]:
    """Yield the result records in `paths`, and skip the error records."""
    for path in paths:
        with path.open("rb") as file:
            yield from (line for line in map(LINE.validate_json, file) if isinstance(line, ResultRecord))
