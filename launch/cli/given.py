"""Flags that several commands have, as the values that they stand for."""

from argparse import Namespace
from typing import Any

from grpo.errors import SetupError
from judge.types import Question
from launch.inputs.brief import read_brief
from launch.settings.load import parsed
from problems.io.files import explain
from problems.io.importer import is_yes_or_no, make_question, split_names
from problems.io.options import read_options


def given_question(args: Namespace) -> Question | None:
    described = read_options(args.options_file) if args.options_file else {}
    options = list(described) or split_names(args.options, [])
    if args.options and described:
        raise SetupError("give --options or --options-file, and not both")
    if args.question is None and not options and not args.kind:
        return None
    if not (args.question or "").strip() or not (options or args.kind == "decision"):
        raise SetupError("give --question TEXT together with --options NAME..., --options-file or --type decision")
    try:
        kind = args.kind or ("decision" if is_yes_or_no(options) else "choice")
        return make_question(kind, args.question, options, described)
    except ValueError as error:
        raise SetupError(f"--options: {explain(error)}") from error


def judge_overrides(args: Namespace) -> dict[str, Any]:
    """Those of --set, with --guidelines and --examples as the settings of [judge] that hold their contents."""
    return {f"judge.{key}": value for key, value in read_brief(args.guidelines, args.examples).items()} | parsed(
        args.set
    )
