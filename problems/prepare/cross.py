"""More questions of each text, whose answers follow from its label and its words.

If each kind of text is only ever asked one question, a student need not read the question, and it will answer a new one
as if it were an old one. Here each text is also asked whether words fit it, so the answer turns on the question alone.

Its own words are the easiest to find, and get a small model started on comparing a question with a text. Options, words
that are typical of its answer, and words that have been taken out of it then take that from spelling to meaning.
"""

import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from string import ascii_uppercase
from typing import Any, NamedTuple

from judge.types import Choice, Decision, Value, as_text
from problems.io.rows import folded
from problems.prepare.split import offers_of, state_key, wording_of
from problems.prepare.wordings import WHICH, some_wording
from problems.prepare.words import vocabulary_of, without, words_in
from problems.record import Problem, by_question, grouped

# The right answer to such a choice does not describe the text.
_ASKS_FOR_WHAT_IT_IS_NOT = re.compile(
    r"\b(not?|cannot|never|neither|without|least|except|missing|absent|lacks?|wrong|false)\b|n['\u2019]t"
)
# Such an option means nothing without its question, or without the other options.
_NO_CATEGORY = re.compile(
    r".?|\d+|yes|no|true|false|maybe|unknown|n/a|(other|none|neither|both|all|something else)\b.*"
)
MIN_OFFERS = 5  # Rows that must offer an option for it to be a category, and not an answer to one row's question

DROPPED, BORROWED, RENAMED = 0.4, 0.25, 0.1  # How often a choice's options are changed in each way
AS_CHOICE, MOST_WRONG = 0.4, 5  # How often words are offered as a choice, and how many beside the right one
EASY_SHARE, MOST_EASY = 3 / 16, 2400  # Of the problems that a run will see, those that come first and are easy
ENOUGH, MOST_ROUNDS = 32_000, 3  # Until there are so many problems, every text gets another round of new ones.

Variants = Iterator[tuple[Any, Any]]  # Each is a question and its label.


class Mix(NamedTuple):
    """What a text is asked besides its own question."""

    own_word: float  # The chance that it is asked about one of its own words
    hidden: float  # And that this word is taken out of it, so that only its meaning can tell
    typical_words: int  # How often about a word that is typical of its answer
    negated: float  # How often a decision asks whether a word does not fit
    as_decisions: bool = True  # Whether its options are asked about one by one


# Until a student can tell whether a word fits, negated questions would only cancel what the others teach.
EASY, LATER = Mix(0.8, 0.0, 1, 0.0), Mix(0.45, 0.75, 2, 0.35)


class _Fit(NamedTuple):
    right: str  # What describes a text
    wrong: list[str]  # And what does not


def crossed(
    problems: Sequence[Problem], seed: int, held_out: Sequence[Problem] = (), seen: int = ENOUGH
) -> list[Problem]:
    """In a random order of texts, with each text's problems together, so that one pass can read it for them all.

    None of them has the text of a `held_out` problem, or asks a question that only those do. Only the first `seen` may
    ever be trained on, so the easy start is a share of those. It takes at most a quarter of the texts.
    """
    rng, by_state, made = random.Random(seed), grouped(problems, state_key), list[Problem]()
    crosser, easy = _Crosser(problems, rng), min(EASY_SHARE * seen, MOST_EASY)
    for round_ in range(MOST_ROUNDS):
        for number, alike in enumerate(rng.sample(list(by_state.values()), len(by_state))):
            mix = EASY if round_ == 0 and len(made) < easy and number < len(by_state) / 4 else LATER
            made += [variant for problem in alike for variant in crosser.variants(problem, mix, len(alike) == 1)]
        if len(made) >= ENOUGH:
            break
    unseen = {offer for each in held_out for offer in offers_of(each.question)} - crosser.offers.keys()
    texts = set(map(state_key, held_out)) - by_state.keys()  # Less a word, one text can be another.
    return [each for each in made if state_key(each) not in texts and unseen.isdisjoint(offers_of(each.question))]


