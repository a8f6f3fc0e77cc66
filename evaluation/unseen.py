"""Questions that training asked, apart from those that it never did. A classifier cannot take the second kind."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from operator import eq
from statistics import median_low, mode
from typing import Any

from evaluation.baselines import MEDIAN, MIN_ROWS, Answers, beside
from evaluation.outcomes import Outcome, source_of
from judge.types import Value
from problems.record import grouped


def apart(outcomes: Sequence[Outcome], trained: Mapping[str, Answers] | None = None) -> dict[str, Any] | None:
    """The student beside its judge and the commonest answer: on `seen` questions, `unseen` ones, and each of those.

    `trained` are a run's cheap rivals. Without them, the commonest answer to a seen question is from these rows too.
    """
    typed = [outcome for outcome in outcomes if outcome.kind != "plain"]
    seen, unseen = ([outcome for outcome in typed if outcome.unseen == side] for side in (False, True))
    if not unseen:
        return None
    source = source_of(unseen)  # Labels on other questions say nothing of these.
    blind = blind_answers(typed, source)
    rivals = {name: (trained or {}).get(name, blind[name]) for name in blind}
    rivals["judge"] = {outcome.id: outcome.judged for outcome in typed}
    questions = {rows[0].question: rows for rows in _by_question(unseen) if len(rows) >= MIN_ROWS}
    found = {"seen": beside(seen, rivals, source), "unseen": beside(unseen, rivals, source), "source": source}
    return found | {"by_question": {question: beside(rows, rivals, source) for question, rows in questions.items()}}


def blind_answers(outcomes: Sequence[Outcome], source: str | None = None) -> dict[str, Answers]:
    """As a rival, each question's commonest truth among these very rows. Training says nothing of an unseen one.

    Of a question with a few rows, that would be little but the truth itself. So those are taken together, by kind.
    Where rows have options of their own, the commonest is seldom on offer, and a random option does better.
    """
    source, pools = source or source_of(outcomes), defaultdict[int | str, list[Outcome]](list)
    for number, rows in enumerate(_by_question(outcomes)):
        pools[number if len(rows) >= MIN_ROWS else rows[0].kind] += rows
    commonest, medians = dict[str, Value](), dict[str, Value]()
    for rows in pools.values():
        if not (marked := [row for row in rows if row.truth(source) is not None]):
            continue
        truths: list[Any] = [row.truth(source) for row in marked]
        ids, guesses = [row.id for row in marked], _guesses(marked, source)
        best = max([mode(truths)] * len(truths), guesses, key=lambda answers: sum(map(eq, answers, truths)))
        commonest |= zip(ids, best, strict=True)
        if rows[0].kind == "score":
            medians |= dict.fromkeys(ids, median_low(truths))
    return {"commonest": commonest, f"commonest{MEDIAN}": medians}


def _guesses(rows: Sequence[Outcome], source: str) -> list[Any]:
    """Right just as often as a random option is. An outcome does not hold its other options, so a miss is blank."""
    hits = map(round, accumulate((1 / (row.options or math.inf) for row in rows), initial=0.0))
    return [row.truth(source) if new > old else "" for row, (old, new) in zip(rows, pairwise(hits), strict=True)]


def _by_question(outcomes: Sequence[Outcome]) -> list[list[Outcome]]:
    return list(grouped(outcomes, lambda outcome: (outcome.kind, outcome.question, outcome.unseen)).values())
