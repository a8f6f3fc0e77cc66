"""Settings as nested tables, before they are checked: walking them, placing their files and overriding a value."""

import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from grpo.errors import SetupError
from problems.io import code
from problems.io.formats import HUB

# The keys whose values are files, and those whose values may name the user's code.
_TASK = r"(tasks\.[^.]+\.)?"
_FILES = r"judge\.cache|anchor\.problems|table\.options_file(\.\d+)?|\w+\.certificate"
PATHS = re.compile(rf"{_TASK}problems\.(train|eval|answers|pairs)|{_FILES}")
CODE = re.compile(rf"{_TASK}(problems\.tools\.\d+|reward\.verifiers\.\d+(\.use|\.schema)?)")


def leaves(tree: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """For each value in nested tables and lists: its dotted key, what holds it, and its place there."""
    for place, value in list(tree.items() if isinstance(tree, dict) else enumerate(tree)):
        if isinstance(value, dict | list):
            yield from leaves(value, f"{key}{place}.")
        else:
            yield f"{key}{place}", tree, place


def place_files(tables: dict[str, Any], folder: Path) -> None:
    """A path in a settings file is relative to that file."""
    for key, holder, place in leaves(tables):
        value = holder[place]
        if PATHS.fullmatch(key) and isinstance(value, str) and not value.startswith(HUB):
            holder[place] = folder / Path(value).expanduser()
        elif CODE.fullmatch(key) and (file := code.file_of(value)):
            holder[place] = code.moved(value, folder / file.expanduser())


def parse_value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        return {"True": True, "False": False}.get(text, text)  # Text needs no quotes.


def set_value(tables: dict[str, Any], key: str, value: Any) -> None:
    table, last = table_at(tables, key), key.rpartition(".")[2]
    is_path = PATHS.fullmatch(key) and not isinstance(value, list)
    table[_place_in(table, last, key)] = Path(str(value)).expanduser() if is_path else value


def table_at(tables: dict[str, Any], key: str) -> Any:
    """The table or list that holds this dotted key."""
    table: Any = tables
    parents = key.split(".")[:-1]
    for parent in parents:
        place = _place_in(table, parent, key)
        if isinstance(table, dict):
            table.setdefault(place, {})
        elif isinstance(table[place], str) and "verifiers" in parents:
            table[place] = {"use": table[place]}  # The short form
        table = table[place]
        if not isinstance(table, dict | list):
            raise SetupError(f"--set {key}: {parent} is not a table")
    return table


def _place_in(table: Any, part: str, key: str) -> Any:
    if isinstance(table, list) and part not in map(str, range(len(table))):
        raise SetupError(f"--set {key}: an entry of that list goes by its number, from 0 and below {len(table)}")
    return int(part) if isinstance(table, list) else part
