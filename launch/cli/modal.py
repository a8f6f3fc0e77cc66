"""`grpo modal`."""

import sys
from argparse import Namespace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from grpo.errors import SetupError, TrainingError
from launch.modal.job import Job, check_name, check_reach, make_job
from launch.pipeline.start import fitted_to_table
from launch.prepare import costs
from launch.prepare.checks import load_data
from launch.prepare.judges import ask_first_questions
from launch.settings import settings_file
from launch.settings.load import is_data, load_settings, parsed


def run_modal(args: Namespace) -> int:
    if sum(map(bool, (args.recipe, args.list, args.follow, args.fetch))) != 1:
        raise SetupError("give one of these: a recipe or settings file, --list, --follow NAME or --fetch NAME")
    if args.out and not args.fetch:
        raise SetupError("--out goes with --fetch. A run's folder on Modal is chosen by --name.")
    if not args.recipe:
        return _with_modal(args, None)
    if is_data(args.recipe, parsed(args.set)):
        raise SetupError(f"{args.recipe} holds data. Give a settings file that names it: `grpo init` writes one.")
    settings = load_settings(args.recipe, args.set)
    data, model = load_data(settings), settings.train.model
    job = make_job(args.recipe, args.set, settings, args.name or settings_file(args.recipe).stem, args.gpu, args.hours)
    check_reach(job, settings)
    settings, data, plan = fitted_to_table(settings, data, remote=True)
    student = f"the folder {model}" if Path(model).is_dir() else f"{model}, from Hugging Face"
    print(*job.description(), f"Student: {student}", *plan, *costs.forecast(settings, data), sep="\n", flush=True)
    if args.dry_run:
        return 0
    costs.require(job.secrets)
    ask_first_questions(settings, data, None)
    return _with_modal(args, job)


def _with_modal(args: Namespace, job: Job | None) -> int:
    """The part that needs an account."""
    if not find_spec("modal"):
        raise SetupError('this needs Modal\'s client: pip install ".[modal]", then `modal setup`')
    from modal import exception

    from launch.modal import client

    try:
        if job:
            return client.submit(job, args.detach)
        if args.follow:
            state = client.follow(check_name(args.follow), partial(print, end="", flush=True))
            print(f"{args.follow}: {state}.", file=sys.stderr)
            return int(state != "finished")
        if args.fetch:
            folder = args.out or Path("runs", args.fetch)
            print(f"{args.fetch} ({client.fetch(check_name(args.fetch), folder)}) is in {folder}.")
        else:
            print("\n".join(client.listing()) or "There are no runs.")
        return 0
    except exception.AuthError:
        raise SetupError("Modal has no valid token. Run `modal setup`.") from None
    except exception.FunctionTimeoutError:
        raise TrainingError("the run reached its --hours. Run the same command again to resume.") from None
    except exception.Error as error:
        raise TrainingError(f"Modal reports {type(error).__name__}: {error}") from error
