"""A trained student, as a judge and as an examinee. It is asked with the prompt that it was trained on."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import torch
import transformers

from evaluation.exam import Examinee, options_probabilities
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
from judge.types import JudgeError, Probabilities, Question, Questions, State, Verdict, as_text, validated
from launch.student.card import name_of, prompt_format_of, read_card, spec_of, trained_folder, writing_of
from problems.prompt import PromptFormat, reply_text
from problems.record import Problem, answers_to

HEADROOM = 4  # With no gradient, the same memory holds this many times an update's tokens.

Ids = list[int]


def answer_probabilities(
    policy: Policy, prompt_format: PromptFormat, problems: Sequence[Problem]
) -> list[Probabilities | None]:
    """The probability of each valid answer. None for a problem that does not fit the model's context."""
    found: list[Probabilities | None] = [None] * len(problems)
    by_question = defaultdict(list)
    for number, problem in enumerate(problems):
        by_question[problem.question_id].append(number)
    for numbers in by_question.values():
        question = problems[numbers[0]].question
        replies = [policy.text.encode_reply(reply) for reply in _replies(question, prompt_format)]
        prompts = {number: policy.text.encode(prompt_format.prompt(problems[number])) for number in numbers}
        room = (policy.text.context or torch.inf) - max(map(len, replies))
        prompts = {number: ids for number, ids in prompts.items() if len(ids) <= room}
        read = _by_whole_replies if prompt_format.version == 1 else _by_forks
        for number, row in read(policy, prompts, replies):
            found[number] = dict(zip(question.options(), row, strict=True))
    return found


def _replies(question: Question, prompt_format: PromptFormat) -> list[str]:
    """Each valid reply, as far as the answer's end."""
    replies = [reply_text(question, answer) for answer in answers_to(question)]
    return [f"{reply[:-1]}," for reply in replies] if prompt_format.fields else replies


def _by_forks(policy: Policy, prompts: dict[int, Ids], replies: list[Ids]) -> Iterator[tuple[int, list[float]]]:
    """Wherever the replies' tokens differ, the probability is shared among the tokens on offer."""
    tree = tree_of(replies)
    for numbers in pack(list(prompts), lambda number: (len(prompts[number]), 0, 0), HEADROOM * policy.token_budget):
        yield from zip(numbers, policy.choose([prompts[number] for number in numbers], tree), strict=True)


@torch.no_grad()
def _by_whole_replies(policy: Policy, prompts: dict[int, Ids], replies: list[Ids]) -> Iterator[tuple[int, list[float]]]:
    """Each reply's likelihood, over the sum of them all."""
    groups = [
        Group(n, "", [Sample(prompt, ids, [True] * len(ids)) for ids in replies]) for n, prompt in prompts.items()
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
        self.prompt_format = (
            prompt_format_of(card) if fields is None else replace(prompt_format_of(card), fields=fields)
        )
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
        # One at a time, so that other requests get their turns. Different questions share no pass in any case.
        answers = [await self._batcher.submit(problem) for problem in problems]
        if None in answers:
            raise JudgeError(f"the request has {tokens} tokens; this model reads at most {self.policy.text.context}")
        return Verdict(validated(questions, dict(zip(questions, answers, strict=True))), self.name, tokens)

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

    async def probabilities(self, problem: Problem) -> Probabilities | None:
        return await options_probabilities(self, problem)

    async def close(self) -> None:
        pass


def generated(sample: Sample) -> Generated:
    text = separated(sample.text, sample.answer)
    return Generated(text, sample.truncated, math.exp(sum(sample.logprobs or ())), sample.length)
