"""An optimiser that is given only this process's rows of each weight, and so keeps state only for those."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from grpo.model.sharded.rows import own_rows, runs_of
from grpo.model.sharded.turns import contact

Groups = list[dict[str, Any]]
HEIGHTS = "heights"  # In each of its `param_groups`, how many rows each whole weight has


def split_optimizer(build: Callable[[Groups], Optimizer], groups: Groups) -> Optimizer:
    """`build(groups)`, to the same effect. The gradients must have been summed by the time of its `step`."""
    weights: list[Tensor] = [weight for group in groups for weight in group["params"]]
    whole = [weight for weight in weights if not isinstance(weight, DTensor)]  # FSDP passes the others round itself.
    for weight in whole:
        weight.data = weight.data.contiguous()  # Or its rows could not be sent.
    optimizer = build(list(map(_with_own_rows, groups)))
    parts = [part for group in optimizer.param_groups for part in group["params"]]

    def lend_gradients(*_: Any) -> None:
        for part, weight in zip(parts, weights, strict=True):
            part.grad = None if weight.grad is None else own_rows(weight.grad)

    def swap_rows(*_: Any) -> None:
        optimizer.zero_grad()  # Its views would keep the gradients' memory from being released.
        with contact():
            runs = [(run, rank) for weight in whole for rank, run in enumerate(runs_of(weight)) if len(run)]
            for request in [dist.broadcast(run, rank, async_op=True) for run, rank in runs]:
                request.wait()

    optimizer.register_step_pre_hook(lend_gradients)
    optimizer.register_step_post_hook(swap_rows)
    return optimizer


def is_split(optimizer: Optimizer) -> bool:
    return HEIGHTS in optimizer.param_groups[0]


def _with_own_rows(group: dict[str, Any]) -> dict[str, Any]:
    heights = [(weight.shape or torch.Size([1]))[0] for weight in group["params"]]
    return group | {"params": list(map(own_rows, group["params"])), HEIGHTS: heights}
