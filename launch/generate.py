"""`grpo problems generate`."""

import asyncio
import sys
from argparse import Namespace

from filelock import FileLock
from tqdm import tqdm

from judge.meter import Meter
from judge.settings import ServiceSettings
from judge.transport import OPENROUTER, Service
from launch.settings import settings_from_flags
from problems.generate import Generator, Order
from problems.record import ProblemError

# A batch of problems takes far longer to write than one answer does.
DEFAULTS = {"timeout": 300}


def run_generate(args: Namespace) -> int:
    if not args.task.strip():
        raise ProblemError("--task is empty")
    settings = settings_from_flags(ServiceSettings, DEFAULTS | {"url": args.url, "max_cost": args.max_cost}, args.set)
    order = Order(args.task.strip(), args.count, list(dict.fromkeys(args.kinds)), args.model, args.seed)
    meter, notes = Meter(args.out.with_name(f"{args.out.name}.spend")), list[str]()
    service = Service(settings.url or OPENROUTER, settings, meter)

    async def top_up(generator: Generator) -> None:
        try:
            with tqdm(total=generator.missing().total(), unit="problem", disable=None, leave=False) as bar:
                await generator.top_up(lambda progress: bar.update(progress.added - bar.n))
        finally:
            await service.close()
            _report(args, generator, meter)

    try:
        args.out.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{args.out}.replies.busy"):  # A second run waits, rather than pay for the same shortfall.
            generator = Generator(args.out, order, service, notes)
            for note in notes:
                print(note, file=sys.stderr)
            asyncio.run(top_up(generator))
    except OSError as error:
        raise ProblemError(f"cannot use {args.out}: {error.strerror}") from error
    if missing := generator.missing().total():
        cause = (
            generator.progress.last_error or "The model gives nothing new and valid; try another, or another --task."
        )
        print(f"grpo: gave up {missing} problems short. {cause}", file=sys.stderr)
    return int(missing > 0)


def _report(args: Namespace, generator: Generator, meter: Meter) -> None:
    progress = generator.progress
    kinds = ", ".join(f"{kind} {progress.have[kind]}" for kind in sorted({*args.kinds, *+progress.have}))
    print(f"{args.out}: {progress.have.total()} problems for this task ({kinds}), {progress.added} of them new")
    if progress.others:
        print(f"It also holds {progress.others} that were made for a task worded differently.")
    if progress.rejected:
        print(f"Rejected: {', '.join(f'{cause} {count}' for cause, count in progress.rejected.most_common())}")
    print(f"For this store so far: {meter.total()}")
