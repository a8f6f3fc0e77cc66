"""CUDA graphs as a CPU can imitate them: the operations that were recorded run again on the very same tensors."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from grpo_kernels.gpu import graphs


class Graph(TorchDispatchMode):
    replays = 0

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation != torch.ops.aten._local_scalar_dense.default, "a recording cannot wait for a value"
        for own, formal in zip(args, operation._schema.arguments, strict=False):
            if formal.alias_info and formal.alias_info.is_write:
                self.overwritten.append((own, own.clone()))
        result = operation(*args, **kwargs or {})
        if not operation.is_view:
            self.calls.append((operation, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        Graph.replays += 1
        with torch.autocast("cpu", enabled=False):
            for operation, args, kwargs, recorded in self.calls:
                for old, new in zip(tree_leaves(recorded), tree_leaves(operation(*args, **kwargs)), strict=True):
                    if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                        old.data.copy_(new)


@contextmanager
def recording(graph, *_):
    with graph, mock.patch("torch.cuda.is_current_stream_capturing", lambda: True):
        yield
    for tensor, value in reversed(graph.overwritten):  # A real recording executes nothing.
        tensor.data.copy_(value)


def install(patch):
    patch.setattr(graphs, "RECORDED_ON", "cpu")
    patch.setattr(Graph, "replays", 0)
    stand_ins = {"CUDAGraph": Graph, "graph": recording, "Stream": lambda: None, "graph_pool_handle": lambda: None}
    for name, stand_in in stand_ins.items():
        patch.setattr(torch.cuda, name, stand_in)
