"""Flags that several subcommands have."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

KINDS = ("choice", "decision", "score")
MANY = {"action": "extend", "nargs": "+", "default": []}


class _Once(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, given: argparse.Namespace, value: Any, flag: Any = None
    ) -> None:
        if getattr(given, self.dest) is not None:
            parser.error(f"this command takes {flag} once")
        setattr(given, self.dest, value)


def command(group: argparse._SubParsersAction, name: str, run: str, about: str) -> Callable[..., object]:
    sub = group.add_parser(name, help=about, description=about)
    sub.set_defaults(run=run)
    return sub.add_argument


def table(add: Callable[..., object], required: bool) -> None:
    add("--state", action="append", required=required, metavar="COL", help="the column to ask about; may repeat")
    add("--label", action="append", metavar="COL", help="the column with the true answer, if there is one")
    add("--question", action="append", required=required, metavar="TEXT", help="what to ask; may repeat with --label")
    add("--type", action="append", dest="kind", choices=(*KINDS, "tags"), help="default: by the labels")
    _options(add, "append")
    add("--keep", **MANY, metavar="LABEL", help="take only the rows with these labels")
    add("--rename", **MANY, metavar="OLD=NEW", help="rename labels; giving two the same name merges them")
    add("--family", metavar="COL", help="rows that agree in this column stay on one side of a split")
    add("--encoding", metavar="NAME", help="the table's, such as cp1251 (default: detected)")
    add("--skip-bad", action="store_true", help="list bad rows and use the rest, instead of stopping")


def question(add: Callable[..., object], about: str) -> None:
    add("--question", action=_Once, metavar="TEXT", help=about)
    add("--type", dest="kind", choices=KINDS, help="default: decision if the options are yes and no, else choice")
    _options(add, _Once)


def _options(add: Callable[..., object], action: Any) -> None:
    add("--options", **MANY, metavar="NAME", help="every option, or a score's levels from lowest to highest")
    add("--options-file", action=action, type=Path, metavar="FILE", help="the same, as lines of 'name: description'")


def student(add: Callable[..., object]) -> None:
    """For the commands that put one to work."""
    add("--state", action="append", metavar="COL", help="the column to ask about (default: as it was trained)")
    question(add, "default: what it was trained on")
    add("--fallback", metavar="SPEC", help="a judge, which answers where the student is unsure")
    add("--agreement", type=float, metavar="SHARE", help="with that judge, to be met overall (default: 0.95)")
    add("--calibration", type=Path, metavar="TABLE", help="rows like those to come, by which to choose the threshold")
    add("--escalated", type=Path, metavar="FILE", help="keep the judge's answers here, as problems to train on")
    connection(add)


def brief(add: Callable[..., object]) -> None:
    add("--guidelines", type=Path, metavar="FILE", help="text that the judge is shown each time")
    add("--examples", type=Path, metavar="FILE", help="likewise a few labelled problems, or a table of text and answer")


def connection(add: Callable[..., object]) -> None:
    add("--url", metavar="BASE", help="the judge's address, ending in /v1")
    add("--cache", type=Path, metavar="FILE", help="keep answers here, and ask for none twice")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting of [judge]: max_cost=1")
    brief(add)


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
        return kind(text)

    return number
