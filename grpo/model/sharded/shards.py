"""A model under FSDP2. Each layer's weights are gathered as a pass reaches it, and dropped again behind it.

So every pass needs all the processes, though their work is uneven. They therefore take *turns*. Before a pass, and
before it waits for the others, a process says which job it wants, and the most urgent request is granted. Those that
wanted another *stand in*: they make the same pass on two dummy tokens, and ask again. No caller has to count passes.
"""

import ctypes
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import partial, update_wrapper
from typing import Any, NamedTuple
from weakref import ref

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers.modeling_layers import GradientCheckpointingLayer

from grpo.errors import SetupError, TrainingError
from grpo.model import adapters
from grpo.model.sharded import local_rows, mesh_on
from grpo_kernels.attention import implementation

M_MMAP_THRESHOLD, LARGE_BLOCK = -3, 2**17  # glibc's name for the setting, and bytes

# Like the process group, this belongs to the whole process. It keeps no model alive.
_models: list[ref["Shards"]] = []


class Job(IntEnum):
    """From the least urgent to the most."""

    WAIT = 0
    COLLECT = 1  # Whole weights, for the main process
    READ = 2  # A forward pass
    LEARN = 3  # A forward and a backward pass


class Request(NamedTuple):
    job: int = Job.WAIT
    model: int = 0  # Its place in `_models`
    copy: int = 0  # 0 is the weights that are trained. The others are frozen copies.


def wait_for_all() -> None:
    """Stands in until every process waits. If no model was ever sharded, it returns at once."""
    if _models:
        _take_turn(Request())


def _take_turn(request: Request) -> None:
    """Returns when all the processes are about to do this job."""
    for model in filter(None, (weak() for weak in _models)):
        model.finish_backward()
    while (granted := _most_urgent(request)) != request:
        if not (wanted := _models[granted.model]()):
            raise TrainingError("another process is using a sharded model that this one has dropped")
        wanted.stand_in(granted)


def _most_urgent(request: Request) -> Request:
    sent = torch.tensor(request, device="cuda" if torch.cuda.is_available() else "cpu")
    requests = [torch.empty_like(sent) for _ in range(dist.get_world_size())]
    with communicating():
        dist.all_gather(requests, sent)
        return Request(*max(torch.stack(requests).tolist()))


@contextmanager
def communicating() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        advice = "Run the same command again to resume from the last checkpoint."
        raise TrainingError(f"another process died or stopped answering. {advice}") from error


