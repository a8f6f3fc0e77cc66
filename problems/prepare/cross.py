"""More questions of each text, whose answers follow from its label and its words.

If each kind of text is only ever asked one question, a student need not read the question, and it will answer a new one
as if it were an old one. Here each text is also asked whether words fit it, so the answer turns on the question alone.

Its own words are the easiest to find, and get a small model started on comparing a question with a text. Without them
it guesses for hundreds of steps. Options, and words that are typical of its answer, then take that from spelling to
meaning.
"""

import random
import re
from collections.abc import Iterator, Sequence
from string import ascii_uppercase
from typing import Any, NamedTuple

from judge.types import Choice, Decision, as_text
from problems.io.rows import folded
from problems.prepare.split import state_key, wording_of
from problems.prepare.words import vocabulary_of, words_in
from problems.record import Problem

IS_IT = (
    "Is this {}?",
    "Is this about {}?",
    'Does "{}" describe this?',
    "Does this have to do with {}?",
    "Would you call it {}?",
    "Does the text sound {}?",
    "Is the writer talking of {}?",
    "Is it a case of {}?",
)
IS_IT_NOT = "Is this not {}?", "Is this unrelated to {}?", "Is it something other than {}?", "Is the text free of {}?"
WHICH = "Which word goes with this?", "Which of these has to do with it?", "What is this closest to?"
# The right answer to such a choice does not describe the text, and an option from elsewhere may be right too.
_ASKS_FOR_WHAT_IT_IS_NOT = re.compile(r"\b(not|no|never|least|except|missing|absent|lacks?|wrong|false)\b|n['\u2019]t")

DROPPED, BORROWED, RENAMED = 0.4, 0.25, 0.1  # How often a choice's options are changed in each way
AS_CHOICE, MOST_WRONG = 0.4, 5  # How often words are offered as a choice, and how many beside the right one
FIRST_TEXTS = 800  # Or a quarter of them, if that is fewer

Variants = Iterator[tuple[Any, Any]]  # Each is a question and its label.


class Mix(NamedTuple):
    """What a text is asked besides its own question."""

    own_word: float  # How often it is asked about one of its own words
    typical_words: int  # About how many that are typical of its answer
    negated: float  # How often a decision asks whether a word does not fit
    as_decisions: bool = True  # Whether its options are asked about one by one


# Until a student can tell whether a word fits, negated questions would only cancel what the others teach.
FIRST, LATER = Mix(0.8, 1, 0.0), Mix(0.2, 2, 0.2)


class _Fit(NamedTuple):
    right: str  # What describes a text
    wrong: list[str]  # And what does not


_NOTHING = _Fit("", [])


def crossed(problems: Sequence[Problem], seed: int, held_out: Sequence[Problem] = ()) -> list[Problem]:
    """In a random order of texts, with each text's problems together, so that one pass can read it for them all.

    None of them asks a question that only the `held_out` problems do.
    """
    rng, by_state, made = random.Random(seed), dict[str, list[Problem]](), list[Problem]()
    crosser = _Crosser(problems, rng)
    for problem in problems:
        by_state.setdefault(state_key(problem), []).append(problem)
    for number, alike in enumerate(rng.sample(list(by_state.values()), len(by_state))):
        mix = FIRST if number < min(FIRST_TEXTS, len(by_state) / 4) else LATER
        made += [variant for problem in alike for variant in crosser.variants(problem, mix, len(alike) == 1)]
    unseen = {wording_of(each.question) for each in held_out} - {wording_of(each.question) for each in problems}
    return [problem for problem in made if wording_of(problem.question) not in unseen]


