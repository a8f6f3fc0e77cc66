"""Building a job's app, and submitting it."""

import shlex
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from grpo.errors import SetupError
from launch.modal.job import MODELS, RUNS, VOLUMES, Job
from launch.settings.recipes import RECIPES

PYTHON, REQUIREMENTS = "3.12", RECIPES / "modal-requirements.txt"
PACKAGES = ("evaluation", "grpo", "grpo_kernels", "judge", "launch", "problems")
VLLM = "vllm==0.28.0"
SHOWN_PINS = ("torch", "transformers", "accelerate", "triton", "kernels", "flash-linear-attention")


def describe(job: Job) -> list[str]:
    pins = [line for line in REQUIREMENTS.read_text().splitlines() if "==" in line and not line.startswith("#")]
    shown = ", ".join(pin for pin in pins if pin.partition("==")[0] in SHOWN_PINS)
    server = f"on the last GPU: {shlex.join(job.server)}" if job.server else "on the trainer's GPU"
    return [
        f"Run: {job.name}",
        f"Image: Debian slim, Python {PYTHON}, {len(pins)} pinned packages ({shown})",
        f"GPU: {job.gpu}, billed by Modal, for at most {job.seconds / 3600:g} hours from each start",
        f"Volumes: {', '.join(f'{name} at {path}' for path, name in VOLUMES.items())}",
        f"Secrets: {', '.join(job.secrets) or 'none'}",
        *(f"File: {local} at {remote}" for remote, local in job.files.items()),
        *[f"vLLM: {VLLM}, {server}"] * job.uses_vllm,
        f"Command: {shlex.join(job.command)}",
    ]


def build(job: Job) -> tuple[Any, Any]:
    """The app and its function. Nothing is sent until the app runs."""
    import modal

    from launch.modal import container

    image = modal.Image.debian_slim(python_version=PYTHON).uv_pip_install(requirements=[str(REQUIREMENTS)])
    image = image.env({"HF_HOME": str(MODELS), "TRITON_CACHE_DIR": str(MODELS / "triton"), "PYTHONUNBUFFERED": "1"})
    if job.uses_vllm:  # In an environment of its own, so that it moves none of our pins
        install = f"python -m venv /vllm && /vllm/bin/pip install {VLLM} && ln -s /vllm/bin/vllm /usr/local/bin"
        # FlashInfer would compile its sampler, and the image has no CUDA compiler.
        image = image.run_commands(install).env({"VLLM_USE_FLASHINFER_SAMPLER": "0"})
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
    return app, declare(container.run)


def arguments(job: Job) -> tuple[Any, ...]:
    return job.command, job.folder, job.seeds, list(VOLUMES.values()), job.server, job.gpus - 1


def submit(job: Job, detach: bool) -> int:
    import modal

    from launch.modal import volume

    if (state := volume.state(runs_volume(), job.name)) in volume.ACTIVE:
        raise SetupError(f"{job.name} is {state} already. Use --follow {job.name}, or choose another --name.")
    app, function = build(job)
    status = None  # As it stays after Ctrl-C, which Modal swallows
    try:
        with modal.enable_output(), app.run(detach=detach):
            volume.mark(runs_volume(), job.name, "queued")
            call = function.spawn(*arguments(job))  # Unlike `remote`, this outlives a client that has detached.
            print(f"To stop it: modal app stop {app.app_id}", file=sys.stderr)
            status = 0 if detach else call.get()
    finally:
        if status is None and volume.state(runs_volume(), job.name) == "queued":
            volume.mark(runs_volume(), job.name, "interrupted")
    then = [f"grpo modal --{verb} {job.name}" for verb in (("follow", "fetch") if detach else ("fetch",))]
    print(f"Next: {'; '.join(then)}", file=sys.stderr)
    return 130 if status is None else int(status != 0)


def runs_volume() -> Any:
    import modal

    return modal.Volume.from_name(VOLUMES[RUNS], create_if_missing=True)
