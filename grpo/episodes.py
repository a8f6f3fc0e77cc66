"""Completions of several turns: the model writes, its tools answer, and it writes on.

An episode is one Sample. Its ids only ever grow, by what was sampled or by a result, and results are masked out.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from grpo.calls import Dialect, assistant_message
from grpo.config import Config
from grpo.group import Group, Message, Sample
from grpo.policy import Policy
from grpo.rewards import background_loop
from grpo.rollout import OnSampled, draw_replies
from grpo.text import Text
from grpo.tools import Call, Result, ToolFunc, Tools
from grpo_kernels.decode import Draw

MAX_RESULT_CHARACTERS = 100_000


@dataclass
class Episode:
    sample: Sample
    noise: Tensor  # [T], one number for each place in the completion
    seconds_left: float
    over: bool = False


class Episodes:
    def __init__(self, funcs: Sequence[ToolFunc], text: Text) -> None:
        self.tools, self._text = Tools(funcs), text
        self.dialect = Dialect(text, self.tools.schemas)

    def fill(
        self, policy: Policy, groups: Sequence[Group], noise: Sequence[Tensor], config: Config, on_sampled: OnSampled
    ) -> None:
        """`rollout.fill_replies` with tools. Each turn of all episodes is decoded as one batch."""
        episodes = []
        for group, rows in zip(groups, noise, strict=True):
            prompt_ids = self.dialect.encode(group.prompt)
            self._text.check_fits(len(prompt_ids), config.max_completion_length, f"row {group.index}")
            for row in rows:
                group.samples.append(Sample(prompt_ids, [], [], logprobs=[], messages=[]))
                episodes.append(Episode(group.samples[-1], row, config.tool_timeout))

        async def answer_all(turns: list[tuple[Episode, Draw]], may_call: bool) -> None:
            await asyncio.gather(*(self._take_turn(*turn, may_call) for turn in turns))

        rounds = 0
        while live := [episode for episode in episodes if not episode.over]:
            work = answer_all(self._draw(policy, live, config), rounds != config.max_tool_calling_iterations)
            asyncio.run_coroutine_threadsafe(work, background_loop()).result()
            rounds += 1
        for episode in episodes:
            if episode.sample.truncated and config.mask_truncated_completions:
                episode.sample.mask = [False] * len(episode.sample.ids)
        for group in groups:
            on_sampled(group)

    def _draw(self, policy: Policy, live: list[Episode], config: Config) -> list[tuple[Episode, Draw]]:
        """Episodes that are alike so far count as one prompt, so that more of them fit a batch."""
        alike: dict[tuple[tuple[int, ...], ...], list[Episode]] = {}
        for episode in live:
            alike.setdefault((tuple(episode.sample.prompt_ids), tuple(episode.sample.ids)), []).append(episode)
        contexts = [[*prompt, *ids] for prompt, ids in alike]
        noise = [torch.stack([own.noise[len(ids) :] for own in episodes]) for (_, ids), episodes in alike.items()]
        drawn: dict[int, list[Draw]] = {}
        draw_replies(policy, contexts, noise, self._text.stop_ids([]), config, drawn.__setitem__)
        return [turn for number, own in enumerate(alike.values()) for turn in zip(own, drawn[number], strict=True)]

    async def _take_turn(self, episode: Episode, draw: Draw, may_call: bool) -> None:
        sample = episode.sample
        assert sample.messages is not None
        extend(sample, draw.ids, draw.logprobs)
        sample.text, ended = self._text.decode(draw.ids, []), draw.ids[-1] in self._text.stop_ids([])
        said, calls, results = sample.text, list[Call](), list[Result]()
        try:
            # A call's tags may be special tokens, which the text leaves out.
            said, calls = self.dialect.read(self._text.tokenizer.decode(draw.ids[:-1]))
        except ValueError as error:
            results = [Result(f"Error: the call cannot be read: {error}.", "malformed")]
        if not (ended and may_call and (calls or results)):
            sample.messages.append(assistant_message(sample.text, []))
            episode.over, sample.truncated = True, not ended or bool(calls or results)
            return

        results += [await self._run(call, episode) for call in calls]
        names = [call.name for call in calls] or [""]
        answers: list[Message] = [
            {"role": "tool", "name": name, "content": result.text[:MAX_RESULT_CHARACTERS]}
            for name, result in zip(names, results, strict=True)
        ]
        sample.messages += [assistant_message(said, calls), *answers]
        sample.tool_faults += [result.fault for result in results]
        sample.text, ids = said, self.dialect.results(answers)
        if episode.seconds_left <= 0 or len(sample.ids) + len(ids) >= len(episode.noise):
            episode.over = sample.truncated = True
        else:
            extend(sample, ids, None)

    async def _run(self, call: Call, episode: Episode) -> Result:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + episode.seconds_left
        try:
            result = await asyncio.wait_for(self.tools.run(call), episode.seconds_left)
        except TimeoutError:
            episode.seconds_left = 0
            return Result("Error: out of time.", "timed_out")
        episode.seconds_left = deadline - loop.time()
        return result


def extend(sample: Sample, ids: list[int], logprobs: list[float] | None) -> None:
    """With no `logprobs`, the ids are not the model's own."""
    sample.ids += ids
    sample.mask += [logprobs is not None] * len(ids)
    sample.inserted += len(ids) if logprobs is None else 0
    if sample.logprobs is not None:
        sample.logprobs += logprobs or [0.0] * len(ids)