class _Crosser:
    def __init__(self, problems: Sequence[Problem], rng: random.Random) -> None:
        self._rng, self._vocabulary = rng, vocabulary_of(problems)
        self._rare = set(self._vocabulary.rare)
        self._names = sorted({name for p in problems if p.question.type == "choice" for name in p.question.options()})

    def variants(self, problem: Problem, mix: Mix, is_alone: bool) -> list[Problem]:
        """Unless it `is_alone` in being asked of its text, "Is this good?" would leave open what it is about."""
        made = [] if problem.label is None else [*self._from_its_label(problem, mix, is_alone)]
        if is_alone and self._rng.random() < mix.own_word:
            made += self._about(self._own_word(problem), mix)
        variants = [Problem(state=problem.state, question=new, label=label, task=problem.task) for new, label in made]
        return [problem, *variants] if problem.label is None else variants  # So a judge gets no more requests.

    def _from_its_label(self, problem: Problem, mix: Mix, is_alone: bool) -> Variants:
        question, asked, label = problem.question, as_text(problem.question.instructions), str(problem.label)
        if question.type != "choice" or _ASKS_FOR_WHAT_IT_IS_NOT.search(folded(asked)):
            yield question, problem.label
        else:
            yield self._with_other_options(question, label)
            if mix.as_decisions:
                yield from self._decisions(self._option(question, label), mix, "" if is_alone else asked)
        for _ in range(mix.typical_words if is_alone else 0):
            yield from self._about(self._typical_word(problem), mix)

    def _about(self, fit: _Fit, mix: Mix) -> Variants:
        if fit.wrong and self._rng.random() < AS_CHOICE:
            wrong = self._rng.sample(fit.wrong, self._rng.randint(1, min(MOST_WRONG, len(fit.wrong))))
            yield Choice(instructions=self._rng.choice(WHICH), criteria=dict.fromkeys([fit.right, *wrong])), fit.right
        else:
            yield from self._decisions(fit, mix)

    def _decisions(self, fit: _Fit, mix: Mix, context: str = "") -> Variants:
        """On what fits and on what does not, so that yes and no are as common for every text."""
        for words in [fit.right, self._rng.choice(fit.wrong)] if fit.wrong else []:
            is_negated = self._rng.random() < mix.negated
            asked = self._rng.choice(IS_IT_NOT if is_negated else IS_IT).format(words)
            yield Decision(instructions=f"{context} {asked}".lstrip()), (words == fit.right) != is_negated

    def _option(self, question: Choice, label: str) -> _Fit:
        options = {name: _described(name, description) for name, description in question.options().items()}
        return _Fit(options.pop(label), list(options.values()))

    def _typical_word(self, problem: Problem) -> _Fit:
        typical, has = self._vocabulary.typical[wording_of(problem.question)], words_in(problem)
        right = [word for answer, words in typical.items() if answer == problem.label for word in words]
        wrong = [word for answer, words in typical.items() if answer != problem.label for word in words]
        wrong = [word for word in wrong if word not in has]
        return _Fit(self._rng.choice(right), wrong) if right else _NOTHING

    def _own_word(self, problem: Problem) -> _Fit:
        has = words_in(problem)
        if not (own := sorted(has & self._rare)):
            return _NOTHING
        return _Fit(self._rng.choice(own), sorted(set(self._rng.choices(self._vocabulary.rare, k=MOST_WRONG)) - has))

    def _with_other_options(self, question: Choice, label: str) -> tuple[Choice, str]:
        rng, options = self._rng, question.options()
        wrong = [name for name in options if name != label]
        if wrong and rng.random() < DROPPED:
            wrong = rng.sample(wrong, rng.randint(1, len(wrong)))
        if rng.random() < BORROWED and len(options) < len(ascii_uppercase):
            # Another question's option is a wrong answer to this one, unless it shares a word with the right one.
            words, foreign = set(folded(label).split()), rng.sample(self._names, min(2, len(self._names)))
            wrong += [name for name in foreign if name not in options and words.isdisjoint(folded(name).split())]
        criteria = {name: options.get(name) for name in (label, *wrong)}
        if rng.random() < RENAMED and len(criteria) <= len(ascii_uppercase):
            letters = dict(zip(rng.sample(list(criteria), len(criteria)), ascii_uppercase, strict=False))
            criteria = {letter: _described(name, criteria[name]) for name, letter in letters.items()}
            label = letters[label]
        return Choice(instructions=question.instructions, criteria=criteria), label


def _described(name: str, description: Any) -> str:
    return f"{name} ({as_text(description)})" if description else name
