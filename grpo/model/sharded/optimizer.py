"""An optimiser that is given only this process's rows of each weight, and so keeps state only for those.

That state goes to disk through `torch.distributed.checkpoint`, so any number of processes can read it back.
"""

import pickle
import warnings
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from grpo.model.sharded import as_split, local_rows, runs_of
from grpo.model.sharded.shards import communicating

Groups = list[dict[str, Any]]
StateDict = dict[str, Any]  # An optimiser's
HEIGHTS = "heights"  # In each of its `param_groups`, how many rows each whole weight has
# All that a checkpoint's index of tensors is made of. With `BytesStorageMetadata`, torch would unpickle an entry.
_INDEX = {
    "torch": {"Size", "float32", "float64", "float16", "bfloat16"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


def split_optimizer(build: Callable[[Groups], Optimizer], groups: Groups) -> Optimizer:
    """`build(groups)`, to the same effect. The gradients must have been summed by the time of its `step`."""
    weights: list[Tensor] = [weight for group in groups for weight in group["params"]]
    whole = [weight for weight in weights if not isinstance(weight, DTensor)]  # FSDP passes the others round itself.
    for weight in whole:
        weight.data = weight.data.contiguous()  # Or its rows could not be sent.
    optimizer = build(list(map(_with_local_rows, groups)))
    parts = [part for group in optimizer.param_groups for part in group["params"]]

    def lend_gradients(*_: Any) -> None:
        for part, weight in zip(parts, weights, strict=True):
            part.grad = None if weight.grad is None else local_rows(weight.grad)

    def swap_rows(*_: Any) -> None:
        optimizer.zero_grad()  # Its views would keep the gradients' memory from being released.
        with communicating():
            runs = [(run, rank) for weight in whole for rank, run in enumerate(runs_of(weight)) if len(run)]
            for request in [dist.broadcast(run, rank, async_op=True) for run, rank in runs]:
                request.wait()

    optimizer.register_step_pre_hook(lend_gradients)
    optimizer.register_step_post_hook(swap_rows)
    return optimizer


def is_split(optimizer: Optimizer) -> bool:
    return HEIGHTS in optimizer.param_groups[0]


def _with_local_rows(group: dict[str, Any]) -> dict[str, Any]:
    heights = [(weight.shape or torch.Size([1]))[0] for weight in group["params"]]
    return group | {"params": list(map(local_rows, group["params"])), HEIGHTS: heights}


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib":  # Where it was saved
            return PurePath
        if name not in _INDEX.get(module, ()):
            raise pickle.UnpicklingError(f"{module}.{name} has no place in a checkpoint's index")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    """torch's own runs whatever code the index names."""

    def read_metadata(self, *_: Any, **__: Any) -> Any:
        with Path(self.path, ".metadata").open("rb") as file:
            return _IndexUnpickler(file).load()


def write_rows(optimizer: Optimizer, folder: Path) -> StateDict:
    """Each process writes its rows. Returns the rest of the state, which is small and the same on all."""
    saved, heights = optimizer.state_dict(), _heights(optimizer)
    rows, rest = dict[str, Tensor](), {}
    for number, state in saved["state"].items():
        rows |= {f"{number}.{key}": as_split(value, heights[number]) for key, value in state.items() if value.dim()}
        rest[number] = {key: value for key, value in state.items() if not value.dim()}
    try:
        with communicating():
            dcp.save(rows, checkpoint_id=folder)
    except dcp.CheckpointException as error:
        raise OSError(_first_cause(error)) from error
    groups = [{key: value for key, value in group.items() if key != HEIGHTS} for group in saved["param_groups"]]
    return {"state": rest, "param_groups": groups}


def read_rows(optimizer: Optimizer, folder: Path, rest: StateDict) -> None:
    """Puts back into `rest` as much of each tensor as this optimiser holds, which may be all of it."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    heights, wanted = _heights(optimizer) if is_split(optimizer) else None, dict[str, Tensor]()
    try:
        for name in _Reader(folder).read_metadata().state_dict_metadata:
            number, key = name.split(".")
            rows = rest["state"][int(number)][key] = torch.empty_like(weights[int(number)])
            wanted[name] = as_split(rows, heights[int(number)]) if heights else torch.atleast_1d(rows)
        with warnings.catch_warnings(action="ignore"):  # That it is on its own, as it was told to be
            dcp.load(wanted, storage_reader=_Reader(folder), no_dist=True)
    except dcp.CheckpointException as error:
        raise OSError(_first_cause(error)) from error


def keep_own_rows(whole: StateDict) -> None:
    """Of the state of an optimiser that was not split. They are copies, so the file can be let go."""
    for state in whole["state"].values():
        state |= {key: (value if key == "step" else local_rows(value)).clone() for key, value in state.items()}


def _heights(optimizer: Optimizer) -> list[int]:
    return [height for group in optimizer.param_groups for height in group[HEIGHTS]]


def _first_cause(error: dcp.CheckpointException) -> str:
    """That error is no `Exception`, and its message is every process's traceback."""
    cause, _ = error.failures[min(error.failures)]
    return str(cause)
