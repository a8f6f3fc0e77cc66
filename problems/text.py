"""Reading a text file however it was saved, and JSON within limits."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from problems.record import ProblemError

MAX_FILE_BYTES = 512 * 2**20
MAX_ROW_CHARACTERS = 1_000_000
MAX_DEPTH = 32

_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),  # Before UTF-16, whose mark is its first half.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or zip archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"\x1f\x8b": "gzipped",
    b"PAR1": "Parquet",
}
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"?|[\[\]{}]', re.DOTALL)


class DuplicateKey(ValueError):
    pass


def read_text(path: Path, notes: list[str] | None = None) -> str:
    """The file's text, with every line ending in "\\n". A guess at its encoding is told in `notes`."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ProblemError(f"{path} is over the limit of {MAX_FILE_BYTES // 2**20} MB. Split it up.")
        data = path.read_bytes()
    except OSError as error:
        raise ProblemError(f"cannot read {path}: {error.strerror}") from error
    for magic, kind in _NOT_TEXT.items():
        if data.startswith(magic):
            raise ProblemError(f"{path} is {kind}. Save it as CSV, TSV or JSON Lines.")
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    if encoding is None and data[:200].count(0) > len(data[:200]) // 5:
        encoding = "utf-16-le" if data[1:200:2].count(0) > data[0:200:2].count(0) else "utf-16-be"
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        text = _legacy_text(path, data, error, marked=encoding is not None)
        if notes is not None:
            notes.append(f"{path} is not UTF-8, and was read as Windows-1252. If accents look wrong, save it as UTF-8.")
    text = text.rstrip("\x00\x1a").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if "\x00" in text:
        raise ProblemError(f"{path} is not text. Save it as CSV, TSV or JSON Lines.")
    return text.replace("\n\ufeff", "\n").lstrip("\ufeff")  # Files joined end to end keep their marks.


def _legacy_text(path: Path, data: bytes, error: UnicodeDecodeError, marked: bool) -> str:
    # Whole UTF-8 characters elsewhere mean a damaged or mixed file, which another encoding would garble.
    if not marked and data.decode("utf-8", "ignore").isascii():
        try:
            return data.decode("cp1252")
        except UnicodeDecodeError:
            pass
    line = data.count(b"\n", 0, error.start) + 1
    raise ProblemError(f"{path}, line {line}: not valid {error.encoding.upper()}. Save the file as UTF-8.") from error


def json_rows(text: str) -> Iterator[tuple[int, Any]]:
    """Each value of JSON Lines, or of one JSON array, with its line. A line that is not JSON gives a ValueError."""
    position, line, in_array = 0, 1, text.lstrip().startswith("[")
    if in_array:
        position = text.index("[") + 1
        line += text.count("\n", 0, position)
    between = re.compile(r"[\s,]*(?:\]\s*\Z)?" if in_array else r"[\s,]*")
    while (start := between.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        try:
            value, position = decode_json(text, start)
        except ValueError as error:
            position = text.find("\n", start) + 1 or len(text)
            value = ValueError(
                f"not valid JSON: {error.msg}" if isinstance(error, json.JSONDecodeError) else str(error)
            )
        yield line, value
        line += text.count("\n", start, position)


def decode_json(text: str, start: int = 0) -> tuple[Any, int]:
    """The JSON value at `start` and where it ends. Stricter than `json`: no NaN, repeated keys or deep nesting."""
    depth, end = 0, min(len(text), start + MAX_ROW_CHARACTERS)
    if text.startswith(("{", "["), start):
        for token in _STRING_OR_BRACKET.finditer(text, start, end):
            depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
            if depth > MAX_DEPTH:
                raise ValueError(f"nested more than {MAX_DEPTH} levels deep, or a bracket is not closed")
            if depth == 0:
                end = token.end()
                break
        else:
            if end < len(text):
                raise ValueError(f"longer than {MAX_ROW_CHARACTERS:,} characters, or a bracket is not closed")
    value, length = _DECODER.raw_decode(text[start:end])
    if "\\ud" in text[start : start + length].lower():
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise ValueError("holds half of a \\u surrogate pair, which is no character") from None
    return value, start + length


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise DuplicateKey(f"the key {json.dumps(key)} appears twice")
        found[key] = value
    return found


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not valid JSON")


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_constant=_refuse_constant)
