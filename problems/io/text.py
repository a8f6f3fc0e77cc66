"""Reading a text file however it was saved."""

from pathlib import Path

import chardet

from problems.record import ProblemError

MAX_FILE_BYTES = 512 * 2**20
# A few accents in a short file are too little to tell the other code pages apart, so those must be named.
DETECTED = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_NOT_TEXT = {b"PK\x03\x04": "a workbook or zip archive", b"\xd0\xcf\x11\xe0": "a workbook"}
_NOT_TEXT |= {b"\x1f\x8b": "gzipped", b"PAR1": "Parquet"}
_ADVICE = "save it as UTF-8, or give `grpo problems import` its --encoding."


def read_text(path: Path, notes: list[str] | None = None, encoding: str | None = None) -> str:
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
    name = encoding or _detected(data)
    guessed_1252 = not encoding and name.endswith("1252") and not data.isascii()
    if guessed_1252 and not data.decode("utf-8", "ignore").isascii():
        name = "utf-8"  # Part of it is, and that part would be garbled. The error names the first line that is not.
    try:
        text = data.decode(name)
    except LookupError:
        raise ProblemError(f"--encoding: there is no encoding {name!r}. Give one such as cp1251 or utf-16.") from None
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        advice = "Is that its encoding?" if encoding else f"Mend that and {_ADVICE}"
        raise ProblemError(f"{path}, line {line}: not valid {name.upper()}. {advice}") from error
    if guessed_1252 and notes is not None:
        notes.append(f"{path} was read as Windows-1252. If its letters look wrong, {_ADVICE}")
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
