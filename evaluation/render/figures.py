"""Numbers and other people's text, made fit for a line."""

import json
from collections.abc import Mapping, Sequence
from typing import Any


def rate_of(summary: Mapping[str, Any], name: str) -> str:
    return "-" if summary[name] is None else figure(summary, name, "{:.1f}%", "{:.1f}")


def figure(summary: Mapping[str, Any], name: str, form: str, bounds: str) -> str:
    low, high = (bounds.format(100 * bound) for bound in summary[f"{name}_interval"])
    return f"{form.format(100 * summary[name])} [{low}, {high}]"


def line(title: str, *cells: str) -> str:
    return (f"{title:<24}" + "".join(f"{cell:<23}" for cell in cells)).rstrip()


def lines_of(table: Sequence[Sequence[str]]) -> list[str]:
    width = max(len(title) for title, *_ in table) + 2
    return [line(title.ljust(width), *cells) for title, *cells in table]


def columns_of(table: Sequence[Sequence[str]]) -> list[str]:
    """With each column only as wide as it needs."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]


def shown(text: str, width: int = 90) -> str:
    """One line, in which a control character is spelt out rather than obeyed by the terminal."""
    clipped = text if len(text) <= width else text[: width - 3] + "..."
    return "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in clipped)
