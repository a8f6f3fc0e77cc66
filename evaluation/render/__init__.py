"""Results for people. Each is a list of paragraphs and tables, which a terminal, a model card or a page lays out."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tabulate import tabulate

Table = list[Sequence[str]]  # Its header, and then its rows
Block = str | Table  # An empty one is left out.
Result = Mapping[str, Any]

BRACKETS = "Brackets hold 95% intervals."


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """Without the columns that no row fills, so that it shows nothing that was not measured."""
    return list(zip(*(column for column in zip(header, *rows, strict=True) if any(column[1:])), strict=True))


def laid_out(blocks: Iterable[Block], style: str = "simple") -> str:
    """For a terminal, or with tabulate's style "github", as Markdown."""
    return "\n\n".join(
        block if isinstance(block, str) else tabulate(block, "firstrow", style, disable_numparse=True)
        for block in filter(None, blocks)
    )


def share(value: float | None) -> str:
    return "" if value is None else f"{value:.1%}"


def rate_of(result: Result, name: str) -> str:
    """As in "86.0% [77.9, 91.5]", or empty if it was not measured."""
    if result.get(name) is None:
        return ""
    low, high = result[f"{name}_interval"]
    return f"{result[name]:.1%} [{100 * low:.1f}, {100 * high:.1f}]"


def points(difference: float, interval: Sequence[float], scale: int = 100) -> str:
    """As in "+4.0 [-4.5, +12.3]"."""
    return f"{scale * difference:+.1f} [{scale * interval[0]:+.1f}, {scale * interval[1]:+.1f}]"


def shown(text: str, width: int = 90) -> str:
    """One line, in which a control character is spelt out rather than obeyed by the terminal."""
    clipped = text if len(text) <= width else text[: width - 3] + "..."
    return "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in clipped)
