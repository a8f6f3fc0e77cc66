"""A simulated NVIDIA GPU, for a CPU build of PyTorch on Linux. `install` cannot be undone, so it needs its own process.

Tensors on "cuda:0" are ordinary tensors whose memory is the host's, so `is_cuda`, autograd and CUDA's own autocast
rules apply. As on a GPU, mixing devices raises, and so do `.numpy()` and a host generator. A CUDA graph executes
nothing as it is recorded, refuses to wait for the device or to copy from the host, and replays on the same addresses.
A replay raises if memory that it uses has been freed, and fills with NaN the results of graphs that were recorded after
it in the same pool.

A "launch" is an operation that is neither a view nor an allocation; a real one may take several kernels. Not simulated:
time, memory limits, streams, NCCL and compiled kernels. `kernels.py` has stand-ins for some of those.
"""

import ctypes
import threading
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.simulated.counts import count, this_thread
from tests.simulated.dispatch import GPU, Device, device_storage, random, seeds
from tests.simulated.graphs import Graph, recording

BUILT_FOR = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]  # As the wheels for CUDA 13 are


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """One fused operation, where PyTorch would fall back to many."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -torch.inf)
    inputs = (part if part.stride(-1) == 1 else part.contiguous() for part in (query, key, value))
    fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return fused(*inputs, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]


def _let_autograd_accept_cuda():
    """The one part that relies on PyTorch's C++ layout, as of 2.13."""
    c10, core = (ctypes.CDLL(str(Path(torch.__file__).parent / f"lib/lib{name}.so")) for name in ("c10", "torch_cpu"))
    # CUDA (device type 1) borrows the device guard that Python backends (type 20) get.
    torch.utils.backend_registration._setup_privateuseone_for_python_backend()
    guards = (ctypes.c_void_p * 21).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[1] = guards[20]
    # Of the virtual methods of CUDA's hooks, isBuilt (2) and hasPrimaryContext (4) now say yes.
    core._ZN2at6detail12getCUDAHooksEv.restype = ctypes.POINTER(ctypes.c_void_p)
    hooks, yes = core._ZN2at6detail12getCUDAHooksEv(), ctypes.CFUNCTYPE(ctypes.c_bool)(lambda: True)
    methods = (ctypes.c_void_p * 80).from_buffer_copy(ctypes.string_at(hooks[0], 640))
    methods[2] = methods[4] = ctypes.cast(yes, ctypes.c_void_p)
    hooks[0] = ctypes.addressof(methods)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((methods, yes)))


def install(capability=(9, 0), memory=80 * 2**30):
    _let_autograd_accept_cuda()
    card = SimpleNamespace(name="Simulated GPU", major=capability[0], minor=capability[1], total_memory=memory)
    answers = dict.fromkeys(["_lazy_init", "set_device", "empty_cache", "reset_peak_memory_stats"])
    answers |= dict.fromkeys(["current_device", "memory_allocated", "memory_reserved", "max_memory_allocated"], 0)
    answers |= {"is_available": True, "is_bf16_supported": True, "device_count": 1, "mem_get_info": (memory, memory)}
    answers |= {"get_device_name": card.name, "get_device_capability": capability, "get_device_properties": card}
    answers |= {"get_arch_list": BUILT_FOR}
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    cuda, torch._C._cuda_getCurrentRawStream = torch.cuda, lambda _: 0  # bitsandbytes asks for it at import.
    cuda.CUDAGraph, cuda.graph, cuda.graph_pool_handle = Graph, recording, lambda: SimpleNamespace(graphs=[])
    cuda.Stream = cuda.stream = cuda.device = nullcontext
    cuda.synchronize = lambda *_: count("sync")
    cuda.is_current_stream_capturing = lambda: bool(getattr(this_thread, "graph", None))
    cuda.manual_seed = cuda.manual_seed_all = lambda seed: random.manual_seed(seed)
    cuda.get_rng_state, cuda.set_rng_state = lambda *_: random.get_state(), lambda state, *_: random.set_state(state)
    _put_tensors_on_the_device()


def _put_tensors_on_the_device():
    class Seed(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    for dtype in (
        getattr(torch, name) for name in "bool uint8 int8 int16 int32 int64 half bfloat16 float double".split()
    ):
        seeds[dtype] = torch.empty(0, dtype=dtype)
        torch._C.TensorBase.data.__set__(seeds[dtype], Seed._make_wrapper_subclass(Seed, (0,), dtype=dtype, device=GPU))
    clone, cpu, start = torch.UntypedStorage.clone, torch.UntypedStorage.cpu, threading.Thread._bootstrap_inner
    torch.UntypedStorage.clone = lambda it: device_storage(it.host.clone()) if it.is_cuda else clone(it)
    torch.UntypedStorage.cpu = lambda it: it.host.clone() if it.is_cuda else cpu(it)
    show = torch.Tensor.__repr__  # Printing switches the simulation off.
    torch.Tensor.__repr__ = lambda it, **more: f"cuda {show(it.detach().cpu())}" if it.is_cuda else show(it, **more)
    install.library = torch.library.Library("aten", "IMPL")
    install.library.impl("scaled_dot_product_attention", _attention, "AutogradCUDA")

    def enter():  # These settings are kept for each thread.
        torch._C._set_only_lift_cpu_tensors(True)
        torch.autograd.set_multithreading_enabled(False)
        torch._C._push_on_torch_dispatch_stack(Device())

    threading.Thread._bootstrap_inner = lambda thread: (enter(), start(thread))
    enter()
