"""Splitting the optimiser's state, or the whole model, among the processes. See docs/scaling.md.

A tensor is split as FSDP does it: by rows, into a run for each process. The last runs may be short or empty.
"""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from grpo.config import Config
from grpo.errors import SetupError


def splits_optimizer(config: Config) -> bool:
    """A process that was started alone has nobody to share with, and trains as usual."""
    return config.sharding != "none" and dist.is_initialized()


def splits_model(config: Config) -> bool:
    return config.sharding == "full" and dist.is_initialized()


def check_sharding(config: Config, is_loaded: bool) -> None:
    """On any number of processes, so that a dry run on one finds what would stop several."""
    if config.sharding != "none" and config.optim not in ("adamw", "sgd"):
        raise SetupError(f'sharding cannot split the state of {config.optim}. Set optim to "adamw".')
    if config.sharding == "full" and config.load_in_4bit:
        raise SetupError('sharding "full" cannot split 4-bit weights. Use "optimizer", or turn load_in_4bit off.')
    if config.sharding == "full" and is_loaded:
        raise SetupError('sharding "full" loads the model itself. Set model and lora_r in the Config instead.')


def check_sampling(config: Config, tasks: Sequence[str]) -> None:
    """`tasks` are those whose completions our own decoder would write."""
    if config.sharding == "full" and tasks:
        who = f"the task {tasks[0]}" if tasks[0] else "this run"
        raise SetupError(
            f'with sharding "full", {who} would gather the whole model for each token that it samples. '
            'Set use_vllm, give a rollout_func, or set sharding to "optimizer".'
        )


def runs_of(whole: Tensor) -> list[Tensor]:
    """Each process's rows, as views."""
    rows, count = torch.atleast_1d(whole.detach()), dist.get_world_size()
    size = math.ceil(len(rows) / count)
    return [rows[rank * size : (rank + 1) * size] for rank in range(count)]


def local_rows(tensor: Tensor) -> Tensor:
    """This process's, as a plain view, of a tensor that is either whole or split."""
    if isinstance(tensor, DTensor):
        with torch.no_grad():
            return tensor.to_local().detach()
    return runs_of(tensor)[dist.get_rank()]


def as_split(local: Tensor, height: int) -> DTensor:
    """The tensor of `height` rows of which this process has `local`."""
    whole = torch.empty(height, *local.shape[1:], device="meta")
    return DTensor.from_local(local, mesh_on(local.device), [Shard(0)], shape=whole.shape, stride=whole.stride())


def mesh_on(device: torch.device) -> DeviceMesh:
    """Of the one group that Accelerate has made, so that `ddp_timeout` holds here too."""
    assert dist.group.WORLD
    return DeviceMesh.from_group(dist.group.WORLD, device.type)
