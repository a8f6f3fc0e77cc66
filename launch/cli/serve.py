"""`grpo serve`: typed answers over HTTP, from a trained student or a local judge."""

import asyncio
import os
import signal
import sys
from argparse import Namespace
from contextlib import suppress

from aiohttp import web

from grpo.errors import SetupError
from judge.mock import MockJudge
from judge.remote.server import make_app
from judge.remote.transport import OWN_KEY_VARIABLE
from judge.settings import is_loopback
from judge.types import Decision, Judge
from launch.settings.student_card import trained_folder


def run_serve(args: Namespace) -> None:
    key = os.environ.get(OWN_KEY_VARIABLE, "").strip()
    if not key and not is_loopback(args.host):
        raise SetupError(f"other machines can reach --host {args.host!r}, so set a key in {OWN_KEY_VARIABLE} first")
    if not 0 <= args.port < 2**16:
        raise SetupError(f"--port {args.port} is not a port")
    asyncio.run(_serve(_open(args.model), args.host, args.port, key or None))


def _open(model: str) -> Judge:
    if model == "mock":
        return MockJudge()
    if model.startswith("local:"):
        from judge.local import LocalJudge

        return LocalJudge(model.removeprefix("local:"))
    if trained_folder(model):
        from launch.pipeline.student import Student

        return Student(model)
    raise SetupError(
        f"{model} is not a model that `grpo train` finished: it has no student.json. "
        f"To serve another model as a judge, write local:{model}."
    )


async def _serve(judge: Judge, host: str, port: int, key: str | None) -> None:
    await judge.ask("Ready.", {"first": Decision(instructions="Ready?")})  # Weights load now, not on a user's time.
    runner, stop = web.AppRunner(make_app(judge, key), handler_cancellation=True), asyncio.Event()
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise SetupError(f"cannot listen on {host}, port {port}: {error.strerror}. Try another --port.") from error
        with suppress(NotImplementedError):  # On Windows
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
        address = f"[{host}]" if ":" in host else host
        print(f"Serving {judge.name} at http://{address}:{runner.addresses[0][1]}/v1", file=sys.stderr, flush=True)
        await stop.wait()
    finally:
        await runner.cleanup()
        await judge.close()
