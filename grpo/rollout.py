"""Filling groups with completions, from our sampler or the user's rollout function, and their log-probabilities."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grpo.batch import pack, pack_groups, parts
from grpo.config import Config
from grpo.errors import SetupError, blaming
from grpo.group import Group, Prompt, Sample
from grpo.policy import Policy
from grpo.text import Text
from grpo_kernels.decode import Draw, Sampling

RolloutFunc = Callable[[list[Prompt], Any], Mapping[str, Any]]
OnSampled = Callable[[Group], None]
Fill = Callable[[Policy, Sequence[Group], Sequence[Tensor], Config, OnSampled], None]

# Sampling keeps a cache but no activations, so the same memory holds this many times the update's tokens.
SAMPLING_HEADROOM = 16


def fill_replies(
    policy: Policy, groups: Sequence[Group], noise: Sequence[Tensor], config: Config, on_sampled: OnSampled
) -> None:
    """Give each group one completion of a single turn for each row of its `noise` [G, T]."""
    text = policy.text

    def on_drawn(own: list[Group], prompts: list[list[int]], number: int, draws: list[Draw]) -> None:
        for draw in draws:
            _add_sample(own[number], prompts[number], draw.ids, text, config).logprobs = draw.logprobs
        on_sampled(own[number])

    for stop_ids in dict.fromkeys(text.stop_ids(group.prompt) for group in groups):  # Text and chat prompts differ.
        numbers = [number for number, group in enumerate(groups) if text.stop_ids(group.prompt) == stop_ids]
        own = [groups[number] for number in numbers]
        prompts = [text.encode(group.prompt) for group in own]
        for group, prompt in zip(own, prompts, strict=True):
            text.check_fits(len(prompt), config.max_completion_length, f"row {group.index}")
        draw_replies(policy, prompts, [noise[n] for n in numbers], stop_ids, config, partial(on_drawn, own, prompts))


def sample_groups(
    policy: Policy,
    groups: Sequence[Group],
    positions: Sequence[int],
    config: Config,
    fill: Fill = fill_replies,
    on_sampled: OnSampled = lambda _: None,
) -> None:
    """A group's randomness depends only on the seed and its position in the stream, never on process or batch."""
    shape = config.num_generations, config.max_completion_length
    noise = [torch.from_numpy(np.random.default_rng([config.seed, position]).random(shape)) for position in positions]
    fill(policy, groups, noise, config, on_sampled)


def greedy_replies(
    policy: Policy, prompts: Sequence[Prompt], config: Config, fill: Fill = fill_replies
) -> list[Sample]:
    """The likeliest token at every position, with nothing constrained."""
    groups = [Group(index, prompt, []) for index, prompt in enumerate(prompts)]
    noise = torch.zeros(1, config.max_completion_length, dtype=torch.float64)
    fill(policy, groups, [noise] * len(groups), replace(config, top_k=1, top_p=1.0), lambda _: None)
    return [group.samples[0] for group in groups]


def draw_replies(
    policy: Policy,
    prompts: Sequence[list[int]],
    noise: Sequence[Tensor],
    stop_ids: frozenset[int],
    config: Config,
    on_drawn: Callable[[int, list[Draw]], None],
) -> None:
    """Each prompt has its own `noise` [G, T]. `on_drawn` gets its number and G draws as soon as they have ended."""
    sampling = Sampling(stop_ids, config.temperature, config.top_k, config.top_p)
    ended: list[dict[int, Draw]] = [{} for _ in prompts]

    def shape(number: int) -> tuple[int, int, int]:
        # A prompt's passing activations take about three times its cache. Some models copy that cache to each row.
        (rows, length), prompt = noise[number].shape, len(prompts[number])
        return 4 * prompt, rows, length + (0 if policy.paths.shared_keys else prompt)

    def on_end(owners: list[int], row: int, draw: Draw) -> None:
        number = owners[row]
        rows, length = noise[number].shape
        ended[number][row] = Draw(draw.ids[:length], draw.logprobs[:length])
        if len(ended[number]) == rows:
            on_drawn(number, [own for _, own in sorted(ended[number].items())])

    for packed in pack(range(len(prompts)), shape, policy.token_budget * SAMPLING_HEADROOM):
        owners = [number for number in packed for _ in noise[number]]
        padded = pad_sequence([row for number in packed for row in noise[number]], batch_first=True)  # [B, T]
        policy.sample([prompts[number] for number in owners], padded, sampling, partial(on_end, owners))


@torch.no_grad()
def add_logprobs(
    policy: Policy, groups: Sequence[Group], config: Config, field: Literal["logprobs", "ref_logprobs"]
) -> None:
    for packed in pack_groups(
        [part for group in groups for part in parts(group, policy.token_budget)], policy.token_budget
    ):
        samples = [sample for group in packed for sample in group.samples]
        logprobs, _ = policy.logprobs(samples, config.temperature)  # [B, T]
        for sample, row in zip(samples, logprobs.tolist(), strict=True):
            setattr(sample, field, row[: len(sample.ids)])


@blaming("rollout_func")
def from_rollout_func(func: RolloutFunc, trainer: Any, groups: Sequence[Group], config: Config, text: Text) -> None:
    """TRL's protocol: each prompt goes out `num_generations` times, and one row comes back for each."""
    owners = [group for group in groups for _ in range(config.num_generations)]
    result = func([deepcopy(group.prompt) for group in owners], trainer)  # It may add turns to each.
    if not isinstance(result, Mapping) or any(result.get(key) is None for key in ("prompt_ids", "completion_ids")):
        raise SetupError('it must return a dict with "prompt_ids" and "completion_ids"')
    columns = {key: values for key, values in result.items() if values is not None}
    for key, values in columns.items():
        if not hasattr(values, "__len__") or len(values) != len(owners):
            raise SetupError(f'it must return one "{key}" for each of its {len(owners)} prompts')
    for number, group in enumerate(owners):
        row = {key: values[number] for key, values in columns.items()}
        prompt_ids, ids = ([int(id_) for id_ in row.pop(key)] for key in ("prompt_ids", "completion_ids"))
        if not ids:
            raise SetupError(f"row {number}: the completion is empty")
        text.check_fits(len(prompt_ids), len(ids), f"row {number}")
        logprobs, env_mask = row.pop("logprobs", None), row.pop("env_mask", [1] * len(ids))
        if len(env_mask) != len(ids):
            raise SetupError(f"row {number}: env_mask has {len(env_mask)} entries for {len(ids)} tokens")
        # As in TRL, a row that was padded has ended.
        sample = _add_sample(group, prompt_ids, ids, text, config, ended=ids[-1] == text.tokenizer.pad_token_id)
        sample.mask = [kept and bool(own) for kept, own in zip(sample.mask, env_mask, strict=True)]
        sample.inserted = sum(not own for own in env_mask)
        sample.logprobs, sample.columns = None if logprobs is None else list(logprobs), row


def _add_sample(
    group: Group, prompt_ids: list[int], ids: list[int], text: Text, config: Config, ended: bool = False
) -> Sample:
    truncated = not ended and ids[-1] not in text.stop_ids(group.prompt)
    mask = [not (truncated and config.mask_truncated_completions)] * len(ids)
    group.samples.append(Sample(prompt_ids, ids, mask, text.decode(ids, group.prompt), truncated))
    return group.samples[-1]
