"""A trained student, as a judge and as an examinee. It is asked with the prompt that it was trained on."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import torch
import transformers

from evaluation.exam import Examinee
from evaluation.outcomes import Generated
from evaluation.probabilities import tempered
from grpo.config import Config
from grpo.errors import SetupError
from grpo.model.batching import pack, pack_groups
from grpo.model.load import load_policy, load_text
from grpo.model.policy import Policy
from grpo.model.processes import Processes
from grpo.records import Group, Sample, samples_of
from grpo.sampling.decoder import Decoder, SamplingOptions
from grpo_kernels.choose import tree_of
from judge.batcher import Batcher, without_stalling
from judge.local import revision
from judge.thinking import separated
from judge.types import JudgeError, Probabilities, Question, Questions, State, Verdict, all_of, as_text, validated
from launch.student.card import name_of, prompt_format_of, read_card, spec_of, trained_folder, writing_of
from launch.student.lineage import read_lineage
from problems.prompt import PromptFormat, reply_text
from problems.record import Problem, answers_to

HEADROOM = 4  # With no gradient, the same memory holds this many times an update's tokens.


class _Asked(NamedTuple):
    number: int
    prompt: list[int]
    replies: list[list[int]]  # The very same list for problems that ask one question


def answer_probabilities(
    policy: Policy, prompt_format: PromptFormat, problems: Sequence[Problem]
) -> list[Probabilities | None]:
    """The probability of each valid answer. None for a problem that does not fit the model's context."""
    text, found = policy.text, dict[int, list[float]]()
    distinct = {problem.question_id: problem.question for problem in problems}
    written = {key: list(map(text.encode_reply, _replies(asked, prompt_format))) for key, asked in distinct.items()}
    # Problems whose prompts begin alike go through the model together, where that opening is read once.
    alike = defaultdict[str, dict[str, list[_Asked]]](lambda: defaultdict(list))
    for number, problem in enumerate(problems):
        asked = _Asked(number, text.encode(prompt_format.prompt(problem)), written[problem.question_id])
        if len(asked.prompt) + max(map(len, asked.replies)) <= (text.context or math.inf):
            alike["" if prompt_format.begins_with_state else problem.question_id][as_text(problem.state)].append(asked)
    for by_state in alike.values():
        found |= (_by_whole_replies if prompt_format.version == 1 else _by_forks)(policy, list(by_state.values()))
    # One question may list its options in several orders. The probabilities are in that of its `written` replies.
    return [
        dict(zip(distinct[problem.question_id].options(), found[number], strict=True)) if number in found else None
        for number, problem in enumerate(problems)
    ]


def _replies(question: Question, prompt_format: PromptFormat) -> list[str]:
    """Each valid reply, as far as the answer's end."""
    replies = [reply_text(question, answer) for answer in answers_to(question)]
    return [f"{reply[:-1]}," for reply in replies] if prompt_format.fields else replies


def _by_forks(policy: Policy, by_state: list[list[_Asked]]) -> Iterator[tuple[int, list[float]]]:
    """Wherever the replies' tokens differ, the probability is shared among the tokens on offer."""

    def shape(of_a_state: list[_Asked]) -> tuple[int, int, int]:
        return len(of_a_state) * max(len(asked.prompt) for asked in of_a_state), 0, 0

    distinct = {id(asked.replies): asked.replies for asked in chain(*by_state)}
    trees = {key: tree_of(replies) for key, replies in distinct.items()}
    for states in pack(by_state, shape, HEADROOM * policy.token_budget):
        numbers, prompts, replies = zip(*chain(*states), strict=True)
        yield from zip(numbers, policy.choose(prompts, [trees[id(each)] for each in replies]), strict=True)


@torch.no_grad()
def _by_whole_replies(policy: Policy, by_state: list[list[_Asked]]) -> Iterator[tuple[int, list[float]]]:
    """Each reply's likelihood, over the sum of them all. The problems ask one question."""
    groups = [
        Group(number, "", [Sample(prompt, ids, [True] * len(ids)) for ids in replies])
        for number, prompt, replies in chain(*by_state)
    ]
    for packed in pack_groups(groups, policy.token_budget, whole=True):
        logprobs, _ = policy.logprobs(samples_of(packed), 1.0)  # [B, T]
        rows = logprobs.sum(dim=1).view(len(packed), -1).double().softmax(1)  # [P, K]
        yield from zip((group.index for group in packed), rows.tolist(), strict=True)


