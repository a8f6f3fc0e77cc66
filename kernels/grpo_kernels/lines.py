"""The decoder's cache, which has one *line* for each distinct text that is being written.

`ForkedLines` is the plain twin. It leaves attention to the model, and so serves any whose cache can be forked.
`StaticLines` keeps the lines in buffers that never move, which is what lets a GPU replay a step as a CUDA graph.

More shapes:  H  query heads     K  key heads     E  a head's size     U  a line's tokens so far
"""

import copy
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, LinearAttentionLayer

from grpo_kernels.attention import NAME, Branches, Layout, can_share_keys, implementation, seat
from grpo_kernels.gpu import to_device
from grpo_kernels.gpu.graphs import Tape, addresses, can_record
from grpo_kernels.prefix import Prefix

Tokens = list[int] | Tensor  # [B]. As a tensor they need not have reached the host.


class DecodeCache(Protocol):
    def start(self, model: Any, prefix: Prefix, widths: Sequence[int], length: int) -> None:
        """One line for each row of `prefix`, which may part into its `widths` lines of up to `length` tokens."""

    def advance(self, parents: list[int], tokens: Tokens) -> Tensor:
        """Line i becomes line `parents[i]` followed by `tokens[i]`. Returns the hidden states [B, 1, D]."""


def lines_for(model: Any) -> DecodeCache:
    return StaticLines() if can_share_keys(model.config) else ForkedLines()


class ForkedLines:
    def start(self, model: Any, prefix: Prefix, widths: Sequence[int], length: int) -> None:
        self._model, self._prefix = model, prefix

    def advance(self, parents: list[int], tokens: Tokens) -> Tensor:
        if parents != list(range(len(self._prefix.mask))):
            self._prefix = self._prefix.fork(parents)
        ids = to_device(tokens, self._model.device)[:, None]  # [B, 1]
        hidden, self._prefix = self._prefix.extend(self._model, ids, torch.ones_like(ids, dtype=torch.bool))
        return hidden


class _Room(NamedTuple):
    prefixes: int  # P
    prefix_length: int  # S
    width: int  # G
    lines: int  # B
    length: int  # T

    @property
    def tokens(self) -> int:
        return self.prefixes * self.prefix_length + self.lines * self.length


class _Size(NamedTuple):
    """How much of the room one step uses."""

    prefixes: int
    seats: int
    lines: int
    length: int


