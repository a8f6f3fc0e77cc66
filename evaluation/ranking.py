"""Choosing among runs. Those with the same settings are seeds of one training, and the trainings are ranked."""

import re
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from evaluation.compare import check_marked_alike
from evaluation.outcomes import (
    Outcome,
    goal_of,
    is_by_agreement,
    is_fault,
    measures,
    paired_interval,
    rows_of,
    summarise,
    unscored,
)
from evaluation.result import outcomes_of
from problems.record import ProblemError, grouped

NO_MARKS = "the problems that the runs share have no labels or checks. Compare free text in twos, with --judge."
_MARKING = re.compile(r"(.*\.)?reward\.(rubric$|checks\.\d+\.(?!weight))")


class Entry(NamedTuple):
    name: str
    evaluation: Mapping[str, Any]  # As it is stored
    settings: Mapping[str, Any]  # Of its training, by dotted key and without the seed. Empty if they are unknown.
    is_own_exam: bool = False  # Whether its run made the evaluation, by those settings
    seed: int | None = None

    @property
    def identity(self) -> str:
        """Two trainings may well give the same replies."""
        return repr([self.settings, self.seed, sorted(map(repr, self.evaluation["rows"]))])


def by_settings(entries: Sequence[Entry]) -> list[list[Entry]]:
    return list(grouped(entries, lambda entry: repr(sorted(entry.settings.items()))).values())


def rank(entries: Sequence[Entry]) -> dict[str, Any]:
    """The groups, best first. Each is paired with the first by problem, with its seeds averaged on each problem."""
    shared = _shared_outcomes(entries)
    first = shared[entries[0].name]
    goal = goal_of(summarise(first))
    measure = measures([outcome for outcomes in shared.values() for outcome in outcomes])[goal]
    is_marked = [[measure(row) is not None or goal in unscored(row) for row in rows] for rows in shared.values()]
    numbers = [number for number, marked in enumerate(zip(*is_marked, strict=True)) if all(marked)]
    if len(numbers) < 2:
        raise ProblemError(NO_MARKS if first else "the runs share no held-out problems. Score them on one file first.")
    by_agreement = is_by_agreement(goal, first)
    check_same_checks(entries)
    for entry in entries:
        check_marked_alike(entries[0].evaluation, entry.evaluation, by_judge=by_agreement or goal == "checks")

    def marks(group: Sequence[Entry]) -> list[float]:
        """A reply that could not be scored is wrong."""
        return [fmean(measure(shared[entry.name][number]) or 0 for entry in group) for number in numbers]

    groups = by_settings([entry for entry in entries if entry.settings])
    groups += [[entry] for entry in entries if not entry.settings]  # Nothing says that these are alike.
    groups.sort(key=lambda group: fmean(marks(group)), reverse=not is_fault(goal))
    best, rows, ranked = marks(groups[0]), rows_of([first[number] for number in numbers]), list[dict[str, Any]]()
    for group in groups:
        changes = [mark - other for mark, other in zip(marks(group), best, strict=True)]
        low, high = paired_interval(changes, rows, claims=len(groups) - 1)
        scores = [fmean(marks([entry])) for entry in group]
        floor = max(max(seeds) - min(seeds) for seeds in (scores, ranked[0]["scores"] if ranked else scores))
        is_behind = not low <= 0 <= high and abs(fmean(changes)) > floor
        verdict = "first" if not ranked else "behind" if is_behind else "within noise"
        about = {"runs": [entry.name for entry in group], "settings": dict(group[0].settings), "verdict": verdict}
        against = {"difference": fmean(changes), "interval": (low, high)}
        ranked.append(about | {"score": fmean(scores), "scores": scores} | against)
    found = {"measure": goal, "by_agreement": by_agreement, "n": len(numbers)}
    return found | {"groups": ranked, "differing": _differing(entries)}


def check_same_checks(entries: Sequence[Entry]) -> None:
    """Where the judge's checks are all that marks a reply, an easier one would pass for a better model."""
    wordings = list(filter(_MARKING.match, _differing([entry for entry in entries if entry.is_own_exam])))
    if wordings and goal_of(entries[0].evaluation["overall"]) == "checks":
        raise ProblemError(f"the runs are marked by different checks ({wordings[0]}). Score them alike with grpo eval.")


def _shared_outcomes(entries: Sequence[Entry]) -> dict[str, list[Outcome]]:
    """By each entry's name, and in one order, those on the problems that all have with the same label."""
    keyed = {entry.name: {(row.id, repr(row.label)): row for row in outcomes_of(entry.evaluation)} for entry in entries}
    keys = [key for key in keyed[entries[0].name] if all(key in rows for rows in keyed.values())]
    return {name: [rows[key] for key in keys] for name, rows in keyed.items()}


def _differing(entries: Sequence[Entry]) -> list[str]:
    """A model that was not trained here lacks every setting, which is no reason to list them all."""
    known = [entry.settings for entry in entries if entry.settings]
    keys = sorted({key for settings in known for key in settings})
    return [key for key in keys if any(settings.get(key) != known[0].get(key) for settings in known)]
