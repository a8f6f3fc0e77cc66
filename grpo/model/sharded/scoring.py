"""Scoring with a single call of the model, as one that is sharded needs. The plain twin is `plain_score`.

The usual `score` calls it two or three times, and its gradients flow between the calls through a cache, unseen by FSDP.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grpo_kernels.attention import implementation
from grpo_kernels.head import plain_token_logprobs
from grpo_kernels.prefix import Ids, pad
from grpo_kernels.score import read_off


def flat_score(
    model: Any, prompts: Sequence[Ids], completions: Sequence[Ids], temperature: float
) -> tuple[Tensor, Tensor]:
    """For a model that `can_pack`. Each distinct prompt and completion is a *piece* of one sequence.

    A token attends to its own piece and to its prompt's. The mask is [N, N], whatever the length of the rows.
    """
    tokens: list[tuple[int, int, int, int]] = []  # Id, position, and where its piece and its prompt's begin
    starts: dict[tuple[int | None, tuple[int, ...]], int] = {}

    def start_of(ids: Ids, position: int = 0, parent: int | None = None) -> int:
        start = starts.setdefault((parent, tuple(ids)), len(tokens))
        if start == len(tokens):
            tokens.extend((id_, position + n, start, start if parent is None else parent) for n, id_ in enumerate(ids))
        return start

    places = []
    for prompt, completion in zip(prompts, completions, strict=True):
        trunk, rest = start_of(prompt), completion[:-1]  # The last token predicts nothing.
        branch = start_of(rest, len(prompt), trunk) if rest else 0
        places.append([trunk + len(prompt) - 1, *range(branch, branch + len(rest))])
    ids, positions, pieces, parents = torch.tensor(tokens, device=model.device).T  # [N]
    visible = ((pieces == pieces[:, None]) | (pieces == parents[:, None])).tril()  # [N, N]
    inputs = {"input_ids": ids[None], "position_ids": positions[None], "attention_mask": visible[None, None]}
    with implementation(model.config, "sdpa"):
        hidden = model.base_model(**inputs, use_cache=False).last_hidden_state[0]  # [N, D]
    return read_off(model, hidden, places, completions, temperature)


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
    targets = torch.tensor([token for own in completions for token in own], device=model.device)  # [N]
    by_row = (own.split(list(map(len, completions))) for own in plain_token_logprobs(logits, targets, temperature))
    logprobs, entropy = (pad_sequence(list(own), batch_first=True) for own in by_row)
    return logprobs, entropy
