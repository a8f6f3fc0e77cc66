"""Counting launches and waits, by the line of code that caused them."""

import sys
import threading
from collections import Counter, defaultdict
from contextlib import contextmanager
from pathlib import Path

this_thread = threading.local()  # Its `graph` is the one that it is recording.
_counters = []


@contextmanager
def counting():
    """Gives a Counter of call sites for each of "launch", "sync", "capture", "replay" and "replayed"."""
    _counters.append(counts := defaultdict(Counter))
    try:
        yield counts
    finally:
        _counters.pop()


def count(kind, number=1):
    if kind == "sync" and getattr(this_thread, "graph", None):
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
    frame = sys._getframe() if _counters else None
    while frame and frame.f_globals.get("__name__", "").startswith(("torch.", "tests.simulated.")):
        frame = frame.f_back
    for counts in _counters if frame else ():
        counts[kind][f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno} {frame.f_code.co_name}"] += number


def launches(work):
    """Of its second run, with a replayed graph as one. It stands in for the time that `work` takes."""
    work()
    with counting() as counts:
        work()
    return counts["launch"].total() + counts["replay"].total()
