"""Putting off SIGTERM and Ctrl-C until the run can save."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from grpo.errors import Impatient


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields the list of signals received so far. A second Ctrl-C interrupts at once."""
    received: list[int] = []

    def handle(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise Impatient
        received.append(number)
        if number == signal.SIGINT:
            print("\nFinishing this step, then saving. Press Ctrl-C again to quit without saving.", file=sys.stderr)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def obey(number: int) -> None:
    """Leave as that signal would have."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
