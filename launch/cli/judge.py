"""`grpo judge ask`, `certify`, `correct` and `audit`."""

import json
import sys
from argparse import Namespace
from functools import partial
from typing import Any

from evaluation.render.summary import audit_summary, certificate_summary
from evaluation.trust.certificate import audit, certify_judge, certify_recorded, correct
from grpo.errors import SetupError
from grpo.run import logs
from judge.cache import NotRecorded
from judge.types import Judge, JudgeError, likeliest
from launch.cli.given import result_file, with_judge
from launch.prepare.judges import read_certificate
from problems.io.files import read_problems
from problems.label import ask_each, reference_answer


def run_ask(args: Namespace) -> int:
    problems, errors = read_problems(args.file), []

    async def print_answers(judge: Judge) -> None:
        in_turn = iter(problems)
        async for found in ask_each(partial(reference_answer, judge), problems, True, (JudgeError, NotRecorded)):
            problem = next(in_turn)
            if isinstance(found, Exception):
                errors.append(found)
                line: dict[str, Any] = {"error": str(found)}
            else:
                line = {"answer": problem.question.value(likeliest(found)), "probabilities": found}
            print(json.dumps({"id": problem.id, **line}), flush=True)

    with_judge(args, print_answers, max_failure_rate=1)  # Every problem gets its line, however many fail.
    if errors:
        print(f"{len(errors)} of {len(problems)} problems got no answer: {errors[0]}", file=sys.stderr)
    return 2 if any(isinstance(error, NotRecorded) for error in errors) else int(len(errors) == len(problems))


def run_certify(args: Namespace) -> None:
    if not 0 < args.bar < 1 or args.tolerance < 0:
        raise SetupError("--bar must be between 0 and 1, and --tolerance at least 0")
    if not args.judge and (args.url or args.cache):
        raise SetupError("--url and --cache go with --judge")
    with result_file(args.out, {"status", "bar", "classes"}) as found:
        if args.judge:
            found |= with_judge(args, lambda judge: certify_judge(judge, args.file, args.bar, args.tolerance))
        else:
            found |= certify_recorded(args.file, args.bar, args.tolerance)
    print(json.dumps(found) if args.json else certificate_summary(found))


def run_correct(args: Namespace) -> None:
    found = correct(read_certificate(args.certificate), args.passed, args.of)
    low, high = found["interval"]
    text = f"Judged {found['judged']:.1%}; corrected {found['rate']:.1%} (95% interval {low:.1%} to {high:.1%})."
    print(json.dumps(found) if args.json else text)


def run_audit(args: Namespace) -> None:
    path = args.run_folder / "completions.jsonl"
    if not path.is_file():
        raise SetupError(f"there is no {path}. Give the folder of a run that had train.log_completions on.")
    found = with_judge(args, lambda judge: audit(judge, logs.read(path), args.verifier, args.sample))
    print(json.dumps(found) if args.json else audit_summary(found))
