"""Checkpoints: a folder that `from_pretrained` loads, with all else that an exact resume needs beside the weights."""

import json
import os
import random
import re
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from grpo.errors import SetupError
from grpo.model.policy import Policy
from grpo.model.processes import Processes
from grpo.model.sharded.optimizer import StateDict, is_split, keep_own_rows, read_rows, write_rows
from grpo.records import Sample, State, plain
from grpo.rewards import Scoring
from grpo.run.files import delete, discard, read_json, replacing, unwritable, write_json
from grpo.run.folder import checkpoints
from grpo.tasks import ActiveTask, Round

VERSION = 2  # With the optimiser's tensors in a folder of their own. Without that, a checkpoint is still version 1.
SAVED_FIELDS = ("global_step", "prompts_drawn", "num_input_tokens_seen", "epoch", "warnings")
PATIENCE_AFTER_SIGNAL = 10  # Seconds
LEFTOVER = re.compile(r"(optimizer|step-\d+)(\.old)?(\.typed-grpo)?\.partial")


def save(
    target: Path,
    state: State,
    policy: Policy,
    optimizer: torch.optim.Optimizer,
    tasks: Sequence[ActiveTask],
    limit: int,
) -> None:
    """Writes the checkpoint `target`, and keeps the newest `limit` of its run. Every process must make the call."""
    processes, rows = policy.processes, target.with_name("optimizer.partial")
    coming = {task.name: task.rounds_from(state.prompts_drawn[task.name]).values() for task in tasks}
    with state.waiting():
        _wait_for_scores([early.scoring for early in chain(*coming.values()) if early.scoring], state, processes)
    ahead = {name: [_stored_round(early, processes) for early in rounds] for name, rounds in coming.items()}
    random_states = processes.gather(random_state())
    processes.on_main(lambda: _clear_leftovers(target.parent))
    kept = _write_rows(optimizer, rows) if is_split(optimizer) else optimizer.state_dict()

    def assemble() -> None:
        earlier = checkpoints(target.parent.parent)
        with replacing(target) as partial:
            policy.save(partial)
            torch.save({"optimizer": kept, "random": random_states, "ahead": ahead}, partial / "training.pt")
            if is_split(optimizer):
                rows.replace(partial / "optimizer")
            if policy.frozen and earlier:
                with suppress(OSError):  # The reference never changes, so checkpoints share one file where they can.
                    os.link(earlier[-1] / "reference.pt", partial / "reference.pt")
            if policy.frozen and not (partial / "reference.pt").exists():
                torch.save(policy.frozen.read_weights(policy.weights()), partial / "reference.pt")
            fields = {key: getattr(state, key) for key in SAVED_FIELDS}
            write_json(partial / "state.json", {"version": VERSION if is_split(optimizer) else 1} | fields)
        for old in checkpoints(target.parent.parent)[:-limit]:
            prune(old, target)

    processes.on_main(assemble)


def _wait_for_scores(scorings: list[Scoring], state: State, processes: Processes) -> None:
    """They may be paid for. But after a signal the launcher may soon kill us, and the weights matter more."""
    if wait(scorings, timeout=1).not_done:
        processes.say("Waiting for the scores of the steps ahead, so that the checkpoint can hold them.")
    is_waiting, has_signal = True, False
    while is_waiting and not has_signal:  # On any process, as a signal may reach only one.
        reports = processes.gather((bool(wait(scorings, timeout=0.2).not_done), bool(state.signals)))
        is_waiting, has_signal = map(any, zip(*reports, strict=True))
    wait(scorings, timeout=PATIENCE_AFTER_SIGNAL)


def _stored_round(early: Round, processes: Processes) -> dict[str, Any]:
    """If any process lacks its scores, the round will be scored again."""
    share, scoring = processes.share(early.groups), early.scoring
    is_scored = all(processes.gather(not share or bool(scoring and scoring.done() and not scoring.exception())))
    groups, logged = scoring.result() if scoring and is_scored else (share, [])
    own = {group.position: list(map(_stored_sample, group.samples)) for group in groups}
    shares, logs = zip(*processes.gather((own, logged)), strict=True)
    samples = {position: found for share in shares for position, found in share.items()}
    return {"step": early.step, "samples": samples, "is_scored": is_scored, "metrics": list(chain(*logs))}


def _stored_sample(sample: Sample) -> dict[str, Any]:
    """A reward may have logged any object, and a checkpoint is read without running any class's code."""
    return vars(sample) | {"columns": json.loads(json.dumps(plain(sample.columns)))}


