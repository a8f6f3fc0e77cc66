"""Scoring with a single call of the model, as one that is sharded needs. The plain twin is `plain_score`.

The usual `score` calls it two or three times, and its gradients flow between the calls through a cache, unseen by FSDP.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grpo_kernels.attention import implementation
from grpo_kernels.gpu import flash
from grpo_kernels.gpu.transfer import to_device
from grpo_kernels.head import plain_token_logprobs
from grpo_kernels.prefix import Ids, pad
from grpo_kernels.score import read_off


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
