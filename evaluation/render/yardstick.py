"""In words: the student beside its rivals, what was done about the judge's bias, and each stage's gain."""

from collections.abc import Mapping
from typing import Any

from evaluation.outcomes import deciding_measure
from evaluation.render.figures import figure, rate_of, shown

RIVALS = {
    "judge": "the judge",
    "teacher": "the judge, corrected",
    "commonest": "the commonest answer",
    "tfidf": "TF-IDF with logistic regression",
}
CHEAP = ("commonest", "tfidf")


def rivals_table(result: Mapping[str, Any]) -> list[list[str]]:
    """Empty if the run has no typed problems, or was made before there were rivals."""
    rows = []
    for task, own in result.get("yardstick", {}).items():
        measure = "accuracy" if own["measure"] == "accuracy" else "agrees with judge"
        rows.append([shown(task, 30) or "Beside its rivals", measure, "the student's lead"])
        rows.append(["  the student", rate_of(own["student"], "score"), ""])
        for name, rival in own["rivals"].items():
            where = f", on the {rival['score_n']} that it answered" if rival.get("unanswered") else ""
            rows.append(
                [f"  {RIVALS[name]}{where}", rate_of(rival, "score"), figure(rival, "lead", "{:+.1f}", "{:+.1f}")]
            )
    return rows


def stages_table(result: Mapping[str, Any]) -> list[list[str]]:
    rows = []
    for number, stage in enumerate(result.get("stages", ()), 1):
        name = deciding_measure(stage["after"]["accuracy_n"], stage["after"]["agreement_n"])
        if stage["difference"][name] is not None:
            gain = figure(stage["difference"], name, "{:+.1f}", "{:+.1f}")
            rates = (rate_of(stage[side], name) for side in ("before", "after"))
            rows.append([f"  {number}, {stage['objective']}", *rates, gain])
    return [["By stage", "before", "after", "its own gain"], *rows] if len(rows) > 1 else []


def cheap_wins(result: Mapping[str, Any]) -> list[str]:
    """A sentence wherever a cheap rival does as well as the student."""
    sentences = []
    for task, own in result.get("yardstick", {}).items():
        cheap = [name for name in CHEAP if name in own["rivals"] and own["rivals"][name]["lead"] <= 0]
        if cheap:
            name = min(cheap, key=lambda name: own["rivals"][name]["lead"])
            rival, where = own["rivals"][name], f" on {shown(task, 40)}" if task else ""
            doubt = ", within noise" if rival["lead_interval"][1] >= 0 else ""
            scores = f"{rival['score']:.1%} against the student's {own['student']['score']:.1%}{doubt}"
            outcome = "wins" if rival["lead"] else "ties"
            sentences.append(f"A cheaper tool {outcome}{where}: {RIVALS[name]} gets {scores}.")
    return sentences


def correction_summary(report: Mapping[str, Any]) -> str:
    about = f"The judge's bias on {shown(report['question'], 60)!r}"
    if not report["changed"]:
        return f"{about}: going by {report['by']}, none of {report['n']} answers was changed."
    moves = {key: (report["before"].get(key, 0), report["after"].get(key, 0)) for key in report["offsets"]}
    largest = sorted(moves, key=lambda key: -abs(moves[key][1] - moves[key][0]))[:4]
    counts = ", ".join(f"{shown(key, 30)} from {moves[key][0]} to {moves[key][1]}" for key in largest)
    changed = f"{report['changed']} of {report['n']} answers"
    return f"{about} was corrected by {report['by']}, which changed {changed}: {counts}."
