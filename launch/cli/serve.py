"""`grpo serve`: typed answers over HTTP, from a trained student or a local judge."""

import asyncio
import os
import signal
import sys
from argparse import Namespace
from contextlib import suppress
from functools import partial
from pathlib import Path

from aiohttp import web

from evaluation.render.summary import thresholds_summary
from grpo.errors import SetupError
from judge.cache import CachedJudge
from judge.meter import Meter
from judge.remote.server import make_app
from judge.remote.transport import OWN_KEY_VARIABLE
from judge.settings import JudgeSettings, is_loopback
from judge.specs import MockJudge
from judge.types import Decision, Judge
from launch.cli.given import given_question, judge_overrides
from launch.deploy.cascade import Cascade, Escalated, calibration_states, checked_target, require_enough, run_of, unseen
from launch.deploy.spec import duty_as_asked, require_questions, state_in_message
from launch.pipeline.start import tell
from launch.settings.load import settings_from_flags
from launch.student import open_judge
from launch.student.card import StudentSpec, trained_folder


def run_serve(args: Namespace) -> None:
    # Here it is the key of our clients. Taken out of the environment, it cannot be sent to the judge's host.
    key = os.environ.pop(OWN_KEY_VARIABLE, "").strip()
    if not key and not is_loopback(args.host):
        raise SetupError(f"other machines can reach --host {args.host!r}, so set a key in {OWN_KEY_VARIABLE} first")
    if not 0 <= args.port < 2**16:
        raise SetupError(f"--port {args.port} is not a port")
    others = args.calibration, args.escalated, args.url, args.cache, judge_overrides(args)
    target, question = checked_target(args.fallback, args.agreement, others), given_question(args)
    model = args.model.removeprefix("student:")
    if trained_folder(model):
        duty = duty_as_asked(model, question, args.state)
    elif model != "mock" and not model.startswith("local:"):
        advice = f"To serve another model as a judge, write local:{model}."
        raise SetupError(f"{model} is not a model that `grpo train` finished: it has no student.json. {advice}")
    elif args.fallback:
        raise SetupError("--fallback is for a student: a run's folder, or an export")
    else:
        duty = StudentSpec({"answer": question} if question else {}, args.state or ())
    asyncio.run(_open_and_serve(model, duty, target, args, key or None))


async def _open_and_serve(model: str, duty: StudentSpec, target: float, args: Namespace, key: str | None) -> None:
    meter, judge = Meter(), None
    try:
        if args.fallback:
            flags = {
                "spec": args.fallback,
                "url": args.url,
                "cache": args.cache or Path(run_of(model) or "", "judge.jsonl"),
            }
            # A server outlives an outage, so no rate of failures is a reason to give up on the judge.
            settings = settings_from_flags(JudgeSettings, flags | {"max_failure_rate": 1}, judge_overrides(args))
            judge = open_judge(settings, meter)
            served: Judge = await open_cascade(model, duty, judge, target, args.calibration, args.escalated)
        else:
            served = open_model(model)
            await served.ask(
                "Ready.", {"first": Decision(instructions="Ready?")}
            )  # Weights load now, for nobody waits.
        app = make_app(served, key, duty.questions, partial(state_in_message, duty.state), args.host)
        try:
            await _serve(app, served.name, args.host, args.port)
        finally:
            if isinstance(served, Cascade):
                print(served.account(meter.total()), file=sys.stderr)
    finally:
        if judge:
            await judge.close()


async def _serve(app: web.Application, name: str, host: str, port: int) -> None:
    # The timeout runs once the app has finished its answers, so it cuts off only clients that are slow.
    runner, stop = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.5), asyncio.Event()
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise SetupError(f"cannot listen on {host}, port {port}: {error.strerror}. Try another --port.") from error
        with suppress(NotImplementedError):  # On Windows
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
        address = f"[{host}]" if ":" in host else host
        print(f"Serving {name} at http://{address}:{runner.addresses[0][1]}/v1", file=sys.stderr, flush=True)
        await stop.wait()
    finally:
        await runner.cleanup()


# What `grpo serve` puts behind its routes: a student, perhaps with a judge to fall back on; or a judge alone.


def open_model(model: str) -> Judge:
    if model == "mock":
        return MockJudge()
    if model.startswith("local:"):
        from judge.local import LocalJudge

        return LocalJudge(model.removeprefix("local:"))
    from launch.student.model import Student

    return Student(model)


async def open_cascade(
    model: str, duty: StudentSpec, judge: CachedJudge, target: float, calibration: Path | None, escalated: Path | None
) -> Cascade:
    require_questions(duty, model)
    run = run_of(model)
    if not calibration and not (run and (run / "held-out.jsonl").is_file()):
        raise SetupError("--fallback needs --calibration, a table of rows like those to come. They need no labels.")
    source = calibration or Path(run or "", "held-out.jsonl")
    require_enough(sample := unseen(calibration_states(source, duty, target), model, duty), source, target)
    kept = Escalated(escalated, judge.name) if escalated else None

    from launch.student.model import Student

    cascade = Cascade(Student(model), judge, duty.questions, kept)
    tell(*thresholds_summary(await cascade.calibrate(sample, target), target, str(source)))
    return cascade
