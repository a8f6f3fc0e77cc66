"""Results for people. Each is a list of paragraphs and tables, which a terminal, a model card or a page lays out."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tabulate import tabulate

from evaluation.outcomes import ERROR

Table = list[Sequence[str]]  # Its header, and then its rows
Block = str | Table  # An empty one is left out.
Result = Mapping[str, Any]

BRACKETS = "Brackets hold 95% intervals."
LENGTHS = "reply_tokens", "characters"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """Without the columns that no row fills, so that it shows nothing that was not measured."""
    return list(zip(*(column for column in zip(header, *rows, strict=True) if any(column[1:])), strict=True))


def laid_out(blocks: Iterable[Block], style: str = "simple") -> str:
    """For a terminal, or with tabulate's style "github", as Markdown."""
    return "\n\n".join(
        block if isinstance(block, str) else tabulate(block, "firstrow", style, disable_numparse=True)
        for block in filter(None, blocks)
    )


def share(value: float | None, measure: str = "") -> str:
    """A rating's error is in levels, and every other `measure` is a share."""
    return "" if value is None else f"{value:.2f}" if measure == ERROR else f"{value:.1%}"


def rate_of(result: Result, name: str, measure: str = "") -> str:
    """As in "86.0% [77.9, 91.5]", or empty if it was not measured. By default the `measure` is its `name`."""
    if result.get(name) is None:
        return ""
    low, high = (share(end, measure or name).removesuffix("%") for end in result[f"{name}_interval"])
    return f"{share(result[name], measure or name)} [{low}, {high}]"


def signed(difference: float, measure: str = "") -> str:
    """In points, or for a rating's error, in levels."""
    return f"{difference:+.2f}" if measure == ERROR else f"{100 * difference:+.1f}"


def unit_of(measure: str) -> str:
    return "levels" if measure == ERROR else "points"


def points(difference: float, interval: Sequence[float], measure: str = "") -> str:
    """As in "+4.0 [-4.5, +12.3]". A length is counted as it is."""
    low, high = interval
    figures = (f"{x:+.1f}" if measure in LENGTHS else signed(x, measure) for x in (difference, low, high))
    return "{} [{}, {}]".format(*figures)


def in_words(difference: Result, measure: str, key: str = "") -> str:
    """As in "+4.0 points (95% interval -4.5 to +12.3)". By default its `key` is the measure's name."""
    name = key or measure
    gain, low, high = (signed(x, measure) for x in (difference[name], *difference[f"{name}_interval"]))
    return f"{gain} {unit_of(measure)} (95% interval {low} to {high})"


def shown(text: str, width: int = 90) -> str:
    """One line, in which a control character is spelt out rather than obeyed by the terminal."""
    clipped = text if len(text) <= width else text[: width - 3] + "..."
    return "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in clipped)
