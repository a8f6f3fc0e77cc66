"""`grpo predict` and `grpo serve`: a student at work on a table, or over HTTP."""

import asyncio
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from aiohttp import web

from evaluation.render.summary import thresholds_summary
from grpo.errors import SetupError
from judge.meter import Meter, Usage
from judge.remote.server import make_app
from judge.remote.transport import OWN_KEY_VARIABLE
from judge.settings import is_loopback
from judge.specs import MockJudge
from judge.types import Decision, Judge
from launch.cli.given import given_judge, given_question, judge_overrides, picked
from launch.deploy import free_text, state_in_message, student_spec
from launch.deploy.cascade import Cascade, calibration_sample, checked_target, run_of
from launch.deploy.predict import predict
from launch.pipeline.start import tell
from launch.student.card import StudentSpec, read_card, trained_folder, writing_of
from problems.record import listing

Serve = Callable[[Judge], Awaitable[None]]


def run_predict(args: Namespace) -> None:
    flags = picked(args, "state prompt probabilities encoding force fallback agreement calibration escalated url cache")
    found = predict(args.model, args.table, args.out, judge_overrides(args), question=given_question(args), **flags)
    print(f"{found['out']}: {found['rows']:,} rows, with the new columns {listing(found['columns'], 4)}.")
    speed = f"{found['computed']:,} computed now, in {found['seconds']:.1f} s"
    print(f"Empty rows: {found['empty']:,}. Distinct answers: {found['distinct']:,}, of which {speed}.")
    if any(name.startswith("answer_level") for name in found["columns"]):
        print("For a score, answer and probability:N count the levels from 0. answer_level is on your own scale.")
    if found["too_long"]:
        print(f"Warning: {found['too_long']:,} answers are empty, as their rows are too long for the student.")
    if found.get("cut_off"):
        print(f"Warning: {found['cut_off']:,} replies are cut off, at the limit of tokens that it was trained with.")
    if cascade := found.get("cascade"):
        is_same = args.table.resolve() == Path(cascade["calibrated_on"]).resolve()  # A table on the Hub is no file.
        source = None if is_same else cascade["calibrated_on"]
        print(*thresholds_summary(cascade["thresholds"], cascade["target"], source), *_account(cascade), sep="\n")
        if cascade["escalated"]:
            print(f"The judge's answers are in {cascade['escalated_to']}, ready for `grpo train`.")


def _account(found: dict[str, Any]) -> list[str]:
    spared = f"Counting the sample that it also answered, the judge was spared {found['spared']:,} answers."
    lines = [f"Escalated to the judge: {found['escalated']:.1%}. {spared}"]
    if found["usage"]["requests"]:
        lines.append(f"The judge, with the threshold's rows: {Usage(**found['usage'])}.")
    if found["saved"] is None:
        lines.append("Money saved: unknown, as every answer was free, cached or unpriced.")
    else:
        lines.append(f"Money saved against asking the judge about every row: about ${found['saved']:.4f}.")
    if found["judge_failed"]:
        failed = f"{found['judge_failed']:,} answers are empty, as the student was unsure and the judge failed"
        lines.append(f"Warning: {failed} ({found['judge_error']}). Run it again with --force to ask about those.")
    return lines


def run_serve(args: Namespace) -> None:
    # Here it is the key of our clients. Taken out of the environment, it cannot be sent to the judge's host.
    key = os.environ.pop(OWN_KEY_VARIABLE, "").strip() or None
    if not key and not is_loopback(args.host):
        raise SetupError(f"other machines can reach --host {args.host!r}, so set a key in {OWN_KEY_VARIABLE} first")
    if not 0 <= args.port < 2**16:
        raise SetupError(f"--port {args.port} is not a port")
    others = args.calibration, args.escalated, args.url, args.cache, judge_overrides(args)
    target, question = checked_target(args.fallback, args.agreement, *others), given_question(args)
    model = args.model.removeprefix("student:")
    if writing := writing_of(read_card(model)):
        from launch.student.writer import Writer

        free_text.check_usable(model, writing, question or args.state or args.fallback)
        writer = Writer(model, writing)
        app = make_app(writer, key, host=args.host, chat=partial(free_text.chat, writer, writing))
        return asyncio.run(_listen(app, writer.name, args.host, args.port))
    if trained_folder(model):
        spec = student_spec(model, question, args.state, needs_one=bool(args.fallback))
    elif model != "mock" and not model.startswith("local:"):
        advice = f"To serve another model as a judge, write local:{model}."
        raise SetupError(f"{model} is not a model that `grpo train` finished: it has no student.json. {advice}")
    elif args.fallback:
        raise SetupError("--fallback is for a student: a run's folder, or an export")
    else:
        spec = StudentSpec({"answer": question} if question else {}, args.state or ())

    async def serve(judge: Judge) -> None:
        app = make_app(judge, key, spec.questions, partial(state_in_message, spec.state), args.host)
        await _listen(app, judge.name, args.host, args.port)

    asyncio.run(_with_fallback(serve, model, spec, target, args) if args.fallback else _alone(serve, model))


async def _alone(serve: Serve, model: str) -> None:
    judge: Judge
    if model == "mock":
        judge = MockJudge()
    elif model.startswith("local:"):
        from judge.local import LocalJudge

        judge = LocalJudge(model.removeprefix("local:"))
    else:
        from launch.student.model import Student

        judge = Student(model)
    await judge.ask("Ready.", {"first": Decision(instructions="Ready?")})  # The weights load now, while nobody waits.
    await serve(judge)


async def _with_fallback(serve: Serve, model: str, spec: StudentSpec, target: float, args: Namespace) -> None:
    run = run_of(model)
    if not args.calibration and not (run and (run / "held-out.jsonl").is_file()):
        raise SetupError("--fallback needs --calibration, a table of rows like those to come. They need no labels.")
    source, cache = args.calibration or Path(run or "", "held-out.jsonl"), args.cache or Path(run or "", "judge.jsonl")
    # A server outlives an outage, so no rate of failures is a reason to give up on the judge.
    settings = given_judge(args, args.fallback, cache=cache, max_failure_rate=1)
    sample = calibration_sample(source, model, spec, target, None)
    cascade = Cascade(model, spec.questions, settings, Meter(), args.escalated)
    try:
        tell(*thresholds_summary(await cascade.calibrate(sample, target), target, str(source)))
        try:
            await serve(cascade)
        finally:
            tell(*_account(cascade.account()))
    finally:
        await cascade.close()


async def _listen(app: web.Application, name: str, host: str, port: int) -> None:
    # The timeout runs once the app has finished its answers, so it cuts off only clients that are slow.
    runner, stop = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.5), asyncio.Event()
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port).start()
    except OSError as error:
        raise SetupError(f"cannot listen on {host}, port {port}: {error.strerror}. Try another --port.") from error
    else:
        with suppress(NotImplementedError):  # On Windows
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
        address = f"[{host}]" if ":" in host else host
        print(f"Serving {name} at http://{address}:{runner.addresses[0][1]}/v1", file=sys.stderr, flush=True)
        await stop.wait()
    finally:
        await runner.cleanup()
