"""Two evaluations of one set, paired by problem: is the difference real?"""

import json
import math
import re
from collections.abc import Mapping, Sequence
from statistics import NormalDist, fmean, variance
from typing import Any

from evaluation.intervals import Z, mean_interval, paired_interval
from evaluation.outcomes import MEASURES, Measure, Outcome, measures, task_names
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
    name = "accuracy" if base["overall"]["accuracy"] is not None else "agreement"
    if (main := _change(MEASURES[name], before, afters)) is None:
        raise ProblemError("there is nothing to compare by: the problems have no labels, and no judge was asked")
    each = [change for after in afters if (change := _change(MEASURES[name], before, [after]))]
    gains = [change["difference"] for change in each]
    floor = max(gains) - min(gains) if len(runs) > 1 else None
    low, high = main["interval"]
    replicated = floor is not None and main["difference"] > floor and all(change["interval"][0] > 0 for change in each)
    verdict = "worse" if high < 0 else "within noise"
    if low > 0:
        verdict = "improved" if replicated else "improved but not replicated"

    tasks = {}
    for task in task_names(before):
        own = [outcome for outcome in before if outcome.task == task]
        tasks[task] = _change(MEASURES["accuracy"], own, afters) or _change(MEASURES["agreement"], own, afters)
    if verdict != "worse" and (worse := [task for task, own in tasks.items() if own and own["interval"][1] < 0]):
        verdict = f"worse on {', '.join(worse)}"

    watched = BEHAVIOURS | {key: measure for key, measure in measures(before).items() if key not in MEASURES}
    changes = {key: change for key, measure in watched.items() if (change := _change(measure, before, afters))}
    for key, changed in zip(changes, _holm([change["p"] for change in changes.values()]), strict=True):
        changes[key]["changed"] = changed
    needed = {"gain": gain, "problems": problems_needed(main["variance"], gain)}
    result = {"verdict": verdict, "measure": name, **main, "runs": gains, "noise_floor": floor, "needed": needed}
    return result | {"by_task": {task: own for task, own in tasks.items() if own}, "behaviours": changes}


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


def _change(measure: Measure, before: Sequence[Outcome], afters: Sequence[Sequence[Outcome]]) -> dict[str, Any] | None:
    """The unit is the problem. Several runs are averaged on each one first."""
    later = [{outcome.id: measure(outcome) for outcome in after} for after in afters]
    rows: list[Any] = [[measure(outcome), *(run[outcome.id] for run in later)] for outcome in before]
    rows = [row for row in rows if None not in row]
    if len(rows) < 2:
        return None
    old, new = [row[0] for row in rows], [fmean(row[1:]) for row in rows]
    differences = [b - a for a, b in zip(old, new, strict=True)]
    low, high = paired_interval(old, new) if isinstance(old[0], bool) else mean_interval(differences)
    error = (high - low) / (2 * Z)
    p = 2 * NormalDist().cdf(-abs(low + high) / 2 / error) if error else float(not low)
    # Two identical results say little about a gain's variance, so the interval's own smoothing is the least taken.
    spread = max(variance(differences), error**2 * len(rows))
    found = {"n": len(rows), "before": fmean(old), "after": fmean(new), "difference": fmean(differences)}
    return found | {"interval": (low, high), "variance": spread, "p": p}


def _holm(p_values: Sequence[float]) -> list[bool]:
    """Which are significant at 5%, allowing for there being several."""
    ranked = sorted(p_values)
    first_miss = next((p for rank, p in enumerate(ranked) if p > 0.05 / (len(ranked) - rank)), math.inf)
    return [p < first_miss for p in p_values]
