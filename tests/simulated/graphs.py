"""CUDA graphs: the operations that were recorded run again, on the same addresses."""

import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.simulated.counts import count, this_thread
from tests.simulated.dispatch import run, tensors_in


class Graph:
    def __init__(self):
        self.calls, self.outside, self.overwritten, self.pool = [], {}, [], None

    def note_inputs(self, op, args, kwargs, on_device):
        for storage in (tensor.untyped_storage() for tensor in on_device):
            if storage.pool is not self.pool and storage.nbytes():
                self.outside[storage._cdata] = weakref.ref(storage), op
        for number, formal in enumerate(op._schema.arguments):
            if formal.alias_info and formal.alias_info.is_write:
                value = args[number] if number < len(args) else kwargs.get(formal.name)
                self.overwritten += [(tensor, tensor.clone()) for tensor in tensors_in(value)]

    def spoil(self):
        for made, is_fresh in (pair for *_, results in self.calls for pair in results):
            if is_fresh and made.is_floating_point():
                made.fill_(torch.nan)

    def replay(self):
        count("replay")
        count("replayed", len(self.calls))
        for storage, op in self.outside.values():
            if storage() is None:
                raise AssertionError(f"a CUDA graph's {op} uses memory that has been freed")
        with _disable_current_modes(), torch.inference_mode():
            for later in self.pool.graphs[self.number + 1 :]:
                if graph := later():
                    graph.spoil()
            for op, args, kwargs, results in self.calls:
                for (old, is_fresh), new in zip(results, tensors_in(run(op, args, kwargs)), strict=True):
                    if is_fresh:
                        old.copy_(new)


@contextmanager
def recording(graph, pool=None, stream=None, capture_error_mode="global"):
    count("sync")
    count("capture")
    graph.pool = pool or SimpleNamespace(graphs=[])
    graph.number, this_thread.graph = len(graph.pool.graphs), graph
    graph.pool.graphs.append(weakref.ref(graph))
    try:
        yield
    finally:
        this_thread.graph = None
        with _disable_current_modes(), torch.inference_mode():
            while graph.overwritten:
                torch.Tensor.copy_(*graph.overwritten.pop())
            graph.spoil()
