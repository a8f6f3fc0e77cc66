"""JSON within limits of size and depth, with no NaN and no repeated keys."""

import json
import re
from collections.abc import Iterator
from typing import Any

MAX_ROW_CHARACTERS = 1_000_000
MAX_DEPTH = 32

_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"?|[\[\]{}]', re.DOTALL)


class DuplicateKey(ValueError):
    pass


def json_rows(text: str) -> Iterator[tuple[int, Any]]:
    """Each value of JSON Lines, or of one JSON array, with its line. A line that is not JSON gives a ValueError."""
    position, line, in_array = 0, 1, text.lstrip().startswith("[")
    if in_array:
        position = text.index("[") + 1
        line += text.count("\n", 0, position)
    value: Any = None
    between = re.compile(r"[\s,]*(?:\]\s*\Z)?" if in_array else r"[\s,]*")
    while (start := between.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        try:
            value, position = decode_json(text, start)
        except ValueError as error:
            cause = f"not valid JSON: {error.msg}" if isinstance(error, json.JSONDecodeError) else str(error)
            line_end = text.find("\n", start) + 1 or len(text)
            # In JSON Lines, a bracket that is left open must not take the next lines with it.
            spans_lines = in_array or text[start:line_end].strip() == "{"
            position = (spans_lines and _closing(text, start)) or line_end
            if in_array and position == line_end and (others := text.count("{", start + 1, line_end)):
                cause += f". Up to {others} more records on this line cannot be read either"
            value = ValueError(cause)
        yield line, value
        line += text.count("\n", start, position)
    if in_array and "]" not in text[position:] and not isinstance(value, ValueError):
        yield line, ValueError("the list has no closing ], so the file may have been cut off")


def _closing(text: str, start: int) -> int | None:
    """Where the object at `start` ends, going by its brackets alone."""
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(text, start, start + MAX_ROW_CHARACTERS) if text[start] == "{" else ():
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if depth == 0:
            return token.end()
    return None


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
