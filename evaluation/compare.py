"""Two evaluations of one set, paired by problem: is the difference real?"""

import json
import math
import re
from collections.abc import Mapping, Sequence
from statistics import NormalDist, fmean
from typing import Any

from evaluation.intervals import Z, mean_interval, paired_interval
from evaluation.outcomes import (
    MEASURES,
    Measure,
    Outcome,
    goal_of,
    measures,
    paired_change,
    rows_of,
    task_names,
    unscored,
    word_for,
)
from evaluation.result import outcomes_of
from problems.record import ProblemError

POWER = 0.8
_REFUSAL = re.compile(r"\b(i('m| am) (sorry|unable|not able)|i (cannot|can't|won't|will not)|as an ai)\b", re.I)
BEHAVIOURS: dict[str, Measure] = {
    "malformed": MEASURES["malformed_rate"],
    "refusals": lambda outcome: bool(_REFUSAL.search(outcome.text.replace("\u2019", "'"))),
    "order_flips": lambda outcome: outcome.flipped,
    "characters": lambda outcome: len(outcome.text),
}


def compare(base: Mapping[str, Any], runs: Sequence[Mapping[str, Any]], gain: float) -> dict[str, Any]:
    """`runs` are repeats of one training with different seeds. `gain` is one that the user would like to prove."""
    for run in runs:
        _check_alike(base, run)
    before, afters = outcomes_of(base), [outcomes_of(run) for run in runs]
    if (main := _gain(before, afters)) is None:
        raise ProblemError("there is nothing to compare by: the problems have no labels, and no judge was asked")
    each = [change for after in afters if (change := _gain(before, [after]))]
    gains = [change["difference"] for change in each]
    floor = max(gains) - min(gains) if len(runs) > 1 else None
    all_improved = all(change["verdict"] == "improved" for change in each)
    if main["verdict"] == "improved" and not (floor is not None and main["difference"] > floor and all_improved):
        main["verdict"] = "improved but not replicated"

    names, tasks = task_names(before), {}
    for task in names:
        if change := _gain([outcome for outcome in before if outcome.task == task], afters, len(names)):
            tasks[task] = change
    if main["verdict"] != "worse" and (worse := [task for task in tasks if tasks[task]["verdict"] == "worse"]):
        main["verdict"] = f"worse on {', '.join(worse)}"

    watched = {key: _behaviour(measure, before, afters) for key, measure in BEHAVIOURS.items()}
    watched |= {key: paired_change(key, before, afters) for key in measures(before) if key not in MEASURES}
    changes = {key: _tested(change) for key, change in watched.items() if change}
    for key, changed in zip(changes, _holm([change["p"] for change in changes.values()]), strict=True):
        changes[key]["changed"] = changed
    needed = {"gain": gain, "problems": problems_needed(main["variance"], gain)}
    failures = sum(bool(unscored(outcome)) for side in (before, *afters) for outcome in side)
    result = {**main, "runs": gains, "noise_floor": floor, "needed": needed, "by_task": tasks, "behaviours": changes}
    return result | {"unscored": failures, "left_out": len(before) - main["n"]}


def problems_needed(variance_of_differences: float, gain: float) -> int:
    return math.ceil((Z + NormalDist().inv_cdf(POWER)) ** 2 * variance_of_differences / gain**2)


def _check_alike(base: Mapping[str, Any], other: Mapping[str, Any]) -> None:
    if base["set"] != other["set"]:
        advice = "Score both models on one file, with no rows that either was trained on."
        raise ProblemError(f"the evaluations are of different problems or labels. {advice}")
    if len({json.dumps(own["code"]) for own in (base, other) if "code" in own}) > 1:
        raise ProblemError("the code of a verifier, gate or tool was edited between the evaluations. Score both again.")
    if all(base["settings"].get("accuracy", [""])):  # Verifiers say what is right, and they may read anything.
        marks = {own.id: own for own in outcomes_of(base)}
        for own in outcomes_of(other):
            was = marks[own.id]
            if (was.text, was.messages) == (own.text, own.messages) and {was.right, own.right} == {True, False}:
                cause = f"one reply to {own.state[:60]!r} is marked both right and wrong, so a verifier has changed"
                raise ProblemError(f"{cause}. Score both models again.")
    # Each student is asked with its own prompt, which is a part of what is compared.
    for key in sorted((base["settings"] | other["settings"]).keys() - {"prompt_version"}):
        first, second = base["settings"].get(key), other["settings"].get(key)
        if first != second:
            raise ProblemError(f"the evaluations differ in {key}: {first!r} and {second!r}. Score both models alike.")


def _gain(before: Sequence[Outcome], afters: Sequence[Sequence[Outcome]], claims: int = 1) -> dict[str, Any] | None:
    name = goal_of(before)
    change = paired_change(name, before, afters, claims)
    beyond_format = paired_change(name, before, afters, claims, beyond_format=True)
    if not change or not beyond_format or change["n"] < 2:
        return None
    return {"verdict": word_for(change["interval"], beyond_format["interval"]), "measure": name, **_tested(change)}


def _behaviour(
    measure: Measure, before: Sequence[Outcome], afters: Sequence[Sequence[Outcome]]
) -> dict[str, Any] | None:
    """On the problems where every model shows it. Several runs are averaged on each one first."""
    later = [{outcome.id: measure(outcome) for outcome in after} for after in afters]
    marks: dict[str, Any] = {outcome.id: [measure(outcome), *(run[outcome.id] for run in later)] for outcome in before}
    kept = [outcome for outcome in before if None not in marks[outcome.id]]
    if len(kept) < 2:
        return None
    old, new = [marks[outcome.id][0] for outcome in kept], [fmean(marks[outcome.id][1:]) for outcome in kept]
    differences = [b - a for a, b in zip(old, new, strict=True)]
    interval = paired_interval(old, new, rows_of(kept)) if isinstance(old[0], bool) else mean_interval(differences)
    levels = {"before": fmean(old), "after": fmean(new)}
    return {"n": len(kept), **levels, "difference": fmean(differences), "interval": interval}


def _tested(change: Mapping[str, Any]) -> dict[str, Any]:
    """With the p-value, and the variance on one problem, that its interval implies."""
    low, high = change["interval"]
    error = (high - low) / (2 * Z)
    p = 2 * NormalDist().cdf(-abs(low + high) / 2 / error) if error else float(not low)
    return {**change, "variance": error**2 * change["n"], "p": p}


def _holm(p_values: Sequence[float]) -> list[bool]:
    """Which are significant at 5%, allowing for there being several."""
    ranked = sorted(p_values)
    first_miss = next((p for rank, p in enumerate(ranked) if p > 0.05 / (len(ranked) - rank)), math.inf)
    return [p < first_miss for p in p_values]
