"""Flags that several commands have, as the values that they stand for."""

import sys
from argparse import Namespace
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from grpo.errors import SetupError
from grpo.run.files import read_json, write_json
from judge.cache import CachedJudge
from judge.meter import Meter
from judge.settings import JudgeSettings
from judge.types import Question, Result, as_text, finish
from launch.settings.load import parsed, settings_from_flags
from launch.student import open_judge
from problems.io.files import explain, holds_problems, read_labelled
from problems.io.importer import is_yes_or_no, make_question, split_names, state_of
from problems.io.questions import read_options
from problems.io.table import read_table
from problems.io.text import read_text
from problems.record import Problem, ProblemError


def picked(args: Namespace, names: str) -> dict[str, Any]:
    """These flags, for a function that takes them under the same names."""
    return {name: getattr(args, name) for name in names.split()}


def given_question(args: Namespace) -> Question | None:
    """For a command that asks one question."""
    if len(args.question) > 1 or len(args.options_file) > 1:
        raise SetupError("this command takes --question once, and --options-file once")
    if args.options and args.options_file:
        raise SetupError("give --options or --options-file, and not both")
    described = read_options(args.options_file[0]) if args.options_file else {}
    options = list(described) or split_names(args.options, [])
    if not args.question and not options and not args.type:
        return None
    if not "".join(args.question).strip() or not (options or args.type == "decision"):
        raise SetupError("give --question TEXT together with --options NAME..., --options-file or --type decision")
    kind = args.type or ("decision" if is_yes_or_no(options) else "choice")
    try:
        return make_question(kind, args.question[0], options, described)
    except ValueError as error:
        raise SetupError(f"--options: {explain(error)}") from error


@contextmanager
def result_file(path: Path | None, keys: set[str]) -> Iterator[dict[str, Any]]:
    """Yields a result to fill in, and writes it to `path`. That may replace only a result with the same `keys`."""

    def check() -> None:
        with suppress(SetupError):
            if not path or not path.exists() or keys <= read_json(path, 1).keys():
                return
        raise SetupError(f"{path} exists and holds something else. Choose another name.")

    check()
    yield (found := dict[str, Any]())
    check()  # Hours may have passed.
    if path:
        write_json(path, found)


def given_judge(args: Namespace, spec: str, **settings: Any) -> JudgeSettings:
    """The judge of this `spec`, by the flags of its connection. `settings` give way only to --set."""
    flags = {"spec": spec, "url": args.url, "cache": args.cache, **settings}
    return settings_from_flags(JudgeSettings, flags, judge_overrides(args))


def with_judge(args: Namespace, work: Callable[[CachedJudge], Awaitable[Result]], **settings: Any) -> Result:
    """Does that work with the --judge, and says what it cost."""
    judge = open_judge(given_judge(args, args.judge, **settings), meter := Meter())

    async def work_and_close() -> Result:
        try:
            return await work(judge)
        finally:
            await judge.close()
            if meter.total().requests:
                print(meter.total(), file=sys.stderr)

    return finish(work_and_close())


def judge_overrides(args: Namespace) -> dict[str, Any]:
    """Those of --set, with --guidelines and --examples as the settings of [judge] that hold their contents."""
    shown: dict[str, Any] = {"guidelines": read_text(args.guidelines).strip()} if args.guidelines else {}
    shown |= {"examples": _examples(args.examples)} if args.examples else {}
    if empty := next((key for key, contents in shown.items() if not contents), None):
        raise ProblemError(f"{getattr(args, empty)} holds no {empty}")
    return {f"judge.{key}": contents for key, contents in shown.items()} | parsed(args.set)


def _examples(path: Path) -> list[dict[str, Any]]:
    if holds_problems(path):
        return list(map(_example, read_labelled(path)))
    examples = []
    for row in read_table(path, [], []):
        cells = row.by_name()
        answer = cells.pop("answer", None) if "answer" in cells else cells.pop("label", None)
        if len(cells) != 1 or not as_text(answer).strip() or not (state := state_of(cells)):
            needs = 'an example needs two filled columns: a text, and one that is headed "answer" or "label"'
            raise ProblemError(f"{path}, line {row.line}: {row.fault or needs}")
        examples.append({"state": state, "answer": answer.strip() if isinstance(answer, str) else answer})
    return examples


def _example(problem: Problem) -> dict[str, Any]:
    question, answer = problem.question, problem.label
    if question.type == "score":  # A judge is shown the levels' descriptions, and not their numbers.
        answer = as_text(question.options()[str(answer)]) or answer
    return {"state": problem.state, "question": as_text(question.instructions), "answer": answer}
