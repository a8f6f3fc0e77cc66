"""Filling groups with completions, from our sampler or the user's rollout function, and their log-probabilities."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grpo.batch import pack, pack_groups
from grpo.config import Config
from grpo.errors import SetupError, blaming
from grpo.group import Group, Prompt, Sample
from grpo.policy import Policy
from grpo.text import Text
from grpo_kernels.decode import Draw, Sampling

RolloutFunc = Callable[[list[Prompt], Any], Mapping[str, Any]]
OnSampled = Callable[[Group], None]

# Sampling keeps a cache but no activations, so the same memory holds this many times the update's tokens.
SAMPLING_HEADROOM = 16


def sample_groups(
    policy: Policy, groups: Sequence[Group], positions: Sequence[int], config: Config, on_sampled: OnSampled
) -> None:
    """A group's randomness depends only on the seed and its position in the stream, never on process or batch."""
    shape = config.num_generations, config.max_completion_length
    noise = [torch.from_numpy(np.random.default_rng([config.seed, position]).random(shape)) for position in positions]
    _fill(policy, groups, noise, config, on_sampled)


def greedy_replies(policy: Policy, prompts: Sequence[Prompt], config: Config) -> list[Sample]:
    """The likeliest token at every position, with nothing constrained."""
    groups = [Group(index, prompt, []) for index, prompt in enumerate(prompts)]
    for prompt in prompts:
        policy.text.check_fits(len(policy.text.encode(prompt)), config.max_completion_length, "generate")
    noise = torch.zeros(1, config.max_completion_length, dtype=torch.float64)
    _fill(policy, groups, [noise] * len(groups), replace(config, top_k=1, top_p=1.0), lambda _: None)
    return [group.samples[0] for group in groups]


def _fill(
    policy: Policy, groups: Sequence[Group], noise: Sequence[Tensor], config: Config, on_sampled: OnSampled
) -> None:
    text = policy.text
    prompts = [text.encode(group.prompt) for group in groups]
    ended: list[dict[int, Draw]] = [{} for _ in groups]

    def shape(number: int) -> tuple[int, int, int]:
        # A prompt's passing activations take about three times its cache. Some models copy that cache to each row.
        (rows, length), prompt = noise[number].shape, len(prompts[number])
        return 4 * prompt, rows, length + (0 if policy.paths.shared_keys else prompt)

    def on_end(owners: list[int], row: int, draw: Draw) -> None:
        number = owners[row]
        ended[number][row] = draw
        if len(ended[number]) == len(noise[number]):
            for _, own in sorted(ended[number].items()):
                _add_sample(groups[number], prompts[number], own.ids, text, config).logprobs = own.logprobs
            on_sampled(groups[number])

    for stop_ids in dict.fromkeys(text.stop_ids(group.prompt) for group in groups):  # Text and chat prompts differ.
        sampling = Sampling(stop_ids, config.temperature, config.top_k, config.top_p)
        numbers = [number for number, group in enumerate(groups) if text.stop_ids(group.prompt) == stop_ids]
        for packed in pack(numbers, shape, policy.token_budget * SAMPLING_HEADROOM):
            owners = [number for number in packed for _ in noise[number]]
            rows = [prompts[number] for number in owners]
            policy.sample(rows, torch.cat([noise[number] for number in packed]), sampling, partial(on_end, owners))


def add_reference_logprobs(reference: Policy, groups: Sequence[Group], config: Config) -> None:
    for packed in pack_groups(groups, reference.token_budget):
        samples = [sample for group in packed for sample in group.samples]
        logprobs, _ = reference.logprobs(samples, config.temperature)  # [B, T]
        for sample, row in zip(samples, logprobs.tolist(), strict=True):
            sample.ref_logprobs = row[: len(sample.ids)]


@blaming("rollout_func")
def from_rollout_func(func: RolloutFunc, trainer: Any, groups: Sequence[Group], text: Text) -> None:
    """TRL's protocol: each prompt goes out `num_generations` times, and one row comes back for each."""
    config = trainer.config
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
