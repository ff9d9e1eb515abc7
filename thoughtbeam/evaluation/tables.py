"""Reads the rows of a file or a data set one at a time, each with its location for error messages."""

import csv
import itertools
import json
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from thoughtbeam.errors import InvalidInput

_SEPARATORS = ",\t;|"
_MAX_HEADER_ROW = 50
_BATCH_ROWS = 256


class Header(NamedTuple):
    spellings: dict[str, str]
    """The file's spelling of each normalized column name, including the names of empty cells."""
    is_spreadsheet: bool = False
    """A spreadsheet program may have saved the file, and converted its values."""
    separator: str | None = None


class Row(NamedTuple):
    location: str
    cells: dict[str, Any]
    """The non-empty values, by normalized column name."""
    header: Header


@lru_cache(maxsize=4096)
def normalize_column_name(spelling: str) -> str:
    """Return `spelling` in snake case, so that `answerKey` and `Answer Key` are both `answer_key`."""
    name = re.sub(r"^\(?([A-Za-z])[).]$", r"\1", spelling.strip())  # A choice column may be "(A)" or "A.".
    return re.sub(r"[\s_-]+|(?<=[a-z])(?=[A-Z])", "_", name).casefold()


def is_empty(value: Any) -> bool:
    """Return whether `value` is None, NaN or blank text."""
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def read_file_rows(path: Path, prompt_columns: Collection[str], sheet_name: str | None) -> Iterator[Row]:
    """Read `path` by its suffix. The header of a table is its first row with one of `prompt_columns`."""
    match path.suffix.lower():
        case ".jsonl" | ".ndjson":
            return read_json_lines(path)
        case ".json":
            return _read_json(path, prompt_columns)
        case ".csv" | ".tsv":
            return _read_csv(path, prompt_columns)
        case ".xlsx":
            return _read_workbook(path, prompt_columns, sheet_name)
        case ".parquet":
            return _read_parquet(path)
    raise InvalidInput(
        f"cannot read {path}: its name must end in .jsonl, .json, .csv, .tsv, .xlsx or .parquet"
    )


def read_json_lines(path: Path) -> Iterator[Row]:
    with _open_text(path) as file:
        for line_number, line in enumerate(file, 1):
            if line.strip():
                yield convert_object(f"{path}, line {line_number}", _parse_json(line, path, line_number))


def read_dataset_rows(name: str, subset: str | None, split: str | None) -> Iterator[Row]:
    import datasets

    try:
        dataset = datasets.load_dataset(name, subset, split=split)
    except Exception as error:  # It propagates the errors of many libraries.
        cause = " ".join(str(error).split("\nExample of usage")[0].split())
        raise InvalidInput(
            f"'{name}' is not a file, and could not be loaded as a Hugging Face data set: {cause}"
        ) from None
    if isinstance(dataset, dict):
        if len(dataset) > 1:
            raise InvalidInput(f"{name} has the splits {', '.join(dataset)}: choose one with --split")
        (dataset,) = dataset.values()
    return _convert_arrow_batches(name, dataset.with_format("arrow").iter(_BATCH_ROWS))


def convert_object(location: str, content: Any) -> Row:
    if not isinstance(content, dict):
        raise InvalidInput(f'{location}: it must be an object, such as {{"question": "..."}}')
    return _build_row(location, list(content), content.values())


@contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidInput(
            f"{path} is not UTF-8 text: save it as UTF-8 ('CSV UTF-8' in a spreadsheet)"
        ) from None


