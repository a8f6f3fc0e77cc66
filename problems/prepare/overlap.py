"""Finding the rows that are copies, or near copies, of held-out ones."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from judge.types import as_text
from problems.io.rows import folded
from problems.plain import Item, reference_in
from problems.prepare.split import ties

RUN = 5  # Words in an n-gram
NEAR = 0.8  # The share of a text's words that shared n-grams must cover
MIN_QUOTED = 8  # Words that a held-out text needs before it counts as found inside a longer one
MAX_HOLDERS = 10  # An n-gram in more held-out texts than this is a template's wording

Words = tuple[str, ...]
# Chinese and Japanese have no spaces, so each of their characters counts as a word. So does an operator.
_WORD = re.compile(
    r"[-+*/=<>^\u00d7\u00f7](?=\s*[\d(])|\d+\.\d+|[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+"
)


def contaminated(train: Sequence[Item], held_out: Sequence[Item]) -> Iterator[tuple[int, str]]:
    """The index of each such training row, and what it shares: "id", "family", "text" or "n-grams"."""
    keys = {key for item in held_out for key in _keys(item)}
    index = _Index({_words(item) for item in held_out} - {()})
    for number, item in enumerate(train):
        if shared := next((key[0] for key in _keys(item) if key in keys), None):
            yield number, "text" if shared == "state" else shared
        elif (words := _words(item)) in index.texts:
            yield number, "text"
        elif index.has_near_copy(words):
            yield number, "n-grams"


class _Index:
    def __init__(self, texts: set[Words]) -> None:
        self.texts, self._listed = texts, list(texts)
        self._places: dict[Words, dict[int, list[int]]] = defaultdict(dict)  # n-gram -> text -> where it starts
        for number, words in enumerate(self._listed):
            for start, run in enumerate(_runs(words)):
                self._places[run].setdefault(number, []).append(start)
        most = min(MAX_HOLDERS, max(2, len(texts) // 2))
        self._stock = {run for run, holders in self._places.items() if len(holders) > most}
        self._own = [self._own_words(words) for words in self._listed]

    def has_near_copy(self, words: Words) -> bool:
        """Whether n-grams shared with one held-out text cover most of either, apart from any template's wording."""
        starts: dict[int, tuple[list[int], list[int]]] = {}  # By held-out text: here, and there
        for start, run in enumerate(_runs(words)):
            if run in self._places and run not in self._stock:
                for number, theirs in self._places[run].items():
                    here, there = starts.setdefault(number, ([], []))
                    here.append(start)
                    there += theirs
        own = self._own_words(words) if starts else set()
        return any(
            _mostly(own, here) or (len(self._own[number]) >= MIN_QUOTED and _mostly(self._own[number], there))
            for number, (here, there) in starts.items()
        )

    def _own_words(self, words: Words) -> set[int]:
        stock = [start for start, run in enumerate(_runs(words)) if run in self._stock]
        return set(range(len(words))) - _covered(stock)


def _mostly(places: set[int], starts: list[int]) -> bool:
    return 0 < NEAR * len(places) <= RUN * len(starts) and len(places & _covered(starts)) >= NEAR * len(places)


def _covered(starts: list[int]) -> set[int]:
    return {start + offset for start in starts for offset in range(RUN)}


def _runs(words: Words) -> Iterator[Words]:
    return zip(*(words[offset:] for offset in range(RUN)), strict=False)


def _words(item: Item) -> Words:
    return tuple(_WORD.findall(folded(as_text(item.state))))


def _keys(item: Item) -> list[tuple[str, str]]:
    own = as_text(reference_in(item, "id"))
    # An id that is only a number is usually a row's place in its own file.
    return ties(item) + [("id", own)] * (bool(own) and not own.isdigit())
