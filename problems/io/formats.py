"""Tables that are not text, each read by its own library: Excel workbooks, Parquet, and Hugging Face data sets."""

import json
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import islice, tee
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse

from problems.io.rows import (
    HEADER_WITHIN_ROWS,
    NoValue,
    Row,
    as_json,
    has_columns,
    likeness,
    missing_column,
    places_of,
    refuse_if_data,
)
from problems.io.strict_json import MAX_ROW_CHARACTERS
from problems.record import ProblemError

HUB = "hf:"
MAX_WORKBOOK_BYTES = 2**31  # Once unpacked
LAST_SHEET_ROW = 2**20  # Excel's
# A library unpacks a cell whole, so a huge one must be told by the sizes that the file declares.
SMALL_PART_BYTES, MAX_COMPRESSION = 2**25, 200


def workbook_rows(path: Path, columns: Sequence[str], notes: list[str], every_row: bool) -> Iterator[Row]:
    """Those of the first visible sheet that has the columns. A formula gives the value that it had when saved."""
    from openpyxl.reader.excel import ExcelReader

    with _reading(path), closing((reader := ExcelReader(path, read_only=True)).archive) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
            raise ProblemError(f"{path} is over the limit of {MAX_WORKBOOK_BYTES // 2**30} GB unpacked. Split it up.")
        for member in archive.infolist():
            _check_unpacked(path, member.file_size, MAX_COMPRESSION * member.compress_size)
        with warnings.catch_warnings(action="ignore"):  # Of styles
            reader.read()
        sheets, strings = reader.wb.worksheets, list(_shared_strings(reader))
        tried: list[list[str]] = []
        for sheet in (sheet for sheet in sheets if sheet.sheet_state == "visible"):
            records, first = _sheet_records(sheet, strings), len(tried)
            for line, cells in islice(records, HEADER_WITHIN_ROWS):
                header = ["" if cell is None else str(cell) for cell in cells]
                if any(header) and has_columns(header, columns):
                    refuse_if_data(path, columns, header, tried[first:], every_row)
                    if len(sheets) > 1 or (every_row and line > 1):
                        notes.append(f"{path}: read the sheet {sheet.title!r}, from its header in row {line}.")
                    yield from _rows(path, line, header, records, columns)
                    return
                tried.append(header)
        raise missing_column(path, columns, max(tried, key=lambda cells: likeness(cells, columns), default=[]))


def _shared_strings(reader: Any) -> Iterator[str]:
    """openpyxl's own have lost the escape that tells a typed "_x000D_" from a carriage return."""
    from openpyxl.cell.text import Text
    from openpyxl.xml.constants import SHARED_STRINGS

    if part := reader.package.find(SHARED_STRINGS):
        for _, element in iterparse(reader.archive.open(part.PartName[1:])):
            if element.tag.endswith("}si"):
                yield Text.from_tree(element).content
                element.clear()