class StaticLines:
    """With `graphs`, sizes are rounded up to a few values, and on a GPU each gets a graph that outlives the call."""

    def __init__(self, graphs: bool = False) -> None:
        self._rounded, self._room, self._model = graphs, _Room(0, 0, 0, 0, 0), None
        self._capturing, self._most_tokens = graphs, 0
        self._addresses: list[int] = []

    def start(self, model: Any, prefix: Prefix, widths: Sequence[int], length: int) -> None:
        count, known = prefix.mask.shape
        needed = _Room(self._round(count, 1), self._round(known), max(widths), sum(widths), length)
        # New buffers cost every graph, so they grow to fit all calls, unless those are too unlike in shape to share.
        self._most_tokens, room = max(self._most_tokens, needed.tokens), _Room(*map(max, needed, self._room))
        is_new = model is not self._model or (self._capturing and addresses(model) != self._addresses)
        if is_new or room.tokens > 2 * self._most_tokens:
            room = needed
        if is_new or room != self._room:
            self._allocate(model, prefix, room)
        self._prefix_mask.zero_()[:count, :known] = prefix.mask
        for layer, buffers in zip(prefix.cache.layers, self._buffers, strict=True):
            if isinstance(layer, DynamicLayer):
                buffers[0][:count, :, :known], buffers[1][:count, :, :known] = layer.keys, layer.values
            else:
                buffers[0][:count], buffers[1][:count] = layer.conv_states[0], layer.recurrent_states[0]
        self._prefixes, self._prefix_of, self._written = self._round(count, 1), list(range(count)), 0

    def advance(self, parents: list[int], tokens: Tokens) -> Tensor:
        count, room, prefixes = len(parents), self._room, self._prefixes
        if parents != list(range(count)):
            index = to_device(parents, self._inputs.device)
            for lines in [*(buffer[:, :, : self._written] for buffer in self._keys_values), *self._states]:
                lines[:count] = lines[index]
        self._prefix_of = [self._prefix_of[parent] for parent in parents]
        seats, rows = seat(self._prefix_of, prefixes, room.width if self._rounded else 0)
        columns = self._prefix_of, seats, rows, [self._written]
        table = [column + [0] * (self._inputs.shape[1] - len(column)) for column in columns]
        self._inputs[1:].copy_(torch.tensor(table), non_blocking=True)
        self._inputs[0, :count].copy_(torch.as_tensor(tokens), non_blocking=True)
        self._written += 1
        length = min(self._round(self._written), room.length)
        size = _Size(prefixes, len(rows), min(self._round(count, 8), room.lines), length)
        return (self._replay(size) if self._capturing and can_record(self._model) else self._step(size))[:count]

    def _round(self, size: int, least: int = 32) -> int:
        return max(least, 1 << (size - 1).bit_length()) if self._rounded else size

    def _allocate(self, model: Any, prefix: Prefix, room: _Room) -> None:
        self._model, self._room, self._addresses = model, room, addresses(model) if self._capturing else []
        self._graphs: dict[_Size, tuple[Any, Tensor]] = {}
        self._tape: Tape | None = None
        self._cache = copy.copy(prefix.cache)
        self._cache.layers = []
        self._inputs = torch.zeros(5, room.prefixes * room.width, dtype=torch.long, device=model.device)
        self._prefix_mask = prefix.mask.new_zeros(room.prefixes, room.prefix_length)
        self._buffers: list[list[Tensor]] = []
        self._keys_values: list[Tensor] = []  # Each [B, K, T, E]
        self._states: list[Tensor] = []  # Each [B, ...]
        # Rounded sizes read past what was written, where a stray NaN would survive the mask.
        blank = Tensor.new_zeros if self._rounded else Tensor.new_empty
        for layer in prefix.cache.layers:
            if isinstance(layer, DynamicLayer):
                pair = layer.keys.to(layer.values.dtype), layer.values  # Under autocast, rotation has widened the keys.
                shared = [t.new_zeros(room.prefixes, t.shape[1], room.prefix_length, t.shape[3]) for t in pair]
                self._keys_values += [blank(t, (room.lines, t.shape[1], room.length, t.shape[3])) for t in pair]
                self._buffers.append(shared + self._keys_values[-2:])
            else:
                states = layer.conv_states[0], layer.recurrent_states[0]
                self._states += [blank(state, (room.lines, *state.shape[1:])) for state in states]
                self._buffers.append(self._states[-2:])

    def _step(self, size: _Size) -> Tensor:
        """Reads and writes nothing but the buffers, and never waits for a value from the device."""
        model: Any = self._model
        (prefixes, seat_count, count, length), (tokens, prefix_of, seats, rows, written) = size, self._inputs
        positions = self._prefix_mask.sum(1)[prefix_of[:count]] + written[0]  # [B]
        row_mask = torch.arange(length, device=tokens.device)[None] <= written[0]  # [1, U]
        layout = Layout.of(model.config, seats[:count], rows[:seat_count], self._prefix_mask[:prefixes], row_mask)
        self._cache.layers = []
        for buffers in self._buffers:
            if buffers[2:]:
                shared, lines = (t[:prefixes] for t in buffers[:2]), (t[:count, :, :length] for t in buffers[2:])
                self._cache.layers.append(Branches(layout, *shared, *lines, position=written[:1]))  # type: ignore[misc]
            else:
                self._cache.layers.append(_recurrent_layer(*(state[:count] for state in buffers)))
        return self._read(model, tokens[:count, None], positions[:, None])

    def _read(self, model: Any, tokens: Tensor, positions: Tensor) -> Tensor:  # Both [B, 1]
        with implementation(model.config, NAME):
            inputs = {"input_ids": tokens, "position_ids": positions}
            return model.base_model(**inputs, cache=self._cache, use_cache=True).last_hidden_state

    def _replay(self, size: _Size) -> Tensor:
        if size in self._graphs:
            graph, hidden = self._graphs[size]
            graph.replay()
            return hidden
        # The first step of a size runs as usual, which also compiles its kernels. Capturing then executes nothing.
        hidden, self._tape = self._step(size), self._tape or Tape()
        try:
            with self._tape.recording() as graph:
                output = self._step(size)
            self._graphs[size] = graph, output
        except RuntimeError as error:  # Memory has run out, or another thread has waited for the whole device.
            warnings.warn(f"decoding goes on without CUDA graphs, as one could not be recorded: {error}", stacklevel=1)
            self._graphs, self._capturing = {}, False
        return hidden


def _recurrent_layer(conv_state: Tensor, recurrent_state: Tensor) -> LinearAttentionLayer:
    """A stock layer, which updates these two tensors in place."""
    layer = LinearAttentionLayer()
    layer.conv_states[0], layer.recurrent_states[0] = conv_state, recurrent_state
    layer.is_conv_states_initialized[0] = layer.is_recurrent_states_initialized[0] = layer.has_previous_state[0] = True
    layer.conv_kernel_size[0] = conv_state.shape[-1]
    return layer