def _parse_json(text: str, path: Path, first_line_number: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        cause = f"it is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
        if error.msg == "Extra data":
            cause = "more follows the first value: .jsonl has one object a line, and .json one list"
        elif text.strip() in ("[", "{"):
            cause = "its value continues on the next line: .jsonl has one object a line, and .json one list"
        raise InvalidInput(f"{path}, line {first_line_number + error.lineno - 1}: {cause}") from None
    except (RecursionError, ValueError):
        raise InvalidInput(
            f"{path}, line {first_line_number}: it nests too deeply, or a number is too long"
        ) from None


def _read_json(path: Path, prompt_columns: Collection[str]) -> Iterator[Row]:
    with _open_text(path) as file:
        content = _parse_json(file.read(), path, 1)
    if isinstance(content, dict):
        content = _find_records(content, prompt_columns)
    return _convert_objects(f"{path}, item", content if isinstance(content, list) else [content])


def _find_records(content: dict[str, Any], prompt_columns: Collection[str]) -> list[Any]:
    """Return the rows of a JSON object, which may be one row, a wrapper, or a table as pandas writes it."""

    def is_record(value: Any) -> bool:
        return isinstance(value, dict) and _is_header(value, prompt_columns)

    values = list(content.values())
    record_lists = [value for value in values if isinstance(value, list) and any(map(is_record, value))]
    if len(record_lists) == 1:  # {"instruction": "...", "data": [{...}]}: its text applies to every row.
        shared = {key: value for key, value in content.items() if isinstance(value, str) and key != "id"}
        return [shared | item if isinstance(item, dict) else item for item in record_lists[0]]
    if not is_record(content):
        names, table = content.get("columns"), content.get("data")
        if isinstance(names, list) and isinstance(table, list) and all(isinstance(r, list) for r in table):
            return [dict(zip(map(str, names), cells, strict=False)) for cells in table]  # orient="split"
        if values and all(map(is_record, values)):  # orient="index"
            return values
    elif all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
        return [{name: column[key] for name, column in content.items()} for key in values[0]]
    elif all(isinstance(value, list) and len(value) == len(values[0]) for value in values) and any(
        _is_header([name], prompt_columns) and isinstance(cell, str | list)
        for name in content
        for cell in content[name]
    ):
        return [dict(zip(content, cells, strict=True)) for cells in zip(*values, strict=True)]
    return [content]


def _read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        yield from _convert_arrow_batches(path, pyarrow.parquet.ParquetFile(path).iter_batches(_BATCH_ROWS))
    except (OSError, pyarrow.ArrowException) as error:
        raise InvalidInput(f"cannot read {path} as Parquet: {error}") from None


def _convert_arrow_batches(source: Path | str, batches: Iterable[Any]) -> Iterator[Row]:
    def convert_batch(batch: Any) -> Any:
        for index, field in enumerate(batch.schema):
            if field.type == "float32":  # Through text, so that 0.1 does not become 0.10000000149011612.
                batch = batch.set_column(index, field.name, batch[index].cast("string").cast("float64"))
        return batch.to_pylist()

    return _convert_objects(f"{source}, row", itertools.chain.from_iterable(map(convert_batch, batches)))


def _read_csv(path: Path, prompt_columns: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(1 << 30)
    with _open_text(path) as file:
        header_line_number, separator, names = _find_csv_header(path, file, prompt_columns)
        reader = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True)
        while True:
            location = f"{path}, line {header_line_number + reader.line_num + 1}"
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error:
                raise InvalidInput(
                    f"{location}: a quote is left open, or one inside a cell is not doubled"
                ) from None
            if any(cell.strip() for cell in cells[len(names) :]):
                raise InvalidInput(
                    f"{location}: it has more cells than the header: quote any cell that holds {separator!r}"
                )
            if cells != names:  # Concatenated files repeat the header.
                yield _build_row(location, names, map(str.strip, cells), True, separator)


def _find_csv_header(path: Path, file: TextIO, prompt_columns: Collection[str]) -> tuple[int, str, list[str]]:
    separators = "\t" if path.suffix.lower() == ".tsv" else _SEPARATORS
    for line_number, line in enumerate(itertools.islice(file, _MAX_HEADER_ROW), 1):
        for separator in separators:
            names = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            if _is_header(names, prompt_columns):
                return line_number, separator, names
    raise _make_missing_header_error(path, prompt_columns)


def _read_workbook(path: Path, prompt_columns: Collection[str], sheet_name: str | None) -> Iterator[Row]:
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # They concern styles and extensions, not values.
            workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with closing(workbook):
            title, names, rows = _find_sheet(path, workbook, prompt_columns, sheet_name)
            for row_number, cells in rows:
                if cells != names:
                    yield _build_row(f"{path}, sheet '{title}', row {row_number}", names, cells, True)
    except InvalidInput:
        raise
    except Exception as error:  # It propagates the errors of the ZIP and XML parsers.
        raise InvalidInput(f"cannot read {path} as an Excel workbook: {error}") from None


def _find_sheet(
    path: Path, workbook: Any, prompt_columns: Collection[str], sheet_name: str | None
) -> tuple[str, list[str], Iterator[tuple[int, list[str]]]]:
    """Return the title, the header and the numbered remaining rows of the one sheet that has questions."""
    tables = {}
    for sheet in workbook.worksheets:
        sheet.reset_dimensions()  # Some writers store a wrong size, which would hide rows.
        rows = enumerate((list(map(_format_workbook_cell, cells)) for cells in sheet.iter_rows()), 1)
        for _, names in itertools.islice(rows, _MAX_HEADER_ROW):
            if _is_header(names, prompt_columns):
                tables[sheet.title] = names, rows
                break
    if not tables:
        raise _make_missing_header_error(path, prompt_columns)
    titles = [title for title in tables if sheet_name in (None, title)]
    if len(titles) != 1:
        raise InvalidInput(
            f"{path} has questions in the sheets {', '.join(tables)}: choose one with --subset"
        )
    return titles[0], *tables[titles[0]]


def _format_workbook_cell(cell: Any) -> str:
    """Return the cell's value as text, with a percentage as the spreadsheet displays it."""
    if type(cell.value) in (int, float) and cell.number_format.endswith("%"):
        return f"{cell.value * 100:.15g}%"
    return "" if cell.value is None else str(cell.value).strip()


def _is_header(cells: Iterable[str], prompt_columns: Collection[str]) -> bool:
    return any(normalize_column_name(cell) in prompt_columns for cell in cells)


def _make_missing_header_error(path: Path, prompt_columns: Collection[str]) -> InvalidInput:
    return InvalidInput(
        f"{path} has no header with one of the columns {', '.join(prompt_columns)}: "
        "add one, or name the column with --question-column"
    )


def _convert_objects(location_prefix: str, objects: Iterable[Any]) -> Iterator[Row]:
    return (convert_object(f"{location_prefix} {number}", item) for number, item in enumerate(objects, 1))


def _build_row(
    location: str,
    spellings: Sequence[str],
    values: Iterable[Any],
    is_spreadsheet: bool = False,
    separator: str | None = None,
) -> Row:
    values = list(values)
    spellings = [
        spelling.strip() or f"column {number}"
        for number, spelling in enumerate([*spellings, *[""] * (len(values) - len(spellings))], 1)
    ]
    names = list(map(normalize_column_name, spellings))
    cells: dict[str, Any] = {}
    for name, value in zip(names, values, strict=False):
        if not is_empty(value) and cells.setdefault(name, value) != value:
            raise InvalidInput(f"{location}: two columns are named '{name}', and they differ")
    header = Header(dict(zip(names, spellings, strict=True)), is_spreadsheet, separator)
    return Row(location, cells, header)
