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


def timed_run(url: str, folder: Path, overrides: list[str], steps: int) -> tuple[float, float]:
    """The sampled quickstart's mean step, and the part of it spent waiting for rewards. It starts cold."""
    from benchmarks.clock import Clock, after
    from grpo.rewards import Rewards
    from grpo.run.recorder import Recorder
    from launch.pipeline.resources import opened
    from launch.pipeline.train import build_trainer
    from launch.prepare.checks import load_data
    from launch.settings.load import load_settings

    overrides = ["judge.spec=systemone:m", f"judge.url={url}", f"train.max_steps={steps + 1}", *overrides]
    settings = load_settings("sampled/quickstart", overrides, str(folder))
    reports: list[dict] = []
    clock = Clock(reports.append)
    clock.watch(Rewards, "score", "waiting")
    after(Recorder, "step_done", lambda recorder, _: clock.step_ended(recorder.state.log_history[-1]))
    with opened(settings, load_data(settings)) as run:
        build_trainer(run).train()
    timed = reports[1:]  # The first includes the warm-up.
    return fmean(step["seconds"] for step in timed), fmean(step["waiting"] for step in timed)


def latency(folder: Path, steps: int = 6) -> None:
    for title, overrides in (("imitation", []), ("full reward", FULL_REWARD)):
        for seconds in (0, 0.5):
            with server(seconds) as url, ProcessPoolExecutor(1, SPAWN) as fresh:
                step, waiting = fresh.submit(timed_run, url, folder / f"{title} {seconds}", overrides, steps).result()
            print(
                f"{title}, {1000 * seconds:.0f} ms of latency: {step:.2f} s a step, {waiting:.3f} s waiting for rewards"
            )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (client, cache, latency)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for name in [only] if only else parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
