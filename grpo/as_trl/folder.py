"""output_dir as TRL's scripts expect it: `train()` starts afresh, and checkpoints are called checkpoint-N.

The folder is shared with the script and with earlier runs, so what is in the way is moved aside and never deleted.
"""

import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import HfApi, ModelCard, ModelCardData
from transformers import TrainerCallback

from grpo.as_trl.config import GRPOConfig
from grpo.as_trl.settings import EARLIER, RUN
from grpo.errors import SetupError
from grpo.model.processes import Processes
from grpo.run.callbacks import STATE_FILE
from grpo.run.checkpoint import prune
from grpo.run.folder import RunFolder, checkpoints

RESULTS = STATE_FILE, "all_results.json", "train_results.json", "eval_results.json", "training_args.bin"
WEIGHTS = "model.safetensors*", "model-*-of-*.safetensors", "pytorch_model*.bin*", "adapter_model.*"
BESIDE_WEIGHTS = """adapter_config.json config.json generation_config.json added_tokens.json special_tokens_map.json
    chat_template.jinja tokenizer.json tokenizer.model tokenizer_config.json vocab.json merges.txt""".split()


class Files:
    """Remembers what one trainer has written, which is all that it may replace."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say, self._written = say, dict[Path, int]()  # When each was written

    def move_aside(self, folder: Path, names: Iterable[str]) -> None:
        paths = [path for name in sorted(set(names)) if os.path.lexists(path := folder / name)]
        if foreign := [path for path in paths if not self._wrote(path)]:
            aside = _unused(folder, EARLIER)
            aside.mkdir()
            for path in foreign:
                path.replace(aside / path.name)
            self._say(f"Note: {aside} now has the earlier {', '.join(path.name for path in foreign)}.")

    def write(self, folder: Path, names: list[str], writer: Callable[[], Any]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.move_aside(folder, names)
        writer()
        paths = [folder.resolve() / name for name in names]
        self._written |= {path: path.lstat().st_mtime_ns for path in paths if path.exists()}

    def save_model(self, folder: Path, save: Callable[[Path], None], holds_base: bool) -> None:
        """All of an earlier model makes way, or `from_pretrained` would mix the two, unless ours is its adapter."""
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder, prefix=f"{RUN}.") as scratch:
            save(Path(scratch))
            weights = [path for pattern in WEIGHTS for path in folder.glob(pattern)]
            holds_other = weights and not holds_base and not any(map(self._wrote, weights))
            earlier = [*(path.name for path in weights), *BESIDE_WEIGHTS] if holds_other else []
            names = os.listdir(scratch)
            self.move_aside(folder, [*names, *earlier, "adapter_config.json"])
            self.write(folder, names, lambda: [Path(scratch, name).replace(folder / name) for name in names])

    def _wrote(self, path: Path) -> bool:
        return self._written.get(path.parent.resolve() / path.name) == path.lstat().st_mtime_ns


class Checkpoints(TrainerCallback):
    """Names the best checkpoint, and keeps it and the latest ones, as transformers' trainer does."""

    def __init__(self, processes: Processes) -> None:
        self._processes = processes

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.best_model_checkpoint = self._processes.on_main(lambda: _best(Path(args.output_dir), state))

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        output_dir = Path(args.output_dir)

        def rotate() -> str | None:
            _link_checkpoints(output_dir)
            state.best_model_checkpoint = _best(output_dir, state)
            *older, latest = checkpoints(output_dir / RUN)
            state.save_to_json(str(latest / STATE_FILE))
            if 0 < (args.save_total_limit or 0) <= len(older):
                _discard_all_but_best(output_dir, older, state, most=len(older) + 1 - args.save_total_limit)
            return state.best_model_checkpoint

        state.best_model_checkpoint = self._processes.on_main(rotate)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        output_dir = Path(args.output_dir)
        if args.save_total_limit == 1 and state.best_model_checkpoint:
            self._processes.on_main(lambda: _discard_all_but_best(output_dir, checkpoints(output_dir / RUN), state))


def _best(output_dir: Path, state: Any) -> str | None:
    """If the best step was not saved, the checkpoint that was the best before stays so."""
    saved = {_step(checkpoint): checkpoint for checkpoint in checkpoints(output_dir / RUN)}
    for step in (state.best_global_step, _step(state.best_model_checkpoint)):
        if step in saved:
            link = output_dir / f"checkpoint-{step}"
            return str(link if _is_our_link(link) else saved[step])
    return None


def _discard_all_but_best(output_dir: Path, candidates: list[Path], state: Any, most: int | None = None) -> None:
    for checkpoint in [path for path in candidates if _step(path) != _step(state.best_model_checkpoint)][:most]:
        prune(checkpoint, checkpoints(output_dir / RUN)[-1])
    _link_checkpoints(output_dir)


def _step(checkpoint: str | Path | None) -> int | None:
    return int(str(checkpoint).rpartition("-")[2]) if checkpoint else None


def _is_our_link(path: Path) -> bool:
    return path.is_symlink() and path.readlink() == Path(RUN, "checkpoints", f"step-{_step(path):06d}")


def _named_as_checkpoints(output_dir: Path) -> list[Path]:
    return [path for path in output_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]


