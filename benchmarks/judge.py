"""`python -m benchmarks.judge` times the judge's client, its cache, and what a slow judge adds to a step."""

import argparse
import asyncio
import hashlib
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

import orjson

from judge import Choice, JudgeSettings, Verdict, open_judge
from judge.meter import Meter
from judge.remote.server import make_app
from judge.specs import MockJudge
from tests.services import outcomes, serving

SPAWN = multiprocessing.get_context("spawn")
QUESTION = Choice(instructions="Which team?", criteria=dict.fromkeys(["billing", "shipping", "account", "repairs"]))
FULL_REWARD = [
    "reward.comparison=0.3",
    'reward.checks=[{name="ok", question={type="decision", instructions="Right?"}}]',
]


class SlowJudge(MockJudge):
    def __init__(self, latency: float) -> None:
        self.latency = latency

    async def ask(self, state, questions):
        await asyncio.sleep(self.latency)
        return await super().ask(state, questions)


def serve(latency: float, pipe) -> None:
    with serving(make_app(SlowJudge(latency))) as url:
        pipe.send(url)
        pipe.recv()


@contextmanager
def server(latency: float):
    ours, theirs = SPAWN.Pipe()
    SPAWN.Process(target=serve, args=(latency, theirs), daemon=True).start()
    yield ours.recv()
    ours.send("stop")


def client(folder: Path, count: int = 20_000) -> None:
    with server(0) as url:
        start, meter = time.perf_counter(), Meter(folder / "spend")
        found = outcomes(
            map(str, range(count)), {"q": QUESTION}, meter, spec="systemone:m", url=url, cache=folder / "c"
        )
        seconds = time.perf_counter() - start
    assert all(isinstance(outcome, Verdict) for outcome in found)
    print(f"client: {count / seconds:.0f} requests a second, each validated, cached and metered")


def open_cache(path: Path) -> tuple[float, int]:
    start = time.perf_counter()
    open_judge(JudgeSettings(spec="mock", cache=path))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - start, peak


def cache(folder: Path, count: int = 1_000_000) -> None:
    path = folder / "cache.jsonl"
    outcomes(["A state."], {"answer": QUESTION}, spec="mock", cache=path)
    record = orjson.loads(path.read_bytes())
    with path.open("ab") as file:
        for number in range(1, count):
            file.write(orjson.dumps(record | {"key": hashlib.md5(b"%d" % number).hexdigest()}) + b"\n")
    with ProcessPoolExecutor(1, SPAWN) as fresh:
        seconds, peak = fresh.submit(open_cache, path).result()
    print(f"cache: {count:,} records open in {seconds:.1f} s, and the process peaks at {peak / 1e6:.0f} MB")


def timed_run(recipe: str, url: str, folder: Path, overrides: list[str]) -> list[tuple[float, float]]:
    """Each step's seconds, and the part of them spent waiting for rewards. The judge's cache starts empty."""
    from launch.pipeline.resources import opened
    from launch.pipeline.start import prepare
    from launch.pipeline.train import build_trainer
    from launch.settings.load import load_settings

    overrides = ["judge.spec=systemone:m", f"judge.url={url}", *overrides]
    settings, data, _ = prepare(load_settings(recipe, overrides, str(folder)))
    with opened(settings, data) as run:
        trainer = build_trainer(run)
        trainer.train()
    return [(step["step_time"], step["reward_wait"] * step["step_time"]) for step in trainer.state.log_history]


def mean_step(recipe: str, seconds: float, overrides: list[str], skipped: int = 0) -> tuple[float, float]:
    """In a fresh process, against a judge that takes so many seconds."""
    with server(seconds) as url, tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, SPAWN) as fresh:
        steps, waits = zip(
            *fresh.submit(timed_run, recipe, url, Path(folder), overrides).result()[skipped:], strict=True
        )
    return fmean(steps), fmean(waits)


def latency(_: Path) -> None:
    for title, overrides in (("imitation", []), ("full reward", FULL_REWARD)):
        for seconds in (0, 0.5):
            step, waiting = mean_step("sampled/quickstart", seconds, ["train.max_steps=7", *overrides], skipped=1)
            print(f"{title}, {1000 * seconds:.0f} ms of latency: {step:.2f} s a step, {waiting:.3f} s of it waiting")


def ahead(_: Path, steps: int = 16) -> None:
    """Every step counts, so filling and emptying the queue do too. At a rate of 0, each run does the same work."""

    def timed(seconds: float, k: int) -> float:
        overrides = [f"train.max_steps={steps}", "train.learning_rate=0", f"train.steps_ahead={k}"]
        step, waiting = mean_step("notes", seconds, overrides)
        print(f"steps_ahead = {k}, a judge of {seconds:.1f} s: {step:.2f} s a step, {waiting:.2f} s of it waiting")
        return step

    instant = timed(0, 0)
    waits, goes_ahead = timed(3 * instant, 0), timed(3 * instant, 4)
    print(f"That is {waits / goes_ahead:.2f} times as fast, and {goes_ahead / instant:.2f} times an instant judge's.")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (client, cache, latency, ahead)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for name in [only] if only else parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
