"""The policy of a fully sharded run. It differs in that a micro-batch is one pass, and in how weights are reached."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grpo.model import adapters
from grpo.model.policy import Policy, save_model
from grpo.model.sharded import turns
from grpo.model.sharded.shards import Shards, own_rows
from grpo.records import Sample
from grpo_kernels.attention import implementation
from grpo_kernels.choose import Fork
from grpo_kernels.decode import OnEnd, Sampling
from grpo_kernels.gpu import flash
from grpo_kernels.gpu.transfer import to_device
from grpo_kernels.head import plain_token_logprobs
from grpo_kernels.packed import are_short, packed_score
from grpo_kernels.prefix import Ids, pad
from grpo_kernels.score import read_off

# Scoring with a single call of the model, as one that is sharded needs. The plain twin is `plain_score`.
#
# The usual `score` calls it two or three times, and its gradients flow between the calls through a cache, unseen by FSDP.


def flat_score(
    model: Any, prompts: Sequence[Ids], completions: Sequence[Ids], temperature: float
) -> tuple[Tensor, Tensor]:
    """For a model that `can_pack`. Each distinct prompt and completion is a *piece* of one sequence.

    A token attends to its own piece and to its prompt's. Without flash-attention that takes a mask of [N, N].
    """
    tokens: list[tuple[int, int]] = []  # Id and position
    pieces: dict[tuple[range, tuple[int, ...]], range] = {}  # By its prompt's places and its ids, its own places

    def places_of(ids: Ids, prompt: range = range(0)) -> range:
        if (prompt, tuple(ids)) not in pieces:
            pieces[prompt, tuple(ids)] = range(len(tokens), len(tokens) + len(ids))
            tokens.extend((id_, len(prompt) + number) for number, id_ in enumerate(ids))
        return pieces[prompt, tuple(ids)]

    places = []
    for prompt, completion in zip(prompts, completions, strict=True):
        trunk, rest = places_of(prompt), completion[:-1]  # The last token predicts nothing.
        places.append([trunk[-1], *(places_of(rest, trunk) if rest else ())])
    ids, positions = to_device(tokens, model.device).T[:, None]  # [1, N]
    inputs = {"input_ids": ids, "position_ids": positions, "use_cache": False}
    layout = [(trunk, piece) for (trunk, _), piece in pieces.items()]
    if flash.is_on(model.config):
        hidden = flash.read(model, flash.Spans.of_pieces(layout, model.device), **inputs)
    else:
        with implementation(model.config, "sdpa"):
            hidden = model.base_model(**inputs, attention_mask=_visible(layout, model.device)).last_hidden_state
    return read_off(model, hidden[0], places, completions, temperature)


def _visible(layout: list[tuple[range, range]], device: torch.device) -> Tensor:
    starts = [(piece.start, (trunk or piece).start) for trunk, piece in layout for _ in piece]
    pieces, trunks = to_device(starts, device).T  # [N]
    return ((pieces == pieces[:, None]) | (pieces == trunks[:, None])).tril()[None, None]  # [1, 1, N, N]


def padded_score(
    model: Any, prompts: Sequence[Ids], completions: Sequence[Ids], temperature: float, usual_head: bool
) -> tuple[Tensor, Tensor]:
    """For any model: whole rows, padded on the right. With `usual_head`, `Head.of` is known to give its logits."""
    rows = [[*prompt, *completion[:-1]] for prompt, completion in zip(prompts, completions, strict=True)]
    ids, _ = pad(rows, model.device)  # [B, S]. No token sees what follows it, so padding needs no mask.
    starts = [number * ids.shape[1] + len(prompt) - 1 for number, prompt in enumerate(prompts)]
    places = [list(range(start, start + len(own))) for start, own in zip(starts, completions, strict=True)]
    if usual_head:
        hidden = model.base_model(input_ids=ids, use_cache=False).last_hidden_state  # [B, S, D]
        return read_off(model, hidden.flatten(0, 1), places, completions, temperature)
    logits = model(input_ids=ids, use_cache=False).logits.flatten(0, 1)[[at for own in places for at in own]]  # [N, V]
    targets = to_device([token for own in completions for token in own], model.device)  # [N]
    by_row = (own.split(list(map(len, completions))) for own in plain_token_logprobs(logits, targets, temperature))
    logprobs, entropy = (pad_sequence(list(own), batch_first=True) for own in by_row)
    return logprobs, entropy


@dataclass(kw_only=True)
class ShardedPolicy(Policy):
    shards: Shards
    shares_in_update: bool  # Whether a group's prompt is read once there. `paths` says so of the decoder.
    copy: int = 0  # Which of the shards' frozen copies this is, if any

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"shared_prompts": self.shares_in_update, "shards": self.processes.count}

    def weights(self) -> dict[str, torch.nn.Parameter]:
        return {} if self.copy else self.shards.trained

    def frozen_copy(self) -> Policy:
        return replace(self, copy=self.shards.freeze())

    def read_weights(self, names: Collection[str]) -> dict[str, Tensor]:
        return {name: whole for name, whole in self.shards.collect(self.copy).items() if name in names}

    def write_weights(self, weights: dict[str, Tensor]) -> None:
        self.shards.assign(self.copy, weights)

    def _logprobs(self, samples: Sequence[Sample], temperature: float) -> tuple[Tensor, Tensor]:
        prompts, completions = [sample.prompt_ids for sample in samples], [sample.ids for sample in samples]
        arguments = adapters.unwrap(self.model), prompts, completions, temperature
        with self.shards.using(self.copy), self._autocast():
            if self.paths.packed_rows and are_short(prompts, completions):
                return packed_score(*arguments)
            return (
                flat_score(*arguments) if self.shares_in_update else padded_score(*arguments, self.paths.shared_prompts)
            )

    def sample(self, prompts: Sequence[list[int]], noise: Tensor, sampling: Sampling, on_end: OnEnd) -> None:
        with self._decoding():
            super().sample(prompts, noise, sampling, on_end)

    def choose(self, prompts: Sequence[list[int]], replies: Fork) -> list[list[float]]:
        with self._decoding():
            return super().choose(prompts, replies)

    def zero_gradients(self) -> None:
        turns.wait()  # Or a process that is ahead would add to gradients that are still to be cleared here.
        super().zero_gradients()

    def sum_gradients(self) -> list[Tensor]:
        """Each backward pass has summed them. What comes back has their norm: it is that of each process's rows."""
        turns.wait()
        rows = [own_rows(weight.grad) for weight in self.weights().values() if weight.grad is not None]
        norms = self.processes.gather(torch.nn.utils.get_total_norm(rows).item())
        return [to_device(norms, self.device)]

    def save(self, folder: Path) -> None:
        """The main process writes. Each of the others must make this call too, or be waiting for it."""
        if weights := self.shards.collect(self.copy):
            save_model(self.model, self.text, folder, weights)

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        with self.shards.using(self.copy), torch.no_grad():
            self.shards.empty_pass()  # The decoder takes hold of the head before its first pass would gather it.
            yield
