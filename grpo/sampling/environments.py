"""Episodes that each act in an object of their own, as with TRL's `environment_factory`.

Its `reset(**row)` begins an episode, its `get_reward()` may score one, and its other public methods are tools.
"""

import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from grpo.errors import SetupError, blaming, located
from grpo.model.template import tidy
from grpo.model.tokens import Tokenization
from grpo.records import Group, Row, Rows, Sample
from grpo.sampling.decoder import SamplingOptions
from grpo.sampling.episodes import Episode, Episodes
from grpo.sampling.tool_formats import ToolFormat
from grpo.sampling.tools import ToolFunc, Tools

Factory = Callable[[], Any]
NO_PROMPT = [{"role": "user", "content": ""}]  # For `reset` to fill in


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
