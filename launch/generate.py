"""`grpo problems generate`, and a run's table [generate]."""

import asyncio
import sys
from argparse import Namespace
from pathlib import Path

from filelock import FileLock
from tqdm import tqdm

from judge.meter import Meter
from judge.settings import OPENROUTER
from judge.transport import Service
from launch.settings import GenerateSettings, settings_from_flags
from problems.generate import Generator, Order, Progress
from problems.record import ProblemError


def run_generate(args: Namespace) -> int:
    flags = {name: getattr(args, name) for name in ("task", "count", "kinds", "model", "seed", "url", "max_cost")}
    if shortfall := fill_store(args.out, settings_from_flags(GenerateSettings, flags, args.set)):
        print(f"grpo: {shortfall}", file=sys.stderr)
    return int(bool(shortfall))


def fill_store(store: Path, settings: GenerateSettings) -> str | None:
    """Returns why the store is still short, if it is."""
    order = Order(settings.task, settings.count, list(dict.fromkeys(settings.kinds)), settings.model, settings.seed)
    meter, notes = Meter(store.with_name(f"{store.name}.spend")), list[str]()
    service = Service(settings.url or OPENROUTER, settings, meter)

    async def top_up(generator: Generator) -> None:
        try:
            with tqdm(total=generator.missing().total(), unit="problem", disable=None, leave=False) as bar:
                await generator.top_up(lambda progress: bar.update(progress.added - bar.n))
        finally:
            await service.close()
            _report(store, order, generator.progress, meter)

    try:
        store.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{store}.replies.busy"):  # A second process waits, rather than pay for the same shortfall.
            generator = Generator(store, order, service, notes)
            for note in notes:
                print(note, file=sys.stderr)
            asyncio.run(top_up(generator))
    except OSError as error:
        raise ProblemError(f"cannot use {store}: {error.strerror}") from error
    cause = generator.progress.last_error or "The model gives nothing new and valid; try another, or another task."
    return f"gave up {missing} problems short. {cause}" if (missing := generator.missing().total()) else None


def _report(store: Path, order: Order, progress: Progress, meter: Meter) -> None:
    kinds = ", ".join(f"{kind} {progress.have[kind]}" for kind in sorted({*order.kinds, *+progress.have}))
    print(f"{store}: {progress.have.total()} problems for this task ({kinds}), {progress.added} of them new")
    if progress.others:
        print(f"It also holds {progress.others} that were made for a task worded differently.")
    if progress.rejected:
        print(f"Rejected: {', '.join(f'{cause} {count}' for cause, count in progress.rejected.most_common())}")
    print(f"For this store so far: {meter.total()}")
