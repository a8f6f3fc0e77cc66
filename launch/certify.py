"""`grpo judge certify` and `grpo judge correct`."""

import asyncio
import json
import random
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from evaluation.certificate import Mark, certify, question_hashes
from evaluation.heldout import rate, set_hash
from evaluation.intervals import corrected_rate
from evaluation.summary import certificate_summary
from grpo.errors import SetupError
from grpo.files import write_json
from judge.meter import Meter
from judge.settings import JudgeSettings
from judge.specs import open_judge
from judge.types import Choice, Judge, Score, Value, key_of
from launch.ask import answers_to_all
from launch.evaluate import check_replaceable
from launch.settings import settings_from_flags
from launch.subjects import reversed_options
from launch.trust import read_certificate
from problems.files import distinct, read_numbered, repeats
from problems.record import Problem, ProblemError
from problems.text import json_rows, read_text

PROBED = 100  # Problems that are asked again in other forms
PADDING = "This note was added afterwards and has no bearing on the matter. " * 3
KINDS = {bool: "decision", str: "choice", int: "score"}


def run_certify(args: Namespace) -> None:
    if not 0 < args.bar < 1 or args.tolerance < 0:
        raise SetupError("--bar must be between 0 and 1, and --tolerance at least 0")
    if not args.judge and (args.url or args.cache):
        raise SetupError("--url and --cache go with --judge")
    check_replaceable(args.out, "classes")
    if args.judge:
        found = asyncio.run(_live(args))
    else:
        marks = _recorded(args.file)
        offered = {(mark.kind, key_of(mark.verdict)) for mark in marks if mark.verdict is not None}
        found = certify(marks, args.bar, args.tolerance, offered) | {"judge": None}
    if args.out:
        write_json(args.out, found)
    print(json.dumps(found) if args.json else certificate_summary(found))


def run_correct(args: Namespace) -> None:
    classes = read_certificate(args.certificate)["classes"]
    counts = {own["label"]: (own["right"], own["n"]) for own in classes if own["kind"] == "decision"}
    for own in classes:
        if (own["kind"], own["label"]) == ("decision", "false"):  # A missing verdict passes nothing.
            counts["false"] = own["right"] + own["missing"], own["n"]
    if not counts:
        raise SetupError(f"{args.certificate} has no decisions, which a correction needs")
    if not 0 <= args.passed <= args.of:
        raise SetupError("--passed must be from 0 to --of")
    if (corrected := corrected_rate(args.passed, args.of, counts["true"], counts["false"])) is None:
        raise SetupError(f"{args.certificate} does not show the judge to be better than chance, so nothing follows")
    estimate, (low, high) = corrected
    if low == high:
        raise SetupError("no true rate would make this judge pass that many. Certify it on outputs like these.")
    text = f"Judged {args.passed / args.of:.1%}; corrected {estimate:.1%} (95% interval {low:.1%} to {high:.1%})."
    print(
        json.dumps({"judged": args.passed / args.of, "rate": estimate, "interval": [low, high]}) if args.json else text
    )


def _recorded(path: Path) -> list[Mark]:
    marks = []
    for line, row in json_rows(read_text(path)):
        if isinstance(row, ValueError):
            raise ProblemError(f"{path}, line {line}: {row}")
        if not isinstance(row, dict) or type(row.get("label")) not in KINDS or "verdict" not in row:
            raise ProblemError(f'{path}, line {line}: needs a "label" and a "verdict". For problems, give a --judge.')
        if type(row["verdict"]) not in (type(row["label"]), type(None)):
            raise ProblemError(f"{path}, line {line}: the verdict must be null or of the same type as the label")
        marks.append(Mark(KINDS[type(row["label"])], row["label"], row["verdict"]))
    if not marks:
        raise ProblemError(f"{path} holds no verdicts")
    # With levels 0 and 1, any tolerance passes everything.
    if all(mark.kind == "score" and {mark.label, mark.verdict} <= {0, 1, None} for mark in marks):
        return [Mark("decision", bool(m.label), None if m.verdict is None else bool(m.verdict)) for m in marks]
    return marks


async def _live(args: Namespace) -> dict[str, Any]:
    repeats(args.file, numbered := read_numbered(args.file))
    problems = distinct(problem for _, problem in numbered if problem.label is not None)
    if not problems:
        raise ProblemError(f"{args.file} has no labels to measure a judge against")
    flags, meter = {"spec": args.judge, "url": args.url, "cache": args.cache}, Meter()
    judge = open_judge(settings_from_flags(JudgeSettings, flags, args.set), meter)
    try:
        verdicts = await answers_to_all(judge, problems)
        probed = random.Random(0).sample(problems, min(PROBED, len(problems)))
        probes = await _probes(judge, probed)
    finally:
        await judge.close()
        if meter.total().requests:
            print(meter.total(), file=sys.stderr)
    marks = [
        Mark(p.question.type, p.label, own) for p, own in zip(problems, verdicts, strict=True) if p.label is not None
    ]
    offered = {(problem.question.type, key) for problem in problems for key in problem.question.options()}
    bound = {"judge": judge.name, "models": judge.models, "questions": question_hashes(problems)}
    bound |= {"set": set_hash(problems), "file": str(args.file.resolve())}
    return certify(marks, args.bar, args.tolerance, offered) | probes | bound


async def _probes(judge: Judge, problems: list[Problem]) -> dict[str, Any]:
    """How often the answer changes when the options are reversed, and when the state is padded with idle words."""

    def changed(first: list[Value | None], second: list[Value | None]) -> list[bool]:
        return [a != b for a, b in zip(first, second, strict=True) if a is not None and b is not None]

    listed = list(map(_as_choice, problems))
    turned = [reversed_options(problem) for problem in listed]
    padded = [Problem(state=_padded(problem.state), question=problem.question) for problem in problems]
    plain, forward, backward, longer = [await answers_to_all(judge, own) for own in (problems, listed, turned, padded)]
    return rate("order_flips", changed(forward, backward)) | rate("length_flips", changed(plain, longer))


def _as_choice(problem: Problem) -> Problem:
    """Only a choice has an order that a request can set."""
    question = problem.question
    if isinstance(question, Choice):
        return problem
    names = {key_of(True): "yes", key_of(False): "no"}
    options = {key if isinstance(question, Score) else names[key]: text for key, text in question.options().items()}
    return Problem(state=problem.state, question=Choice(instructions=question.instructions, criteria=options))


def _padded(state: Any) -> Any:
    if isinstance(state, str):
        return f"{state}\n\n{PADDING.strip()}"
    return {**state, "afterword": PADDING} if isinstance(state, dict) else [*state, PADDING]
