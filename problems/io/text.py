"""Reading a text file: Unicode or Windows-1252 as it comes, and any other encoding when it is named."""

import io
import re
from collections.abc import Iterator
from pathlib import Path

import chardet

from problems.io.strict_json import MAX_ROW_CHARACTERS
from problems.record import ProblemError

MAX_FILE_BYTES = 512 * 2**20  # Of a file that is read whole
BUFFER_BYTES = 2**24  # The most that chardet sees
# A few accents among English rows cannot tell one code page from another, so only the commonest is taken unasked.
DETECTED = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_NOT_WESTERN = re.compile(  # Almost any bytes are valid Windows-1252. This is how those of other encodings look in it.
    r"""  [ÂÃ][¡-¿] | â€                                # UTF-8
        | ([^\0-\xa0])(?!\1)[^\0-\xa0]{3}               # Another script
        | [A-Za-z][ƒˆ†‡‰Ÿ˜¢-¨¯±³¶¹¼-¾][A-Za-z]          # A symbol inside a word
        | [A-Za-z][ýþ] | [ìù][a-z] | [èò][aeiou] | õ[a-df-z]  # Turkish, Central European and Baltic letters
    """,  # noqa: RUF001
    re.VERBOSE,
)
_UNDECODED = re.compile("[\udc80-\udcff]")
_ADVICE = "Save it as UTF-8, or name a table's --encoding, such as cp1250 or cp1251."


def read_text(path: Path, notes: list[str] | None = None, encoding: str | None = None) -> str:
    """The file's text, with every line ending in "\\n". `notes` is told if it was taken for Windows-1252."""
    if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
        raise ProblemError(f"{path} is over the limit of {MAX_FILE_BYTES // 2**20} MB. Split it up.")
    return "".join(read_lines(path, notes, encoding))


def read_lines(path: Path, notes: list[str] | None = None, encoding: str | None = None) -> Iterator[str]:
    """The lines of `read_text`, from a file of any size. One far too long for a row comes in several pieces."""
    try:
        with io.BufferedReader(io.FileIO(path), BUFFER_BYTES) as file:
            name = encoding or _encoding_of(file.peek())
            is_guess = not encoding and name == "cp1252"
            if is_guess and notes is not None:
                notes.append(f"{path} was read as Windows-1252. Do its letters look wrong? {_ADVICE}")
            for number, line in _numbered_lines(io.TextIOWrapper(file, name, "surrogateescape", newline="")):
                if "\0" in line:
                    advice = "A workbook must be named .xlsx, and Parquet .parquet."
                    raise ProblemError(f"{path} is not text: line {number} has a NUL character. {advice}")
                if is_guess and (_NOT_WESTERN.search(line) or _UNDECODED.search(line)):
                    raise ProblemError(f"{path} is not all UTF-8, and line {number} is not Windows-1252. {_ADVICE}")
                if not line.isascii() and _UNDECODED.search(line):
                    raise ProblemError(f"{path}, line {number}: not valid {name.upper()}. {_ADVICE}")
                yield line
    except LookupError:
        raise ProblemError(f"--encoding: there is no encoding {encoding!r}. Give one such as cp1251.") from None
    except (OSError, UnicodeError) as error:
        raise ProblemError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error


def _encoding_of(data: bytes) -> str:
    letters = data.rstrip(b"\0\x1a").replace(b"\x1b[", b"[")  # Padding and colour codes would pass for binary data.
    name = chardet.detect(letters, max_bytes=BUFFER_BYTES, include_encodings=DETECTED, compat_names=False)["encoding"]
    return name if name and (name.startswith("utf") or not data.isascii()) else "utf-8"


def _numbered_lines(file: io.TextIOWrapper) -> Iterator[tuple[int, str]]:
    number, previous = 1, ""
    while raw := file.readline(2 * MAX_ROW_CHARACTERS):
        # Python's csv module on Windows may end a line with "\r\r\n", which is one line break.
        if raw != "\r\n" or not previous.endswith("\r"):
            ends = raw.endswith(("\r", "\n"))
            line = raw.rstrip("\r\n") + "\n" if ends else raw.rstrip("\0\x1a")
            yield number, line.lstrip("\ufeff")  # Files that are joined end to end keep their byte-order marks.
            number += ends
        previous = raw
