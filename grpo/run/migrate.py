"""What earlier releases stored, brought up to today's form as it is read. The files themselves are not changed.

All other code may count on today's keys. Each function is tested on what 2c14cf8 and bac12d5 really wrote.
"""

from collections.abc import Callable
from typing import Any

Stored = dict[str, Any]

# trained.json, for a student of 2c14cf8, which has none. Only the first split keeps its held-out rows clean.
NO_LINEAGE: Stored = {"states": [], "split": 1, "known": False}


def config(stored: Stored) -> Stored:
    """A run's config.json. A run that resumes keeps the rules that it began under, or it would not be the same run."""
    unrecorded: Stored = {"code": None, "captured": {}, "edited": []}  # So no edit can be noticed.
    return unrecorded | {"split": 1, "bias_rule": 1} | stored


def student(card: Stored) -> Stored:
    """student.json. The first students' replies were encoded as texts of their own, and still must be."""
    return {"frames_replies": False, "unlisted": []} | card


def result(stored: Stored) -> Stored:
    """A run's eval.json."""

    def counted(change: Stored) -> Stored:
        return change | {side: {"unscored": {}} | change[side] for side in ("before", "after")}

    stage = {"objective": "an earlier run"} | {key: stored[key] for key in ("before", "after", "difference")}
    upgraded: Stored = {"stages": [stage], "yardstick": {}, "probabilities": None, "questions": None}
    upgraded |= counted(stored)
    upgraded.setdefault("standing", upgraded["yardstick"].get("", {"measure": None, "rivals": {}}))
    by_task = {task: counted(change) for task, change in stored["by_task"].items()}
    return upgraded | {"by_task": by_task, "judge": {"corrections": []} | stored["judge"]}


def reply(row: Stored, answer_in: Callable[[str], str]) -> Stored:
    """One of the `rows` of eval-before.json or eval-after.json. `answer_in` gives a text without its thoughts."""
    if row.get("truncated") is not None and row.get("answer_length") is not None:
        return row
    return row | {"truncated": row["failure"] == "cut_off", "answer_length": len(answer_in(row["text"]))}


def certificate(stored: Stored, lowest_bar: float) -> Stored:
    """The first release certified a judge at any bar, even one so near chance that passing it says nothing."""
    if stored["status"] == "refused" or stored["bar"] >= lowest_bar:
        return stored
    return {"lowest_bar": lowest_bar} | stored | {"status": "insufficient"}
