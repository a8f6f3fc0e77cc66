"""All that speaks to Modal from this machine: submitting a job, and listing, following and fetching runs."""

import io
import json
import math
import sys
import time
from collections.abc import Callable
from datetime import datetime
from functools import cache
from importlib.resources import files
from pathlib import Path, PurePosixPath
from typing import Any

import modal
from modal.exception import NotFoundError
from modal.types import FileEntryType

from grpo.errors import SetupError
from grpo.run.files import replacing
from launch.modal import container
from launch.modal.job import MODELS, PYTHON, REQUIREMENTS, RUNS, VLLM, VOLUMES, Job
from launch.pipeline.report import check_folder

PACKAGES = ("evaluation", "grpo", "grpo_kernels", "judge", "launch", "problems")
POLL = 5.0  # Seconds
ACTIVE = {"queued": 900.0, "running": 6 * container.HEARTBEAT}  # And the seconds of silence that each may last
MARK = "modal-run.txt"  # In a fetched folder: whose copy it is


def build(job: Job) -> tuple[Any, Any]:
    """The app and its function. Nothing is sent until the app runs."""
    image = modal.Image.debian_slim(python_version=PYTHON).uv_pip_install(requirements=[str(REQUIREMENTS)])
    image = image.env({"HF_HOME": str(MODELS), "TRITON_CACHE_DIR": str(MODELS / "triton"), "PYTHONUNBUFFERED": "1"})
    if job.uses_vllm:  # In an environment of its own, so that it moves none of our pins
        install = f"python -m venv /vllm && /vllm/bin/pip install {VLLM} && ln -s /vllm/bin/vllm /usr/local/bin"
        # FlashInfer would compile its sampler, and the image has no CUDA compiler.
        image = image.run_commands(install).env({"VLLM_USE_FLASHINFER_SAMPLER": "0"})
    for package in PACKAGES:  # As folders, since Modal's way of adding a package leaves out all but Python files.
        image = image.add_local_dir(str(files(package)), f"/root/{package}", ignore=["**/__pycache__"])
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
    """For `container.run`. The last GPU is the vLLM server's, if there is one."""
    return job.command, job.folder, job.seeds, list(VOLUMES.values()), job.server, job.gpus - 1


def submit(job: Job, detach: bool) -> int:
    """Returns the exit status."""
    if (now := state(job.name)) in ACTIVE:
        raise SetupError(f"{job.name} is {now} already. Use --follow {job.name}, or choose another --name.")
    app, function = build(job)
    status = None  # As it stays after Ctrl-C, which Modal swallows
    try:
        with modal.enable_output(), app.run(detach=detach):
            _set_state(job.name, "queued")
            call = function.spawn(*arguments(job))  # Unlike `remote`, this outlives a client that has detached.
            print(f"To stop it: modal app stop {app.app_id}", file=sys.stderr)
            status = 0 if detach else call.get()
    finally:
        if status is None and state(job.name) == "queued":
            _set_state(job.name, "interrupted")
    then = [f"grpo modal --{verb} {job.name}" for verb in (("follow", "fetch") if detach else ("fetch",))]
    print(f"Next: {'; '.join(then)}", file=sys.stderr)
    return 130 if status is None else int(status != 0)


def listing() -> list[str]:
    entries = sorted(runs_volume().listdir("/"), key=lambda entry: entry.mtime)
    rows = [(entry, state(entry.path)) for entry in entries if entry.type == FileEntryType.DIRECTORY]
    return [f"{datetime.fromtimestamp(e.mtime):%Y-%m-%d %H:%M}  {now:<12} {e.path}" for e, now in rows if now]


def follow(name: str, show: Callable[[str], None]) -> str:
    """Passes on the run's output until it ends, and returns its state."""
    shown = 0
    while True:
        now, log = _known_state(name), _read(f"{name}/{container.LOG}")
        show(log[shown:].decode(errors="replace"))
        shown = max(shown, len(log))
        if now not in ACTIVE:
            return now
        time.sleep(POLL)


def fetch(name: str, folder: Path) -> str:
    """All but the checkpoints, which are large and serve only to resume. Returns the run's state."""
    now, mark, volume = _known_state(name), folder / MARK, runs_volume()
    empty = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    if not empty and not (mark.is_file() and mark.read_text() == name):
        raise SetupError(f"{folder} holds something else. Choose another folder with --out.")
    if (folder / "config.json").exists():
        check_folder(folder)
    if link := next((path for path in folder.rglob("*") if path.is_symlink() and path.is_dir()), None):
        raise SetupError(f"{link} is a link, through which files elsewhere would be replaced. Choose another --out.")
    with replacing(mark) as partial:
        partial.write_text(name)
    for entry in volume.listdir(name, recursive=True):
        path = PurePosixPath(entry.path.lstrip("/")).relative_to(name)
        wanted = not any(part == "checkpoints" or part.endswith((".lock", ".busy", ".partial")) for part in path.parts)
        if entry.type == FileEntryType.FILE and wanted:
            with replacing(folder / path) as partial, partial.open("wb") as file:
                file.writelines(volume.read_file(entry.path))
    return now


def state(name: str) -> str | None:
    """None if there is no such run. One whose container vanished never said so, but it has been silent too long."""
    if not (stored := json.loads(_read(f"{name}/{container.STATUS}") or "null")):
        return None
    if stored["version"] > container.VERSION:
        raise SetupError(f"{name} was started by a newer typed-grpo. Upgrade to open it.")
    stale = time.time() - stored["time"] > ACTIVE.get(stored["state"], math.inf)
    return "interrupted" if stale else str(stored["state"])


def _known_state(name: str) -> str:
    if (now := state(name)) is None:
        raise SetupError(f"there is no run {name}. See `grpo modal --list`.")
    return now


def _set_state(name: str, now: str) -> None:
    with runs_volume().batch_upload(force=True) as batch:
        batch.put_file(io.BytesIO(container.status(now)), f"/{name}/{container.STATUS}")


def _read(path: str) -> bytes:
    try:
        return b"".join(runs_volume().read_file(path))
    except (FileNotFoundError, NotFoundError):
        return b""


@cache
def runs_volume() -> Any:
    return modal.Volume.from_name(VOLUMES[RUNS], create_if_missing=True)
