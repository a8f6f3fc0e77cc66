"""Tables that are not text, each read by its own library: Excel workbooks, Parquet, and Hugging Face data sets."""

import json
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse
from zipfile import ZipFile

from problems.io.rows import HEADER_WITHIN_ROWS, Header, NoValue, Row, as_json, missing_column, skip_title
from problems.io.strict_json import MAX_ROW_CHARACTERS
from problems.record import ProblemError, listing

HUB = "hf:"
MAX_WORKBOOK_BYTES = 2**31  # Once unpacked
MAX_COMPRESSION, LARGE_PART_BYTES = 200, 2**28  # Ordinary rows pack about ten times.
LAST_SHEET_ROW = 2**20  # Excel's
MAX_CELL_BYTES = 2**25  # A smaller cell that is too long makes a bad row. A larger one is not even loaded.
_CELL_TAG = re.compile(rb"<(\w+:)?(c|si|row|mergeCell)\b")


def workbook_rows(path: Path, columns: Sequence[str], notes: list[str], every_row: bool) -> Iterator[Row]:
    """Those of the first visible sheet that has the columns. A formula gives the value that it had when saved."""
    from openpyxl.reader.excel import ExcelReader

    with _reading(path), closing((reader := ExcelReader(path, read_only=True)).archive) as archive:
        _check_sizes(path, archive)
        with warnings.catch_warnings(action="ignore"):  # Of styles
            reader.read()
        sheets, strings = reader.wb.worksheets, list(_shared_strings(reader))
        tried: list[Header] = []
        for sheet in (sheet for sheet in sheets if sheet.sheet_state == "visible"):
            (rows, last_merged), above = _sheet_rows(sheet, strings), list[Header]()
            for line, cells in islice(rows.items(), HEADER_WITHIN_ROWS):
                header = Header(line, [str(cells.get(column, "")) for column in _up_to_last(cells)])
                if header.filled and header.has(columns):
                    if others := [repr(other.title) for other in sheets if other is not sheet]:
                        notes.append(f"{path}: read the sheet {sheet.title!r}, and left out {listing(others)}.")
                    skip_title(path, columns, header, above, notes, every_row)
                    places = header.places(path, columns)
                    end = max((last_merged.get((line, place + 1), line) for place in places.values()), default=line)
                    for below in range(end + 1, max(rows) + 1):  # A header may be several rows tall.
                        cells = rows.get(below, {})
                        yield _row(below, map(cells.get, _up_to_last(cells)), header, places)
                    return
                above += [header] * bool(header.filled)
            tried += above
        raise missing_column(path, columns, tried)


def _up_to_last(cells: dict[int, Any]) -> range:
    return range(1, max(cells, default=0) + 1)


