"""One task of a run, wired up: its rows, rewards and gates for the trainer, and its examination."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from evaluation.heldout import SHOWN_STATE, Generated, Outcome, outcome_of
from grpo.episodes import Episodes
from grpo.given import pair, with_prompt
from grpo.group import Group, Sample
from grpo.policy import Policy
from grpo.processes import Processes
from grpo.rewards import Rewards
from grpo.rollout import Fill, add_logprobs, fill_replies, greedy_replies, sample_groups
from grpo.tasks import Task
from judge.types import Judge, Value
from launch.data import Data, typed
from launch.judging import judged_answers
from launch.settings import Settings
from problems.checks import check_functions
from problems.plain import Item, PlainRow, reference_in
from problems.prompt import student_prompt
from problems.record import Problem
from problems.rewards import TypedRewards, exploration
from problems.rows import answer_rows, format_rows

Functions = list[Callable[..., Any]]


class Course:
    def __init__(self, name: str, settings: Settings, data: Data, judge: Judge | None) -> None:
        self.name, self.data, self.judge = name, data.tasks[name], judge
        self._own = settings.all_tasks[name]
        self.config, self.reward = replace(settings.train, **self._own.train), self._own.reward
        self.judged = self.data.typed and judge is not None and self.reward.teacher == "judge"
        self._typed = TypedRewards(typed(data.pooled("train", "held_out", "development")), judge, self.reward)

    def task(self) -> Task:
        data, config, settings = self.data, self.config, dict(self._own.train)
        if config.objective == "sft":
            return Task(self.name, self._demonstrations(data.train), (), (), data.tools, self._own.weight, settings)
        if config.objective == "dpo" and (data.pairs or reference_in(data.train[0], "chosen")):
            return Task(self.name, self._given(data.pairs or data.train), weight=self._own.weight, settings=settings)
        functions, settings["reward_weights"], gates = self._rewards(whole=True)
        return Task(
            self.name, self.rows(data.train, config.seed), functions, gates, data.tools, self._own.weight, settings
        )

    def warm_up_rows(self) -> list[dict[str, Any]]:
        """The given answers; or else for typed problems, their format."""
        rows = self._demonstrations(self.data.answers)
        if not rows and self.config.objective != "sft":
            rows = format_rows(typed(self.data.train), self.config.seed, self.reward.fields)
        return [row | {"task": self.name} for row in rows] if self.name else rows

    def rows(self, items: Sequence[Item], seed: int) -> list[dict[str, Any]]:
        """A typed problem's row carries its label only if a verifier reads that."""

        def row(item: Item) -> dict[str, Any]:
            own = self.data.rubric.references(item)
            own |= {"baseline": baseline} if (baseline := reference_in(item, "baseline")) else {}
            if isinstance(item, Problem):
                return {"prompt": student_prompt(item, seed, self.reward.fields), "problem_id": item.id, **own}
            return {"prompt": self._given([item])[0]["prompt"], "judge_reference": reference_in(item, None), **own}

        return list(map(row, items))

    def judge_answers(self, items: Sequence[Item], processes: Processes, what: str) -> list[Value | None]:
        if self.judge and self.judged:
            return judged_answers(self.judge, typed(items), processes, what)
        return [None] * len(items)

    def examine(
        self, policy: Policy, processes: Processes, items: Sequence[Item], judged: Sequence[Value | None]
    ) -> list[Outcome]:
        """Greedy replies. Options come in an order fixed by each problem's id, so every model sees the same prompts."""

        def work(numbers: Sequence[int]) -> list[Outcome]:
            rows = self.rows([items[number] for number in numbers], seed=0)
            samples = greedy_replies(policy, [row["prompt"] for row in rows], self.config, self._fill(policy))
            self._score([Group(0, row["prompt"], [own]) for row, own in zip(rows, samples, strict=True)], rows, False)
            found = [self.outcome(items[n], own, judged[n]) for n, own in zip(numbers, samples, strict=True)]
            return [self._with_preference(own, items[n], policy) for n, own in zip(numbers, found, strict=True)]

        return processes.map(work, range(len(items)))

    def sample(self, policy: Policy, positions: Sequence[int]) -> list[Group]:
        """Scored groups for these of the training problems, as training would draw them."""
        rows = self.rows([self.data.train[position] for position in positions], self.config.seed)
        groups = [Group(position, row["prompt"], []) for position, row in zip(positions, rows, strict=True)]
        sample_groups(policy, groups, positions, self.config, self._fill(policy))
        self._score(groups, rows, whole=True)
        return groups

    def outcome(self, item: Item, sample: Sample, judged: Value | None) -> Outcome:
        marks = {own.name: sample.rewards[own.name] for own in self.reward.verifiers if not own.gate}
        checks = {name: None if score is None else score >= 1 for name, score in marks.items()} | sample.gates
        if isinstance(item, Problem):
            generated = Generated(sample.text, sample.truncated, math.exp(sum(sample.logprobs or ())))
            found = outcome_of(item, generated, judged, self.reward.fields)
        else:
            failure = "cut_off" if sample.truncated else "bad_call" if "malformed" in sample.tool_faults else None
            calls = [call["function"] for turn in sample.messages or () for call in turn.get("tool_calls", ())]
            text = "".join(f"{call['name']}({', '.join(map(str, call['arguments'].values()))}) " for call in calls)
            about = "plain", item.task, item.state[:SHOWN_STATE]
            found = Outcome(item.id, text + sample.text, None, failure, item.label, None, *about, None)
            reward = 0.0 if sample.violates else sample.reward and sample.reward / self.reward.plain_weight
            found = replace(found, right=checks.pop(self.reward.truth, None), reward=reward)
        return replace(found, id=f"{self.name}/{found.id}".lstrip("/"), checks=checks, tokens=sample.length)

    def _rewards(self, whole: bool) -> tuple[Functions, tuple[float, ...], Functions]:
        """Reward functions, their weights, and gates. Evaluation has no use for the `whole` of the reward."""
        reward, rubric = self.reward, self.data.rubric
        functions, weights, gates = list[Callable[..., Any]](), list[float](), rubric.functions(gates=True)
        if self.data.typed:
            functions, weights = (self._typed.functions(), [*reward.weights.values()]) if whole else ([], [])
            gates += self._typed.gates()
        elif self.judge:
            functions = check_functions(reward.asked, self.judge, gates=False)
            weights = [check.weight for check in reward.asked if not check.gate]
            gates += check_functions(reward.asked, self.judge, gates=True)
        if whole and self.data.tools and "exploration" in reward.model_fields_set:
            functions, weights = [*functions, exploration], [*weights, reward.exploration]
        weights += [own.weight for own in reward.verifiers if not own.gate]
        return functions + rubric.functions(gates=False), tuple(weights), gates

    def _score(self, groups: list[Group], rows: list[dict[str, Any]], whole: bool) -> None:
        functions, weights, gates = self._rewards(whole)
        Rewards(functions, replace(self.config, reward_weights=weights), gates, needed=False).score(groups, rows, None)

    def _fill(self, policy: Policy) -> Fill:
        return Episodes(self.data.tools, policy.text).fill if self.data.tools else fill_replies

    def _demonstrations(self, items: Sequence[Item]) -> list[dict[str, Any]]:
        return answer_rows(typed(items), self.config.seed, self.reward.fields) + self._given(items)

    def _given(self, items: Sequence[Item]) -> list[dict[str, Any]]:
        plain, keys = (item for item in items if isinstance(item, PlainRow)), ("completion", "chosen", "rejected")
        return [with_prompt({"prompt": row.prompt} | {key: row.columns.get(key) for key in keys}) for row in plain]

    def _with_preference(self, outcome: Outcome, item: Item, policy: Policy) -> Outcome:
        """With no verifier to say what is right, a held-out pair counts as right if its chosen side is the likelier."""
        if self.data.typed or self.reward.truth or not reference_in(item, "chosen"):
            return outcome
        group = Group(0, "", pair(self._given([item])[0], "a held-out pair", policy.text))
        add_logprobs(policy, [group], replace(self.config, temperature=1.0), "logprobs")
        chosen, rejected = (sum(sample.logprobs or ()) for sample in group.samples)
        return replace(outcome, right=chosen > rejected)


def typed_fields(courses: Sequence[Course]) -> Sequence[str] | None:
    return next((course.reward.fields for course in courses if course.data.typed), None)


class Exam:
    """A run's held-out problems, with the judge's answers to them."""

    def __init__(self, courses: Sequence[Course], processes: Processes) -> None:
        self._courses, self._processes = courses, processes
        self._judged = [own.judge_answers(own.data.held_out, processes, "held-out") for own in courses]

    def take(self, policy: Policy) -> list[Outcome]:
        parts = zip(self._courses, self._judged, strict=True)
        return [row for own, judged in parts for row in own.examine(policy, self._processes, own.data.held_out, judged)]
