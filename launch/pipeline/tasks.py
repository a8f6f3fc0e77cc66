"""One task of a run, wired up: its rows, rewards and gates for the trainer, and how its replies are marked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from evaluation.outcomes import SHOWN_STATE, Outcome, outcome_of
from grpo.config import Config
from grpo.model.policy import Policy
from grpo.model.tokens import Tokenization
from grpo.records import Group, Sample
from grpo.rewards import RewardFunc, Rewards
from grpo.sampling.decoder import SamplingOptions
from grpo.sampling.episodes import make_decoder
from grpo.sampling.given import pair, with_prompt
from grpo.tasks import Task
from judge.types import Judge, Value
from launch.prepare.data import TaskData
from launch.settings.schema import TaskSettings
from launch.student.model import generated
from problems.io import code
from problems.label import Teacher
from problems.plain import Item, PlainRow, reference_in, typed
from problems.prompt import PromptFormat, answer_rows, format_rows, reply_text, written_replies
from problems.record import Problem, answers_to, by_question
from problems.rewards.review import check_functions
from problems.rewards.typed import ExactRewards, TypedRewards, exploration
from problems.verifiers.marking import Mark, tool_calls


@dataclass
class Scoring:
    functions: list[RewardFunc]
    weights: list[float]
    gates: list[RewardFunc]

    def score(self, groups: Sequence[Group], timeout: float | None) -> list[Group]:
        return Rewards(self.functions, self.gates, self.weights, timeout).score(groups)


class RunTask:
    """What typed problems and plain rows have in common."""

    judged = False  # Whether a judge's answers are what is imitated
    training: Scoring
    marking: Scoring  # As much of that as evaluation needs

    def __init__(
        self, name: str, own: TaskSettings, data: TaskData, config: Config, text: Tokenization, judge: Judge | None
    ):
        self.name, self.data, self.judge, self.reward, self._own = name, data, judge, own.reward, own
        self.config = replace(config, **own.train)
        self.decoder = make_decoder(text, SamplingOptions.of(self.config), data.tools)
        self._wire_rewards()
        # By the names that the trainer gives them, a hash of the files of each tool and each verifier of the user's
        prefix = f"{name}: " if name else ""
        tools = {prefix + tool.__name__: spec for tool, spec in zip(data.tools, own.problems.tools, strict=True)}
        specs = tools | {prefix + verifier.name: verifier.use for verifier in own.reward.verifiers}
        self.tool_names = set(tools)
        self.code = {key: code.fingerprint(spec) for key, spec in specs.items() if ":" in spec}

    def for_trainer(self) -> Task:
        data, objective, settings = self.data, self.config.objective, dict(self._own.train)
        if objective == "sft":
            return Task(self.name, self._demonstrations(data.train), (), (), data.tools, self._own.weight, settings)
        if objective == "dpo" and (data.pairs or reference_in(data.train[0], "chosen")):
            return Task(self.name, _given(data.pairs or data.train), weight=self._own.weight, settings=settings)
        rows, scoring = [self.row(item, self.config.seed) for item in data.train], self.training
        settings["reward_weights"] = tuple(scoring.weights)
        return Task(self.name, rows, scoring.functions, scoring.gates, data.tools, self._own.weight, settings)

    def warm_up_rows(self) -> list[dict[str, Any]]:
        """The given answers; or else for typed problems, their format."""
        rows = self._demonstrations(self.data.answers) or self._format_rows()
        return [row | {"task": self.name} for row in rows] if self.name else rows

    def row(self, item: Any, seed: int = 0) -> dict[str, Any]:
        """It carries a label only if a verifier reads that. With the one seed, every model sees the same prompts."""
        baseline = reference_in(item, "baseline")
        return self.data.rubric.references(item) | ({"baseline": baseline} if baseline else {})

    @torch.no_grad()
    def outcome(self, item: Any, sample: Sample, judged: Value | None, policy: Policy) -> Outcome:
        found = self._outcome(item, sample, judged, policy)
        found = replace(found, id=f"{self.name}/{found.id}".lstrip("/"), tokens=sample.length)
        found = replace(found, truncated=sample.truncated, messages=sample.messages, answer_length=len(sample.answer))
        return self.marked(found, sample)

    def marked(self, outcome: Outcome, sample: Sample) -> Outcome:
        """With all that the verifiers and gates have made of `sample`."""
        marks = {own.name: sample.rewards[own.name] for own in self.reward.verifiers if not own.gate}
        return replace(outcome, checks={name: Mark(score).passed for name, score in marks.items()} | sample.gates)

    def check_lengths(self, place: Callable[[Item], str]) -> list[str]:
        """Refuses a prompt that is too long, by its file and line. Returns any warnings."""
        for item in self.data.items:
            self.decoder.encode(self.row(item, self.config.seed)["prompt"], place(item))
        return []

    def _with_verifiers(self, functions: list[RewardFunc], weights: list[float], gates: list[RewardFunc]) -> Scoring:
        rubric, own_weights = self.data.rubric, [own.weight for own in self.reward.verifiers if not own.gate]
        return Scoring(functions + rubric.rewards, weights + own_weights, rubric.gates + gates)

    def _format_rows(self) -> list[dict[str, Any]]:
        return []

    def _wire_rewards(self) -> None:
        raise NotImplementedError

    def _demonstrations(self, items: list[Any]) -> list[dict[str, Any]]:
        raise NotImplementedError

    def _outcome(self, item: Any, sample: Sample, judged: Value | None, policy: Policy) -> Outcome:
        raise NotImplementedError


class TypedTask(RunTask):
    wording = PromptFormat()  # Set once all of the run's tasks are known

    def row(self, item: Problem, seed: int = 0) -> dict[str, Any]:
        return {"prompt": self.wording.prompt(item, seed), "problem_id": item.id, **super().row(item)}

    def check_lengths(self, place: Callable[[Item], str]) -> list[str]:
        text, limit = self.decoder.text, self.config.max_completion_length
        for problem in typed(self.data.items):
            prompt = self.wording.prompt(problem, self.config.seed)
            if not text.surely_fits(prompt, limit):
                self.decoder.encode(prompt, place(problem))
        least: dict[str, Any] = {"confidence": 0.5, "reason": "It is so."}
        fields = {name: least[name] for name in self.reward.fields}
        questions = [alike[0].question for alike in by_question(typed(self.data.items)).values()]
        replies = {reply_text(question, answer, **fields) for question in questions for answer in answers_to(question)}
        tokens, longest = max((len(text.encode_reply(reply)) + 1, reply) for reply in replies)
        warning = f"Warning: the reply {longest} takes {tokens} tokens, so it will be cut off."
        return [f"{warning} Raise train.max_completion_length."] if tokens > limit else []

    def _wire_rewards(self) -> None:
        self.judged = self.judge is not None and self.reward.imitates_judge
        uses_labels = self.reward.teacher != "judge" or self.config.objective == "sft"
        self.teacher = Teacher(self.judge if self.judged else None, uses_labels)
        parts = TypedRewards(typed(self.data.items), self.teacher, self.judge, self.reward)
        self.training = self._with_verifiers(parts.functions(), list(self.reward.weights.values()), parts.gates())
        self.marking = self._with_verifiers([], [], parts.gates())

    def _format_rows(self) -> list[dict[str, Any]]:
        if self.config.objective in ("sft", "exact"):  # They teach the format by themselves.
            return []
        return format_rows(typed(self.data.train), self.config.seed, self.wording)

    def _demonstrations(self, items: list[Problem]) -> list[dict[str, Any]]:
        return answer_rows(items, self.config.seed, self.wording)

    def _outcome(self, item: Problem, sample: Sample, judged: Value | None, policy: Policy) -> Outcome:
        return outcome_of(item, generated(sample), judged, self.reward.fields)


class ExactTask(TypedTask):
    """Each row lists its valid replies. Where a label is the target, the others would get none, so it lists that."""

    def for_trainer(self) -> Task:
        problems, reward, seed = typed(self.data.train), self.reward.without_free_text(), self.config.seed
        parts = ExactRewards(problems, self.teacher, self.judge, reward)
        scoring = self._with_verifiers(parts.functions(), list(reward.weights.values()), parts.gates())
        every_reply = {key: self._replies(alike[0]) for key, alike in by_question(problems).items()}
        rows = []
        for problem in problems:
            is_own = self.teacher.knows(problem) or self.reward.fields
            replies = self._replies(problem, by_label=True) if is_own else every_reply[problem.question_id]
            rows.append(self.row(problem, seed) | {"candidates": replies})
        settings = {**self._own.train, "reward_weights": tuple(scoring.weights)}
        return Task(self.name, rows, scoring.functions, scoring.gates, weight=self._own.weight, settings=settings)

    def _replies(self, problem: Problem, by_label: bool = False) -> list[str]:
        label = problem.label if by_label and self.teacher.knows(problem) else None
        answers = answers_to(problem.question) if label is None else [label]
        return written_replies(problem, answers, self.config.seed, self.reward.fields)


class PlainTask(RunTask):
    def row(self, item: PlainRow, seed: int = 0) -> dict[str, Any]:
        return {"prompt": _given([item])[0]["prompt"], "judge_reference": reference_in(item, None), **super().row(item)}

    def _wire_rewards(self) -> None:
        asked = self.reward.asked
        functions, gates = check_functions(asked, self.judge) if self.judge else ([], [])
        weights = [check.weight for check in asked if not check.gate]
        self.training = self.marking = self._with_verifiers(functions, weights, gates)
        if self.data.tools and "exploration" in self.reward.model_fields_set:
            self.training = self._with_verifiers([*functions, exploration], [*weights, self.reward.exploration], gates)

    def _demonstrations(self, items: list[PlainRow]) -> list[dict[str, Any]]:
        return _given(items)

    def _outcome(self, item: PlainRow, sample: Sample, judged: Value | None, policy: Policy) -> Outcome:
        failure = "cut_off" if sample.truncated else "bad_call" if "malformed" in sample.tool_faults else None
        calls = [f"{name}({', '.join(map(str, own.values()))}) " for name, own in tool_calls(sample.messages or ())]
        about = "plain", item.task, item.state[:SHOWN_STATE]
        found = Outcome(item.id, "".join(calls) + sample.text, None, failure, item.label, None, *about, None)
        if not self.reward.truth and reference_in(item, "chosen"):
            # With no verifier to say what is right, a held-out pair is right if its chosen side is the likelier.
            logprobs, _ = policy.logprobs(pair(_given([item])[0], "a held-out pair", policy.text), 1.0)  # [2, T]
            return replace(found, right=bool(logprobs[0].sum() > logprobs[1].sum()))
        return found

    def marked(self, outcome: Outcome, sample: Sample) -> Outcome:
        checks = super().marked(outcome, sample).checks
        right = checks.pop(self.reward.truth, outcome.right)
        reward = 0.0 if sample.violates else sample.reward and sample.reward / self.reward.plain_weight
        unscored = bool(self.reward.truth) and right is None
        return replace(outcome, right=right, reward=reward, checks=checks, unscored=unscored)


def _given(rows: Sequence[Any]) -> list[dict[str, Any]]:
    keys = "completion", "chosen", "rejected"
    return [with_prompt({"prompt": row.prompt} | {key: row.columns.get(key) for key in keys}) for row in rows]
