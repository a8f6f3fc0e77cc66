"""Filling a store of generated problems, for `grpo problems generate` and a run's table [generate]."""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock
from tqdm import tqdm

from judge.meter import Meter
from judge.remote.transport import Service
from judge.settings import OPENROUTER
from judge.types import finish
from problems.prepare.generate import GenerateSettings, Generator, Progress
from problems.record import ProblemError


def fill_store(store: Path, order: GenerateSettings, tell: Callable[[str], None]) -> str | None:
    """`tell` gets the account of it, even after a failure. Returns why the store is still short, if it is."""
    meter, notes = Meter(store.with_name(f"{store.name}.spend")), list[str]()
    service = Service(order.url or OPENROUTER, order, meter)

    async def top_up(generator: Generator) -> None:
        try:
            with tqdm(total=generator.missing().total(), unit="problem", disable=None, leave=False) as bar:
                await generator.top_up(lambda progress: bar.update(progress.added - bar.n))
        finally:
            await service.close()
            tell("\n".join(_account(store, order, generator.progress, meter)))

    try:
        store.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{store}.replies.busy"):  # A second process waits, rather than pay for the same shortfall.
            generator = Generator(store, order, service, notes)
            for note in notes:
                print(note, file=sys.stderr)
            finish(top_up(generator))
    except OSError as error:
        raise ProblemError(f"cannot use {store}: {error.strerror}") from error
    cause = generator.progress.last_error or "The model gives nothing new and valid; try another, or another task."
    return f"gave up {missing} problems short. {cause}" if (missing := generator.missing().total()) else None


def _account(store: Path, order: GenerateSettings, progress: Progress, meter: Meter) -> Iterator[str]:
    kinds = ", ".join(f"{kind} {progress.have[kind]}" for kind in sorted({*order.asked_kinds, *+progress.have}))
    yield f"{store}: {progress.have.total()} problems for this task ({kinds}), {progress.added} of them new"
    if progress.others:
        yield f"It also holds {progress.others} that were made for a task worded differently."
    if progress.rejected:
        yield f"Rejected: {', '.join(f'{cause} {count}' for cause, count in progress.rejected.most_common())}"
    yield f"For this store so far: {meter.total()}"
