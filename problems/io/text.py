"""Reading a text file however it was saved."""

import io
import re
from collections.abc import Iterator
from pathlib import Path

import chardet

from problems.record import ProblemError

MAX_FILE_BYTES = 512 * 2**20  # Of a file that is read whole
EVIDENCE_BYTES = 2**24  # That chardet is shown
ENCODINGS = """ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp1250 cp1251 cp1252 cp1253 cp1254 cp1255 cp1256
    cp1257 cp874 cp932 cp949 gb18030 big5hkscs euc_jis_2004 koi8-r cp866 cp850 mac-roman""".split()
MIN_CONFIDENCE = 0.05  # Windows-1252, the usual code page, starts with this much: "café" alone fits Greek as well.
_UNDECODED = re.compile("[\udc80-\udcff]")
# How a line of UTF-8, of another script, or of Central European or Turkish letters looks in a Western code page
_GARBLED = re.compile(r"[ÂÃ][¡-¿]|â€|([^\0-\xa0])(?!\1)[^\0-\xa0]{3}|[A-Za-z][³¹¾Ÿìùý][a-z]")
_ADVICE = "save it as UTF-8, or name a table's --encoding."


def read_text(path: Path, notes: list[str] | None = None, encoding: str | None = None) -> str:
    """The file's text, with every line ending in "\\n". A guess at its encoding is told in `notes`."""
    if file_size(path) > MAX_FILE_BYTES:
        raise ProblemError(f"{path} is over the limit of {MAX_FILE_BYTES // 2**20} MB. Split it up.")
    return "".join(read_lines(path, notes, encoding))


def read_lines(path: Path, notes: list[str] | None = None, encoding: str | None = None) -> Iterator[str]:
    """The lines of `read_text`, from a file of any size."""
    try:
        with io.BufferedReader(io.FileIO(path), EVIDENCE_BYTES) as file:
            name = encoding or _detected(path, file.peek())
            is_guess = not encoding and not name.startswith("utf")
            if is_guess and notes is not None:
                notes.append(f"{path} was read as {name}. If its letters look wrong, {_ADVICE}")
            for number, line in enumerate(io.TextIOWrapper(file, name, "surrogateescape", newline="\n"), 1):
                if _UNDECODED.search(line):
                    raise ProblemError(f"{path}, line {number}: not valid {name.upper()}. Mend that, {_ADVICE}")
                if is_guess and name in ("cp1252", "cp850", "mac-roman") and _GARBLED.search(line):
                    raise ProblemError(f"{path} is not all UTF-8, and line {number} is not in {name}. Please {_ADVICE}")
                yield from io.StringIO(_tidied(path, line))
    except LookupError:
        raise ProblemError(f"--encoding: there is no encoding {encoding!r}. Give one such as cp1251.") from None
    except (OSError, UnicodeError) as error:
        raise ProblemError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error


def file_size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def _detected(path: Path, data: bytes) -> str:
    letters = data.rstrip(b"\0\x1a").replace(b"\x1b[", b"[")  # Padding and colour codes would pass for binary data.
    guesses = chardet.detect_all(
        letters, ignore_threshold=True, max_bytes=EVIDENCE_BYTES, include_encodings=ENCODINGS, compat_names=False
    )
    scores = {
        guess["encoding"]: guess["confidence"] + MIN_CONFIDENCE * (guess["encoding"] == "cp1252") for guess in guesses
    }
    if not (name := max(scores, key=scores.__getitem__)):
        raise _not_text(path)
    if scores[name] < MIN_CONFIDENCE:
        raise ProblemError(f"{path} is not all UTF-8, and its encoding cannot be told. Please {_ADVICE}")
    return "utf-8" if name == "ascii" else name


def _tidied(path: Path, text: str) -> str:
    text = text.rstrip("\x00\x1a").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if "\x00" in text:
        raise _not_text(path)
    return text.lstrip("\ufeff")  # Files joined end to end keep their marks.


def _not_text(path: Path) -> ProblemError:
    return ProblemError(f"{path} is not text. A table may also be a workbook named .xlsx, or Parquet named .parquet.")