def _restored_round(stored: dict[str, Any], task: ActiveTask, processes: Processes) -> Round:
    """A run may resume on another number of processes, and so with other shares."""
    groups = [
        replace(task.prompts.at(position), samples=[Sample(**fields) for fields in samples])
        for position, samples in sorted(stored["samples"].items())
    ]
    scoring: Scoring = Future()
    scoring.set_result((list(processes.share(groups)), stored["metrics"] if processes.is_main else []))
    return Round(groups, stored["step"], scoring if stored["is_scored"] else None)


def prune(old: Path, newest: Path) -> None:
    """Whatever else was put in a checkpoint outlives it."""
    if old.is_symlink() or not (old / "state.json").is_file():
        return
    ours = {*os.listdir(newest), "optimizer", "reference.pt", "trainer_state.json"}
    for name in set(os.listdir(old)) - ours:
        os.renames(old / name, old.with_name(f"kept-from-{old.name}") / name)
    discard(old)


def _clear_leftovers(folder: Path) -> None:
    for path in folder.glob("*.partial"):
        if LEFTOVER.fullmatch(path.name):
            delete(path)


def _write_rows(optimizer: torch.optim.Optimizer, folder: Path) -> StateDict:
    try:
        return write_rows(optimizer, folder)
    except OSError as error:  # If it fails for one process, it does for all.
        shutil.rmtree(folder, ignore_errors=True)
        raise unwritable(folder, error) from error


def read_state(checkpoint: Path, max_steps: int) -> State:
    stored = read_json(checkpoint / "state.json", VERSION)
    return State(max_steps, **{key: stored[key] for key in SAVED_FIELDS})


def restore(checkpoint: Path, policy: Policy, optimizer: torch.optim.Optimizer, tasks: Sequence[ActiveTask]) -> None:
    """All but the policy's weights, which `load_policy` reads."""
    reference, rank = policy.frozen, policy.processes.rank
    training = _load(checkpoint / "training.pt", mapped=is_split(optimizer))
    present = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
    if ("momentum" in present[0]) != ("momentum" in training["optimizer"]["param_groups"][0]):
        raise SetupError(f"{checkpoint} has the state of another optimiser. To change that, give it as the model.")
    if read_json(checkpoint / "state.json", VERSION)["version"] > 1:
        with _reading(checkpoint / "optimizer"):
            read_rows(optimizer, checkpoint / "optimizer", training["optimizer"])
    elif is_split(optimizer):
        keep_own_rows(training["optimizer"])
    optimizer.load_state_dict(training["optimizer"])
    for group, settings in zip(optimizer.param_groups, present, strict=True):
        group.update(settings)
    if reference and not (checkpoint / "reference.pt").exists():
        raise SetupError(f"{checkpoint} has no reference.pt. To add a KL penalty to its run, give it as the model.")
    if reference:
        reference.write_weights(_load(checkpoint / "reference.pt", mapped=True))
    for task in tasks:
        stored = training.get("ahead", {}).get(task.name, ())
        rounds = [_restored_round(early, task, policy.processes) for early in stored]
        task.ahead = {early.groups[0].position: early for early in rounds}
    if rank < len(training["random"]):  # A run may resume on more processes than it had.
        _set_random_state(training["random"][rank])


@contextmanager
def same_randomness() -> Iterator[None]:
    """Whatever is drawn inside, the global generators go on as they would have."""
    before = random_state()
    try:
        yield
    finally:
        _set_random_state(before)


def _set_random_state(state: Any) -> None:
    python, (name, keys, *rest), cpu, gpu = state
    random.setstate(python)
    np.random.set_state((name, np.array(keys, dtype=np.uint32), *rest))  # type: ignore[arg-type]
    torch.set_rng_state(cpu)
    if gpu is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(gpu)


def random_state() -> Any:
    """The global generators. Our sampler draws from none of them, but reward and rollout functions may."""
    name, keys, *rest = np.random.get_state()
    gpu = torch.cuda.get_rng_state() if torch.cuda.is_available() else None
    return random.getstate(), (name, [int(key) for key in keys], *rest), torch.get_rng_state(), gpu


def _load(path: Path, mapped: bool) -> Any:
    """If it is `mapped`, only as much is read as is used, and whatever is kept must be copied."""
    with _reading(path):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise SetupError(f"{path} is damaged. Delete {path.parent} to resume from the checkpoint before it.") from error
