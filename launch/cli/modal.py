"""`grpo modal`."""

import sys
from argparse import Namespace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from grpo.errors import SetupError, TrainingError
from launch.modal import submit
from launch.modal.job import check_name, check_reach, make_job
from launch.prepare import costs
from launch.prepare.checks import load_data
from launch.prepare.preflight import sound_judges
from launch.settings.load import load_settings
from launch.settings.recipes import settings_file


def run_modal(args: Namespace) -> int:
    if args.out and not args.fetch:
        raise SetupError("--out goes with --fetch. A run's folder on Modal is chosen by --name.")
    if args.recipe is None:
        return _with_modal(_manage, args)
    settings = load_settings(args.recipe, args.set)
    data, model = load_data(settings), settings.train.model
    job = make_job(args.recipe, args.set, settings, args.name or settings_file(args.recipe).stem, args.gpu, args.hours)
    check_reach(job, settings)
    student = f"the folder {model}" if Path(model).is_dir() else f"{model}, from Hugging Face"
    print(*submit.describe(job), f"Student: {student}", *costs.forecast(settings, data), sep="\n", flush=True)
    if args.dry_run:
        return 0
    costs.require(job.secrets)
    sound_judges(settings, data, None)
    return _with_modal(submit.submit, job, args.detach)


def _manage(args: Namespace) -> int:
    from launch.modal import volume

    if args.list:
        print("\n".join(volume.listing(submit.runs_volume())) or "There are no runs.")
        return 0
    name = args.follow or args.fetch or ""
    check_name(name)
    if args.follow:
        state = volume.follow(submit.runs_volume(), name, partial(print, end="", flush=True))
        print(f"{name}: {state}.", file=sys.stderr)
        return int(state != "finished")
    folder = args.out or Path("runs", name)
    print(f"{name} ({volume.fetch(submit.runs_volume(), name, folder)}) is in {folder}.")
    return 0


def _with_modal(work: Any, *arguments: Any) -> int:
    if not find_spec("modal"):
        raise SetupError('this needs Modal\'s client: pip install ".[modal]", then `modal setup`')
    from modal import exception

    try:
        return int(work(*arguments))
    except exception.AuthError:
        raise SetupError("Modal has no valid token. Run `modal setup`.") from None
    except exception.FunctionTimeoutError:
        raise TrainingError("the run reached its --hours. Run the same command again to resume.") from None
    except exception.Error as error:
        raise TrainingError(f"Modal reports {type(error).__name__}: {error}") from error
