"""What `grpo compare` prints: a baseline against the repeats of one training, or a ranking of several trainings."""

import json

from evaluation.outcomes import ERROR
from evaluation.render import BRACKETS, LENGTHS, Result, laid_out, points, share, shown, signed, table, unit_of
from evaluation.render.text import preference_summary

BY_AGREEMENT = " That is agreement with the judge, for want of labels."


def comparison_summary(result: Result) -> str:
    goal, rows = result["measure"], []
    by_task = [(moved["measure"], f" on {task}", moved) for task, moved in result["by_task"].items()]
    behaviours = [(name, "", moved) for name, moved in result["behaviours"].items()]
    for name, where, moved in [*[(goal, "", result)] * bool(goal), *by_task, *behaviours]:
        sides = [f"{moved[side]:.1f}" if name in LENGTHS else share(moved[side], name) for side in ("before", "after")]
        change, word = points(moved["difference"], moved["interval"], name), moved.get("verdict")
        rows.append([shown(_spelt(name) + where, 50), *sides, change, word or "changed" * moved["changed"]])
    changes = table([f"{result['n']} problems", "before", "after", "change", "verdict"], rows)
    preferences = list(map(preference_summary, result.get("preferences", ())))
    if not goal:
        advice = "No verdict: the replies have no labels or checks. Give a --judge to choose between them."
        return laid_out([changes, BRACKETS, *(preferences or [advice])])
    floor, unit = "unknown: give runs with other seeds too", unit_of(goal)
    if result["noise_floor"] is not None:
        gains = ", ".join(signed(gain, goal) for gain in result["runs"])
        floor = f"{signed(result['noise_floor'], goal)[1:]} {unit}, the range of the runs' gains ({gains})"
    gain, problems = result["needed"]["gain"] * (1 if goal == ERROR else 100), result["needed"]["problems"]
    notes = f"{BRACKETS}\nThe noise floor is {floor}.\n"
    notes += f"Proving a gain of {gain:g} {unit} would take about {problems:,} problems."
    said = f"{result['verdict'][0].upper()}{result['verdict'][1:]}."
    said += BY_AGREEMENT * result["by_agreement"]
    if result["left_out"]:
        said += f" Another {result['left_out']} problems have nothing to be marked by."
    if result["unscored"]:
        said += f" {result['unscored']} replies could not be scored, and none of them counts as a gain."
    for name, _, moved in behaviours:
        if name.startswith("violates/") and moved["interval"][0] > 0:
            said += f" The share that {_spelt(name)} rose."
    return laid_out([changes, notes, *preferences, said])


def _spelt(measure: str) -> str:
    return measure.replace("/", " ").replace("_", " ")


def ranking_summary(result: Result) -> str:
    """The groups are numbered by their rank, so that the settings can have a column for each."""
    goal, groups, rows = result["measure"], result["groups"], []
    for rank, group in enumerate(groups, 1):
        each = ", ".join(share(score, goal) for score in group["scores"]) if len(group["scores"]) > 1 else ""
        behind = points(group["difference"], group["interval"], goal) if rank > 1 else ""
        names = shown(", ".join(group["runs"]), 60)
        rows.append([str(rank), names, share(group["score"], goal), each, behind, group["verdict"]])
    ranks = table(["", "runs", _spelt(goal), "by seed", "against the first", "verdict"], rows)

    def cell(group: Result, key: str) -> str:
        return shown(json.dumps(group["settings"][key]).strip('"'), 40) if key in group["settings"] else "-"

    differing = [[shown(key, 40), *(cell(group, key) for group in groups)] for key in result["differing"]]
    settings = table(["settings that differ", *(rank for rank, *_ in rows)], differing)
    notes = f"{BRACKETS} The runs are ranked on the {result['n']} problems that they all held out and can mark."
    notes += BY_AGREEMENT * result["by_agreement"]
    notes += " The marks are from the judge that trained them." * (goal == "checks")
    if any(len(group["runs"]) == 1 for group in groups):
        notes += "\nThe intervals do not allow for the luck of a seed, so repeat the leaders with other seeds."
    return laid_out([ranks, settings, f"{notes}\nChoosing flatters the first: score it on other rows for a figure."])
