"""output_dir as TRL's scripts expect it: `train()` starts afresh, and checkpoints are called checkpoint-N."""

import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from grpo.as_trl.settings import RUN
from grpo.errors import SetupError
from grpo.run.checkpoint import checkpoints
from grpo.run.files import PARTIAL
from grpo.run.folder import check_writable, has_begun


class CheckpointLinks(TrainerCallback):
    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            link_checkpoints(Path(args.output_dir))


def link_checkpoints(output_dir: Path) -> None:
    for link in filter(Path.is_symlink, output_dir.glob("checkpoint-*")):
        link.unlink()
    for checkpoint in checkpoints(output_dir / RUN):
        with suppress(OSError):  # Not every file system has links, and one of TRL's may have the name.
            link = output_dir / f"checkpoint-{int(checkpoint.name.removeprefix('step-'))}"
            link.symlink_to(checkpoint.relative_to(output_dir), target_is_directory=True)


def prepare(output_dir: Path, resume: str | Path | bool | None) -> str | None:
    """Leaves the run's folder empty, or ending at the checkpoint. Returns a note if another run had to make way."""
    run, latest = output_dir / RUN, checkpoints(output_dir / RUN)[-1:]
    check_writable(run)
    if resume is True and not latest:
        raise SetupError(f"resume_from_checkpoint: there is no checkpoint in {output_dir}")
    source = Path(resume).resolve() if resume and resume is not True else None
    if resume is True or (latest and source == latest[0].resolve()):
        return None
    fresh = output_dir / f"{RUN}{PARTIAL}"
    shutil.rmtree(fresh, ignore_errors=True)
    if source:
        _start_from(source, fresh)
    note = None
    if has_begun(run):
        aside = next(path for number in count(1) if not (path := output_dir / f"{RUN}-{number}").exists())
        note = f"The earlier run in {run} is now in {run.replace(aside)}."
    if source:
        shutil.rmtree(run, ignore_errors=True)  # It holds no results.
        fresh.replace(run)
    link_checkpoints(output_dir)
    return note


def _start_from(checkpoint: Path, run: Path) -> None:
    if not (checkpoint / "training.pt").is_file() or checkpoint not in checkpoints(checkpoint.parent.parent):
        advice = "To go on from the weights of one of TRL's, give it as the model."
        raise SetupError(f"resume_from_checkpoint: {checkpoint} is not a checkpoint of typed-grpo. {advice}")
    shutil.copytree(checkpoint, run / "checkpoints" / checkpoint.name)
    for log in checkpoint.parent.parent.glob("*.jsonl"):
        shutil.copy(log, run)
