"""Criteria as people write them, in a flag or in a table's cell.

Is it polite?                                   A yes or no
[-2] Does it give medical advice?               With a weight. One below 0 is a penalty.
How clear is it? [muddled | passable | clear]   A scale, from its lowest level to its highest
"""

import math
import re
from typing import Any

from problems.io.strict_json import decode_json

MAX_CRITERIA, MAX_CHARACTERS = 32, 2000  # In a row's rubric, and in one criterion

_WEIGHT = re.compile(r"\[\s*([-+]?\d*\.?\d+)\s*\]\s*")
_SCALE = re.compile(r"\[([^\[\]]*)\]\Z")
_WITH_COMMAS = re.compile(r"[\w ]+(,[\w ]+){2,}")  # But not "e.g., a URL"
_BULLET = re.compile(r"\A\s*(?:[-*\u2022]|\d+[.)])\s+")
_JSON = re.compile(r'\[\s*["{\]]|\{')


def criterion(text: str) -> dict[str, Any]:
    """Its `question` and `weight`, as a check takes them."""
    if len(text := text.strip()) > MAX_CHARACTERS:
        raise ValueError(f"a criterion has more than {MAX_CHARACTERS:,} characters")
    weight, levels = 1.0, list[str]()
    if found := _WEIGHT.match(text):
        weight, text = float(found[1]), text[found.end() :]
    if (found := _SCALE.search(text)) and "|" in found[1]:
        levels, text = [level.strip() for level in found[1].split("|")], text[: found.start()].strip()
    elif found and _WITH_COMMAS.fullmatch(found[1]) and text[: found.start()].rstrip().endswith("?"):
        raise ValueError(f"the levels of a scale go between bars, as in [{found[1].replace(',', ' |')}]")
    if not text or "" in levels:
        raise ValueError("a criterion, or a level of its scale, is empty")
    if levels:
        return {"question": {"type": "score", "instructions": text, "criteria": levels}, "weight": weight}
    asked = text if re.search("[?\uff1f]", text) else f"Is this true of the reply? {text}"
    return {"question": {"type": "decision", "instructions": asked}, "weight": weight}


def criteria_in(cell: Any) -> list[dict[str, Any]]:
    """A cell has one on each line, or is a list of them, which may be written as JSON."""
    if isinstance(cell, str) and _JSON.match(cell := cell.strip()):
        try:
            listed, end = decode_json(cell)
        except ValueError as error:
            raise ValueError(f"it is not valid JSON: {error}") from error
        cell = listed if end == len(cell) else None
    elif isinstance(cell, str):
        if cell.startswith("['"):
            raise ValueError("it is a Python list. Write it as JSON, with double quotes")
        cell = [_BULLET.sub("", line) for line in cell.splitlines() if line.strip()]
    if not isinstance(cell, list) or not 0 < len(cell) <= MAX_CRITERIA:
        raise ValueError(f"it needs from 1 to {MAX_CRITERIA} criteria, one on each line or in a JSON list")
    found = list(map(_entry, cell))
    if not any(entry["weight"] for entry in found):
        raise ValueError("all its weights are 0")
    return found


def _entry(given: Any) -> dict[str, Any]:
    """Published rubrics call a weight "points" too, and have other keys that are of no use here."""
    if isinstance(given, str):
        return criterion(given)
    if not isinstance(given, dict) or not isinstance(given.get("criterion"), str):
        raise ValueError('a criterion is text, or an object with "criterion" and perhaps "weight"')
    found = criterion(given["criterion"])
    weight = next((given[key] for key in ("weight", "points") if given.get(key) is not None), found["weight"])
    if type(weight) not in (int, float) or not math.isfinite(weight):
        raise ValueError(f"the weight {weight!r} is not a number")
    return found | {"weight": weight}
