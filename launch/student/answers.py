"""A model's probability for each answer to a problem. Unlike sampling, this never gives junk."""

from collections.abc import Iterator, Sequence

import torch

from grpo.model.batching import pack, pack_groups
from grpo.model.policy import Policy
from grpo.records import Group, Sample, samples_of
from grpo_kernels.choose import tree_of
from judge.types import Probabilities, Question
from problems.prompt import Wording, reply_text
from problems.record import Problem, answers_to

HEADROOM = 4  # With no gradient, the same memory holds this many times an update's tokens.

Ids = list[int]


def answer_probabilities(policy: Policy, wording: Wording, problems: Sequence[Problem]) -> list[Probabilities | None]:
    """None for a problem that does not fit the model's context."""
    found: list[Probabilities | None] = [None] * len(problems)
    for question, numbers in _by_question(problems):
        replies = [policy.text.encode_reply(reply) for reply in _replies(question, wording)]
        prompts = {number: policy.text.encode(wording.prompt(problems[number])) for number in numbers}
        room = (policy.text.context or torch.inf) - max(map(len, replies))
        prompts = {number: ids for number, ids in prompts.items() if len(ids) <= room}
        read = _by_whole_replies if wording.version == 1 else _by_forks
        for number, row in read(policy, prompts, replies):
            found[number] = dict(zip(question.options(), row, strict=True))
    return found


def _by_question(problems: Sequence[Problem]) -> list[tuple[Question, list[int]]]:
    numbers: dict[str, list[int]] = {}
    for number, problem in enumerate(problems):
        numbers.setdefault(problem.question_id, []).append(number)
    return [(problems[own[0]].question, own) for own in numbers.values()]


def _replies(question: Question, wording: Wording) -> list[str]:
    """Each valid reply, as far as the answer's end."""
    replies = [reply_text(question, answer) for answer in answers_to(question)]
    return [f"{reply[:-1]}," for reply in replies] if wording.fields else replies


def _by_forks(policy: Policy, prompts: dict[int, Ids], replies: list[Ids]) -> Iterator[tuple[int, list[float]]]:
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
