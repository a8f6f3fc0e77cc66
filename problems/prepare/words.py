"""Words that describe a text, found with no labels but those that it has."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from judge.types import Value
from problems.io.rows import folded
from problems.prepare.split import state_key, wording_of
from problems.record import Problem

_WORD = re.compile(r"\b[^\W\d_]{3,20}\b(?!['\u2019]t)")
COMMON, FEW = 0.02, 12  # A word in a larger share of all texts, and in more than a few, says little about any.
# A word is typical of an answer if that many of the texts with it have that answer, and it is hardly by chance.
MIN_TEXTS, MIN_SHARE, MIN_Z, MOST_TYPICAL = 3, 0.75, 2.0, 16
# Among hundreds of words, some reach MIN_Z by luck. Unless one reaches this, words do not tell the question's answer.
TELLING_Z = 3.0


@dataclass(frozen=True)
class Vocabulary:
    rare: list[str]  # Each as often as texts have it
    typical: dict[str, dict[Value, list[str]]]  # By a question's wording, and its answer


def words_in(content: Any) -> set[str]:
    """Of JSON, those of its strings. A key is there whatever its value, so it describes nothing."""
    if isinstance(content, dict | list):
        parts = content.values() if isinstance(content, dict) else content
        return {word for part in parts for word in words_in(part)}
    return set(_WORD.findall(folded(content))) if isinstance(content, str) else set()


def without(word: str, text: str) -> str:
    """Wherever `words_in` would find it, so "won't" keeps its "won"."""
    return re.sub(f" ?({_WORD.pattern})", lambda found: "" if folded(found[1]) == word else found[0], text)


def vocabulary_of(problems: Sequence[Problem]) -> Vocabulary:
    """A word that only one text has is left out, as it is often a name or a slip."""
    states = {state_key(problem): problem.state for problem in problems}
    counts = Counter(word for state in states.values() for word in words_in(state))
    most = max(FEW, COMMON * len(states))
    rare = {word for word, count in counts.items() if 1 < count <= most}
    texts = defaultdict[str, dict[Value, list[set[str]]]](lambda: defaultdict(list))
    for problem in problems:
        if problem.label is not None:
            texts[wording_of(problem.question)][problem.label].append(words_in(problem.state) & rare)
    typical = {wording: _typical_by_answer(by_answer) for wording, by_answer in texts.items()}
    return Vocabulary([word for word in sorted(rare) for _ in range(counts[word])], typical)


def _typical_by_answer(texts: dict[Value, list[set[str]]]) -> dict[Value, list[str]]:
    """Such as "boring" for a bad review, from the words of the texts that have each answer to one question."""
    counts = {answer: Counter(word for words in alike for word in words) for answer, alike in texts.items()}
    overall, found, is_told = sum(counts.values(), Counter[str]()), {}, False
    for answer, alike in texts.items():
        share = len(alike) / sum(map(len, texts.values()))
        z = {
            word: (count - share * overall[word]) / math.sqrt(overall[word] * share * (1 - share))
            for word, count in counts[answer].items()
            if share < 1 and count >= max(MIN_TEXTS, MIN_SHARE * overall[word])
        }
        if words := sorted((word for word in z if z[word] >= MIN_Z), key=lambda word: (-z[word], word)):
            found[answer] = words[:MOST_TYPICAL]
            is_told |= z[words[0]] >= TELLING_Z
    return found if is_told else {}
