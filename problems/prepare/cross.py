"""More questions of each text, whose labels follow from the one that it has.

If each kind of text is only ever asked one question, a student need not read the question, and it will answer a new one
as if it were an old one. Here one text gets a yes to one question and a no to the next, and options come and go.
"""

import random
import re
from collections.abc import Iterator, Sequence
from string import ascii_uppercase
from typing import Any

from judge.types import Choice, Decision, as_text
from problems.io.rows import folded
from problems.prepare.split import state_key, wording_of
from problems.record import Problem

# A choice's option as a decision, and as the opposite decision. Only the first wording of each keeps the question.
IS_IT = "{asked} Is it {option}?", "Is this {option}?", "Is this about {option}?", 'Does "{option}" describe this?'
IS_IT_NOT = "{asked} Is it something other than {option}?", "Is this not {option}?", "Is this unrelated to {option}?"
# The right answer to such a choice does not describe the text, and an option from elsewhere may be right too.
_ASKS_FOR_WHAT_IT_IS_NOT = re.compile(r"\b(not|no|never|least|except|missing|absent|lacks?|wrong|false)\b|n['\u2019]t")
# A decision in other words, and its opposite
AGAIN, OPPOSITE = ["{asked} Is the answer yes?"], ["{asked} Is the answer no?", "Is it wrong to say yes? {asked}"]
_SUBJECT = re.compile(r"(Is|Was|Does|Did|Could|Can|Will|Has) (this|it)(?= (a|an|the|about) )")

# How often each change is made
NEGATED, DROPPED, BORROWED, RENAMED = 0.3, 0.5, 0.25, 0.15

Variants = Iterator[tuple[Any, Any]]  # Each is a question and its label.


def crossed(problems: Sequence[Problem], seed: int, held_out: Sequence[Problem] = ()) -> list[Problem]:
    """In a random order of texts, with each text's problems together, so that one pass can read it for them all.

    None of them asks a question that only the `held_out` problems do.
    """
    rng, by_state, made = random.Random(seed), dict[str, list[Problem]](), list[Problem]()
    names = sorted({name for each in problems if each.question.type == "choice" for name in each.question.options()})
    for problem in problems:
        by_state.setdefault(state_key(problem), []).append(problem)
    for alike in rng.sample(list(by_state.values()), len(by_state)):
        made += [variant for problem in alike for variant in _variants(problem, names, rng, len(alike) == 1)]
    unseen = {wording_of(each.question) for each in held_out} - {wording_of(each.question) for each in problems}
    return [problem for problem in made if wording_of(problem.question) not in unseen]


def _variants(problem: Problem, names: Sequence[str], rng: random.Random, is_alone: bool) -> list[Problem]:
    """Without a label, a variant would be one more request to the judge."""
    question, label = problem.question, problem.label
    if label is None or question.type == "score":
        return [problem]
    if question.type == "decision":
        made = _of_a_decision(problem, rng)
    elif _ASKS_FOR_WHAT_IT_IS_NOT.search(folded(as_text(question.instructions))):
        return [problem]
    else:
        made = _of_a_choice(question, str(label), names, rng, is_alone)
    return [Problem(state=problem.state, question=asked, label=answer, task=problem.task) for asked, answer in made]


def _of_a_choice(question: Choice, label: str, names: Sequence[str], rng: random.Random, is_alone: bool) -> Variants:
    """Unless it `is_alone` in being asked of its text, "Is this good?" would leave open what it is about."""
    options = question.options()
    wrong = [name for name in options if name != label]
    # Another question's option is a wrong answer to this one, unless it shares a word with the right one.
    words = set(folded(label).split())
    foreign = [name for name in rng.sample(names, min(3, len(names))) if words.isdisjoint(folded(name).split())]
    foreign = [name for name in foreign if name not in options]

    offered = rng.sample(wrong, rng.randint(1, len(wrong))) if wrong and rng.random() < DROPPED else wrong
    offered = offered + foreign[:2] if rng.random() < BORROWED and len(options) < len(ascii_uppercase) else offered
    criteria = {name: options.get(name) for name in (label, *offered)}
    if rng.random() < RENAMED and len(criteria) <= len(ascii_uppercase):
        letters = dict(zip(rng.sample(list(criteria), len(criteria)), ascii_uppercase, strict=False))
        criteria = {letter: _described(name, criteria[name]) for name, letter in letters.items()}
        yield Choice(instructions=question.instructions, criteria=criteria), letters[label]
    else:
        yield Choice(instructions=question.instructions, criteria=criteria), label

    others = foreign if foreign and rng.random() < BORROWED else wrong
    for name in [label, *rng.sample(others, min(1, len(others)))]:
        is_negated = rng.random() < NEGATED
        wordings = IS_IT_NOT if is_negated else IS_IT
        wording = rng.choice(wordings) if is_alone else wordings[0]
        asked = wording.format(asked=as_text(question.instructions), option=_described(name, options.get(name)))
        yield Decision(instructions=asked), (name == label) != is_negated


def _of_a_decision(problem: Problem, rng: random.Random) -> Variants:
    asked, label = as_text(problem.question.instructions), bool(problem.label)
    yield problem.question, label
    if any(problem.question.options().values()):  # What its yes and no are said to mean would not carry over.
        return
    if rng.random() >= 2 * NEGATED:
        as_choice = Choice(instructions=asked, criteria={"yes": None, "no": None}), "yes" if label else "no"
        yield rng.choice([as_choice, (Decision(instructions=rng.choice(AGAIN).format(asked=asked)), label)])
    elif _SUBJECT.match(asked):
        yield Decision(instructions=_SUBJECT.sub(r"\g<0> not", asked, count=1)), not label
    else:
        yield Decision(instructions=rng.choice(OPPOSITE).format(asked=asked)), not label


def _described(name: str, description: Any) -> str:
    return f"{name} ({as_text(description)})" if description else name
