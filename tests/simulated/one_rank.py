"""FSDP2 on the simulated GPU, as the only process of its group. Gathered weights are never freed."""

from unittest.mock import MagicMock

import torch
import torch.distributed as dist
from torch.distributed.fsdp._fully_shard import _fsdp_param
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import _disable_current_modes

from tests.simulated.dispatch import Device


def join_group(patch):
    dispatch, propagate = Device.__torch_dispatch__, ShardingPropagator._propagate_tensor_meta_non_cached

    def after_dtensor(device, op, types, *args, **kwargs):
        return NotImplemented if DTensor in types else dispatch(device, op, types, *args, **kwargs)

    def on_fake_tensors(*args):
        with _disable_current_modes():
            return propagate(*args)

    patch.setattr(Device, "__torch_dispatch__", after_dtensor)
    patch.setattr(ShardingPropagator, "_propagate_tensor_meta_non_cached", on_fake_tensors)
    for name in ("Stream", "Event", "current_stream"):
        patch.setattr(torch.cuda, name, lambda *_, **__: MagicMock())
    patch.setattr(torch.cuda, "is_initialized", lambda: True)
    patch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    for name in ("free_storage", "alloc_storage"):
        patch.setattr(_fsdp_param, name, lambda _: None)
    patch.setattr(dist, "all_gather", lambda gathered, tensor: gathered[0].copy_(tensor))
    patch.setattr("grpo.model.sharded.shards._models", [])
    dist.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
