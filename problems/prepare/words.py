"""Words that describe a text, found with no labels but those that it has. Crossed problems ask about them."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from judge.types import Value, as_text
from problems.io.rows import folded
from problems.prepare.split import state_key, wording_of
from problems.record import Problem

_WORD = re.compile(r"\b[^\W\d_]{4,20}\b")
COMMON = 0.012  # A word in a larger share of all texts says little about any of them.
# A word is typical of an answer if that many of the texts with it have that answer, and it is hardly by chance.
MIN_TEXTS, MIN_SHARE, MIN_Z, MOST_TYPICAL = 3, 0.8, 2.2, 8


@dataclass(frozen=True)
class Vocabulary:
    rare: list[str]  # Each as often as texts have it
    typical: dict[str, dict[Value, list[str]]]  # By a question's wording, and its answer


def words_in(problem: Problem) -> set[str]:
    return set(_WORD.findall(folded(as_text(problem.state))))


def vocabulary_of(problems: Sequence[Problem]) -> Vocabulary:
    """A word that only one text has is left out, as it is often a name or a slip."""
    counts = Counter(word for problem in {state_key(p): p for p in problems}.values() for word in words_in(problem))
    most = max(MIN_TEXTS * 4, COMMON * len(problems))
    rare = {word for word, count in counts.items() if 1 < count <= most}
    texts = defaultdict[str, dict[Value, list[set[str]]]](lambda: defaultdict(list))
    for problem in problems:
        if problem.label is not None:
            texts[wording_of(problem.question)][problem.label].append(words_in(problem) & rare)
    typical = {wording: _typical(by_answer) for wording, by_answer in texts.items()}
    return Vocabulary([word for word in sorted(rare) for _ in range(counts[word])], typical)


def _typical(texts: dict[Value, list[set[str]]]) -> dict[Value, list[str]]:
    """Such as "boring" for a bad review, from the words of the texts that have each answer to one question."""
    counts = {answer: Counter(word for words in alike for word in words) for answer, alike in texts.items()}
    overall, found = sum(counts.values(), Counter[str]()), {}
    for answer, alike in texts.items():
        share = len(alike) / sum(map(len, texts.values()))
        z = {
            word: (count - share * overall[word]) / math.sqrt(overall[word] * share * (1 - share))
            for word, count in counts[answer].items()
            if share < 1 and count >= max(MIN_TEXTS, MIN_SHARE * overall[word])
        }
        if words := sorted((word for word in z if z[word] >= MIN_Z), key=lambda word: (-z[word], word)):
            found[answer] = words[:MOST_TYPICAL]
    return found
