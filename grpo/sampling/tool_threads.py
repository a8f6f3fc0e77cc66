"""Which thread a tool runs on. Each call gets its own, so that calls overlap and one that hangs can be abandoned.

But only the main thread may set a signal's handler, which is how many tools limit their own time. Such a tool is found
out when it first tries, even if it catches every Exception, and from then on the waiting main thread runs its calls.
"""

import _signal  # type: ignore[import-not-found]
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextvars import ContextVar
from functools import partial
from queue import SimpleQueue
from typing import Any

from grpo import background

in_a_tool = ContextVar("in_a_tool", default=False)


class NeedsMainThread(BaseException):
    pass


def on_own_thread(work: Callable[[], Any]) -> Future[Any]:
    """The result is `NeedsMainThread` itself if the work was stopped for that."""

    def watched() -> Any:
        in_a_tool.set(True)
        try:
            return work()
        except NeedsMainThread:
            return NeedsMainThread

    return background.call(watched, on_a_thread=True)


class MainThread:
    def __init__(self) -> None:
        self._jobs = SimpleQueue[Callable[[], None] | None]()

    def call(self, work: Callable[[], Any]) -> Future[Any]:
        future = Future[Any]()
        self._jobs.put(partial(background.settle, future, work))
        return future

    def serve(self, calls: Coroutine[Any, Any, None]) -> None:
        """Waits for `calls`, and meanwhile does what they `call`."""
        self._jobs = SimpleQueue()
        jobs = self._jobs
        set_handler = _signal.signal  # `signal.signal` ends here, by whatever name it was imported.

        def guarded(*arguments: Any) -> Any:
            if in_a_tool.get():
                raise NeedsMainThread
            return set_handler(*arguments)

        _signal.signal = guarded
        try:
            done = background.submit(calls)
            done.add_done_callback(lambda _: jobs.put(None))
            for job in iter(jobs.get, None):
                job()
            done.result()
        finally:
            _signal.signal = set_handler
