"""The usual sampler, for completions of one turn. A back end draws their tokens."""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Self

import numpy as np
import torch

from grpo.config import Config
from grpo.errors import located
from grpo.interfaces import OnSampled, Sampler
from grpo.model.policy import Policy
from grpo.model.tokens import Tokenization
from grpo.records import Group, Prompt, Row, Sample, samples_of
from grpo.sampling.backend import Backend, Noise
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
    backend: Backend

    @classmethod
    def of(cls, config: Config) -> Self:
        same = {field.name: getattr(config, field.name) for field in fields(cls) if field.name != "backend"}
        return cls(**same, backend=Vllm(config) if config.use_vllm else Backend())


class Decoder(Sampler):
    dialect: ToolFormat | None = None  # How tools are called, if there are any

    def __init__(self, text: Tokenization, options: SamplingOptions) -> None:
        self.text, self.options, self.backend = text, options, options.backend

    def encode(self, prompt: Prompt, where: str) -> list[int]:
        with located(where):
            ids = (self.dialect or self.text).encode(prompt)
        self.text.check_fits(len(ids), self.options.max_completion_length, where)
        return ids

    def check(self, row: Row, where: str) -> None:
        self.encode(row["prompt"], where)

    def fill(self, policy: Policy, groups: Sequence[Group], on_sampled: OnSampled = lambda _: None) -> list[Group]:
        """A group's randomness depends only on the seed and its position in the stream, never on process or batch."""
        shape = self.options.num_generations, self.options.max_completion_length
        generators = [np.random.default_rng([self.options.seed, group.position]) for group in groups]
        noise = [torch.from_numpy(generator.random(shape)) for generator in generators]
        sampled = self._complete(policy, groups, noise, on_sampled)
        self.backend.rest(policy)
        return sampled

    def greedy(self, policy: Policy, prompts: Sequence[Prompt]) -> list[Sample]:
        groups = [Group(index, prompt, [], row={"prompt": prompt}) for index, prompt in enumerate(prompts)]
        return samples_of(self.fill_greedily(policy, groups))

    def fill_greedily(self, policy: Policy, groups: Sequence[Group]) -> list[Group]:
        """One completion each: the likeliest token at every position, with nothing constrained."""
        greedy = copy.copy(self)
        # Another temperature would shift the log-probabilities that are reported.
        greedy.options = replace(self.options, top_k=1, top_p=1.0, temperature=1.0)
        noise = torch.zeros(1, self.options.max_completion_length, dtype=torch.float64)
        sampled = greedy._complete(policy, groups, [noise] * len(groups), lambda _: None)
        self.backend.rest(policy)
        return sampled

    def sample_of(self, prompt: Prompt, prompt_ids: list[int], ids: list[int], ended: bool = False) -> Sample:
        truncated = not ended and ids[-1] not in self.text.stop_ids(prompt)
        mask = [not (truncated and self.options.mask_truncated_completions)] * len(ids)
        text = self.text.decode(ids, prompt)
        answer = self.text.answer(ids if truncated else ids[:-1], prompt_ids, prompt)
        return Sample(prompt_ids, ids, mask, text, truncated, thought_length=self.text.thought_length(text, answer))

    def _complete(self, policy: Policy, groups: Sequence[Group], noise: Noise, on_sampled: OnSampled) -> list[Group]:
        """The groups, with one completion for each row of their noise."""
        prompts, sampled = [self.encode(group.prompt, f"row {group.index}") for group in groups], list(groups)
        by_stops = defaultdict[frozenset[int], list[int]](list)  # Text and chat prompts end differently.
        for number, group in enumerate(groups):
            by_stops[self.text.stop_ids(group.prompt)].append(number)

        def on_drawn(numbers: list[int], place: int, draws: list[Draw]) -> None:
            number = numbers[place]
            sample_of = partial(self.sample_of, groups[number].prompt, prompts[number])
            samples = [replace(sample_of(draw.ids), logprobs=draw.logprobs) for draw in draws]
            sampled[number] = replace(groups[number], samples=samples)
            on_sampled(sampled[number])

        for stop_ids, numbers in by_stops.items():
            chosen = [prompts[number] for number in numbers], [noise[number] for number in numbers]
            self._draw(policy, *chosen, stop_ids, partial(on_drawn, numbers))
        return sampled

    def _draw(
        self,
        policy: Policy,
        prompts: Sequence[list[int]],
        noise: Noise,
        stop_ids: frozenset[int],
        on_drawn: Callable[[int, list[Draw]], None],
    ) -> None:
        """`on_drawn` gets a prompt's number and its G draws, as soon as the last of them has ended."""
        ended: list[dict[int, Draw]] = [{} for _ in prompts]

        def on_draw(prompt: int, row: int, draw: Draw) -> None:
            ended[prompt][row] = draw
            if len(ended[prompt]) == len(noise[prompt]):
                on_drawn(prompt, [draw for _, draw in sorted(ended[prompt].items())])

        options = self.options
        sampling = Sampling(stop_ids, options.temperature, options.top_k, options.top_p, options.min_p)
        self.backend.draw(policy, prompts, noise, sampling, on_draw)
