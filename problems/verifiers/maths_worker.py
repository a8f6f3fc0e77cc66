"""Comparing two answers with math-verify, in a process of its own.

The library's time limit is a signal, which works on the main thread alone and cannot interrupt one huge power. A
process can always be ended. This file is also that process's script.
"""

import atexit
import faulthandler
import json
import logging
import subprocess
import sys
import threading
from functools import cache, partial

MAX_CHARACTERS = 4000  # Of a reply's end, where its answer is
_lock = threading.Lock()


def compare(gold: str, reply: str, seconds: float) -> tuple[float | None, str]:
    with _lock:
        if _worker().poll() is not None:
            _worker.cache_clear()
        worker = _worker()
        assert worker.stdin and worker.stdout
        print(json.dumps([gold, reply[-MAX_CHARACTERS:], seconds]), file=worker.stdin, flush=True)
        if line := worker.stdout.readline():
            score, reason = json.loads(line)
            return score, reason
        worker.communicate()
        return 0.0, f"its answer could not be worked out in {seconds:g} s"


@cache
def _worker() -> "subprocess.Popen[str]":
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    # In a session of its own, Ctrl-C passes it by, and the step that is under way can finish.
    worker = subprocess.Popen([sys.executable, "-P", __file__], text=True, start_new_session=True, **pipes)  # type: ignore[call-overload]
    if not worker.stdout.readline():
        raise RuntimeError("math-verify cannot start. Is it installed?")
    atexit.register(worker.kill)
    return worker


def _serve() -> None:
    from math_verify import parse, verify

    read = partial(parse, parsing_timeout=None)
    logging.disable()
    verify(read(r"$\frac{1}{2}$"), read("It is 0.5"), timeout_seconds=None)  # The first use is slow, and is not timed.
    print("ready", flush=True)
    for line in sys.stdin:
        gold, reply, seconds = json.loads(line)
        faulthandler.dump_traceback_later(seconds, exit=True)  # A watchdog that needs no help from the interpreter
        expected, found = read(gold), read(reply)
        score: float | None = 0.0
        if not expected:
            score, reason = None, f"the reference {gold[:80]!r} has no answer that can be read"
        elif verify(expected, found, timeout_seconds=None):
            score, reason = 1.0, ""
        else:
            reason = f"{str(found[-1])[:80]} is not {gold[1:-1][:80]}" if found else "it has no answer that can be read"
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps([score, reason]), flush=True)


if __name__ == "__main__":
    _serve()
