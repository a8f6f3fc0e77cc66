"""Completions of several turns: the model writes, its tools answer, and it writes on.

An episode is one Sample. Its ids only ever grow, by what was sampled or by a result, and results are masked out.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from grpo.interfaces import OnSampled
from grpo.model.messages import Call, assistant_message
from grpo.model.policy import Policy
from grpo.model.tokens import Tokenization
from grpo.records import Group, Message, Prompt, Sample, samples_of
from grpo.sampling.decoder import Decoder, SamplingOptions
from grpo.sampling.tool_formats import ToolFormat
from grpo.sampling.tools import Result, ToolFunc, Tools
from grpo_kernels.decode import Draw

MAX_RESULT_CHARACTERS = 100_000


@dataclass
class Episode:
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

    def _complete(
        self, policy: Policy, groups: Sequence[Group], noise: Sequence[Tensor], on_sampled: OnSampled
    ) -> None:
        """Each turn of all episodes is decoded as one batch."""
        episodes = []
        for group, rows in zip(groups, noise, strict=True):
            episodes += self._begin(group, rows)
            group.samples += [episode.sample for episode in episodes[-len(rows) :]]

        async def answer_all(turns: list[tuple[Episode, Draw]], may_call: bool) -> None:
            await asyncio.gather(*(self._take_turn(episode, draw, may_call) for episode, draw in turns))

        rounds, policy = 0, policy.in_turns()
        while live := [episode for episode in episodes if not episode.over]:
            may_call = rounds != self.options.max_tool_calling_iterations
            self.tools.main_thread.serve(answer_all(self._next_turns(policy, live), may_call))
            rounds += 1
        for sample in samples_of(groups):
            if sample.truncated and self.options.mask_truncated_completions:
                sample.mask = [False] * len(sample.ids)
        for group in groups:
            on_sampled(group)

    def _begin(self, group: Group, noise: Tensor) -> list[Episode]:
        prompt_ids = self.encode(group.prompt, f"row {group.index}")
        samples = [Sample(prompt_ids, [], [], logprobs=[], messages=[]) for _ in noise]
        shared, seconds = (self.tools, self.dialect), self.options.tool_timeout
        return [Episode(group.prompt, own, *shared, row, seconds) for own, row in zip(samples, noise, strict=True)]

    def _next_turns(self, policy: Policy, live: list[Episode]) -> list[tuple[Episode, Draw]]:
        """Episodes that are alike so far count as one prompt, so that more of them fit a batch."""
        alike: dict[tuple[tuple[int, ...], ...], list[Episode]] = {}
        for episode in live:
            alike.setdefault((tuple(episode.sample.prompt_ids), tuple(episode.sample.ids)), []).append(episode)
        contexts = [[*prompt, *ids] for prompt, ids in alike]
        noise = [torch.stack([own.noise[len(ids) :] for own in episodes]) for (_, ids), episodes in alike.items()]
        drawn: dict[int, list[Draw]] = {}
        self._draw(policy, contexts, noise, self.dialect.stop_ids, drawn.__setitem__)
        return [turn for number, own in enumerate(alike.values()) for turn in zip(own, drawn[number], strict=True)]

    async def _take_turn(self, episode: Episode, draw: Draw, may_call: bool) -> None:
        sample = episode.sample
        assert sample.messages is not None
        text, dialect, ended = self.text, episode.dialect, draw.ids[-1] in self.dialect.stop_ids
        written = draw.ids[:-1] if ended else draw.ids
        answer = text.answer(written, sample.prompt_ids + sample.ids, [] if sample.ids else episode.prompt)
        sample.extend(draw.ids, draw.logprobs)
        sample.text = text.spell(written, skip_special_tokens=True)
        sample.thought_length = text.thought_length(sample.text, answer)
        said, calls, results = sample.answer, list[Call](), list[Result]()
        try:
            # A call that is only drafted in a thought is none. Its tags may be special tokens, which the text lacks.
            said, calls = dialect.read(text.spell(written) if answer is None else answer)
        except ValueError as error:
            results = [Result(f"Error: the call cannot be read: {error}.", "malformed")]
        if not (ended and may_call and (calls or results)):
            sample.messages.append(assistant_message(sample.text))
            episode.over, sample.truncated = True, not ended or bool(calls or results)
            return

        for call in calls:
            results.append(await episode.tools.run(call, max(0, episode.seconds_left)))
            episode.seconds_left -= results[-1].seconds
        names = [call.name for call in calls] or [""]
        answers: list[Message] = [
            {"role": "tool", "name": name, "content": result.text[:MAX_RESULT_CHARACTERS]}
            for name, result in zip(names, results, strict=True)
        ]
        sample.text = sample.text[: sample.thought_length] + said
        sample.messages += [assistant_message(sample.text, calls), *answers]
        sample.tool_faults += [result.fault for result in results]
        ids = dialect.results(answers, draw.ids[-1])
        if episode.seconds_left <= 0 or len(sample.ids) + len(ids) >= len(episode.noise):
            episode.over = sample.truncated = True
        else:
            sample.extend(ids, None)


def make_decoder(text: Tokenization, options: SamplingOptions, tools: Sequence[ToolFunc] = ()) -> Decoder:
    return Episodes(text, options, tools) if tools else Decoder(text, options)
