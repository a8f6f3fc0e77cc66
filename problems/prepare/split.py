"""Keeping held-out problems apart from those that are trained on: splitting a file, and finding copies across two."""

import hashlib
import random
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter

from scipy.cluster.hierarchy import DisjointSet

from judge.types import Question, as_text
from problems.io.rows import folded
from problems.plain import Item, reference_in
from problems.record import Problem, ProblemError, grouped

# The first went by problems' ids, and so changed with the question or its options. The third is the second, after which
# a run holds out whole questions too.
LATEST_SPLIT = 3
MANY_QUESTIONS = 12  # With fewer, a user wants each of them learnt, and one or two would say little of new ones.
USUAL_ROWS, MOST_ROWS = 20, 100  # Of a question that is held out: the least that is worth a score, and the most scored
RUN = 5  # Words in an n-gram
NEAR = 0.8  # The share of a text's words that shared n-grams must cover
MIN_QUOTED = 8  # Words that a held-out text needs before it counts as found inside a longer one
MAX_HOLDERS = 10  # An n-gram in more held-out texts than this is a template's wording

Words = tuple[str, ...]
# Chinese and Japanese have no spaces, so each of their characters counts as a word. So does an operator.
_WORD = re.compile(
    r"[-+*/=<>^\u00d7\u00f7](?=\s*[\d(])|\d+\.\d+|[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+"
)


def state_key(problem: Item) -> str:
    """Its state, less any template's wording."""
    return folded("\n".join(getattr(problem, "values", ())) or as_text(problem.state))


def ties(problem: Item) -> list[tuple[str, str]]:
    """Problems that have any of these in common belong on one side of a split."""
    found = [("id", problem.id), ("state", folded(as_text(problem.state)))]
    if not isinstance(problem, Problem) and "problem_id" in problem.columns:  # A pair that was mined from a problem
        found.append(("id", str(problem.columns["problem_id"])))
    return [*found, ("family", problem.family)] if problem.family else found


def split_problems(
    problems: Sequence[Item], test_size: float, seed: int, version: int = LATEST_SPLIT
) -> tuple[list[Item], list[Item]]:
    """Train and test, with each label in about the same share. `test_size` is a fraction, or from 1 up a count."""
    wanted = max(1, round(test_size if test_size >= 1 else test_size * len(problems)))
    if wanted >= len(problems):
        raise ProblemError(f"cannot hold out {wanted} of {len(problems)} problems and still train")
    clusters = _clusters(problems)
    if version == 1:
        clusters.sort(key=lambda cluster: min(problem.id for problem in cluster))
        random.Random(seed).shuffle(clusters)
    else:  # A state keeps its place in the order, whatever is asked about it and whatever other rows come or go.
        clusters.sort(key=lambda cluster: min(_state_hash(problem, seed) for problem in cluster))

    # Ordering by how far through its stratum a cluster is takes from all strata at the same pace.
    strata = [min(map(_stratum, cluster)) for cluster in clusters]
    sizes, taken, progress = Counter(strata), Counter[str](), []
    for stratum in strata:
        taken[stratum] += 1
        progress.append((taken[stratum] - 0.5) / sizes[stratum])

    held: set[str] = set()
    count = 0
    for _, cluster in sorted(zip(progress, clusters, strict=True), key=itemgetter(0)):
        if abs(count + len(cluster) - wanted) <= abs(count - wanted) and count + len(cluster) < len(problems):
            held.update(problem.id for problem in cluster)
            count += len(cluster)
    if not held:
        raise ProblemError(f"cannot hold out about {wanted} problems without parting a family. Hold out more.")
    return [p for p in problems if p.id not in held], [p for p in problems if p.id in held]


def wording_of(question: Question) -> str:
    """The same whatever options it offers."""
    return f"{question.type} {folded(as_text(question.instructions))}"


def offers_of(question: Question) -> list[tuple[str, str]]:
    """Its wording with each of its options. Training has asked a question if it has met any of these."""
    wording, options = wording_of(question), question.options()
    names = map(as_text, options.values()) if question.type == "score" else options  # Every scale has a level "0".
    return [(wording, folded(name)) for name in names]


def asks_many(problems: Sequence[Problem]) -> bool:
    return len({wording_of(problem.question) for problem in problems}) >= MANY_QUESTIONS


