"""Flags that several commands have, as the values that they stand for."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from grpo.errors import SetupError
from judge.types import Question, as_text
from launch.settings.load import parsed
from problems.io.files import explain, holds_problems, read_labelled
from problems.io.importer import is_yes_or_no, make_question, split_names, state_of
from problems.io.questions import read_options
from problems.io.table import read_table
from problems.io.text import read_text
from problems.record import Problem, ProblemError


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
    return {f"judge.{key}": value for key, value in read_guidelines(args.guidelines, args.examples).items()} | parsed(
        args.set
    )


# The user's guidelines and examples for a judge, from their files.


def read_guidelines(guidelines: Path | None, examples: Path | None) -> dict[str, Any]:
    """As settings of [judge]."""
    brief: dict[str, Any] = {"guidelines": read_text(guidelines).strip()} if guidelines else {}
    if examples:
        brief["examples"] = (
            list(map(_example, read_labelled(examples))) if holds_problems(examples) else _rows(examples)
        )
    for key, path in (("guidelines", guidelines), ("examples", examples)):
        if path and not brief[key]:
            raise ProblemError(f"{path} holds no {key}")
    return brief


def _example(problem: Problem) -> dict[str, Any]:
    question, answer = problem.question, problem.label
    if question.type == "score":  # A judge is shown the levels' descriptions, and not their numbers.
        answer = as_text(question.options()[str(answer)]) or answer
    return {"state": problem.state, "question": as_text(question.instructions), "answer": answer}


def _rows(path: Path) -> list[dict[str, Any]]:
    examples = []
    for row in read_table(path, [], []):
        cells = row.by_name()
        answer = cells.pop("answer", None) if "answer" in cells else cells.pop("label", None)
        if len(cells) != 1 or not as_text(answer).strip() or not (state := state_of(cells)):
            fault = (
                row.fault or 'an example needs two filled columns: a text, and one that is headed "answer" or "label"'
            )
            raise ProblemError(f"{path}, line {row.line}: {fault}")
        examples.append({"state": state, "answer": answer.strip() if isinstance(answer, str) else answer})
    return examples
