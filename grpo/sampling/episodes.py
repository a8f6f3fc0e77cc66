"""Completions of several turns: the model writes, its tools answer, and it writes on.

An episode is one Sample. Its ids only ever grow, by what was sampled or by a result, and results are masked out.
"""

import asyncio
import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from grpo.errors import SetupError, blaming, located
from grpo.interfaces import OnSampled
from grpo.model.policy import Policy
from grpo.model.template import Call, assistant_message, tidy
from grpo.model.tokens import Tokenization
from grpo.records import Group, Message, Prompt, Row, Rows, Sample
from grpo.sampling.backend import Noise
from grpo.sampling.decoder import Decoder, SamplingOptions
from grpo.sampling.tool_formats import ToolFormat
from grpo.sampling.tools import Result, ToolFunc, Tools
from grpo_kernels.decode import Draw

Factory = Callable[[], Any]
MAX_RESULT_CHARACTERS = 100_000
NO_PROMPT = [{"role": "user", "content": ""}]  # For an environment's `reset` to fill in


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


@dataclass
class Lease:
    """An environment goes back to its pool when the last sample that holds this is gone, so that no reward can ask."""

    environment: Any


class Pool:
    """Environments of one kind. Making one may be costly, so each is reset and used again."""

    def __init__(self, factory: Factory) -> None:
        self._factory, self.made = factory, [factory()]
        self._idle = list(self.made)
        self.example, self.kind = self._idle[0], type(self._idle[0])
        if not callable(getattr(self.example, "reset", None)):
            raise SetupError(f"environment_factory gave a {self.kind.__name__}, which has no method reset")

    def lend(self) -> Lease:
        if not self._idle:
            self.made.append(self._factory())
            self._idle.append(self.made[-1])
        lease = Lease(self._idle.pop())
        weakref.finalize(lease, self._idle.append, lease.environment)
        return lease


Pools = Mapping[str | None, Pool]  # By the name that a row's "environment" gives, or under None if there is only one


def pools_of(factory: Factory | Mapping[str, Factory]) -> Pools:
    named = factory if isinstance(factory, Mapping) else {None: factory}
    if not named or not all(map(callable, named.values())):
        raise SetupError("environment_factory must be a class or a function, or a dict of them by name")
    return {name: Pool(make) for name, make in named.items()}


def own_rewards(pools: Pools) -> list[Callable[..., Any]]:
    """A reward function for each kind of environment that has `get_reward`. It passes over other kinds."""

    def reward_of(kind: Any) -> Callable[..., Any]:
        def plain(environments: Sequence[Any], **_: Any) -> list[Any]:
            return [each.get_reward() if type(each) is kind else None for each in environments]

        async def awaited(environments: Sequence[Any], **_: Any) -> list[Any]:
            return [await each.get_reward() if type(each) is kind else None for each in environments]

        reward = awaited if inspect.iscoroutinefunction(kind.get_reward) else plain
        reward.__name__ = kind.__name__
        return reward

    kinds = dict.fromkeys(pool.kind for pool in pools.values())
    return [reward_of(kind) for kind in kinds if hasattr(kind, "get_reward")]


class Environments(Episodes):
    """Episodes that each act in an object of their own, as with TRL's `environment_factory`.

    Its `reset(**row)` begins an episode, its `get_reward()` may score one, and its other public methods are tools.
    """

    def __init__(self, text: Tokenization, options: SamplingOptions, funcs: Sequence[ToolFunc], pools: Pools) -> None:
        super().__init__(text, options, funcs)
        self._pools, self._equipment = pools, {}
        for name, pool in pools.items():
            # What `reset` opens, such as an SQLite connection, may work only on its own thread.
            tools = Tools([*funcs, *_methods(pool.example)], parallel=False)
            tools.main_thread = self.tools.main_thread
            self._equipment[name] = tools, ToolFormat(text, tools)
        self.dialect = next(iter(self._equipment.values()))[1]

    def prepare(self, rows: Rows) -> Rows:
        lacks_prompts = len(rows) and isinstance(rows[0], Mapping) and "prompt" not in rows[0]
        return [{"prompt": NO_PROMPT, **row} for row in rows] if lacks_prompts else rows

    def check(self, row: Row, where: str) -> None:
        with located(where):
            self._equipment[self._name(row)][1].encode(row["prompt"])

    @blaming("environment_factory")
    def _begin(self, group: Group, noise: Tensor) -> list[Episode]:
        name, episodes = self._name(group.row), []
        tools, dialect = self._equipment[name]
        columns = {key: value for key, value in group.row.items() if name is None or key != "environment"}
        for row in noise:
            lease = self._pools[name].lend()
            *earlier, last = map(tidy, group.row["prompt"])
            observation = tidy({"role": "environment", "content": lease.environment.reset(**columns)})["content"]
            prompt = [*earlier, last | {"content": last["content"] + observation}]
            sample = Sample(dialect.encode(prompt), [], [], logprobs=[], prompt=prompt, lease=lease)
            self.text.check_fits(len(sample.prompt_ids), len(row), f"row {group.index}")
            bound = tools.with_methods(_methods(lease.environment))
            episodes.append(Episode(prompt, sample, bound, dialect, row, self.options.tool_timeout))
        return episodes

    def _name(self, row: Row) -> str | None:
        name = None if None in self._pools else row.get("environment")
        if name not in self._pools:
            raise SetupError(f'its "environment" is {name!r}, and must be one of {", ".join(map(str, self._pools))}')
        return name


def _methods(environment: Any) -> list[ToolFunc]:
    """Looked up on the class, so that no property is run."""
    names = [name for name, _ in inspect.getmembers(type(environment), inspect.isfunction)]
    return [getattr(environment, name) for name in names if name not in ("reset", "get_reward") and name[0] != "_"]


def make_decoder(
    text: Tokenization, options: SamplingOptions, tools: Sequence[ToolFunc] = (), pools: Pools | None = None
) -> Decoder:
    if pools:
        return Environments(text, options, tools, pools)
    return Episodes(text, options, tools) if tools else Decoder(text, options)