def hold_out_questions(
    train: Sequence[Problem], share: float, was_asked: Callable[[Question], bool] = lambda _: False
) -> tuple[list[Problem], list[Problem]]:
    """Without that share of the questions, with at most twice that share of the rows. Also rows to score them on.

    A row is not among those if its text is still trained on, under another question. A question stays in if the model
    `was_asked` it in earlier training, as it would be no new one.
    """
    by_wording = grouped(train, lambda problem: wording_of(problem.question))
    # Where some questions have many rows, those with a few are mostly one question with a word filled in.
    usual = [wording for wording, rows in by_wording.items() if len(rows) >= USUAL_ROWS]
    candidates = usual if len(usual) >= MANY_QUESTIONS else list(by_wording)
    held, room = set[str](), 2 * share * len(train)
    for wording in sorted(candidates, key=lambda wording: hashlib.sha256(wording.encode(errors="replace")).digest()):
        if len(held) < max(1, round(share * len(candidates))) and len(by_wording[wording]) <= room:
            held.add(wording)
            room -= len(by_wording[wording])
    held = {wording for wording in held if not any(was_asked(row.question) for row in by_wording[wording])}
    kept = [problem for problem in train if wording_of(problem.question) not in held]
    taught, scored = {tie for problem in kept for tie in ties(problem)}, list[Problem]()
    for wording in sorted(held):
        apart = [problem for problem in by_wording[wording] if taught.isdisjoint(ties(problem))]
        scored += sorted(apart, key=lambda problem: _state_hash(problem, 0))[:MOST_ROWS]
    return kept, scored


def _stratum(problem: Item) -> str:
    return f"{problem.task} {problem.label if isinstance(problem, Problem) else ''}"  # A reference is seldom a class.


def _state_hash(problem: Item, seed: int) -> bytes:
    return hashlib.sha256(f"{seed} {state_key(problem)}".encode(errors="replace")).digest()


def overlaps(train: Sequence[Item], test: Sequence[Item]) -> list[tuple[int, int, str]]:
    """For each training problem tied to a held-out one: its index, the other's, and what they have in common."""
    held = {tie: number for number, problem in enumerate(test) for tie in ties(problem)}
    shared = ((number, next((tie for tie in ties(p) if tie in held), None)) for number, p in enumerate(train))
    return [(number, held[tie], tie[0]) for number, tie in shared if tie]


def _clusters(problems: Sequence[Item]) -> list[list[Item]]:
    """The problems in groups that are tied together, directly or not."""
    joined = DisjointSet()
    for shared in map(ties, problems):
        for tie in shared:
            joined.add(tie)
            joined.merge(shared[0], tie)
    return list(grouped(problems, lambda problem: joined["id", problem.id]).values())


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
        self._template = {run for run, holders in self._places.items() if len(holders) > most}
        self._distinctive = list(map(self._outside_template, self._listed))

    def has_near_copy(self, words: Words) -> bool:
        """Whether n-grams shared with one held-out text cover most of either, apart from any template's wording."""
        starts: dict[int, tuple[list[int], list[int]]] = {}  # By held-out text: here, and there
        for start, run in enumerate(_runs(words)):
            if run in self._places and run not in self._template:
                for number, theirs in self._places[run].items():
                    here, there = starts.setdefault(number, ([], []))
                    here.append(start)
                    there += theirs
        distinctive = self._outside_template(words) if starts else set()
        return any(
            _mostly(distinctive, here)
            or (len(held := self._distinctive[number]) >= MIN_QUOTED and _mostly(held, there))
            for number, (here, there) in starts.items()
        )

    def _outside_template(self, words: Words) -> set[int]:
        """The places of the words that are no part of a template's wording."""
        template = [start for start, run in enumerate(_runs(words)) if run in self._template]
        return set(range(len(words))) - _covered(template)


def _mostly(places: set[int], starts: list[int]) -> bool:
    return 0 < NEAR * len(places) <= RUN * len(starts) and len(places & _covered(starts)) >= NEAR * len(places)


def _covered(starts: list[int]) -> set[int]:
    return {start + offset for start in starts for offset in range(RUN)}


def _runs(words: Words) -> Iterator[Words]:
    return zip(*(words[offset:] for offset in range(RUN)), strict=False)


def _words(item: Item) -> Words:
    return tuple(_WORD.findall(folded(as_text(item.state))))


def _keys(item: Item) -> list[tuple[str, str]]:
    given_id = as_text(reference_in(item, "id"))
    # An id that is only a number is usually a row's place in its own file.
    return ties(item) + [("id", given_id)] * (bool(given_id) and not given_id.isdigit())
