"""The command line as a whole, and its reference."""

import argparse
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from launch.cli.flags import parser

REFERENCE = (Path(__file__).parents[2] / "docs/commands.md").read_text()
SECTIONS = dict(re.findall(r"^##+ (.+)\n((?:(?!^##+ ).*\n)*)", REFERENCE, re.M))


def commands(group):
    for action in group._actions:
        if isinstance(action, argparse._SubParsersAction):
            return [command for inner in action.choices.values() for command in commands(inner)]
    return [group]


def flags_in(section):
    """Those in the first column of its table, and in those of the groups of flags that it links to."""
    found = set(re.findall(r"^\| `(--[a-z-]+)", section, re.M))
    for title in re.findall(r"\[(\w+ flags)\]\(#", section):
        found |= flags_in(SECTIONS[title.capitalize()])
    return found


@pytest.mark.parametrize("command", commands(parser()), ids=lambda command: command.prog)
def test_the_reference_has_exactly_each_commands_flags_and_an_example(command):
    section = SECTIONS[command.prog]
    assert flags_in(section) == {flag for action in command._actions for flag in action.option_strings} - {
        "-h",
        "--help",
    }
    examples = re.findall(rf"^{command.prog}\b.*", section, re.M)
    assert {parser().parse_args(shlex.split(line)[1:]).run for line in examples} == {command.get_default("run")}
    assert all(action.help for action in command._actions) and command.format_help()


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("", "required: COMMAND. See `grpo --help`"),
        ("problems splitt x", "invalid choice: 'splitt'"),
        ("problems split x --test-size 0", "must be above 0, not 0. See `grpo problems split --help`"),
        ("problems import x.csv --out y.jsonl", "give --state COLUMN and --question TEXT"),
        ("report run --json", "unrecognized arguments: --json"),
    ],
)
def test_a_mistake_in_the_flags_exits_2_with_one_line(line, complaint, grpo):
    status, out, err = grpo(*line.split())
    assert (status, out, len(err.splitlines())) == (2, "", 1) and complaint in err


def test_flags_take_several_values_together_or_by_repeating():
    args = parser().parse_args(shlex.split("train t.csv --options -1 0 --options 1 --state a --set x=1 --state b"))
    assert (args.options, args.state, args.set) == (["-1", "0", "1"], ["a", "b"], ["x=1"])


def test_torch_is_imported_only_once_a_model_is_needed():
    modules = ", ".join(f"launch.cli.{name}" for name in ("deploy", "judge", "modal", "problems", "runs"))
    code = f"import sys, {modules}; launch.cli.parser().format_help(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