class Shards:
    """Splits the model in place. From then on, each call of it or of its body takes a turn."""

    def __init__(self, model: Any, device: torch.device, bf16: bool) -> None:
        self._model, self._device, self._bf16 = adapters.unwrap(model), device, bf16
        self._root, self._attention = _split(model, device, bf16), self._model.config._attn_implementation
        # A gathered weight takes its shard's place in the model, so the model cannot be asked for these later.
        self.trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._copies: list[dict[str, Tensor]] = [{}]  # Local rows of the frozen copies, which count from 1
        self._copy_in_use, self._is_in_turn = 0, False
        self._pending: Tensor | None = None  # The output of a pass whose backward half is still to come
        for module in (self._model, self._model.base_model):
            module.forward = update_wrapper(partial(self._forward, module.forward), module.forward)
        wait_for_all()
        self._number = len(_models)
        _models.append(ref(self))

    def freeze(self) -> int:
        """Keeps the trained weights as they are now, and returns that copy's number."""
        self._copies.append({name: local_rows(weight).clone() for name, weight in self.trained.items()})
        wait_for_all()  # Nobody may ask for it before all have it.
        return len(self._copies) - 1

    def assign(self, copy: int, weights: dict[str, Tensor]) -> None:
        """From whole weights."""
        with self._swapped_in(copy):
            for name, whole in weights.items():
                local_rows(self.trained[name]).copy_(local_rows(whole))

    def collect(self, copy: int) -> dict[str, Tensor]:
        """A state dict of whole weights in the host's memory, on the main process. Under an adapter, only its own."""
        _take_turn(Request(Job.COLLECT, self._number, copy))
        return self._collect(copy)

    @contextmanager
    def using(self, copy: int) -> Iterator[None]:
        self._copy_in_use = copy
        try:
            yield
        finally:
            self._copy_in_use = 0

    def finish_backward(self) -> None:
        """Makes any backward pass that the others still wait for, with no effect. The head may not have run."""
        if self._pending is not None:
            head = [weight for weight in self._model.get_output_embeddings().parameters() if weight.requires_grad]
            ends = [self._pending, *head]
            with torch.autocast(self._device.type, enabled=False):
                torch.autograd.backward(ends, list(map(torch.zeros_like, ends)))

    def stand_in(self, request: Request) -> None:
        if request.job == Job.COLLECT:
            self._collect(request.copy)
            return
        # This may interrupt a call that has chosen an attention of its own.
        with torch.set_grad_enabled(request.job == Job.LEARN), implementation(self._model.config, self._attention):
            self._pass(self.empty_pass, request.copy)
        self.finish_backward()

    def empty_pass(self) -> Any:
        """Of two tokens, as one would take decoding kernels, which have no backward."""
        return self._model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=self._device), use_cache=False)

    def _forward(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_in_turn:  # The model is calling its body.
            return forward(*args, **kwargs)
        learns = torch.is_grad_enabled() and not self._copy_in_use
        _take_turn(Request(Job.LEARN if learns else Job.READ, self._number, self._copy_in_use))
        with torch.set_grad_enabled(learns):
            return self._pass(partial(forward, *args, **kwargs), self._copy_in_use)

    def _pass(self, work: Callable[[], Any], copy: int) -> Any:
        self._is_in_turn = True
        try:
            with self._swapped_in(copy), torch.autocast(self._device.type, torch.bfloat16, enabled=self._bf16):
                output = self._root(work)
        finally:
            self._is_in_turn = False
        if torch.is_grad_enabled():
            self._pending = output.logits if hasattr(output, "logits") else output[0]
            self._pending.register_hook(lambda _: setattr(self, "_pending", None))
        return output

    def _collect(self, copy: int) -> dict[str, Tensor]:
        model, wholes = self._root.model, dict[int, Tensor]()
        with self._swapped_in(copy), torch.no_grad(), communicating():
            named = model.state_dict(keep_vars=True)
            named = named if model is self._model else self.trained
            for tensor in {id(tensor): tensor for tensor in named.values()}.values():  # Tied weights stay one tensor.
                whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
                if dist.get_rank() == 0:
                    wholes[id(tensor)] = whole.detach().to("cpu", copy=True)
        return {name: wholes[id(tensor)] for name, tensor in named.items() if wholes}

    @contextmanager
    def _swapped_in(self, copy: int) -> Iterator[None]:
        """A frozen copy borrows the model, so it needs no second one, and shares whatever is never trained."""

        def swap() -> None:
            for name, frozen in self._copies[copy].items():
                rows, held = local_rows(self.trained[name]), frozen.clone()
                frozen.copy_(rows)
                rows.copy_(held)

        self._root.reshard()  # What the last pass left gathered may be another copy's, or from before an update.
        torch.clear_autocast_cache()  # So may its bf16 cast, which lasts as long as the caller's autocast does.
        swap()
        try:
            yield
        finally:
            swap()


class _Root(nn.Module):
    """Owns what is in no layer, such as the embedding and the head. Those stay gathered after a forward pass."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


def _split(model: Any, device: torch.device, bf16: bool) -> Any:
    """Moves it to the device a layer at a time, of which only this process's rows stay."""
    # Were they gathered in fp32, autocast would keep a bf16 copy of every layer for the backward pass. The embedding
    # stays fp32, and with it the sum that runs through the layers, as in a model that is not split.
    precision = MixedPrecisionPolicy(torch.bfloat16 if bf16 else None, torch.float32, cast_forward_inputs=False)
    mesh, root = mesh_on(device), _Root(model)
    try:
        units: list[Any] = [fully_shard(layer, mesh=mesh, mp_policy=precision) for layer in layers_of(model)]
        units.append(fully_shard(root, mesh=mesh, reshard_after_forward=False))
    except ValueError as error:
        raise SetupError(f'sharding "full" cannot split this model: {error} Use "optimizer".') from error
    for unit in units:  # Each loss is already divided by the whole step's denominator, so the gradients are summed.
        unit.set_gradient_divide_factor(1)
        unit.set_force_sum_reduction_for_comms(True)
    if hasattr(root, "set_reduce_scatter_unused_params"):  # An expert may have had no tokens on this process.
        units[-1].set_reduce_scatter_unused_params(True)
    return root


def layers_of(model: Any) -> list[nn.Module]:
    """Those that are gathered one at a time, with any that lie inside others first."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise SetupError(f'sharding "full" finds no layers to split in a {type(model).__name__}. Use "optimizer".')
    return layers[::-1]


def give_back_freed_memory(device: torch.device) -> None:
    """Each gathered layer would leave a hole in glibc's heap, and the holes would outgrow all that sharding saves."""
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, LARGE_BLOCK)