def _check_sizes(path: Path, archive: ZipFile) -> None:
    """openpyxl loads each cell whole, so a huge one must be found first."""
    if sum(part.file_size for part in archive.infolist()) > MAX_WORKBOOK_BYTES:
        raise ProblemError(f"{path} is over the limit of {MAX_WORKBOOK_BYTES // 2**30} GB unpacked. Split it up.")
    for part in (part for part in archive.infolist() if part.file_size > MAX_CELL_BYTES):
        _check_packing(path, part.file_size, part.compress_size)
        if re.search("sheets/|sharedStrings", part.filename):
            with archive.open(part) as xml:
                if not all(_CELL_TAG.search(xml.read(MAX_CELL_BYTES)) for _ in range(part.file_size // MAX_CELL_BYTES)):
                    raise _huge_cell(path)


def _shared_strings(reader: Any) -> Iterator[str]:
    """openpyxl's own have lost the escape that tells a typed "_x000D_" from a carriage return."""
    from openpyxl.cell.text import Text
    from openpyxl.xml.constants import SHARED_STRINGS

    if part := reader.package.find(SHARED_STRINGS):
        for _, element in iterparse(reader.archive.open(part.PartName[1:])):
            if element.tag.endswith("}si"):
                yield Text.from_tree(element).content
                element.clear()


def _sheet_rows(sheet: Any, strings: list[str]) -> tuple[dict[int, dict[int, Any]], dict[tuple[int, int], int]]:
    """The cells that hold anything, by row and column. Also the last row of each merged cell, by its first corner."""
    from openpyxl.cell.read_only import ReadOnlyCell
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
            elif type(value) is int and re.fullmatch("00+", shown := formats.get(cell["style_id"], "")):
                value = str(value).zfill(len(shown))  # A postcode, say, whose zeros are only in its format
            return cell["column"], value

    book, rows = sheet.parent, {}
    formats = {n: ReadOnlyCell(sheet, 1, 1, None, style_id=n).number_format for n in range(len(book._cell_styles))}
    with sheet._get_source() as source:
        parser = Parser(source, strings, True, book.epoch, book._date_formats, book._timedelta_formats)
        for line, cells in parser.parse():
            if filled := {column: value for column, value in cells if value is not None}:
                if line > LAST_SHEET_ROW:
                    raise ValueError(f"it has a cell in row {line:,}, and a sheet ends at row {LAST_SHEET_ROW:,}")
                rows[line] = filled
    last_merged: dict[tuple[int, int], int] = {}
    # A cell that is merged downwards, such as one label beside several texts, belongs to each of their rows.
    for merged in parser.merged_cells.mergeCell if parser.merged_cells else ():
        if (value := rows.get(merged.min_row, {}).get(merged.min_col)) is not None:
            last_merged[merged.min_row, merged.min_col] = merged.max_row
            for line in filter(rows.__contains__, range(merged.min_row, min(merged.max_row, LAST_SHEET_ROW) + 1)):
                rows[line][merged.min_col] = value
    return rows, last_merged


def parquet_rows(path: Path, columns: Sequence[str], every_row: bool) -> Iterator[Row]:
    """With `every_row`, the values stay as they are stored, so that they can be written again in the same types."""
    from pyarrow import parquet

    with _reading(path), parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        for group in map(file.metadata.row_group, range(file.num_row_groups)):
            for chunk in map(group.column, range(group.num_columns)):
                _check_packing(path, chunk.total_uncompressed_size, chunk.total_compressed_size)
                if chunk.total_uncompressed_size > MAX_CELL_BYTES * max(1, group.num_rows):
                    raise _huge_cell(path)
        header = Header(0, file.schema_arrow.names)
        places, described = header.places(path, columns), (file.schema_arrow.metadata or {}).get(b"huggingface", "{}")
        features = json.loads(described).get("info", {}).get("features") or {}
        batches = (zip(*(_values(path, column) for column in batch), strict=True) for batch in file.iter_batches(64))
        for line, stored in enumerate(chain.from_iterable(batches), 1):
            row = _row(line, map(_with_class_names, stored, map(features.get, header.names)), header, places)
            yield replace(row, values=stored) if every_row else row


def _values(path: Path, column: Any) -> list[Any]:
    """An Arrow array's, as Python's."""
    if hasattr(column, "dictionary"):  # Each of its cells would count as large as all of them.
        column = column.dictionary_decode()
    if column.nbytes > MAX_CELL_BYTES and any(
        column.slice(row, 1).nbytes > MAX_CELL_BYTES for row in range(len(column))
    ):
        raise _huge_cell(path)
    if column.type == "float32":  # By way of text, 0.1 stays 0.1 and does not become 0.10000000149.
        column = column.cast("string").cast("float64")
    return list(column.to_pylist())


def arrow_types(path: Path) -> dict[str, Any]:
    """By column, if the table is Parquet."""
    if path.suffix.lower() != ".parquet" or not path.is_file():
        return {}
    from pyarrow import parquet

    return {column.name: column.type for column in parquet.read_schema(path)}


def data_set_rows(source: Path, columns: Sequence[str]) -> Iterator[Row]:
    rows = load_data_set(str(source))
    header, features = Header(0, rows.column_names), rows.features.to_dict()
    places = header.places(source, columns)
    with _reading(source):
        for line, row in enumerate(rows, 1):
            yield _row(line, _with_class_names(row, features).values(), header, places)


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


def _row(line: int, cells: Iterable[Any], header: Header, places: dict[str, int]) -> Row:
    """A sheet's row may be shorter than its header, or go on under columns that have no name."""
    values = list(cells)
    values += [None] * (len(header.names) - len(values))
    names = [*header.names, *[""] * (len(values) - len(header.names))]
    return Row(line, {name: as_json(values[place]) for name, place in places.items()}, None, names, values)


def _check_packing(path: Path, size: int, packed_size: int) -> None:
    """So that a small file cannot fill the memory."""
    if size > max(LARGE_PART_BYTES, MAX_COMPRESSION * packed_size):
        cause = f"one part of it would unpack to {size // 2**20:,} MB, over {MAX_COMPRESSION} times its size"
        raise ProblemError(f"{path}: {cause}. If it is an ordinary table, split it up or save it as CSV.")


def _huge_cell(path: Path) -> ProblemError:
    limit = f"A row may have at most {MAX_ROW_CHARACTERS:,} characters."
    return ProblemError(f"{path} has a cell of over {MAX_CELL_BYTES // 2**20} MB. {limit}")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except ProblemError:
        raise
    except Exception as error:  # Each library has errors of its own for a damaged file.
        cause = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0] or type(error).__name__
        raise ProblemError(f"cannot read {path}: {cause}") from error
