"""The user's `rollout_func` as the sampler."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import islice
from typing import Any

from grpo.errors import SetupError, blaming
from grpo.interfaces import OnSampled, Sampler
from grpo.model.policy import Policy
from grpo.records import Group, Prompt, Sample
from grpo.sampling.decoder import Decoder

RolloutFunc = Callable[[list[Prompt], Any], Mapping[str, Any]]


class Rollouts(Sampler):
    """TRL's protocol: each prompt goes out `num_generations` times, unencoded, and one row comes back for each."""

    def __init__(self, func: RolloutFunc, trainer: Any, decoder: Decoder) -> None:
        if decoder.dialect:
            raise SetupError("rollout_func replaces sampling, so it must run the tools itself")
        if decoder.backend.is_colocated:
            raise SetupError('rollout_func cannot reach a colocated vLLM: start a server, and set vllm_mode="server"')
        self._func, self._trainer, self._decoder = func, trainer, decoder

    @blaming("rollout_func")
    def fill(self, policy: Policy, groups: Sequence[Group], on_sampled: OnSampled) -> list[Group]:
        size = self._decoder.options.num_generations
        prompts = [group.prompt for group in groups for _ in range(size)]
        result = self._func([deepcopy(prompt) for prompt in prompts], self._trainer)  # It may add turns to each.
        if not isinstance(result, Mapping) or any(result.get(key) is None for key in ("prompt_ids", "completion_ids")):
            raise SetupError('it must return a dict with "prompt_ids" and "completion_ids"')
        columns = {key: values for key, values in result.items() if values is not None}
        for key, values in columns.items():
            if not hasattr(values, "__len__") or len(values) != len(prompts):
                raise SetupError(f'it must return one "{key}" for each of its {len(prompts)} prompts')
        samples = (
            self._sample(prompt, {key: values[number] for key, values in columns.items()}, f"row {number}")
            for number, prompt in enumerate(prompts)
        )
        return [replace(group, samples=list(islice(samples, size))) for group in groups]

    def _sample(self, prompt: Prompt, row: dict[str, Any], where: str) -> Sample:
        text = self._decoder.text
        prompt_ids, ids = list(map(int, row.pop("prompt_ids"))), list(map(int, row.pop("completion_ids")))
        if not ids:
            raise SetupError(f"{where}: the completion is empty")
        text.embedded(prompt_ids + ids)
        text.check_fits(len(prompt_ids), len(ids), where)
        logprobs, env_mask = row.pop("logprobs", None), row.pop("env_mask", [1] * len(ids))
        if len(env_mask) != len(ids):
            raise SetupError(f"{where}: env_mask has {len(env_mask)} entries for {len(ids)} tokens")
        # As in TRL, a row that was padded has ended.
        sample = self._decoder.sample_of(prompt, prompt_ids, ids, ended=ids[-1] == text.tokenizer.pad_token_id)
        return replace(
            sample,
            mask=[kept and bool(written) for kept, written in zip(sample.mask, env_mask, strict=True)],
            inserted=sum(not written for written in env_mask),
            logprobs=None if logprobs is None else list(logprobs),
            columns=row,
        )