def _sheet_records(sheet: Any, strings: list[str]) -> Iterator[tuple[int, list[Any]]]:
    """Down to the last filled row, as a sheet goes on for as long as its cells have a colour."""
    from openpyxl.utils.escape import unescape
    from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

    class Parser(WorkSheetParser):  # `iter_rows` gives a formula that was never computed as an empty cell.
        def parse_cell(self, element: Any) -> tuple[int, Any]:
            cell = super().parse_cell(element)
            value, formula = cell["value"], element.find(FORMULA_TAG)
            if value is None and formula is not None and cell["data_type"] != "str":
                value = NoValue(f"={formula.text or ''}")
            elif value and cell["data_type"] == "e":
                value = NoValue(value)
            elif isinstance(value, str) and "_x" in value:  # An emoji is escaped in two halves.
                value = unescape(value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
                value = re.sub(r"\r\n?", "\n", value)
            return cell["column"], value

    book, next_line = sheet.parent, 1
    with sheet._get_source() as source:
        for line, cells in Parser(
            source, strings, True, book.epoch, book._date_formats, book._timedelta_formats
        ).parse():
            if filled := {column: value for column, value in cells if value is not None}:
                if line > LAST_SHEET_ROW:
                    raise ValueError(f"it has a cell in row {line:,}, and a sheet ends at row {LAST_SHEET_ROW:,}")
                yield from ((blank, []) for blank in range(next_line, line))
                yield line, [filled.get(column) for column in range(1, max(filled) + 1)]
                next_line = line + 1


def parquet_rows(path: Path, columns: Sequence[str], every_row: bool) -> Iterator[Row]:
    """With `every_row`, the values stay as they are stored, so that they can be written again in the same types."""
    from pyarrow import parquet

    with _reading(path), parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        for group in map(file.metadata.row_group, range(file.num_row_groups)):
            for chunk in map(group.column, range(group.num_columns)):
                most = min(MAX_COMPRESSION * chunk.total_compressed_size, 4 * MAX_ROW_CHARACTERS * group.num_rows)
                _check_unpacked(path, chunk.total_uncompressed_size, most)
        header, described = file.schema_arrow.names, (file.schema_arrow.metadata or {}).get(b"huggingface", "{}")
        features = json.loads(described).get("info", {}).get("features") or {}
        batches = (zip(*(column.to_pylist() for column in batch), strict=True) for batch in file.iter_batches(64))
        stored, again = tee(record for batch in batches for record in batch)
        named = (list(map(_with_class_names, record, map(features.get, header))) for record in again)
        for row, values in zip(_rows(path, 0, header, enumerate(named, 1), columns), stored, strict=True):
            yield replace(row, values=values) if every_row else row


def arrow_types(path: Path) -> dict[str, Any]:
    """By column, if the table is Parquet."""
    if path.suffix.lower() != ".parquet" or not path.is_file():
        return {}
    from pyarrow import parquet

    return {column.name: column.type for column in parquet.read_schema(path)}


def data_set_rows(source: Path, columns: Sequence[str]) -> Iterator[Row]:
    rows = load_data_set(str(source))
    features = rows.features.to_dict()
    records = (list(_with_class_names(row, features).values()) for row in rows)
    with _reading(source):
        yield from _rows(source, 0, rows.column_names, enumerate(records, 1), columns)


def _with_class_names(value: Any, feature: Any) -> Any:
    """`feature` is Hugging Face's description of the value, in which a class has a name and -1 is no label."""
    if not feature or value is None:
        return value
    if isinstance(value, list):
        inner = feature[0] if isinstance(feature, list) else feature.get("feature")
        return [_with_class_names(item, inner) for item in value]
    if isinstance(value, dict):
        return {key: _with_class_names(item, feature.get(key)) for key, item in value.items()}
    if isinstance(value, int) and feature.get("_type") == "ClassLabel":
        return feature["names"][value] if value >= 0 else None
    return value


def load_data_set(source: str) -> Any:
    """From hf:NAME:CONFIG@SPLIT, in which NAME may be a folder; or from a folder alone."""
    found = re.fullmatch(r"hf:([^:@]+)(?::([^@]+))?(?:@(.+))?", source)
    if not found and not Path(source).is_dir():
        raise ProblemError(f"{source}: write hf:NAME@SPLIT or hf:NAME:CONFIG@SPLIT, as in hf:openai/gsm8k:main@train")
    name, config, split = found.groups() if found else (source, None, None)
    try:
        import datasets
    except ImportError:
        raise ProblemError(f"{source} needs the package datasets: pip install datasets") from None
    with _reading(Path(source)):
        is_saved = any(Path(name, file).is_file() for file in ("state.json", "dataset_dict.json"))
        loaded = datasets.load_from_disk(name) if is_saved else datasets.load_dataset(name, config)
    splits = loaded if isinstance(loaded, dict) else {"train": loaded}
    split = split or (next(iter(splits)) if len(splits) == 1 else "train")
    if split in splits:
        return splits[split]
    if is_saved or re.fullmatch(r"\w+", split):
        raise ProblemError(f"{source} has no split {split!r}. Write hf:{name}@SPLIT, with one of {', '.join(splits)}.")
    with _reading(Path(source)):
        return datasets.load_dataset(name, config, split=split)  # A slice, such as train[:100]


def _check_unpacked(path: Path, size: int, most: int) -> None:
    if size > max(SMALL_PART_BYTES, most):
        cause = f"A cell may have at most {MAX_ROW_CHARACTERS:,} characters."
        raise ProblemError(f"{path}: one part of it would unpack to {size // 2**20:,} MB. {cause}")


def _rows(
    path: Path, header_line: int, header: Sequence[str], records: Iterable[tuple[int, Any]], columns: Sequence[str]
) -> Iterator[Row]:
    places = places_of(path, header_line, header, columns)
    for line, cells in records:
        values = [*cells, *[None] * (len(header) - len(cells))]
        while len(values) > len(header) and values[-1] is None:
            values.pop()
        names = header if len(values) == len(header) else [*header, *[""] * (len(values) - len(header))]
        yield Row(line, {name: as_json(values[place]) for name, place in places.items()}, None, names, values)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except ProblemError:
        raise
    except Exception as error:  # Each library has errors of its own for a damaged file.
        cause = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0]
        raise ProblemError(f"cannot read {path}: {cause}") from error