def _link_checkpoints(output_dir: Path) -> None:
    for link in filter(_is_our_link, _named_as_checkpoints(output_dir)):
        link.unlink()
    for checkpoint in checkpoints(output_dir / RUN):
        with suppress(OSError):  # Not every file system has links.
            link = output_dir / f"checkpoint-{_step(checkpoint)}"
            link.symlink_to(checkpoint.relative_to(output_dir), target_is_directory=True)


def prepare(output_dir: Path, resume: str | Path | bool | None, files: Files) -> str | None:
    """Leaves the run's folder empty, or ending at the checkpoint. Returns a note if another run had to make way."""
    run, latest = output_dir / RUN, checkpoints(output_dir / RUN)[-1:]
    RunFolder(run).check_writable()
    _check_is_ours(run)
    leftovers = _leftovers_of_trl(output_dir)
    if resume is True and not latest:
        raise SetupError(f"resume_from_checkpoint: there is no checkpoint of typed-grpo in {output_dir}")
    source = Path(resume).resolve() if resume and resume is not True else None
    if resume is True or (latest and source == latest[0].resolve()):
        files.move_aside(output_dir, leftovers)
        return None
    output_dir.mkdir(parents=True, exist_ok=True)
    note = None
    with TemporaryDirectory(dir=output_dir, prefix=f"{RUN}.") as scratch:
        if source:
            _start_from(source, Path(scratch, RUN))
        if RunFolder(run).has_begun or (source and run.exists()):
            note = f"The earlier run in {run} is now in {run.replace(_unused(output_dir, RUN))}."
        if source:
            Path(scratch, RUN).replace(run)
    files.move_aside(output_dir, [*leftovers, *RESULTS])
    _link_checkpoints(output_dir)
    return note


def _check_is_ours(run: Path) -> None:
    with suppress(SetupError):
        if RunFolder(run).is_run:
            return
    if {path.name for path in run.glob("*")} - {".lock", "vllm.log"}:  # These may come before config.json.
        raise SetupError(f"{run} is not a run of typed-grpo, which needs that name. Move it, or change output_dir.")


def _leftovers_of_trl(output_dir: Path) -> list[str]:
    """Left where they are, they would be taken for this run's."""
    others = [path for path in _named_as_checkpoints(output_dir) if not _is_our_link(path)]
    for path in others:
        if path.is_symlink() or not (path / STATE_FILE).is_file():
            raise SetupError(f"{path} would be taken for a checkpoint of this run. Move it, or change output_dir.")
    return [path.name for path in others] + ["completions"] * any(output_dir.glob("completions/completions_*.parquet"))


def _unused(folder: Path, stem: str) -> Path:
    return next(path for number in count(1) if not os.path.lexists(path := folder / f"{stem}-{number}"))


def _start_from(checkpoint: Path, run: Path) -> None:
    source = checkpoint.parent.parent
    if not (checkpoint / "training.pt").is_file() or checkpoint not in checkpoints(source):
        advice = "To go on from the weights of one of TRL's, give it as the model."
        raise SetupError(f"resume_from_checkpoint: {checkpoint} is not a checkpoint of typed-grpo. {advice}")
    state = json.loads((checkpoint / STATE_FILE).read_bytes()) if (checkpoint / STATE_FILE).is_file() else {}
    for path in checkpoints(source):
        if _step(path) in (_step(checkpoint), _step(state.get("best_model_checkpoint"))):
            shutil.copytree(path, run / "checkpoints" / path.name)
    for record in (*source.glob("*.jsonl"), *source.glob("config.json")):
        shutil.copy(record, run)


# Never pushed to the Hub, as they hold prompts, replies, the optimiser and other runs' files
PRIVATE = [f"{RUN}/*", f"{RUN}-*", f"{RUN}.*", f"{EARLIER}-*", "checkpoint-*", "completions/*", "_*"]


class Hub:
    def __init__(self, args: GRPOConfig, token: str | None = None) -> None:
        """Makes the repository, so that a wrong token or name fails before training and not after."""
        self._args, self._api = args, HfApi(os.environ.get("HF_ENDPOINT"), token or args.hub_token)
        name = args.hub_model_id or Path(args.output_dir).absolute().name
        self.repository: str = self._api.create_repo(name, private=args.hub_private_repo, exist_ok=True).repo_id

    def push(self, folder: Path, message: str, revision: str | None = None) -> Any:
        where = {"repo_id": self.repository, "revision": revision or self._args.hub_revision}
        return self._api.upload_folder(folder_path=folder, commit_message=message, ignore_patterns=PRIVATE, **where)


class Pusher(TrainerCallback):
    """Pushes the model at each checkpoint."""

    def __init__(self, push: Callable[[str], Any]) -> None:
        self._push = push

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        try:
            self._push(f"Training in progress, step {state.global_step}")
        except Exception as error:  # Whatever the network does, it should cost no training.
            print(f"Warning: step {state.global_step} was not pushed: {error}", file=sys.stderr)


def write_card(folder: Path, base: str, name: str, dataset: Any, tags: Any) -> None:
    tags = ["typed-grpo", "grpo", *([tags] if isinstance(tags, str) else tags or ())]
    is_public = bool(base) and not os.path.isdir(base)
    base_model = base if is_public else None
    data = ModelCardData(base_model=base_model, datasets=dataset, tags=tags, library_name="transformers")
    text = f"This is {f'`{base}`' if is_public else 'a model'} after training by GRPO, with typed-grpo."
    ModelCard(f"---\n{data.to_yaml()}\n---\n\n# {name}\n\n{text}\n").save(folder / "README.md")
