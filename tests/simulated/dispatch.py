"""Tensors on "cuda:0" whose memory is the host's. Each operation on them is checked, counted and run on the CPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.simulated.counts import count, this_thread

aten, Key, CPU, GPU = torch.ops.aten, torch._C.DispatchKey, torch.device("cpu"), torch.device("cuda", 0)
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}  # Their indices may be on the host.
WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_consecutive", "bincount"}
FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "_local_scalar_dense"}
seeds = {}  # By type, an empty tensor on the device, from which all others are made
random = torch.Generator()


def tensors_in(tree):
    """As torch's pytree would find them, which takes several times as long as the operation itself."""
    if isinstance(tree, torch.Tensor):
        return [tree]
    parts = tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list | tuple) else ()
    return [tensor for part in parts for tensor in tensors_in(part)]


def _map_tensors(function, tree):
    if isinstance(tree, dict):
        return {key: _map_tensors(function, part) for key, part in tree.items()}
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(_map_tensors(function, part) for part in tree)
    return function(tree) if isinstance(tree, torch.Tensor) else tree


def device_storage(host):
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), GPU, host.nbytes())
    storage.host, storage.pool = host, getattr(getattr(this_thread, "graph", None), "pool", None)
    return storage


def _on_host(tensor):
    if not tensor.is_cuda:
        return tensor
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device=CPU).set_(tensor.untyped_storage().host, *place)


def _on_device(tensor, storages):
    host = tensor.untyped_storage()
    if host._cdata not in storages:
        storages[host._cdata] = device_storage(host)
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return _point(aten.alias(seeds[tensor.dtype]), storages[host._cdata], *place)


def _point(tensor, storage, offset, shape, stride):
    aten.set_.source_Storage_storage_offset._op_dk(Key.Meta, tensor, storage, 0, (0,), (1,))
    return aten.as_strided_(tensor, shape, stride, offset)


def run(op, args, kwargs):
    if op is aten.bmm.dtype:  # Only CUDA has this kernel.
        return args[0].to(args[2]) @ args[1].to(args[2])
    return op(*args, **kwargs)


class Device(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), op.overloadpacket.__name__
        given, target = tensors_in((args, kwargs)), kwargs.get("device")
        if op.has_kernel_for_dispatch_key(Key.CompositeImplicitAutograd):  # These come whole in inference mode.
            with self:
                return op._op_dk(Key.CompositeImplicitAutograd, *args, **kwargs)
        on_device = [tensor for tensor in given if tensor.is_cuda]
        stays = target.type in ("cuda", "privateuseone") if target else bool(on_device)
        if not (on_device or stays):
            return op(*args, **kwargs)
        if name == "set_":
            return _point(*args)
        self._check(op, name, args, kwargs, given, stays)
        if target and stays:
            kwargs["device"] = CPU
        host_args, host_kwargs = _map_tensors(_on_host, (args, kwargs))
        pairs = list(zip(given, tensors_in((host_args, host_kwargs)), strict=True))
        graph, launches = getattr(this_thread, "graph", None), not op.is_view and name not in FREE
        launches = launches and torch.Tag.inplace_view not in op.tags
        if graph and launches:
            graph.note_inputs(op, host_args, host_kwargs, on_device)
        result = run(op, host_args, host_kwargs)
        storages = {tensor.untyped_storage().host._cdata: tensor.untyped_storage() for tensor in on_device}

        def returned(tensor):
            for original, host in pairs:
                if host is tensor and not op.is_view:
                    if original.is_cuda and (host.shape, host.stride()) != (original.shape, original.stride()):
                        moved = _on_device(host, storages if name != "resize_" and "out" not in kwargs else {})
                        _point(original, moved.untyped_storage(), host.storage_offset(), host.shape, host.stride())
                    return original
            return _on_device(tensor, storages) if stays else tensor

        output = _map_tensors(returned, result)
        if launches and graph:  # A scalar on the host is fixed as it is now.
            fixed = {id(host): host.clone() for original, host in pairs if not original.is_cuda}
            call = _map_tensors(lambda host: fixed.get(id(host), host), (host_args, host_kwargs))
            fresh = [not any(made is host for _, host in pairs) for made in tensors_in(result)]
            graph.calls.append((op, *call, list(zip(tensors_in(result), fresh, strict=True))))
        elif launches:
            count("launch")
        return output

    @staticmethod
    def _check(op, name, args, kwargs, given, stays):
        strangers = [tensor for tensor in given if not tensor.is_cuda and tensor.dim()]
        is_mixed = strangers or (name.endswith("_") and given and not given[0].is_cuda)
        if name in ("_to_copy", "copy_"):
            ends = (args[0].is_cuda, stays) if name == "_to_copy" else (args[0].is_cuda, args[1].is_cuda)
            is_async = kwargs.get("non_blocking") or (name == "copy_" and args[2:] and args[2])
            if ends[0] != ends[1] and args[0].numel() and (not is_async or getattr(this_thread, "graph", None)):
                count("sync")
        elif name in INDEXING and args[0].is_cuda:
            if name != "index" and not args[2].is_cuda and args[2].dim():
                raise RuntimeError(f"{op}: Expected all tensors to be on the same device")
            for index in tensors_in(args[1]):
                if not index.is_cuda or index.dtype == torch.bool:
                    count("sync")
        elif is_mixed and not name.endswith("_like") and not name.startswith(("new_", "is_same", "_has_")):
            raise RuntimeError(f"{op}: Expected all tensors to be on the same device, but found cuda:0 and cpu")
        if name in WAITING or (op is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None):
            count("sync")
        if kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        if torch.Tag.nondeterministic_seeded in op.tags and any(a.name == "generator" for a in op._schema.arguments):
            kwargs["generator"] = random
