"""Tables that are not text, each read by its own library: Excel workbooks, Parquet, and Hugging Face data sets."""

import math
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from problems.io.rows import HEADER_WITHIN_ROWS, Row, has_columns, likeness, missing_column, places_of, refuse_if_data
from problems.record import ProblemError

HUB = "hf:"
MAX_WORKBOOK_BYTES = 2**31  # Once unpacked


def workbook_rows(path: Path, columns: Sequence[str], notes: list[str], strict: bool) -> Iterator[Row]:
    """Those of the first sheet that has the columns. A formula gives the value that it had when it was saved."""
    import openpyxl

    with _reading(path), zipfile.ZipFile(path) as archive, warnings.catch_warnings(action="ignore"):  # Of styles
        if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
            raise ProblemError(f"{path} is over the limit of {MAX_WORKBOOK_BYTES // 2**30} GB unpacked. Split it up.")
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    with _reading(path), closing(book):
        tried: list[list[str]] = []
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some programs record the wrong size.
            numbered = enumerate(sheet.iter_rows(values_only=True), 1)
            for line, cells in islice(numbered, HEADER_WITHIN_ROWS):
                tried.append(header := ["" if cell is None else str(cell) for cell in cells])
                if any(header) and has_columns(header, columns):
                    refuse_if_data(path, columns, header, tried[-line:-1] if strict else [])
                    notes += [f"{path}: read the sheet {sheet.title!r}."] * (len(book.worksheets) > 1)
                    yield from _rows(path, line, header, _without_blank_end(numbered), columns)
                    return
        raise missing_column(path, columns, max(tried, key=lambda own: likeness(own, columns), default=[]))


def parquet_rows(path: Path, columns: Sequence[str]) -> Iterator[Row]:
    from pyarrow import parquet

    with _reading(path), parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        batches = (zip(*(own.to_pylist() for own in batch), strict=True) for batch in file.iter_batches(1024))
        records = (record for batch in batches for record in batch)
        yield from _rows(path, 0, file.schema_arrow.names, enumerate(records, 1), columns)


def arrow_types(path: Path) -> dict[str, Any]:
    """By column, if the table is Parquet."""
    if path.suffix.lower() != ".parquet" or not path.is_file():
        return {}
    from pyarrow import parquet

    return {column.name: column.type for column in parquet.read_schema(path)}


def data_set_rows(source: Path, columns: Sequence[str]) -> Iterator[Row]:
    """A class label comes as its name, and not as its number."""

    def named(value: Any, feature: Any) -> Any:
        if isinstance(value, list) and hasattr(feature, "feature"):
            return [named(item, feature.feature) for item in value]
        if hasattr(feature, "int2str") and value is not None:
            return feature.int2str(value) if value >= 0 else None
        return value

    rows = load_data_set(str(source))
    records = ([named(value, rows.features[name]) for name, value in row.items()] for row in rows)
    with _reading(source):
        yield from _rows(source, 0, rows.column_names, enumerate(records, 1), columns)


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


def as_json(value: Any) -> Any:
    """A cell as JSON can hold it: a date or a decimal becomes text, and NaN an empty cell."""
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    if isinstance(value, dict):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else str(value)
    return value if isinstance(value, str | int | None) else str(value)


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


def _without_blank_end(records: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    """A sheet goes on for as long as its cells have a colour."""
    first_blank = None
    for line, cells in records:
        if any(cell is not None for cell in cells):
            yield from ((blank, ()) for blank in range(first_blank or line, line))
            yield line, cells
            first_blank = None
        else:
            first_blank = first_blank or line


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except ProblemError:
        raise
    except Exception as error:  # Each library has errors of its own for a damaged file.
        cause = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0]
        raise ProblemError(f"cannot read {path}: {cause}") from error
