"""`grpo modal`: the same run on Modal's GPUs."""

import shlex
import sys
from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from grpo.errors import SetupError, TrainingError
from launch import costs
from launch.data import data_so_far
from launch.job import MODELS, RUNS, VOLUMES, Job, check_name, check_reach, make_job
from launch.settings import RECIPES, load_settings, settings_file

PYTHON, REQUIREMENTS = "3.12", RECIPES / "modal-requirements.txt"
PACKAGES = ("evaluation", "grpo", "grpo_kernels", "judge", "launch", "problems")
SHOWN_PINS = ("torch", "transformers", "accelerate", "triton", "kernels", "flash-linear-attention")


def run_modal(args: Namespace) -> int:
    if args.out and not args.fetch:
        raise SetupError("--out goes with --fetch. A run's folder on Modal is chosen by --name.")
    if args.recipe is None:
        return _with_modal(_manage, args)
    settings = load_settings(args.recipe, args.set)
    data = data_so_far(settings)
    job = make_job(args.recipe, args.set, settings, args.name or settings_file(args.recipe).stem, args.gpu, args.hours)
    check_reach(job, settings)
    print(
        "\n".join([*describe(job), f"Student: {_origin(settings.train.model)}", *costs.forecast(settings, data)]),
        flush=True,
    )
    if args.dry_run:
        return 0
    costs.require(job.secrets)
    return _with_modal(_start, job, args.detach)


def describe(job: Job) -> list[str]:
    pins = [line for line in REQUIREMENTS.read_text().splitlines() if "==" in line and not line.startswith("#")]
    shown = ", ".join(pin for pin in pins if pin.partition("==")[0] in SHOWN_PINS)
    return [
        f"Run: {job.name}",
        f"Image: Debian slim, Python {PYTHON}, {len(pins)} pinned packages ({shown})",
        f"GPU: {job.gpu}, billed by Modal, for at most {job.seconds / 3600:g} hours from each start",
        f"Volumes: {', '.join(f'{name} at {path}' for path, name in VOLUMES.items())}",
        f"Secrets: {', '.join(job.secrets) or 'none'}",
        *(f"File: {local} at {remote}" for remote, local in job.files.items()),
        f"Command: {shlex.join(job.command)}",
    ]


def _origin(model: str) -> str:
    return f"the folder {model}" if Path(model).is_dir() else f"{model}, from Hugging Face"


def build(job: Job) -> tuple[Any, Any]:
    """The app and its function. Nothing is sent until the app runs."""
    import modal

    from launch import remote

    image = modal.Image.debian_slim(python_version=PYTHON).uv_pip_install(requirements=[str(REQUIREMENTS)])
    image = image.env({"HF_HOME": str(MODELS), "TRITON_CACHE_DIR": str(MODELS / "triton"), "PYTHONUNBUFFERED": "1"})
    for package in PACKAGES:  # As folders, since Modal's way of adding a package leaves out all but Python files.
        home = Path(find_spec(package).origin).parent  # type: ignore[arg-type, union-attr]
        image = image.add_local_dir(home, f"/root/{package}", ignore=["**/__pycache__"])
    for target, local in job.files.items():
        image = (image.add_local_dir if local.is_dir() else image.add_local_file)(local, target)
    app = modal.App(f"typed-grpo-{job.name}", include_source=False)
    # No retries: a failure would only repeat, at a GPU's price. Modal restarts a pre-empted run regardless.
    declare = app.function(
        image=image,
        gpu=job.gpu,
        cpu=4,
        memory=32 * 1024,
        timeout=job.seconds,
        volumes={str(path): modal.Volume.from_name(name, create_if_missing=True) for path, name in VOLUMES.items()},
        secrets=[modal.Secret.from_local_environ(job.secrets)] if job.secrets else [],
    )
    return app, declare(remote.run)


def arguments(job: Job) -> tuple[Any, ...]:
    return job.command, job.folder, job.seeds, list(VOLUMES.values())


def _start(job: Job, detach: bool) -> int:
    import modal

    from launch import volume

    if (state := volume.state(_runs(), job.name)) in volume.ACTIVE:
        raise SetupError(
            f"{job.name} is {state} already. Follow it with --follow {job.name}, or choose another --name."
        )
    app, function = build(job)
    status = None  # As it stays after Ctrl-C, which Modal swallows
    try:
        with modal.enable_output(), app.run(detach=detach):
            volume.mark(_runs(), job.name, "queued")
            call = function.spawn(*arguments(job))  # Unlike `remote`, this outlives a client that has detached.
            print(f"To stop it: modal app stop {app.app_id}", file=sys.stderr)
            status = 0 if detach else call.get()
    finally:
        if status is None and volume.state(_runs(), job.name) == "queued":
            volume.mark(_runs(), job.name, "interrupted")
    then = [f"grpo modal --{verb} {job.name}" for verb in (("follow", "fetch") if detach else ("fetch",))]
    print(f"Next: {'; '.join(then)}", file=sys.stderr)
    return 130 if status is None else int(status != 0)


def _manage(args: Namespace) -> int:
    from launch import volume

    if args.list:
        print("\n".join(volume.listing(_runs())) or "There are no runs.")
        return 0
    check_name(name := args.follow or args.fetch or "")
    if args.follow:
        return volume.follow(_runs(), name)
    volume.fetch(_runs(), name, args.out or Path("runs", name))
    return 0


def _runs() -> Any:
    import modal

    return modal.Volume.from_name(VOLUMES[RUNS], create_if_missing=True)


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
