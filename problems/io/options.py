"""A question's options and their descriptions, from a file."""

from pathlib import Path
from typing import Any

from judge.types import as_text
from problems.io.rows import folded
from problems.io.strict_json import decode_json
from problems.io.table import SUFFIXES, read_table
from problems.io.text import read_text
from problems.record import ProblemError

NAMES, DESCRIPTIONS = ("name", "option", "label"), ("description", "meaning")  # A table needs one of these headings.


def read_options(path: Path) -> dict[str, str]:
    """In the file's order. An option with no description has an empty one."""
    options: dict[str, str] = {}
    for name, description in _pairs(path):
        if not (name := " ".join(as_text(name).split())):
            raise ProblemError(f"{path}: the option that is described as {as_text(description)[:40]!r} has no name")
        if folded(name) in map(folded, options):
            raise ProblemError(f"{path} names the option {name!r} twice")
        options[name] = " ".join(as_text(description).split())
        if len(options) > 255:
            raise ProblemError(f"{path} has more than 255 options")
    if not options:
        raise ProblemError(f"{path} has no options")
    return options


def _pairs(path: Path) -> list[tuple[Any, Any]]:
    if path.suffix.lower() == ".json":
        try:
            value, _ = decode_json(read_text(path).strip())
        except ValueError as error:
            raise ProblemError(f"{path} is not valid JSON: {error}") from error
        if isinstance(value, dict):
            return list(value.items())
        if isinstance(value, list) and not any(isinstance(item, dict | list) for item in value):
            return [(item, "") for item in value]
    if path.suffix.lower() in SUFFIXES:
        return _from_table(path)
    lines = (line.strip().removeprefix("- ") for line in read_text(path).splitlines())
    return [f"{line} ".partition(": ")[::2] for line in lines if line and not line.startswith("#")]


def _from_table(path: Path) -> list[tuple[Any, Any]]:
    pairs = []
    for row in read_table(path, [], []):
        if row.fault:
            raise ProblemError(f"{path}, line {row.line}: {row.fault}")
        cells = row.by_name()
        meanings = [cells.pop(heading) for heading in DESCRIPTIONS if heading in cells]
        names = [cells[heading] for heading in NAMES if heading in cells]
        # Two of these make it clear that the first row is a header, and which column is which.
        if bool(meanings) + bool(names) + (len(cells) == 1) < 2:
            raise ProblemError(f"{path} needs a header, with the columns name and description")
        pairs.append((names[0] if names else cells.popitem()[1], meanings[0] if meanings else ""))
    return pairs
