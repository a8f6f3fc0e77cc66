"""Tasks: prompts with their own rewards, gates, tools and objective. Most runs have one."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, islice
from typing import Any

from grpo.errors import RewardDown, RewardError, SetupError
from grpo.interfaces import Objective, Sampler
from grpo.model.policy import Policy
from grpo.model.processes import Processes
from grpo.prompts import Prompts, Stream, check_row, is_stream
from grpo.records import Group, Row, Rows, State, samples_of
from grpo.rewards import RewardFunc, Rewards, Scoring
from grpo.sampling.decoder import Decoder
from grpo.sampling.tools import ToolFunc

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 30.0  # Seconds to wait for rewards that are down
FIRST_TRIES = 4  # Of later prompts, before any pause


@dataclass(frozen=True)
class Task:
    """One of several in a run. The update follows the sum of their gradients, each times its `weight`."""

    name: str
    train_dataset: Rows
    reward_funcs: RewardFunc | Sequence[RewardFunc] = ()
    gates: Sequence[RewardFunc] = ()
    tools: Sequence[ToolFunc] = ()
    weight: float = 1.0
    settings: Mapping[str, Any] = field(default_factory=dict)  # Where it departs from the run's Config


@dataclass
class Round:
    """A step's groups, sampled before their turn."""

    groups: list[Group]  # Only this process's share of them need have samples.
    step: int  # How many updates had been made by then
    scoring: Scoring | None = None  # Of that share, until its result is taken


