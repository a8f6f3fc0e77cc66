"""One task of a settings file, wired up: its prompts, its teacher, and the `Task` that the trainer is given."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from grpo.model.tokens import Tokenization
from grpo.records import Prompt, Rows, Sample
from grpo.rewards import RewardFunc, Rewards
from grpo.sampling.decoder import SamplingOptions
from grpo.sampling.episodes import make_decoder
from grpo.sampling.given import with_prompt
from grpo.tasks import Task
from judge.thinking import separated
from judge.types import Judge, Value
from launch.prepare.data import TaskData
from launch.settings.schema import Settings
from problems.io import code
from problems.label import Teacher
from problems.plain import Item, reference_in, typed
from problems.prompt import PromptFormat, answer_rows, format_rows, reply_text, written_replies
from problems.record import Problem, answers_to, by_question
from problems.rewards import review
from problems.rewards.text import TextRewards, rules
from problems.rewards.typed import ExactRewards, TypedRewards, exploration

Paid = list[tuple[RewardFunc, float]]  # Reward functions, each with its weight


class RunTask:
    """Its items are all typed problems or all plain rows. Only the former use `prompt_format` and `teacher`."""

    def __init__(
        self, name: str, run: Settings, data: TaskData, text: Tokenization, judge: Judge | None, wording: PromptFormat
    ) -> None:
        settings, free_text = run.all_tasks[name], run.free_text
        self.name, self.settings, self.reward, self.data, self.judge = name, settings, settings.reward, data, judge
        self.config = config = replace(run.train, **settings.train)
        self.decoder = make_decoder(text, SamplingOptions.of(config), data.tools)
        self.prompt_format = replace(wording, fields=self.reward.fields)
        self.judged = data.typed and judge is not None and self.reward.imitates_judge  # Whether it imitates a judge
        uses_labels = self.reward.teacher != "judge" or config.objective == "sft"
        self.teacher = Teacher(judge if self.judged else None, uses_labels)
        self.free_text = free_text
        # The verifier that says what is right. Beside a judge of free text, one that is not named may only be a rule.
        self.truth = (self.reward.accuracy or "") if free_text else self.reward.truth
        self.rules = data.verifiers.gates + (rules(free_text.max_words) if free_text else [])  # Gates with no judge

        # Evaluation marks a typed reply by its answer, and needs only the verifiers and gates beside that.
        paid, gates = self._judged_parts()
        self.marking = self.rewards_of(self._task([], [] if data.typed else paid, gates))
        if data.tools and "exploration" in self.reward.model_fields_set:
            paid = [*paid, (exploration, self.reward.exploration)]
        self.sampled = self._task([], paid, gates)  # What pays sampled replies, with no rows yet

        # Hashes of the files of the user's tools and verifiers, by the names that the trainer gives those
        prefix = f"{name}: " if name else ""
        tools = zip(data.tools, settings.problems.tools, strict=True)
        self.tool_code = {prefix + tool.__name__: code.fingerprint(spec) for tool, spec in tools}
        users = [verifier for verifier in self.reward.verifiers if ":" in verifier.use]
        self.code = self.tool_code | {prefix + verifier.name: code.fingerprint(verifier.use) for verifier in users}

    def id_of(self, item: Item) -> str:
        """Of its outcome, as two tasks may have the same item."""
        return f"{self.name}/{item.id}".lstrip("/")

    def row(self, item: Item, seed: int = 0) -> dict[str, Any]:
        """It carries a label only if a verifier reads that. With the one seed, every model sees the same prompts."""
        row: dict[str, Any]
        if isinstance(item, Problem):
            row = {"prompt": self.prompt_format.prompt(item, seed), "problem_id": item.id}
        else:
            column = self.free_text and self.free_text.reference  # Otherwise, the first of the usual ones
            reference = reference_in(item, column or None) if column or not self.free_text else None
            row = {"prompt": given_row(item)["prompt"], "judge_reference": reference}
            row |= {"judge_rubric": reference_in(item, self.reward.rubric)} if self.reward.rubric else {}
        baseline = reference_in(item, "baseline")
        return row | self.data.verifiers.references(item) | ({"baseline": baseline} if baseline else {})

    def as_judged(self, prompt: Prompt, sample: Sample) -> str:
        """The reply as a judge reads it."""
        final = separated(sample.text, sample.answer)
        return review.reply_text(sample.completion(prompt), final, has_tools=bool(self.data.tools))

    def for_trainer(self) -> Task:
        data, objective = self.data, self.config.objective
        unrewarded = Task(self.name, [], weight=self.settings.weight, settings=self.settings.train)
        if objective == "sft":
            return replace(unrewarded, train_dataset=self._demonstrations(data.train), tools=data.tools)
        if objective == "dpo" and (data.pairs or reference_in(data.train[0], "chosen")):
            return replace(unrewarded, train_dataset=list(map(given_row, data.pairs or data.train)))
        if objective == "exact":
            return self._exact_task()
        return replace(self.sampled, train_dataset=[self.row(item, self.config.seed) for item in data.train])

    def warm_up_rows(self) -> list[dict[str, Any]]:
        """The given answers; or else for typed problems their format, unless the objective teaches that by itself."""
        rows = self._demonstrations(self.data.answers)
        if not rows and self.data.typed and self.config.objective not in ("sft", "exact"):
            rows = format_rows(typed(self.data.train), self.config.seed, self.prompt_format)
        return [row | {"task": self.name} for row in rows] if self.name else rows

    def rewards_of(self, task: Task) -> Rewards:
        """To score replies outside the trainer."""
        return Rewards(task.reward_funcs, task.gates, task.settings["reward_weights"], self.config.reward_timeout)

    def check_lengths(self, place: Callable[[Item], str]) -> str | None:
        """Refuses a prompt that is too long, by its file and line. Returns a warning if a valid reply is too long."""
        text, limit = self.decoder.text, self.config.max_completion_length
        for item in self.data.items:
            prompt = self.row(item, self.config.seed)["prompt"]
            if not self.data.typed or not text.surely_fits(prompt, limit):
                self.decoder.encode(prompt, place(item))
        shortest: dict[str, Any] = {"confidence": 0.5, "reason": "It is so."}
        fields = {name: shortest[name] for name in self.reward.fields}
        questions = [alike[0].question for alike in by_question(typed(self.data.items)).values()]
        replies = {reply_text(question, answer, **fields) for question in questions for answer in answers_to(question)}
        tokens, longest = max(((len(text.encode_reply(reply)) + 1, reply) for reply in replies), default=(0, ""))
        warning = f"Warning: the reply {longest} takes {tokens} tokens, so it will be cut off."
        return f"{warning} Raise train.max_completion_length." if tokens > limit else None

    def _judged_parts(self) -> tuple[Paid, list[RewardFunc]]:
        """The rewards and gates that come from the teacher or the judge."""
        if self.data.typed:
            parts = TypedRewards(typed(self.data.items), self.teacher, self.judge, self.reward)
            return list(zip(parts.functions(), self.reward.weights.values(), strict=True)), parts.gates()
        if not self.judge:
            return [], []
        text = TextRewards(self.judge, self.reward, bool(self.data.tools))
        return list(zip(text.functions(), self.reward.judged_weights.values(), strict=True)), text.gates()

    def _task(self, rows: Rows, paid: Paid, gates: list[RewardFunc]) -> Task:
        """With the verifiers beside those rewards and gates."""
        verifiers = [verifier for verifier in self.reward.verifiers if not verifier.gate]
        functions: list[Any] = [function for function, _ in paid] + self.data.verifiers.rewards
        for function in functions:  # A judge or a verifier that fails on a reply has not found it bad.
            function.none_is_neutral = True
        weights = *(weight for _, weight in paid), *(verifier.weight for verifier in verifiers)
        settings = {**self.settings.train, "reward_weights": weights}
        return Task(self.name, rows, functions, self.rules + gates, self.data.tools, self.settings.weight, settings)

    def _exact_task(self) -> Task:
        """Each row lists its valid replies. Where a label is the target, the others get none, so it lists only that."""
        problems = self.data.crossed or typed(self.data.train)
        reward, seed = self.reward.without_free_text(), self.config.seed

        def replies(problem: Problem, label: Value | None = None) -> list[str]:
            answers = answers_to(problem.question) if label is None else [label]
            return written_replies(problem, answers, seed, self.reward.fields)

        rows, shared = [], {key: replies(alike[0]) for key, alike in by_question(problems).items()}
        for problem in problems:
            label = problem.label if self.teacher.knows(problem) else None
            is_shared = label is None and not self.reward.fields  # A reason quotes the problem's own state.
            candidates = shared[problem.question_id] if is_shared else replies(problem, label)
            rows.append(self.row(problem, seed) | {"candidates": candidates})
        parts = ExactRewards(problems, self.teacher, self.judge, reward)
        return self._task(rows, list(zip(parts.functions(), reward.weights.values(), strict=True)), parts.gates())

    def _demonstrations(self, items: Sequence[Item]) -> list[dict[str, Any]]:
        if self.data.typed:
            return answer_rows(typed(items), self.config.seed, self.prompt_format)
        return list(map(given_row, items))


def given_row(row: Any) -> dict[str, Any]:
    """A plain row's prompt with the completions that came with it: a demonstration, or a pair."""
    completions = {key: row.columns.get(key) for key in ("completion", "chosen", "rejected")}
    return with_prompt({"prompt": row.prompt} | completions)
