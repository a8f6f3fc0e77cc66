"""JSON within limits of size and depth, with no NaN and no repeated keys."""

import json
import re
from collections.abc import Iterator
from typing import Any

MAX_ROW_CHARACTERS = 1_000_000
MAX_DEPTH = 32
TOO_LONG = f"longer than {MAX_ROW_CHARACTERS:,} characters"

_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"?|[\[\]{}]', re.DOTALL)
_NEXT_VALUE = re.compile(r"[^\s,]")


class DuplicateKey(ValueError):
    pass


def json_rows(text: str) -> Iterator[tuple[int, Any]]:
    """Each value of JSON Lines, or of one JSON array, with its line. One that is not JSON comes as a ValueError."""
    in_array = text.lstrip().startswith("[")
    is_closed = in_array and text.rstrip().endswith("]")
    position, end = text.index("[") + 1 if in_array else 0, text.rindex("]") if is_closed else len(text)
    line = 1 + text.count("\n", 0, position)
    value: Any = None
    while found := _NEXT_VALUE.search(text, position, end):
        line += text.count("\n", position, start := found.start())
        try:
            value, position = decode_json(text, start)
        except ValueError as error:
            cause = f"not valid JSON: {error.msg}" if isinstance(error, json.JSONDecodeError) else str(error)
            line_end = text.find("\n", start) + 1 or len(text)
            # In JSON Lines, a bracket that is left open must not take the next lines with it.
            spans_lines = text[start] == "{" and (in_array or not text[start + 1 : line_end].strip())
            position = (spans_lines and _extent(text, start)[0]) or line_end
            if in_array and position == line_end and (others := text.count("{", start + 1, line_end)):
                cause += f". Up to {others} more records on this line cannot be read either"
            value = ValueError(cause)
        yield line, value
        line += text.count("\n", start, position)
    if in_array and (not is_closed or position > end) and not isinstance(value, ValueError):
        yield line, ValueError("the list has no closing ], so the file may have been cut off")


def decode_json(text: str, start: int = 0) -> tuple[Any, int]:
    """The JSON value at `start`, and where it ends."""
    end, depth = _extent(text, start)
    if depth > MAX_DEPTH:
        raise ValueError(f"nested more than {MAX_DEPTH} levels deep, or a bracket is not closed")
    if depth and not end and len(text) > start + MAX_ROW_CHARACTERS:
        raise ValueError(f"{TOO_LONG}, or a bracket is not closed")
    value, length = _DECODER.raw_decode(text[start : end or start + MAX_ROW_CHARACTERS])
    if "\\ud" in text[start : start + length].lower():
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise ValueError("holds half of a \\u surrogate pair, which is no character") from None
    return value, start + length


def _extent(text: str, start: int) -> tuple[int | None, int]:
    """Going by brackets alone, where the object or array at `start` ends, if it does, and how deep it goes."""
    depth = deepest = 0
    if text.startswith(("{", "["), start):
        for token in _STRING_OR_BRACKET.finditer(text, start, start + MAX_ROW_CHARACTERS):
            depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
            deepest = max(deepest, depth)
            if depth == 0:
                return token.end(), deepest
            if depth > MAX_DEPTH:
                break
    return None, deepest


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
