"""Reading a text file however it was saved."""

import io
import re
from collections.abc import Iterator
from pathlib import Path

import chardet

from problems.record import ProblemError

MAX_FILE_BYTES = 512 * 2**20  # Of a file that is read whole
SAMPLE_BYTES = 2**20  # A larger file's encoding is told from this much, when it is read line by line
# A few accents in a short file are too little to tell the other code pages apart, so those must be named.
DETECTED = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_NOT_TEXT = {b"PK\x03\x04": "a workbook or zip archive", b"\xd0\xcf\x11\xe0": "a workbook"}
_NOT_TEXT |= {b"\x1f\x8b": "gzipped", b"PAR1\x15": "Parquet"}
_UNDECODED = re.compile("[\udc80-\udcff]")
_ADVICE = "save it as UTF-8, or name a table's --encoding."


def read_text(path: Path, notes: list[str] | None = None, encoding: str | None = None) -> str:
    """The file's text, with every line ending in "\\n". A guess at its encoding is told in `notes`."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ProblemError(f"{path} is over the limit of {MAX_FILE_BYTES // 2**20} MB. Split it up.")
        data = path.read_bytes()
    except OSError as error:
        raise ProblemError(f"cannot read {path}: {error.strerror}") from error
    name = _encoding_of(path, data, notes, encoding)
    try:
        text = data.decode(name)
    except UnicodeError as error:
        raise _undecodable(path, data.count(b"\n", 0, getattr(error, "start", 0)) + 1, name, encoding) from error
    return _tidied(path, text)


def read_lines(path: Path, notes: list[str] | None = None, encoding: str | None = None) -> Iterator[str]:
    """The lines of `read_text`, from a file of any size."""
    if not is_large(path):
        yield from io.StringIO(read_text(path, notes, encoding))
        return
    try:
        name = _encoding_of(path, _sample(path), notes, encoding)
        with path.open(encoding=name, errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if _UNDECODED.search(line):
                    raise _undecodable(path, number, name, encoding)
                yield _tidied(path, line)
    except (OSError, UnicodeError) as error:
        raise ProblemError(f"cannot read {path}: {error}") from error


def is_large(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > SAMPLE_BYTES


def _sample(path: Path) -> bytes:
    """The file's opening, and then lines that are not ASCII, as only those tell the encodings apart."""
    with path.open("rb") as file:
        sample = bytearray(file.read(2**16))
        if b"\x00" not in sample:  # Otherwise it is UTF-16 or 32, whose lines do not end at a byte.
            sample += file.readline(SAMPLE_BYTES)
            for line in file:
                sample += b"" if line.isascii() else line
                if len(sample) > SAMPLE_BYTES:
                    break
    return bytes(sample)


def _encoding_of(path: Path, data: bytes, notes: list[str] | None, given: str | None) -> str:
    for magic, kind in _NOT_TEXT.items():
        if data.startswith(magic):
            advice = "A table may be CSV, TSV, JSON Lines, .xlsx or .parquet, and other files must be text."
            raise ProblemError(f"{path} is {kind}. {advice}")
    name = given or _detected(data)
    try:
        b"a".decode(name, "ignore")
    except LookupError:
        raise ProblemError(f"--encoding: there is no encoding {name!r}. Give one such as cp1251 or utf-16.") from None
    if not given and name.endswith("1252") and not data.isascii():
        if not data.decode("utf-8", "ignore").isascii():
            return "utf-8"  # Part of it is, and that part would be garbled. The error names the first line that is not.
        if notes is not None:
            notes.append(f"{path} was read as Windows-1252. If its letters look wrong, {_ADVICE}")
    return name


def _undecodable(path: Path, line: int, name: str, given: str | None) -> ProblemError:
    advice = "Is that its encoding?" if given else f"Mend that and {_ADVICE}"
    return ProblemError(f"{path}, line {line}: not valid {name.upper()}. {advice}")


def _tidied(path: Path, text: str) -> str:
    text = text.rstrip("\x00\x1a").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if "\x00" in text:
        raise ProblemError(f"{path} is not text. Save it as CSV, TSV or JSON Lines.")
    return text.replace("\n\ufeff", "\n").lstrip("\ufeff")  # Files joined end to end keep their marks.


def _detected(data: bytes) -> str:
    # Padding at the end, or a terminal's colour codes, would make it look like no text at all.
    letters = data.rstrip(b"\x00\x1a").replace(b"\x1b[", b"[")
    if b"\x00" in letters:  # In UTF-16 or 32, some of those zeros belong to the last letter.
        letters = data[: len(letters) + -len(letters) % 4]
    return chardet.detect(letters, max_bytes=MAX_FILE_BYTES, include_encodings=DETECTED)["encoding"] or "utf-8"
