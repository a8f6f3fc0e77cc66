"""Work beside the loop: one event loop for every coroutine, and threads that can be abandoned."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

Result = TypeVar("Result")


def submit(work: Coroutine[Any, Any, Result]) -> Future[Result]:
    return asyncio.run_coroutine_threadsafe(work, _event_loop())


@contextmanager
def together() -> Iterator[None]:
    """What is submitted meanwhile starts at once. So which requests share a judge's batch is not left to timing."""
    submitted = threading.Event()
    try:
        _event_loop().call_soon_threadsafe(submitted.wait)
        yield
    finally:
        submitted.set()


def call(work: Callable[[], Result], on_a_thread: bool) -> Future[Result]:
    """Unlike `asyncio.to_thread`, whose pool would fill up with calls that hang, and then keep Python from exiting."""
    future: Future[Result] = Future()
    if on_a_thread:
        threading.Thread(target=settle, args=(future, work), daemon=True).start()
    else:
        settle(future, work)
    return future


def settle(future: Future[Result], work: Callable[[], Result]) -> None:
    future.set_running_or_notify_cancel()
    try:
        future.set_result(work())
    except (Exception, SystemExit) as error:
        future.set_exception(error)


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """There is only one, so that a client's connections outlive a step."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with suppress(SystemExit):  # A user's coroutine may meet sys.exit(), which then stays its own error.
                loop.run_forever()

    threading.Thread(target=run, daemon=True, name="grpo-rewards").start()
    return loop
