"""A model under FSDP2. Each layer's weights are gathered as a pass reaches it, and dropped again behind it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from transformers.modeling_layers import GradientCheckpointingLayer

from grpo.errors import SetupError
from grpo.model import adapters
from grpo.model.sharded import turns
from grpo.model.sharded.turns import Job, Wish
from grpo_kernels.attention import implementation

# How a tensor is split: by rows, into a run for each process, as FSDP does it. The last runs may be short or empty.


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


def layers_of(model: Any) -> list[nn.Module]:
    """Those that are gathered one at a time, with any that lie inside others first."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise SetupError(f'sharding "full" finds no layers to split in a {type(model).__name__}. Use "optimizer".')
    return layers[::-1]


class _Root(nn.Module):
    """Owns what is in no layer, such as the embedding and the head. Those stay gathered after a forward pass."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


class Shards:
    """Splits the model in place. From then on, each call of it or of its body takes a turn."""

    def __init__(self, model: Any, device: torch.device, bf16: bool) -> None:
        self._model, self._device, self._bf16 = adapters.unwrap(model), device, bf16
        self._root, self._attention = _split(model, device, bf16), self._model.config._attn_implementation
        # A gathered weight takes its shard's place in the model, so the model cannot be asked for these later.
        self.trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._copies: list[dict[str, Tensor]] = [{}]  # Own rows of the frozen copies, which count from 1
        self._copy_in_use, self._is_in_turn = 0, False
        self._unsettled: Tensor | None = None  # The output of a pass whose backward half is still to come
        for module in (self._model, self._model.base_model):
            module.forward = update_wrapper(partial(self._forward, module.forward), module.forward)
        self._number = turns.enrol(self)

    def freeze(self) -> int:
        """Keeps the trained weights as they are now, and returns that copy's number."""
        self._copies.append({name: own_rows(weight).clone() for name, weight in self.trained.items()})
        turns.wait()  # Nobody may ask for it before all have it.
        return len(self._copies) - 1

    def assign(self, copy: int, weights: dict[str, Tensor]) -> None:
        """From whole weights."""
        with self._swapped_in(copy):
            for name, whole in weights.items():
                own_rows(self.trained[name]).copy_(own_rows(whole))

    def collect(self, copy: int) -> dict[str, Tensor]:
        """A state dict of whole weights in the host's memory, on the main process. Under an adapter, only its own."""
        turns.take(Wish(Job.COLLECT, self._number, copy))
        return self._collect(copy)

    @contextmanager
    def using(self, copy: int) -> Iterator[None]:
        self._copy_in_use = copy
        try:
            yield
        finally:
            self._copy_in_use = 0

    def settle(self) -> None:
        """Makes the backward pass that the others are waiting for, with no effect. The head may not have run yet."""
        if self._unsettled is not None:
            head = [weight for weight in self._model.get_output_embeddings().parameters() if weight.requires_grad]
            ends = [self._unsettled, *head]
            with torch.autocast(self._device.type, enabled=False):
                torch.autograd.backward(ends, list(map(torch.zeros_like, ends)))

    def stand_in(self, wish: Wish) -> None:
        if wish.job == Job.COLLECT:
            self._collect(wish.copy)
            return
        # This may interrupt a call that has chosen an attention of its own.
        with torch.set_grad_enabled(wish.job == Job.LEARN), implementation(self._model.config, self._attention):
            self._pass(self.empty_pass, wish.copy)
        self.settle()

    def empty_pass(self) -> Any:
        """Of two tokens, as one would take decoding kernels, which have no backward."""
        return self._model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=self._device), use_cache=False)

    def _forward(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_in_turn:  # The model is calling its body.
            return forward(*args, **kwargs)
        learns = torch.is_grad_enabled() and not self._copy_in_use
        turns.take(Wish(Job.LEARN if learns else Job.READ, self._number, self._copy_in_use))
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
            self._unsettled = output.logits if hasattr(output, "logits") else output[0]
            self._unsettled.register_hook(lambda _: setattr(self, "_unsettled", None))
        return output

    def _collect(self, copy: int) -> dict[str, Tensor]:
        model, wholes = self._root.model, dict[int, Tensor]()
        with self._swapped_in(copy), torch.no_grad(), turns.contact():
            named = model.state_dict(keep_vars=True)
            named = named if model is self._model else self.trained
            for tensor in {id(own): own for own in named.values()}.values():  # Tied weights stay one tensor.
                whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
                if dist.get_rank() == 0:
                    wholes[id(tensor)] = whole.detach().to("cpu", copy=True)
        return {name: wholes[id(tensor)] for name, tensor in named.items() if wholes}

    @contextmanager
    def _swapped_in(self, copy: int) -> Iterator[None]:
        """A frozen copy borrows the model, so it needs no second one, and shares whatever is never trained."""

        def swap() -> None:
            for name, frozen in self._copies[copy].items():
                own, held = own_rows(self.trained[name]), frozen.clone()
                frozen.copy_(own)
                own.copy_(held)

        self._root.reshard()  # What the last pass left gathered may be another copy's, or from before an update.
        torch.clear_autocast_cache()  # So may its bf16 cast, which lasts as long as the caller's autocast does.
        swap()
        try:
            yield
        finally:
            swap()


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
