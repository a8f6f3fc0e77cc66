"""How a tensor is split: by rows, into a run for each process, as FSDP does it. The last runs may be short or empty."""

import math

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard


def runs_of(whole: Tensor) -> list[Tensor]:
    """Each process's rows, as views."""
    rows, count = torch.atleast_1d(whole.detach()), dist.get_world_size()
    size = math.ceil(len(rows) / count)
    return [rows[rank * size : (rank + 1) * size] for rank in range(count)]


def own_rows(tensor: Tensor) -> Tensor:
    """This process's, as a plain view, of a tensor that is either whole or split."""
    if isinstance(tensor, DTensor):
        with torch.no_grad():
            return tensor.to_local().detach()
    return runs_of(tensor)[dist.get_rank()]


def as_split(own: Tensor, height: int) -> DTensor:
    """The tensor of `height` rows of which this process has `own`."""
    whole = torch.empty(height, *own.shape[1:], device="meta")
    return DTensor.from_local(own, mesh_on(own.device), [Shard(0)], shape=whole.shape, stride=whole.stride())


def mesh_on(device: torch.device) -> DeviceMesh:
    """Of the one group that Accelerate has made, so that `ddp_timeout` holds here too."""
    assert dist.group.WORLD
    return DeviceMesh.from_group(dist.group.WORLD, device.type)
