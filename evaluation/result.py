"""One model's scores on one frozen set, and its mistakes, as `grpo eval` and `grpo train` store them."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any

from evaluation.baselines import MIN_ROWS, apart
from evaluation.outcomes import Outcome, rate, set_hash, source_of, summarise
from evaluation.probabilities import brier, calibration, ranked_probability_score
from judge.types import Value, key_of, likeliest
from problems.plain import Item
from problems.prompt import PromptFormat

VERSION = 1
MALFORMED = "(malformed)"


def stored(
    model: str, problems: Sequence[Item], outcomes: Sequence[Outcome], settings: Mapping[str, Any]
) -> dict[str, Any]:
    """`settings` is all else that must be the same for two results to be compared."""

    def by(field: str) -> dict[str, Any]:
        names = sorted({getattr(outcome, field) for outcome in outcomes} - {None})
        return {name: scores([outcome for outcome in outcomes if getattr(outcome, field) == name]) for name in names}

    header = {"version": VERSION, "model": model, "set": set_hash(problems), "settings": dict(settings)}
    parts = {"overall": scores(outcomes), "by_kind": by("kind"), "by_task": by("task"), "questions": apart(outcomes)}
    return {**header, **parts, "by_answer": by_answer(outcomes), "rows": list(map(asdict, outcomes))}


def scoring_settings(prompt_format: PromptFormat, max_tokens: int, judge: str | None) -> dict[str, Any]:
    return {
        "prompt_version": prompt_format.version,
        "fields": list(prompt_format.fields),
        "max_tokens": max_tokens,
        "judge": judge,
    }


def outcomes_of(result: Mapping[str, Any]) -> list[Outcome]:
    return [Outcome(**row) for row in result["rows"]]


def outcomes_by_model(files: Mapping[str, Any]) -> dict[str, list[Outcome]]:
    """From a run's JSON files, by their stems. Only a run on free text that had a warm-up has the untrained model's."""
    stems = {"untrained": "untrained", "before": "eval-before", "after": "eval-after"}
    found = {name: outcomes_of(files[stem]) for name, stem in stems.items() if stem in files}
    if leads := files["eval"].get("free_text", {}).get("leads"):
        found["after"] = [replace(row, preferred=lead) for row, lead in zip(found["after"], leads, strict=True)]
    return found


def scores(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """Each is None where the outcomes lack what it needs."""
    found = summarise(outcomes) | rate("order_flips", [row.flipped for row in outcomes if row.flipped is not None])
    labelled = [(row, row.label) for row in outcomes if row.label is not None]
    spreads = [(row.kind, row.probabilities, label) for row, label in labelled if row.probabilities]
    briers = [brier(spread, key_of(label)) for kind, spread, label in spreads if kind != "score"]
    ranked = [ranked_probability_score(spread, int(label)) for kind, spread, label in spreads if kind == "score"]
    found |= {"brier": fmean(briers) if briers else None, "ranked_probability_score": fmean(ranked) if ranked else None}

    # Without probabilities for all the options, the probability of the reply itself stands in.
    by_options = [(max(spread.values()), likeliest(spread) == key_of(label)) for _, spread, label in spreads]
    by_reply = [(row.probability, row.answer == label) for row, label in labelled if row.probability is not None]
    found |= calibration(by_options or by_reply)

    counts = [(len(row.sampled), row.sampled.count(label)) for row, label in labelled if row.sampled]
    samples = counts[0][0] if counts else 0
    ks = sorted({k for k in (1, 2, 4, 8, 16, 32, 64, samples) if 0 < k <= samples})
    return found | {"pass_at": {str(k): fmean(pass_at_k(*count, k) for count in counts) for k in ks}}


def pass_at_k(samples: int, right: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def with_truths(outcomes: Sequence[Outcome]) -> list[tuple[Outcome, Value]]:
    """Typed outcomes with their labels; or where the verdict goes by agreement, with the judge's answers."""
    typed = [outcome for outcome in outcomes if outcome.kind != "plain"]
    source = source_of(typed)
    return [(outcome, truth) for outcome in typed if (truth := outcome.truth(source)) is not None]


def errors(outcomes: Sequence[Outcome]) -> list[tuple[Outcome, Value]]:
    """The surest first."""
    wrong = [(outcome, truth) for outcome, truth in with_truths(outcomes) if outcome.answer != truth]
    return sorted(wrong, key=lambda pair: -(confidence(pair[0]) or 0))


def confidence(outcome: Outcome) -> float | None:
    if outcome.answer is None:
        return None
    return outcome.probabilities[key_of(outcome.answer)] if outcome.probabilities else outcome.probability


def answer_key(outcome: Outcome) -> str:
    return MALFORMED if outcome.answer is None else key_of(outcome.answer)


def by_answer(outcomes: Sequence[Outcome]) -> list[dict[str, Any]]:
    """For each question, each answer's precision, recall and F1, and how often each truth met each answer."""
    marked, questions = with_truths(outcomes), defaultdict(list)
    askings = Counter(outcome.question for outcome, _ in marked)
    for outcome, truth in marked:
        stands_alone = outcome.question and (askings[outcome.question] >= MIN_ROWS or len(askings) == 1)
        question = outcome.question if stands_alone else f"Any {outcome.kind}"
        questions[question].append((key_of(truth), answer_key(outcome)))
    return [{"question": question, **_answer_scores(pairs)} for question, pairs in questions.items()]


def _answer_scores(pairs: Sequence[tuple[str, str]]) -> dict[str, Any]:
    confusion, answers = Counter(pairs), []
    true, given = Counter(truth for truth, _ in pairs), Counter(answer for _, answer in pairs)
    for key in sorted((true | given).keys() - {MALFORMED}):
        precision, recall = (confusion[key, key] / count if count else None for count in (given[key], true[key]))
        f1 = 2 * confusion[key, key] / (given[key] + true[key])
        answers.append({"answer": key, "n": true[key], "precision": precision, "recall": recall, "f1": f1})
    cells = [{"truth": truth, "answer": answer, "n": count} for (truth, answer), count in sorted(confusion.items())]
    return {"answers": answers, "confusion": cells}
