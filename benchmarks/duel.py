"""Trainers take turns, of a step or less, so that a change in the machine's speed falls on all alike."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path

from tqdm import trange

ROOT = Path(__file__).parent.parent


class Failed(Exception):
    """A trainer's process ended, as it does when it runs out of memory."""


def steps_of(job: dict) -> Iterator[dict | None]:
    """After each turn, the figures of a step that it ended. `job["code"]` names another checkout to run."""
    code = Path(job.get("code", ROOT))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [code, code / "kernels", ROOT]))}
    command = [sys.executable, "-P", "-m", "benchmarks.contenders", json.dumps(job)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stderr=log, env=environment, **pipes) as process,
    ):
        try:
            for line in process.stdout:
                yield json.loads(line)
                process.stdin.write("\n")
        finally:
            process.stdin.close()
        status = process.wait()
        log.seek(0)
        raise Failed(f"a process ended with status {status}:\n{log.read()[-1000:]}")


def duel(jobs: list[dict], steps: int, untimed: int = 1) -> list[list[dict]]:
    """For each job, the `steps` that follow the `untimed` ones, the first of which includes its start."""
    with ExitStack() as stack:
        trainers = [stack.enter_context(closing(steps_of(job))) for job in jobs]
        with ThreadPoolExecutor() as threads:  # While nothing is timed, all can run at once.
            list(threads.map(lambda trainer: list(islice(filter(None, trainer), untimed)), trainers))
        rounds = [a_step_of_each(trainers) for _ in trange(steps, unit="round", leave=False)]
    return [list(turns) for turns in zip(*rounds, strict=True)]


def a_step_of_each(trainers: list[Iterator[dict | None]]) -> list[dict]:
    steps: list = [None] * len(trainers)
    while not all(steps):
        steps = [step or next(trainer) for step, trainer in zip(steps, trainers, strict=True)]
    return steps


def check_out(commit: str, folder: Path) -> Path:
    """That commit's packages, without its benchmarks."""
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", commit, "--", ":!benchmarks"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder
