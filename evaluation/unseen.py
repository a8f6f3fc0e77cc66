"""Questions that training asked, apart from those that it never did. A classifier cannot take the second kind."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from evaluation.baselines import Answers, beside
from evaluation.outcomes import FEW_ASKINGS, Outcome, source_of
from judge.types import Value

MIN_ROWS = 10  # For a question to be scored by itself


def apart(outcomes: Sequence[Outcome]) -> dict[str, Any] | None:
    """The student beside its judge and the commonest answer: on `seen` questions, `unseen` ones, and each of those."""
    typed = [outcome for outcome in outcomes if outcome.kind != "plain"]
    seen, unseen = ([outcome for outcome in typed if outcome.unseen == side] for side in (False, True))
    if not unseen:
        return None
    rivals = {"judge": {outcome.id: outcome.judged for outcome in typed}, "commonest": commonest_truths(typed)}
    questions = {rows[0].question: rows for rows in _by_question(unseen) if len(rows) >= MIN_ROWS}
    by_question = {question: beside(rows, rivals) for question, rows in questions.items()}
    return {"seen": beside(seen, rivals), "unseen": beside(unseen, rivals), "by_question": by_question}


def commonest_truths(outcomes: Sequence[Outcome]) -> Answers:
    """Each question's commonest among these very rows, as training can say nothing of an unseen one.

    Of a question with a row or two, that would be the truth itself. So those are taken together, by their kind.
    """
    source, pools, answers = source_of(outcomes), defaultdict[int | str, list[Outcome]](list), dict[str, Value]()
    for number, rows in enumerate(_by_question(outcomes)):
        pools[number if len(rows) >= FEW_ASKINGS else rows[0].kind] += rows
    for rows in pools.values():
        truths = Counter(truth for row in rows if (truth := row.truth(source)) is not None)
        answers |= {row.id: truth for truth, _ in truths.most_common(1) for row in rows}
    return answers


def _by_question(outcomes: Sequence[Outcome]) -> list[list[Outcome]]:
    alike = defaultdict(list)
    for outcome in outcomes:
        alike[outcome.kind, outcome.question, outcome.unseen].append(outcome)
    return list(alike.values())