def load_student(model: str, max_tokens: int) -> tuple[Policy, SamplingOptions]:
    card = read_card(model) or {"chat_template_kwargs": {"enable_thinking": False}}
    options = {key: card[key] for key in ("chat_template_kwargs", "load_in_4bit") if key in card}
    config = Config(model=str(trained_folder(model) or model), max_completion_length=max_tokens, **options)
    transformers.logging.disable_progress_bar()
    policy = load_policy(config, load_text(config), Processes(), trains=False)
    policy.text.frames_replies = card.get("frames_replies", True)  # A model with no card
    return policy, SamplingOptions.of(config)


class Student(Examinee):
    remote = False

    def __init__(self, model: str, fields: Sequence[str] | None = None, max_tokens: int = 512) -> None:
        """`model` may be a run's folder, or any model. One with no card gets the plain prompt, or these `fields`."""
        card = read_card(model) or {}
        if writing_of(card):
            raise SetupError(f"{model} was trained on plain prompts, and answers no typed problems")
        self.name, self.folder, self.spec = name_of(model), trained_folder(model), spec_of(card)
        self.judge, self.lineage, trained = self, read_lineage(model), prompt_format_of(card)
        self.prompt_format = trained if fields is None else replace(trained, fields=fields)
        self.policy, self._options = load_student(model, max_tokens)
        self._batcher = Batcher(self.answers, lambda problem: len(as_text(problem.state)))

    @cached_property
    def revision(self) -> str:
        return revision(str(self.folder))

    def answers(self, problems: Sequence[Problem]) -> list[Probabilities | None]:
        """At its temperature. None for a problem that is too long for it."""
        found = answer_probabilities(self.policy, self.prompt_format, problems)
        return [answer and tempered(answer, self.spec.temperature) for answer in found]

    async def ask(self, state: State, questions: Questions) -> Verdict:
        problems = [Problem.model_construct(state=state, question=question) for question in questions.values()]
        tokens = await without_stalling(lambda: sum(map(self._prompt_tokens, problems)), state, questions)
        if self.prompt_format.begins_with_state:
            answers = await all_of(map(self._batcher.submit, problems))
        else:  # They would share nothing, so other requests get their turns in between.
            answers = [await self._batcher.submit(problem) for problem in problems]
        if None in answers:
            raise JudgeError(f"the request has {tokens} tokens; this model reads at most {self.policy.text.context}")
        found = validated(questions, dict(zip(questions, answers, strict=True)))
        unseen = [name for name, question in questions.items() if self.lineage.never_asked(question)]
        return Verdict(found, self.name, tokens, unseen=unseen)

    def _prompt_tokens(self, problem: Problem) -> int:
        """A prompt that is too long is refused here, before it can hold up other requests in the batcher."""
        tokens, context = len(self.policy.text.encode(self.prompt_format.prompt(problem))), self.policy.text.context
        if context and tokens > context:
            raise JudgeError(f"the request has {tokens} tokens; this model reads at most {context}")
        return tokens

    async def replies(self, problems: Sequence[Problem], reverse: bool = False) -> list[Generated | None]:
        prompts = [self.prompt_format.prompt(problem, reverse=reverse) for problem in problems]
        return list(map(generated, Decoder(self.policy.text, self._options).greedy(self.policy, prompts)))

    async def samples(self, problems: Sequence[Problem], count: int) -> list[list[Generated]]:
        groups = [Group(n, self.prompt_format.prompt(problem), [], position=n) for n, problem in enumerate(problems)]
        groups = Decoder(self.policy.text, replace(self._options, num_generations=count)).fill(self.policy, groups)
        return [list(map(generated, group.samples)) for group in groups]


def generated(sample: Sample) -> Generated:
    text = separated(sample.text, sample.answer)
    return Generated(text, sample.truncated, math.exp(sum(sample.logprobs or ())), sample.length)
