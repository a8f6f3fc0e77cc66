"""One model's scores on one frozen set, as `grpo eval` and `grpo train` store them."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from evaluation.outcomes import Outcome, deciding_measure, rate, set_hash, summarise
from evaluation.probabilities import brier, calibration, coverage, pass_at_k, ranked_probability_score
from judge.types import Value, key_of, likeliest
from problems.plain import Item
from problems.prompt import PromptFormat

# Which answers a model gets wrong, and for which others it takes them.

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


VERSION = 1


def stored(
    model: str, problems: Sequence[Item], outcomes: Sequence[Outcome], settings: Mapping[str, Any]
) -> dict[str, Any]:
    """`settings` is all else that must be the same for two results to be compared."""

    def by(field: str) -> dict[str, Any]:
        names = sorted({getattr(outcome, field) for outcome in outcomes} - {None})
        return {name: scores([outcome for outcome in outcomes if getattr(outcome, field) == name]) for name in names}

    header = {"version": VERSION, "model": model, "set": set_hash(problems), "settings": dict(settings)}
    parts: dict[str, Any] = {"overall": scores(outcomes), "by_kind": by("kind"), "by_task": by("task")}
    parts["by_answer"] = by_answer(outcomes)
    return header | parts | {"rows": [asdict(outcome) for outcome in outcomes]}


def scoring_settings(wording: PromptFormat, max_tokens: int, judge: str | None) -> dict[str, Any]:
    return {"prompt_version": wording.version, "fields": list(wording.fields), "max_tokens": max_tokens, "judge": judge}


def outcomes_of(result: Mapping[str, Any]) -> list[Outcome]:
    return [Outcome(**row) for row in result["rows"]]


def scores(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """Each is None where the outcomes lack what it needs."""
    found = summarise(outcomes) | rate("order_flips", [o.flipped for o in outcomes if o.flipped is not None])
    labelled = [(o, o.label) for o in outcomes if o.label is not None]
    spread = [(o.kind, o.probabilities, label) for o, label in labelled if o.probabilities]
    briers = [brier(p, key_of(label)) for kind, p, label in spread if kind != "score"]
    ranked = [ranked_probability_score(p, int(label)) for kind, p, label in spread if kind == "score"]
    found |= {"brier": fmean(briers) if briers else None, "ranked_probability_score": fmean(ranked) if ranked else None}

    # Without probabilities for all the options, the probability of the reply itself stands in.
    pairs = [(max(p.values()), likeliest(p) == key_of(label)) for _, p, label in spread]
    pairs = pairs or [(o.probability, o.answer == label) for o, label in labelled if o.probability is not None]
    found["calibration_error"], found["calibration"] = calibration(pairs) if pairs else (None, [])
    found["coverage"] = coverage(pairs)

    marks = [[answer == label for answer in o.sampled] for o, label in labelled if o.sampled]
    ks = sorted({k for k in (1, 2, 4, 8, 16, 32, 64, len(marks[0])) if k <= len(marks[0])}) if marks else []
    return found | {"pass_at": {str(k): fmean(pass_at_k(len(own), sum(own), k) for own in marks) for k in ks}}
