"""A question's options and their descriptions, from a file."""

from pathlib import Path
from typing import Any

from judge.types import as_text
from problems.io.formats import as_json
from problems.io.rows import folded
from problems.io.strict_json import decode_json
from problems.io.table import JSON_SUFFIXES, SUFFIXES, read_table
from problems.io.text import read_text
from problems.record import ProblemError

# A table's first row is an option too, unless it has one of these.
HEADINGS = ({"name", "option", "options", "label", "tag", "level"}, {"description", "meaning", "definition"})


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
    pairs, has_names = list[tuple[Any, Any]](), path.suffix.lower() in (*JSON_SUFFIXES, ".parquet")
    for row in read_table(path, [], []):
        if row.fault or len([name for name in row.names if name.strip()]) > 2:
            fault = row.fault or "give two columns: the name and the description"
            raise ProblemError(f"{path}, line {row.line}: {fault}")
        first, second = [*row.names, ""][:2]
        if not pairs and not has_names and folded(first) not in HEADINGS[0] and folded(second) not in HEADINGS[1]:
            pairs.append((first, second))
        name, description = [*as_json(row.values), ""][:2]
        pairs.append((description, name) if folded(first) in HEADINGS[1] else (name, description))
    return pairs