class ActiveTask:
    """A Task that has been checked, with its stream of prompts. Each process samples and scores its share of them."""

    def __init__(
        self, task: Task, objective: Objective, decoder: Decoder, sampler: Sampler, processes: Processes, where: str
    ) -> None:
        self.name, self.weight, self.objective, self.decoder = task.name, task.weight, objective, decoder
        self.sampler = objective.sampler(sampler, decoder, rewarded=bool(task.reward_funcs))
        self.offline, self._processes = self.sampler.offline, processes
        if self.offline:
            if task.reward_funcs or task.gates:
                name = objective.config.objective
                raise SetupError(f"{name} on given completions has no use for reward_funcs or gates")
            objective.config = replace(objective.config, temperature=1.0)
        elif not task.reward_funcs:
            raise SetupError("reward_funcs must be a function, or a list of at least one")
        decoder.backend.check(processes.count)
        if not self.sampler.draws:
            objective.config = replace(objective.config, max_redraws=0)
        self.config = config = objective.config
        weights = config.reward_weights
        # A call that is made ahead may have to queue behind those of all the steps before it.
        timeout = config.reward_timeout and config.reward_timeout * (config.rounds_ahead + 1)
        self.rewards = Rewards(task.reward_funcs, task.gates, weights, timeout, config.normalizes_each_reward)
        self.prompts = (self._stream if is_stream(task.train_dataset) else self._list)(task.train_dataset, where)
        self.ahead: dict[int, Round] = {}  # By the position of its first prompt

        # What, besides its Config, makes a run the run it is
        self.identity: dict[str, Any] = {"train_dataset": self.prompts.fingerprint, "reward_funcs": self.rewards.names}
        self.identity |= {"gates": self.rewards.gates, "tools": [tool.__name__ for tool in task.tools]}
        self.functions = self.rewards.funcs | {tool.__name__: tool for tool in task.tools}
        if task.name:
            self.functions = {f"{task.name}: {name}": func for name, func in self.functions.items()}
            self.identity |= {"weight": task.weight, "settings": dict(task.settings)}
            self.identity = {f"{task.name}: {key}": value for key, value in self.identity.items()}

    def _list(self, given: Rows, where: str) -> Prompts | Stream:
        rows, config = self.sampler.prepare(given), self.config
        prompts = Prompts(rows, where, config.prompts_per_step, config.seed, config.shuffle_dataset)
        with self._processes.progress(len(rows), "row") as bar:
            for number, row in enumerate(rows):
                self.sampler.check(row, f"{where}[{number}]")
                bar.update()
        return prompts

    def _stream(self, rows: Any, where: str) -> Prompts | Stream:
        def checked(given: Row, place: str) -> Row:
            (row,) = self.sampler.prepare([given])
            check_row(row, place)
            self.sampler.check(row, place)
            return row

        config = self.config
        if config.max_steps < 1:
            raise SetupError(f"{where} has no length, so set max_steps")
        rows = rows.shuffle(seed=config.seed) if config.shuffle_dataset and hasattr(rows, "shuffle") else rows
        size = math.ceil(config.max_steps / config.updates_per_round) * config.prompts_per_step
        return Stream(rows, where, size, checked, config.rounds_ahead * config.prompts_per_step)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.prompts.epoch_size / self.config.prompts_per_step) * self.config.updates_per_round

    @property
    def max_steps(self) -> int:
        config = self.config
        return config.max_steps if config.max_steps > 0 else math.ceil(config.num_train_epochs * self.steps_per_epoch)

    def draw(self, number: int, state: State) -> list[Group]:
        start = state.prompts_drawn.get(self.name, 0)
        state.prompts_drawn[self.name] = start + number
        return self._prompts_from(start, number)

    def _prompts_from(self, start: int, number: int) -> list[Group]:
        return [self.prompts.at(position) for position in range(start, start + number)]

    def sample(self, groups: list[Group], policy: Policy, state: State) -> list[Group]:
        """A slow reward, such as a judge on another machine, may start on the coming rows and on each sampled group."""
        if early := self.ahead.get(groups[0].position):
            return early.groups

        def fill(share: list[Group]) -> list[Group]:
            has_next = state.global_step + self.config.updates_per_round < state.max_steps
            looks = has_next and self.rewards.looks_ahead and not self.config.rounds_ahead
            coming = [self.prompts.at(group.position + self.config.prompts_per_step) for group in share if looks]
            self.rewards.prefetch([group.row for group in (*share, *coming)])
            sampled = self.sampler.fill(policy, share, partial(self.rewards.preview, state))
            return self.objective.measure(sampled, policy)

        if self.sampler.draws:
            policy.release_gradients()
        return self.fill_shares(groups, policy, fill)

    def sample_ahead(self, groups: list[Group], policy: Policy, state: State) -> None:
        """With `steps_ahead`, sees that these groups and those of the next rounds are sampled, and being scored.

        At 2, step 5 samples the groups of step 7, and then trains on its own, which were sampled at step 3. So the step
        alone decides which weights sample which prompts, and a reward's speed never does.
        """
        if not self.config.rounds_ahead:
            return
        first, size = groups[0].position, len(groups)
        self.ahead = {first: Round(groups, state.global_step)} | self.rounds_from(first)
        turns = range(state.global_step, state.max_steps, self.config.updates_per_round)[: self.config.rounds_ahead + 1]
        for start, turn in zip(count(first, size), turns):
            if start not in self.ahead:
                sampled = self.sample(self._prompts_from(start, size), policy, state)
                self.ahead[start] = Round(sampled, state.global_step)
            self._begin_scoring(self.ahead[start], turn, state)

    def _begin_scoring(self, early: Round, turn: int, state: State) -> None:
        """Unless that is under way. An outage that it met may be over by now."""
        met_outage = early.scoring and early.scoring.done() and isinstance(early.scoring.exception(), RewardDown)
        if (share := self._processes.share(early.groups)) and (met_outage or not early.scoring):
            with state.waiting():  # For the plain functions
                early.scoring = self.rewards.begin(share, self._state_at(early, turn, state), in_background=True)

    def _state_at(self, early: Round, turn: int, state: State) -> State:
        """What a reward may know of a step that is still to come. It is the same whenever the call is made."""
        return State(state.max_steps, turn, epoch=early.groups[0].position / self.prompts.epoch_size)

    def rounds_from(self, position: int) -> dict[int, Round]:
        return {start: early for start, early in self.ahead.items() if start >= position}

    def fill_shares(
        self, groups: list[Group], policy: Policy, fill: Callable[[list[Group]], list[Group]]
    ) -> list[Group]:
        """The groups, with samples in this process's share of them. Every process must make the call."""
        if self.sampler.draws:
            self.decoder.backend.sync(policy)
        share, filled = list(self._processes.share(groups)), dict[int, Group]()

        def fill_share() -> None:  # What it returned would be sent to every process.
            filled.update({group.position: group for group in fill(share)} if share else {})

        self._processes.together(fill_share)
        return [filled.get(group.position, group) for group in groups]

    def score(self, groups: list[Group], policy: Policy, state: State) -> list[Group]:
        """Every process's groups with their rewards, on every process.

        A step in which nothing can be scored is no step. Its rewards may be down, and then it waits for them. Or its
        prompts may be beyond them, and then it takes later ones.
        """
        if self.offline:
            return self.score_once(groups, state)
        starts, logged = count(groups[-1].position + 1, len(groups)), self.rewards.take_metrics()

        def attempt(some: list[Group]) -> list[Group] | None:
            self.rewards.metrics = list(logged)  # What a failed attempt logged is dropped.
            with state.waiting():
                scored = self.score_once(some, state)
            return scored if any(sample.has_score for sample in samples_of(scored)) else None

        def with_later_prompts(tries: int) -> list[Group] | None:
            for start in islice(starts, tries):
                later = self._prompts_from(start, len(groups))
                if instead := attempt(self.sample(later, policy, state)):
                    if scored := attempt(groups):  # An outage ended just then.
                        return scored
                    skipped = "no reward could score any reply, so later prompts were taken"
                    state.warnings.setdefault("skipped", f"at step {state.global_step + 1}, {skipped}.")
                    state.prompts_drawn[self.name] = start + len(groups)
                    return instead
            return None

        pause, since = FIRST_PAUSE, None
        while True:
            try:
                if scored := attempt(groups) or with_later_prompts(1 if since else FIRST_TRIES):
                    return scored
                cause: Exception = RewardError("no reward function has given any score")
            except RewardDown as error:
                cause = error
            since = since or time.monotonic()
            self._wait(pause, since, cause, state)
            pause = min(2 * pause, LONGEST_PAUSE)

    def score_once(self, groups: list[Group], state: State) -> list[Group]:
        early = self.ahead.get(groups[0].position)

        def score(share: Sequence[Group]) -> list[Group]:
            if not (early and early.scoring):
                return self.rewards.score(share, self._state_at(early, state.global_step, state) if early else state)
            scoring, early.scoring = early.scoring, None  # Another attempt must ask again.
            return self.rewards.collect(scoring)

        if early and self.sampler.draws:
            self.rewards.metrics.append(("staleness", state.global_step - early.step, 1))
        return self._processes.map(lambda share: list(map(_detached, score(share))), groups)

    def _wait(self, pause: float, since: float, cause: Exception, state: State) -> None:
        """Raises once `reward_patience` has run out, or a signal has come. All processes decide alike."""
        patience, processes = self.config.reward_patience, self._processes
        waited = max(processes.gather(time.monotonic() - since))
        if waited >= patience or any(processes.gather(bool(state.signals))):
            saved = f"The run is saved at step {state.global_step}." if state.global_step else "Nothing was trained."
            advice = "Run it again to resume. To wait longer, raise reward_patience."
            raise RewardError(f"gave up on a step after {waited:.0f} s: {cause}. {saved} {advice}") from cause.__cause__
        if pause == FIRST_PAUSE:
            processes.say(f"Warning: {cause}. Step {state.global_step + 1} waits for up to {patience:g} s.")
        with state.waiting():
            _sleep(min(pause, patience - waited), state)


def _sleep(seconds: float, state: State) -> None:
    """A signal ends it early."""
    end = time.monotonic() + seconds
    while not state.signals and (left := end - time.monotonic()) > 0:
        time.sleep(min(left, 0.2))


def _detached(group: Group) -> Group:
    """Without its row and environments, which may hold what cannot be sent to another process."""
    samples = [replace(sample, lease=None) if sample.lease else sample for sample in group.samples]
    return replace(group, row={}, samples=samples)


def find_task(tasks: Sequence[ActiveTask], name: str | None) -> ActiveTask:
    found = next((task for task in tasks if task.name == name or len(tasks) == 1), None)
    if not found:
        raise SetupError(f"the task must be named, as one of {', '.join(task.name for task in tasks)}; not {name!r}")
    return found