class _Crosser:
    def __init__(self, problems: Sequence[Problem], rng: random.Random) -> None:
        self._rng, self._vocabulary = rng, vocabulary_of(problems)
        self._rare = set(self._vocabulary.rare)
        self.offers = Counter(offer for problem in problems for offer in offers_of(problem.question))
        sorting = [alike[0] for alike in by_question(problems).values() if self._sorts_into_categories(alike[0])]
        self._categories = {name: text for each in sorting for name, text in each.question.options().items()}
        self._names = sorted(self._categories)

    def variants(self, problem: Problem, mix: Mix, is_alone: bool) -> list[Problem]:
        """Unless it `is_alone` in being asked of its text, "Is this good?" would leave open what it is about."""

        def asked_of(state: Any, variants: Variants) -> list[Problem]:
            return [Problem(state=state, question=new, label=label, task=problem.task) for new, label in variants]

        if problem.label is None:  # It is left to the judge.
            made = [problem]
        else:
            made = asked_of(problem.state, self._from_its_label(problem, mix, is_alone))
        if is_alone and self._rng.random() < mix.own_word:
            fit, state = self._own_word(problem), problem.state
            # JSON stays whole, and so does a text that would be left with no word to go by.
            if self._rng.random() < mix.hidden and isinstance(state, str) and len(words_in(state) & self._rare) > 1:
                state = without(fit.right, state)
            made += asked_of(state, self._about(fit, mix))
        return made

    def _from_its_label(self, problem: Problem, mix: Mix, is_alone: bool) -> Variants:
        question, label = problem.question, str(problem.label)
        if question.type == "choice" and self._sorts_into_categories(problem):
            yield self._with_other_options(question, label, may_borrow=is_alone)
            context = "" if is_alone else as_text(question.instructions)
            yield from self._decisions(self._option(question, label), mix, context) if mix.as_decisions else ()
        else:
            yield question, problem.label
        for _ in range(mix.typical_words if is_alone else 0):
            yield from self._about(self._typical_word(problem), mix)

    def _sorts_into_categories(self, problem: Problem) -> bool:
        """Whether it is a choice whose right option describes the text, as the others do not."""
        if problem.question.type != "choice" or _ASKS_FOR_WHAT_IT_IS_NOT.search(wording_of(problem.question)):
            return False
        offers = offers_of(problem.question)
        has_other_kinds = any(_NO_CATEGORY.fullmatch(option) for _, option in offers)
        return not has_other_kinds and all(self.offers[offer] >= MIN_OFFERS for offer in offers)

    def _about(self, fit: _Fit, mix: Mix) -> Variants:
        if fit.wrong and self._rng.random() < AS_CHOICE:
            wrong = self._rng.sample(fit.wrong, self._rng.randint(1, min(MOST_WRONG, len(fit.wrong))))
            yield Choice(instructions=self._rng.choice(WHICH), criteria=dict.fromkeys([fit.right, *wrong])), fit.right
        else:
            yield from self._decisions(fit, mix)

    def _decisions(self, fit: _Fit, mix: Mix, context: str = "") -> Variants:
        """On what fits and on what does not, so that yes and no are as common for every text and every wording."""
        is_negated = self._rng.random() < mix.negated
        wording = some_wording(self._rng, is_negated)
        for words in [fit.right, self._rng.choice(fit.wrong)] if fit.wrong else []:
            asked = f"{context} {wording.format(words)}".lstrip()
            yield Decision(instructions=asked), (words == fit.right) != is_negated

    def _option(self, question: Choice, label: str) -> _Fit:
        options = {name: _described(name, description) for name, description in question.options().items()}
        return _Fit(options.pop(label), list(options.values()))

    def _typical_word(self, problem: Problem) -> _Fit:
        right, wrong = list[str](), list[str]()
        for answer, words in self._typical(problem).items():
            (right if answer == problem.label else wrong).extend(words)
        return self._fit(problem, right, wrong)

    def _own_word(self, problem: Problem) -> _Fit:
        others = self._rng.choices(self._vocabulary.rare, k=MOST_WRONG) if self._rare else []
        fitting = [] if problem.label is None else self._typical(problem).get(problem.label, [])
        return self._fit(problem, words_in(problem.state) & self._rare, set(others) - set(fitting))

    def _typical(self, problem: Problem) -> dict[Value, list[str]]:
        return self._vocabulary.typical[wording_of(problem.question)]

    def _fit(self, problem: Problem, right: Iterable[str], wrong: Iterable[str]) -> _Fit:
        """The label alone says whether an option fits, even if the text has that word."""
        named = words_in(list(problem.question.options()))
        right, wrong = sorted(set(right) - named), sorted(set(wrong) - named - words_in(problem.state))
        return _Fit(self._rng.choice(right), wrong) if right else _Fit("", [])

    def _with_other_options(self, question: Choice, label: str, may_borrow: bool) -> tuple[Choice, str]:
        rng, options = self._rng, question.options()
        wrong = [name for name in options if name != label]
        if wrong and rng.random() < DROPPED:
            wrong = rng.sample(wrong, rng.randint(1, len(wrong)))
        criteria = {name: options[name] for name in (label, *wrong)}
        if may_borrow and rng.random() < BORROWED and len(options) < len(ascii_uppercase):
            # Another question's option is a wrong answer to this one, unless it shares a word with the right one.
            for name in rng.sample(self._names, min(2, len(self._names))):
                if name not in options and set(folded(label).split()).isdisjoint(folded(name).split()):
                    criteria[name] = self._categories[name]
        if rng.random() < RENAMED and len(criteria) <= len(ascii_uppercase):
            letters = dict(zip(rng.sample(list(criteria), len(criteria)), ascii_uppercase, strict=False))
            criteria = {letter: _described(name, criteria[name]) for name, letter in letters.items()}
            label = letters[label]
        return Choice(instructions=question.instructions, criteria=criteria), label


def _described(name: str, description: Any) -> str:
    return f"{name} ({as_text(description)})" if description else name
