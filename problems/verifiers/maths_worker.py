"""Comparing two answers with math-verify, in a process of its own.

The library's time limit is a signal, which works on the main thread alone and cannot interrupt one huge power. A
process can always be ended. This file is also that process's script: a `multiprocessing` pool would either fork a
process that has threads, or run the user's training script again.
"""

import atexit
import faulthandler
import json
import logging
import re
import subprocess
import sys
import threading
from dataclasses import replace
from decimal import Decimal
from functools import cache
from typing import Any

MAX_CHARACTERS = 4000  # Of an expression
SIGNIFICANT = 12  # Digits. Later ones may be a float's rounding.
_lock = threading.Lock()


def compare(gold: str, reply: str, seconds: float) -> tuple[float | None, str]:
    """Both are LaTeX."""
    if len(reply) > MAX_CHARACTERS:
        return 0.0, f"its answer has over {MAX_CHARACTERS} characters"
    if len(set(re.findall(r"\d_\{?(\d+)", f"{gold} {reply}"))) > 1:  # The library passes over a number's base.
        return 0.0, "its answer is in another base"
    with _lock:
        if _worker().poll() is not None:
            _worker.cache_clear()
        worker = _worker()
        assert worker.stdin and worker.stdout
        print(json.dumps([gold, reply, seconds]), file=worker.stdin, flush=True)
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


def _zeros(maths: Any) -> int:
    """After the point, in its smallest number. To the library's six places, all small numbers are equal."""
    if getattr(maths, "is_number", False) and (size := abs(maths.doit().evalf())).is_Float:
        return max(0, -Decimal(str(size)).adjusted() - 1)
    return max(map(_zeros, getattr(maths, "args", ())), default=0)


def _precision(latex: str, zeros: int) -> dict[str, int]:
    """The digits that are written count, and three at least."""
    decimals = re.findall(r"\.(0*)(\d*)", latex)
    places = max((len(leading) + min(SIGNIFICANT, len(digits)) for leading, digits in decimals), default=0)
    return {"float_rounding": max(6, places, zeros + 3), "numeric_precision": zeros + 200}


def _serve() -> None:
    from math_verify import LatexExtractionConfig, parse, verify

    # Its own removal of units would also take the last variable from 2ab or 3m.
    usual = LatexExtractionConfig()
    whole = replace(usual, normalization_config=replace(usual.normalization_config, units=False))

    def read(latex: str) -> list[Any]:
        return list(parse(f"$\\boxed{{{latex}}}$", [whole], extraction_mode="first_match", parsing_timeout=None))

    logging.disable()
    verify(read(r"\frac{1}{2}"), read("0.5 + x"), timeout_seconds=None)  # The first use is slow, and is not timed.
    print("ready", flush=True)
    for line in sys.stdin:
        gold, reply, seconds = json.loads(line)
        faulthandler.dump_traceback_later(seconds, exit=True)  # A watchdog that needs no help from the interpreter
        expected, found = read(gold), read(reply)
        precision = _precision(f"{gold} {reply}", max(map(_zeros, expected + found), default=0))
        score: float | None = 0.0
        if not expected:
            score, reason = None, f"the reference {gold[:80]!r} has no answer that can be read"
        elif verify(expected, found, timeout_seconds=None, **precision):
            score, reason = 1.0, ""
        else:
            reason = f"{str(found[-1])[:80]} is not {gold[:80]}" if found else "it has no answer that can be read"
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps([score, reason]), flush=True)


if __name__ == "__main__":
    _serve()
