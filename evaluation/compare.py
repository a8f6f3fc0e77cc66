"""Two evaluations of one set, paired by problem: is the difference real?

A run compares its start with its end by `change`. `compare` does so for stored evaluations, over several seeds.
"""

import math
import re
from collections.abc import Mapping, Sequence
from statistics import NormalDist, fmean, stdev
from typing import Any

from evaluation.baselines import MEDIAN, NO_RIVALS, blind_answers, mark, pools, ties_with_commonest
from evaluation.outcomes import (
    ERROR,
    FORMAT_ONLY,
    MEASURES,
    Measure,
    Outcome,
    Z,
    goal_of,
    is_by_agreement,
    is_fault,
    measures,
    paired_interval,
    rows_of,
    source_of,
    summarise,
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

Pairs = Sequence[Sequence[Outcome]]  # For each problem: its outcome before training, and then after each run


def change(before: Sequence[Outcome], after: Sequence[Outcome]) -> dict[str, Any]:
    """Overall, and `by_task` where there are several. The tasks' intervals allow for their number."""

    def within(pairs: Pairs, claims: int = 1) -> dict[str, Any]:
        old, new = zip(*pairs, strict=True)
        changes = {name: _marks_change(name, pairs, claims) for name in measures(new)}
        changes |= _beyond_blind_answers(goal_of(summarise(new)), pairs, claims)
        changes["reply_tokens"] = _behaviour_change(lambda outcome: outcome.tokens or 0, pairs)
        difference: dict[str, Any] = {}
        for name, moved in changes.items():
            difference |= {name: moved and moved["difference"], f"{name}_interval": moved and moved["interval"]}
        return {"before": summarise(old), "after": summarise(new), "difference": difference}

    pairs, tasks = _paired(before, [after])
    return within(pairs) | {"by_task": {task: within(part, len(tasks)) for task, part in tasks.items()}}


def compare(base: Mapping[str, Any], runs: Sequence[Mapping[str, Any]], gain: float) -> dict[str, Any]:
    """`runs` are repeats of one training with different seeds. `gain` is one that the user would like to prove."""
    for run in runs:
        _check_alike(base, run)
    before = outcomes_of(base)
    pairs, tasks = _paired(before, [outcomes_of(run) for run in runs])
    if (overall := _gain(pairs, runs)) is None:
        if "free_text" not in base["settings"]:
            raise ProblemError("there is nothing to compare by: the problems have no labels, and no judge was asked")
        return {"measure": None, "n": len(pairs), "by_task": {}, "behaviours": _behaviours(pairs)}
    by_run = [moved for run in runs if (moved := _gain(_paired(before, [outcomes_of(run)])[0], [run]))]
    by_task = {task: moved for task, part in tasks.items() if (moved := _gain(part, runs, task, len(tasks)))}
    gains = [moved["difference"] for moved in by_run]
    floor = max(gains) - min(gains) if len(runs) > 1 else None
    all_improved = all(moved["verdict"] == "improved" for moved in by_run)
    is_replicated = floor is not None and abs(overall["difference"]) > floor and all_improved
    if overall["verdict"] == "improved" and not is_replicated:
        overall["verdict"] = "improved but not replicated"
    if overall["verdict"] != "worse" and (worse := [task for task in by_task if by_task[task]["verdict"] == "worse"]):
        overall["verdict"] = f"worse on {', '.join(worse)}"

    needed = {"gain": gain, "problems": problems_needed(overall["variance"], gain)}
    failures = sum(bool(unscored(outcome)) for sides in pairs for outcome in sides)
    overall |= {"by_agreement": is_by_agreement(overall["measure"], before)}
    overall |= {"runs": gains, "noise_floor": floor, "needed": needed, "by_task": by_task}
    return overall | {"behaviours": _behaviours(pairs), "unscored": failures, "left_out": len(before) - overall["n"]}


def _behaviours(pairs: Pairs) -> dict[str, Any]:
    """What else has changed, besides what the verdict goes by."""
    others = measures([sides[0] for sides in pairs]).keys() - {*MEASURES, "f1", ERROR}
    watched = {name: _behaviour_change(measure, pairs) for name, measure in BEHAVIOURS.items()}
    watched |= {name: _marks_change(name, pairs) for name in sorted(others)}
    behaviours = {name: _tested(moved) for name, moved in watched.items() if moved}
    for name, changed in zip(behaviours, _holm([moved["p"] for moved in behaviours.values()]), strict=True):
        behaviours[name]["changed"] = changed
    return behaviours


def problems_needed(variance_of_differences: float, gain: float) -> int:
    return math.ceil((Z + NormalDist().inv_cdf(POWER)) ** 2 * variance_of_differences / gain**2)


def mean_interval(values: Sequence[float]) -> tuple[float, float]:
    """By the normal approximation, which wants a few dozen values."""
    spread = Z * stdev(values) / math.sqrt(len(values))
    return fmean(values) - spread, fmean(values) + spread


def check_marked_alike(base: Mapping[str, Any], other: Mapping[str, Any], by_judge: bool = False) -> None:
    if "code" in base and "code" in other and base["code"] != other["code"]:
        raise ProblemError("the code of a verifier, gate or tool was edited between the evaluations. Score both again.")
    first, second = (sorted(set(each["settings"].get("accuracy", [])) - {""}) for each in (base, other))
    if first != second:
        raise ProblemError(f"the evaluations go by different verifiers, {first} and {second}. Score both models alike.")
    if by_judge and (judges := [each["settings"].get("judge") for each in (base, other)])[0] != judges[1]:
        raise ProblemError(f"with no labels, the runs can be compared only under one judge, and they have {judges}")


def _check_alike(base: Mapping[str, Any], other: Mapping[str, Any]) -> None:
    if base["set"] != other["set"]:
        advice = "Score both models on one file, with no rows that either was trained on."
        raise ProblemError(f"the evaluations are of different problems or labels. {advice}")
    check_marked_alike(base, other)
    if all(base["settings"].get("accuracy", [""])):  # Verifiers say what is right, and they may read anything.
        for old, new in _paired(outcomes_of(base), [outcomes_of(other)])[0]:
            if (old.text, old.messages) == (new.text, new.messages) and {old.right, new.right} == {True, False}:
                cause = f"one reply to {new.state[:60]!r} is marked both right and wrong, so a verifier has changed"
                raise ProblemError(f"{cause}. Score both models again.")
    # Each student is asked with its own prompt, which is a part of what is compared.
    for key in sorted((base["settings"] | other["settings"]).keys() - {"prompt_version"}):
        first, second = base["settings"].get(key), other["settings"].get(key)
        if first != second:
            raise ProblemError(f"the evaluations differ in {key}: {first!r} and {second!r}. Score both models alike.")


def _paired(before: Sequence[Outcome], afters: Sequence[Sequence[Outcome]]) -> tuple[Pairs, dict[str, Pairs]]:
    """All the problems, and if there are several tasks, those of each."""
    runs = [{new.id: new for new in after} for after in afters]
    pairs = [[old, *(run[old.id] for run in runs)] for old in before]
    tasks = sorted({old.task for old in before if old.task})
    return pairs, {task: [sides for sides in pairs if sides[0].task == task] for task in tasks if len(tasks) > 1}


def _gain(pairs: Pairs, runs: Sequence[Mapping[str, Any]], task: str = "", claims: int = 1) -> dict[str, Any] | None:
    goal = goal_of(summarise([sides[0] for sides in pairs]))
    if not (moved := _marks_change(goal, pairs, claims)) or moved["n"] < 2:
        return None
    beyond = [left["interval"] for left in _beyond_blind_answers(goal, pairs, claims).values() if left]
    word = word_for(goal, moved["interval"], *beyond)
    standings = (run.get("standings", {}).get(task, NO_RIVALS) for run in runs)  # Only a run has met its rivals.
    if word == "improved" and all(ties_with_commonest(standing, moved["n"]) for standing in standings):
        word = FORMAT_ONLY
    return {"verdict": word, "measure": goal, **_tested(moved)}


def _marks_change(name: str, pairs: Pairs, claims: int = 1, instead: Mapping[str, float] = {}) -> dict[str, Any] | None:
    """One measure's change. Several runs are averaged on each problem first. By id, `instead` replaces old marks.

    A reply that lacks a mark might have had either. So the difference is the one that is worst for the student, and
    the interval spans both: a failing verifier can prove neither a gain nor a loss.
    """
    measure = measures([side for sides in pairs for side in sides])[name]
    pairs = [sides for sides in pairs if any(measure(side) is not None or name in unscored(side) for side in sides)]
    if not pairs:
        return None
    olds = [instead.get(old.id, measure(old)) for old, *_ in pairs]
    news = [list(map(measure, sides[1:])) for sides in pairs]

    def changes(unknown: int) -> list[float]:
        """With that mark for an unscored reply after training, and the other for one before it."""

        def step(old: float | None, new: float | None) -> float:
            if old is None and new is None:
                return 0
            return (unknown if new is None else new) - (1 - unknown if old is None else old)

        return [fmean(step(old, new) for new in marks) for old, marks in zip(olds, news, strict=True)]

    worst, rows = int(is_fault(name)), rows_of([sides[0] for sides in pairs])
    return {
        "n": len(pairs),
        "before": fmean(worst if old is None else old for old in olds),
        "after": fmean(worst if new is None else new for marks in news for new in marks),
        "difference": fmean(changes(worst)),
        "interval": (paired_interval(changes(0), rows, claims)[0], paired_interval(changes(1), rows, claims)[1]),
    }


def _beyond_blind_answers(goal: str, pairs: Pairs, claims: int) -> dict[str, dict[str, Any] | None]:
    """The change, had the model begun with the best blind answer in place of each malformed reply, or of every reply.

    Where most of a question's replies are malformed, the others say little of the model, and count as malformed too.
    """
    after, failed = [sides[-1] for sides in pairs], {old.id for old, *_ in pairs if old.failure}
    source = source_of([side for sides in pairs for side in sides]) if goal == ERROR else goal
    answers = blind_answers(after, source)["commonest" + MEDIAN * (goal == ERROR)]
    blind = {row.id: mark(row, answers[row.id], source, goal == ERROR) for row in after if row.id in answers}
    for ids in ({row.id for row in rows} for rows in pools(after, source)):
        if len(ids & failed) > len(ids) / 2:
            failed |= ids
    starts = {"beyond_format": {id_: blind[id_] for id_ in failed & blind.keys()}, "beyond_blind": blind}
    return {name: _marks_change(goal, pairs, claims, instead) for name, instead in starts.items()}


def _behaviour_change(measure: Measure, pairs: Pairs) -> dict[str, Any] | None:
    """On the problems where every model shows it. Several runs are averaged on each one first."""
    pairs = [sides for sides in pairs if None not in map(measure, sides)]
    if len(pairs) < 2:
        return None
    marks: list[Any] = [list(map(measure, sides)) for sides in pairs]
    before, changes = fmean(old for old, *_ in marks), [fmean(news) - old for old, *news in marks]
    is_share, difference = isinstance(marks[0][0], bool), fmean(changes)
    interval = paired_interval(changes, rows_of([sides[0] for sides in pairs])) if is_share else mean_interval(changes)
    levels = {"before": before, "after": fmean(new for _, *news in marks for new in news)}
    return {"n": len(pairs), **levels, "difference": difference, "interval": interval}


def _tested(moved: Mapping[str, Any]) -> dict[str, Any]:
    """With the p-value, and the variance on one problem, that its interval implies."""
    low, high = moved["interval"]
    error = (high - low) / (2 * Z)
    p = 2 * NormalDist().cdf(-abs(low + high) / 2 / error) if error else float(not low)
    return {**moved, "variance": error**2 * moved["n"], "p": p}


def _holm(p_values: Sequence[float]) -> list[bool]:
    """Which are significant at 5%, allowing for there being several."""
    ranked = sorted(p_values)
    first_miss = next((p for rank, p in enumerate(ranked) if p > 0.05 / (len(ranked) - rank)), math.inf)
    return [p < first_miss for p in p_values]
