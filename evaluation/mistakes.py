"""Which answers a model gets wrong, and for which others it takes them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from evaluation.outcomes import Outcome, deciding_measure
from judge.types import Value, key_of

MALFORMED = "(malformed)"
MIN_ROWS = 10  # Questions that are asked less often are taken together, by their kind.


def with_truths(outcomes: Sequence[Outcome]) -> list[tuple[Outcome, Value]]:
    """Typed outcomes with their labels; or where the verdict goes by agreement, with the judge's answers."""
    typed = [own for own in outcomes if own.kind != "plain"]
    counts = sum(own.label is not None for own in typed), sum(own.judged is not None for own in typed)
    truths = [own.label if deciding_measure(*counts) == "accuracy" else own.judged for own in typed]
    return [(own, truth) for own, truth in zip(typed, truths, strict=True) if truth is not None]


def errors(outcomes: Sequence[Outcome]) -> list[tuple[Outcome, Value]]:
    """The surest first."""
    wrong = [(own, truth) for own, truth in with_truths(outcomes) if own.answer != truth]
    return sorted(wrong, key=lambda pair: -(confidence(pair[0]) or 0))


def confidence(outcome: Outcome) -> float | None:
    if outcome.answer is None:
        return None
    return outcome.probabilities[key_of(outcome.answer)] if outcome.probabilities else outcome.probability


def by_answer(outcomes: Sequence[Outcome]) -> list[dict[str, Any]]:
    """For each question, each answer's precision, recall and F1, and how often each truth met each answer."""
    marked, confusions = with_truths(outcomes), defaultdict[str, Counter[tuple[str, str]]](Counter)
    asked = Counter(own.question for own, _ in marked)
    for own, truth in marked:
        stands_alone = own.question and (asked[own.question] >= MIN_ROWS or len(asked) == 1)
        given = MALFORMED if own.answer is None else key_of(own.answer)
        confusions[own.question if stands_alone else f"Any {own.kind}"][key_of(truth), given] += 1
    return [{"question": question, **_scores(confusion)} for question, confusion in confusions.items()]


def _scores(confusion: Counter[tuple[str, str]]) -> dict[str, Any]:
    true, given = Counter[str](), Counter[str]()
    for (truth, answer), count in confusion.items():
        true[truth] += count
        given[answer] += count
    answers = []
    for key in sorted((true | given).keys() - {MALFORMED}):
        right = confusion[key, key]
        precision, recall = (right / own[key] if own[key] else None for own in (given, true))
        f1 = 2 * right / (given[key] + true[key])
        answers.append({"answer": key, "n": true[key], "precision": precision, "recall": recall, "f1": f1})
    pairs = [{"truth": truth, "answer": answer, "n": count} for (truth, answer), count in sorted(confusion.items())]
    return {"answers": answers, "confusion": pairs}
