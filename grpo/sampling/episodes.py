"""Completions of several turns: the model writes, its tools answer, and it writes on.

An episode is one Sample. Its ids only ever grow, by what was sampled or by a result, and results are masked out.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from grpo.interfaces import OnSampled
from grpo.model.policy import Policy
from grpo.model.template import Call, assistant_message
from grpo.model.tokens import Tokenization
from grpo.records import Group, Message, Prompt, Sample
from grpo.sampling.backend import Noise
from grpo.sampling.decoder import Decoder, SamplingOptions
from grpo.sampling.tool_formats import ToolFormat
from grpo.sampling.tools import Result, ToolFunc, Tools
from grpo_kernels.decode import Draw

MAX_RESULT_CHARACTERS = 100_000


@dataclass
class Episode:
    """A sample in the making."""

    prompt: Prompt
    sample: Sample
    tools: Tools
    dialect: ToolFormat
    noise: Tensor  # [T], one number for each place in the completion
    seconds_left: float
    over: bool = False


class Episodes(Decoder):
    dialect: ToolFormat

    def __init__(self, text: Tokenization, options: SamplingOptions, funcs: Sequence[ToolFunc]) -> None:
        super().__init__(text, options)
        self.tools = Tools(funcs, options.parallel_tools)
        self.dialect = ToolFormat(text, self.tools)

    def _complete(self, policy: Policy, groups: Sequence[Group], noise: Noise, on_sampled: OnSampled) -> list[Group]:
        """Each turn of all episodes is decoded as one batch."""
        by_group = [self._begin(group, rows) for group, rows in zip(groups, noise, strict=True)]

        async def answer_all(turns: list[tuple[Episode, Draw]], may_call: bool) -> None:
            await asyncio.gather(*(self._take_turn(episode, draw, may_call) for episode, draw in turns))

        rounds, policy = 0, policy.in_turns()
        while live := [episode for episodes in by_group for episode in episodes if not episode.over]:
            may_call = rounds != self.options.max_tool_calling_iterations
            self.tools.main_thread.serve(answer_all(self._next_turns(policy, live), may_call))
            rounds += 1
        sampled = []
        for group, episodes in zip(groups, by_group, strict=True):
            sampled.append(replace(group, samples=[self._masked(episode.sample) for episode in episodes]))
            on_sampled(sampled[-1])
        return sampled

    def _masked(self, sample: Sample) -> Sample:
        is_ignored = sample.truncated and self.options.mask_truncated_completions
        return replace(sample, mask=[False] * len(sample.ids)) if is_ignored else sample

    def _begin(self, group: Group, noise: Tensor) -> list[Episode]:
        start = Sample(self.encode(group.prompt, f"row {group.index}"), [], [], logprobs=[])
        return [Episode(group.prompt, start, self.tools, self.dialect, row, self.options.tool_timeout) for row in noise]

    def _next_turns(self, policy: Policy, live: list[Episode]) -> list[tuple[Episode, Draw]]:
        """Episodes that are alike so far count as one prompt, so that more of them fit a batch."""
        alike: dict[tuple[tuple[int, ...], ...], list[Episode]] = {}
        for episode in live:
            alike.setdefault((tuple(episode.sample.prompt_ids), tuple(episode.sample.ids)), []).append(episode)
        contexts = [[*prompt, *ids] for prompt, ids in alike]
        noise = [torch.stack([episode.noise[len(ids) :] for episode in same]) for (_, ids), same in alike.items()]
        drawn: dict[int, list[Draw]] = {}
        self._draw(policy, contexts, noise, self.dialect.stop_ids, drawn.__setitem__)
        return [turn for number, same in enumerate(alike.values()) for turn in zip(same, drawn[number], strict=True)]

    async def _take_turn(self, episode: Episode, draw: Draw, may_call: bool) -> None:
        sample, text, dialect = episode.sample, self.text, episode.dialect
        ended, earlier = draw.ids[-1] in self.dialect.stop_ids, sample.messages or []
        written = draw.ids[:-1] if ended else draw.ids
        answer = text.answer(written, sample.prompt_ids + sample.ids, [] if sample.ids else episode.prompt)
        spelt = text.spell(written, skip_special_tokens=True)
        sample = sample.extended(draw.ids, draw.logprobs)
        sample = replace(sample, text=spelt, thought_length=text.thought_length(spelt, answer))
        said, calls, results = sample.answer, list[Call](), list[Result]()
        try:
            # A call that is only drafted in a thought is none. Its tags may be special tokens, which the text lacks.
            said, calls = dialect.read(text.spell(written) if answer is None else answer)
        except ValueError as error:
            results = [Result(f"Error: the call cannot be read: {error}.", "malformed")]
        if not (ended and may_call and (calls or results)):
            truncated = not ended or bool(calls or results)
            episode.sample = replace(sample, messages=[*earlier, assistant_message(spelt)], truncated=truncated)
            episode.over = True
            return

        for call in calls:
            results.append(await episode.tools.run(call, max(0, episode.seconds_left)))
            episode.seconds_left -= results[-1].seconds
        names = [call.name for call in calls] or [""]
        answers: list[Message] = [
            {"role": "tool", "name": name, "content": result.text[:MAX_RESULT_CHARACTERS]}
            for name, result in zip(names, results, strict=True)
        ]
        said, ids = spelt[: sample.thought_length] + said, dialect.results(answers, draw.ids[-1])
        episode.over = episode.seconds_left <= 0 or len(sample.ids) + len(ids) >= len(episode.noise)
        episode.sample = replace(
            sample if episode.over else sample.extended(ids, None),
            text=said,
            messages=[*earlier, assistant_message(said, calls), *answers],
            tool_faults=sample.tool_faults + [result.fault for result in results],
            truncated=episode.over,
        )


def make_decoder(text: Tokenization, options: SamplingOptions, tools: Sequence[ToolFunc] = ()) -> Decoder:
    return Episodes(text, options, tools) if tools else Decoder(text, options)
