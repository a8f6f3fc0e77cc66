"""The usual sampler, for completions of one turn. Our own decoder draws the tokens, or vLLM does."""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grpo.config import Config
from grpo.errors import located
from grpo.interfaces import OnSampled, Sampler
from grpo.model.batching import SAMPLING_HEADROOM, pack
from grpo.model.policy import Policy
from grpo.model.tokens import Tokenization
from grpo.records import Group, Prompt, Row, Sample, samples_of
from grpo.sampling.tool_formats import ToolFormat
from grpo.sampling.vllm.sampler import Vllm
from grpo_kernels.decode import Draw, Sampling


@dataclass(frozen=True)
class SamplingOptions:
    """Those of `Config`'s settings that say how completions are drawn."""

    seed: int
    num_generations: int
    max_completion_length: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    mask_truncated_completions: bool
    max_tool_calling_iterations: int | None
    tool_timeout: float
    parallel_tools: bool
    vllm: Vllm | None = None

    @classmethod
    def of(cls, config: Config) -> Self:
        same = {field.name: getattr(config, field.name) for field in fields(cls) if field.name != "vllm"}
        return cls(**same, vllm=Vllm(config) if config.use_vllm else None)


class Decoder(Sampler):
    dialect: ToolFormat | None = None  # How tools are called, if there are any

    def __init__(self, text: Tokenization, options: SamplingOptions) -> None:
        self.text, self.options = text, options

    def encode(self, prompt: Prompt, where: str) -> list[int]:
        with located(where):
            ids = (self.dialect or self.text).encode(prompt)
        self.text.check_fits(len(ids), self.options.max_completion_length, where)
        return ids

    def check(self, row: Row, where: str) -> None:
        self.encode(row["prompt"], where)

    def sync(self, policy: Policy) -> None:
        """Gives vLLM the weights, if it samples and they have changed. Every process must make the call."""
        if self.options.vllm:
            self.options.vllm.sync(policy)

    def fill(self, policy: Policy, groups: Sequence[Group], on_sampled: OnSampled = lambda _: None) -> None:
        """A group's randomness depends only on the seed and its position in the stream, never on process or batch."""
        shape = self.options.num_generations, self.options.max_completion_length
        generators = [np.random.default_rng([self.options.seed, group.position]) for group in groups]
        self._complete(policy, groups, [torch.from_numpy(own.random(shape)) for own in generators], on_sampled)
        self._rest(policy)

    def greedy(self, policy: Policy, prompts: Sequence[Prompt]) -> list[Sample]:
        groups = [Group(index, prompt, [], row={"prompt": prompt}) for index, prompt in enumerate(prompts)]
        self.fill_greedily(policy, groups)
        return samples_of(groups)

    def fill_greedily(self, policy: Policy, groups: Sequence[Group]) -> None:
        """One completion each: the likeliest token at every position, with nothing constrained."""
        greedy = copy.copy(self)
        greedy.options = replace(self.options, top_k=1, top_p=1.0, temperature=1.0)  # Or its probabilities would shift
        noise = torch.zeros(1, self.options.max_completion_length, dtype=torch.float64)
        greedy._complete(policy, groups, [noise] * len(groups), lambda _: None)
        self._rest(policy)

    def add_sample(self, group: Group, prompt_ids: list[int], ids: list[int], ended: bool = False) -> Sample:
        truncated = not ended and ids[-1] not in self.text.stop_ids(group.prompt)
        mask = [not (truncated and self.options.mask_truncated_completions)] * len(ids)
        sample = Sample(prompt_ids, ids, mask, self.text.decode(ids, group.prompt), truncated)
        answer = self.text.answer(ids if truncated else ids[:-1], prompt_ids, group.prompt)
        sample.thought_length = self.text.thought_length(sample.text, answer)
        group.samples.append(sample)
        return sample

    def _rest(self, policy: Policy) -> None:
        if self.options.vllm:
            self.options.vllm.rest(policy)

    def _complete(
        self, policy: Policy, groups: Sequence[Group], noise: Sequence[Tensor], on_sampled: OnSampled
    ) -> None:
        """Give each group one completion for each row of its `noise` [G, T]."""
        prompts = [self.encode(group.prompt, f"row {group.index}") for group in groups]
        by_stops = defaultdict[frozenset[int], list[int]](list)  # Text and chat prompts end differently.
        for number, group in enumerate(groups):
            by_stops[self.text.stop_ids(group.prompt)].append(number)

        def on_drawn(numbers: list[int], place: int, draws: list[Draw]) -> None:
            number = numbers[place]
            for draw in draws:
                self.add_sample(groups[number], prompts[number], draw.ids).logprobs = draw.logprobs
            on_sampled(groups[number])

        for stop_ids, numbers in by_stops.items():
            own_prompts, own_noise = [prompts[n] for n in numbers], [noise[n] for n in numbers]
            self._draw(policy, own_prompts, own_noise, stop_ids, partial(on_drawn, numbers))

    def _draw(
        self,
        policy: Policy,
        prompts: Sequence[list[int]],
        noise: Sequence[Tensor],
        stop_ids: frozenset[int],
        on_drawn: Callable[[int, list[Draw]], None],
    ) -> None:
        """Each prompt has its own `noise` [G, T]. `on_drawn` gets its number and G draws as soon as they have ended."""
        options = self.options
        sampling = Sampling(stop_ids, options.temperature, options.top_k, options.top_p, options.min_p)
        if options.vllm and (label := options.vllm.label_for(policy)):
            return options.vllm.draw(policy, label, prompts, noise, sampling, on_drawn)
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
