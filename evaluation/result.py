"""One model's scores on one frozen set, as `grpo eval` and `grpo train` store them."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from evaluation.mistakes import by_answer
from evaluation.outcomes import Outcome, rate, set_hash, summarise
from evaluation.scores import brier, calibration, coverage, pass_at_k, ranked_probability_score
from judge.types import key_of, likeliest
from problems.plain import Item
from problems.prompt import Wording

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


def scoring_settings(wording: Wording, max_tokens: int, judge: str | None) -> dict[str, Any]:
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
