"""Results in plain words, for a terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from evaluation.outcomes import FORMAT_ONLY, Outcome, deciding_measure, word_for
from evaluation.render.figures import columns_of, figure, line, lines_of, rate_of, shown
from evaluation.render.mistakes import (
    WORST,
    answers_table,
    confusion_table,
    coverage_table,
    errors_table,
    temperature_summary,
)
from judge.meter import Usage
from judge.types import as_text

EXAMPLES = 4
BRACKETS = "Brackets hold 95% intervals."
TITLES = {"accuracy": "accuracy", "agreement": "agrees with judge", "malformed_rate": "malformed"}


def verdict(result: Mapping[str, Any]) -> str:
    """Judged by true labels where there are any. Agreement with the judge is what was trained, so it proves less."""
    rivals = result.get("yardstick", {})
    if not (overall := _judged(result, rivals.get(""))):
        return "No verdict: the held-out problems have no labels or verifier, and no judge answered them."
    name, word, change = overall
    caveat, labelled, count = "", result["after"]["accuracy_n"], result["after"]["n"]
    if not labelled:
        caveat = " There are no labels, so whether the answers are right is unknown."
    elif labelled < count:
        caveat = f" Only {labelled} of the {count} held-out problems can be marked right or wrong."
    if name == "agreement" and (judged := result["after"]["agreement_n"]) < count:
        caveat += f" The judge answered only {judged} of the {count} held-out problems."
    for key, title in _titles(result["after"]).items():
        old, new = (result[side]["unscored"].get(key, 0) for side in ("before", "after"))
        if old or new:
            caveat += f" For {title}, {old} replies before training and {new} after could not be scored."
    subject = "held-out accuracy" if name == "accuracy" else "held-out agreement with the judge"
    tasks = {shown(task, 40): _judged(own, rivals.get(task)) for task, own in result["by_task"].items()}
    if word != "worse" and (worse := [task for task, own in tasks.items() if own and own[1] == "worse"]):
        word, subject = f"worse on {', '.join(worse)}", f"overall, {subject}"
    each = "; ".join(f"{task} {own[1]}, {own[2]}" if own else f"{task} has none" for task, own in tasks.items())
    said = f"{word[0].upper()}{word[1:]}: {subject} changed by {change} in this one run.{caveat}"
    for key, title in _titles(result["after"]).items():
        if key not in TITLES and (interval := result["difference"][f"{key}_interval"]) and interval[0] > 0:
            said += f" The share that {title} rose by {100 * result['difference'][key]:.1f} points."
    if result["before"]["malformed_rate"] > 0.5 and rivals:
        malformed = result["before"]["malformed_rate"]
        said += f" That includes learning the format, as {malformed:.0%} of replies began malformed."
    return " ".join([f"{said} By task: {each}." if tasks else said, *cheap_wins(result)])


def _judged(result: Mapping[str, Any], yardstick: Mapping[str, Any] | None) -> tuple[str, str, str] | None:
    """The measure, the verdict on it, and its change in words."""
    difference = result["difference"]
    name = deciding_measure(result["after"]["accuracy_n"], result["after"]["agreement_n"])
    if difference[name] is None:
        return None
    word = word_for(difference[f"{name}_interval"], difference["beyond_format_interval"])
    change = _points(difference, name)
    if difference["beyond_format"] != difference[name]:
        change += f", and beyond what the format alone would bring, by {_points(difference, 'beyond_format')}"
    # Where options vary, training's commonest answer among those on offer may beat any one answer.
    commonest = yardstick and yardstick["rivals"].get("commonest")
    if word == "improved" and commonest and result["before"]["malformed_rate"] > 0.5:
        word = word if commonest["lead_interval"][0] > 0 else FORMAT_ONLY
    return name, word, change


def _points(found: Mapping[str, Any], name: str) -> str:
    low, high = found[f"{name}_interval"]
    return f"{100 * found[name]:+.1f} points (95% interval {100 * low:+.1f} to {100 * high:+.1f})"


def closing_summary(result: Mapping[str, Any], before: Sequence[Outcome], after: Sequence[Outcome]) -> str:
    lines = ["Some held-out replies:"]
    # Evenly spaced, never picked by how they turned out.
    for number in sorted({index * len(after) // EXAMPLES for index in range(EXAMPLES)}):
        problem = after[number]
        label = "" if problem.label is None else f"  (label: {shown(as_text(problem.label))})"
        lines.append(f"  {shown(problem.state)}{label}")
        for name, outcome in (("before", before[number]), ("after", after[number])):
            lines.append(f"    {name:<7}{shown(outcome.text)}" + (f"  [{outcome.failure}]" if outcome.failure else ""))

    lines += ["", *lines_of(figures_table(result))]
    lines += filter(None, [f"{BRACKETS} Before is the model after any warm-up.", length_change(result)])
    for table in filter(None, (stages_table(result), rivals_table(result))):
        lines += ["", *lines_of(table)]
    lines += map(correction_summary, result["judge"].get("corrections", ()))
    if found := result.get("probabilities"):
        lines += ["", *columns_of(coverage_table(found["coverage"])), temperature_summary(found)]
    if result["judge"]["failed"]:
        lines.append(f"The judge gave no answer to {result['judge']['failed']} of these problems.")
    lines += [f"Warning: {warning}" for warning in result["warnings"]]
    return "\n".join([*lines, "", result["verdict"]])


def figures_table(result: Mapping[str, Any]) -> list[list[str]]:
    rows = [[f"{result['after']['n']} held-out problems", "before", "after", "change, in points"]]
    for task, own in {"": result, **result["by_task"]}.items():
        for name, title in _titles(own["after"]).items():
            if own["difference"][name] is not None and not (task and name == "malformed_rate"):
                rates = (rate_of(own[side], name) for side in ("before", "after"))
                title = f"{shown(task, 20)}: {title}" if task else title
                rows.append([title, *rates, figure(own["difference"], name, "{:+.1f}", "{:+.1f}")])
    return rows


def length_change(result: Mapping[str, Any]) -> str:
    if not (interval := result["difference"]["reply_tokens_interval"]) or result["after"]["reply_tokens"] is None:
        return ""
    before, after = (result[side]["reply_tokens"] for side in ("before", "after"))
    change = f"{after - before:+.1f} [{interval[0]:+.1f}, {interval[1]:+.1f}]"
    return f"Reply length, which no verdict goes by: from {before:.1f} tokens to {after:.1f}, a change of {change}."


def _titles(summary: Mapping[str, Any]) -> dict[str, str]:
    violations = (key for key in summary if key.startswith("violates/") and f"{key}_interval" in summary)
    return TITLES | {key: key.replace("/", " ") for key in violations}


def evaluation_summary(result: Mapping[str, Any]) -> str:
    overall = result["overall"]
    groups = [("all", overall)]
    for parts in (result["by_kind"], result["by_task"]):
        groups += parts.items() if len(parts) > 1 else []
    lines = [line("", *TITLES.values())]
    lines += [line(f"{shown(name, 16)} ({own['n']})", *(rate_of(own, key) for key in TITLES)) for name, own in groups]
    lines += [BRACKETS, ""]
    numbers = {"brier": "Brier score", "ranked_probability_score": "ranked probability score"}
    numbers["calibration_error"] = "calibration error"
    facts = {title: f"{overall[key]:.3f}" for key, title in numbers.items() if overall[key] is not None}
    facts |= {title: rate_of(overall, key) for key, title in _titles(overall).items() if key not in TITLES}
    facts["reply length"] = f"{overall['reply_tokens']:.1f} tokens" if overall["reply_tokens"] else ""
    facts["order flips"] = rate_of(overall, "order_flips").strip("-")
    facts["pass@k"] = ", ".join(f"{k}: {share:.1%}" for k, share in overall["pass_at"].items())
    facts["malformed"] = ", ".join(f"{failure} {count}" for failure, count in overall["malformed"].items())
    failures = (f"{count} for {name.replace('/', ' ')}" for name, count in overall["unscored"].items())
    facts["unscored, so failed"] = ", ".join(failures)
    if result["settings"].get("judge") and overall["agreement_n"] < overall["n"]:
        facts["no answer from the judge"] = str(overall["n"] - overall["agreement_n"])
    facts["failed requests"] = f"{result['failed']}, counted as empty replies" if result.get("failed") else ""
    if "seconds_a_problem" in result:
        facts["time"] = f"{result['seconds_a_problem']:.3f} s a problem, in batches"
    for key, title in (("usage", "the endpoint"), ("judge_usage", "the judge")):
        facts[title] = str(Usage(**result[key])) if result.get(key, {}).get("requests") else ""
    lines += [f"{title:<25} {fact}" for title, fact in facts.items() if fact]
    tables = [coverage_table(overall["coverage"])]
    for scores in result["by_answer"]:
        tables += [[[shown(scores["question"])]], answers_table(scores, WORST), confusion_table(scores)]
    tables.append(errors_table([Outcome(**row) for row in result["rows"]], 60))
    return "\n\n".join("\n".join(part) for part in (lines, *map(columns_of, filter(None, tables))))


def comparison_summary(result: Mapping[str, Any]) -> str:
    def cells(change: Mapping[str, Any], scale: float, unit: str) -> list[str]:
        low, high = (scale * bound for bound in change["interval"])
        sides = (f"{scale * change[side]:.1f}{unit}" for side in ("before", "after"))
        return [*sides, f"{scale * change['difference']:+.1f} [{low:+.1f}, {high:+.1f}]"]

    lines = [line(f"{result['n']} problems", "before", "after", "change")]
    lines.append(line(result["measure"], *cells(result, 100, "%")))
    lines += [line(f"  {shown(task, 20)}", *cells(change, 100, "%")) for task, change in result["by_task"].items()]
    for name, change in result["behaviours"].items():
        figures = cells(change, 1, "") if name == "characters" else cells(change, 100, "%")
        title = shown(name.replace("/", " ").replace("_", " "), 23)
        lines.append(line(title, *figures, "changed" if change["changed"] else ""))
    floor = "unknown: give runs with other seeds too"
    if result["noise_floor"] is not None:
        gains = ", ".join(f"{100 * gain:+.1f}" for gain in result["runs"])
        floor = f"{100 * result['noise_floor']:.1f} points, the range of the runs' gains ({gains})"
    needed = result["needed"]
    lines += [BRACKETS, "", f"The noise floor is {floor}."]
    lines.append(f"Proving a gain of {100 * needed['gain']:g} points would take about {needed['problems']:,} problems.")
    caveat = "" if result["measure"] == "accuracy" else " That is agreement with the judge, for want of labels."
    if result["left_out"]:
        caveat += f" Another {result['left_out']} problems have nothing to be marked by."
    if result["unscored"]:
        caveat += f" {result['unscored']} replies could not be scored, and none of them counts as a gain."
    for name, change in result["behaviours"].items():
        if name.startswith("violates/") and change["interval"][0] > 0:
            caveat += f" The share that {name.replace('/', ' ')} rose."
    return "\n".join([*lines, "", f"{result['verdict'][0].upper()}{result['verdict'][1:]}.{caveat}"])


def certificate_summary(result: Mapping[str, Any]) -> str:
    names = {("decision", "true"): "sensitivity", ("decision", "false"): "specificity"}
    lines = [line(f"{result['n']} labels", "right", "rate")]
    for own in result["classes"]:
        plain = f"level {own['label']}" if own["kind"] == "score" else own["label"]
        name, rate = names.get((own["kind"], own["label"]), plain), {**own, "rate_interval": own["interval"]}
        lines.append(line(shown(name, 23), f"{own['right']} of {own['n']}", rate_of(rate, "rate")))
    lines.append(f"{BRACKETS} Accuracy is {result['accuracy']:.1%}, with {result['missing']} verdicts missing.")
    if "score" in result["kinds"]:
        lines.append(f"A score may miss its level by {result['tolerance']}.")
    for key, cause in (("order_flips", "Reversing the options"), ("length_flips", "Padding the state")):
        if result.get(key) is not None:
            lines.append(f"{cause} changes {rate_of(result, key)} of {result[f'{key}_n']} answers.")
    bar = f"the bar of {result['bar']:.0%}"
    verdicts = {
        "certified": f"Certified: every interval lies above {bar}.",
        "refused": f"Refused: an interval lies wholly below {bar}.",
        "insufficient": f"Insufficient: an interval spans {bar}, so more labels are needed.",
    }
    if "lowest_bar" in result:
        verdicts["insufficient"] = (
            f"Insufficient: {bar} is too near chance. Give a --bar of {result['lowest_bar']} or more."
        )
    return "\n".join([*lines, "", verdicts[result["status"]]])


def audit_summary(result: Mapping[str, Any]) -> str:
    lines = []
    for row in result["disputes"]:
        fields = {**row["state"], "rejected as": row["reason"]}
        lines += [*(f"{key:<13}{shown(as_text(value), 200)}" for key, value in fields.items()), ""]
    share = f"{len(result['disputes'])} of {result['disputed_n']}, {rate_of(result, 'disputed')}"
    closing = f"Of {result['rejected']} distinct rejected replies, the judge takes to be right {share}."
    return "\n".join([*lines, closing, "The judge may be the one that is wrong: read them."])


# In words: the student beside its rivals, what was done about the judge's bias, and each stage's gain.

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


# In words: what a cascade's thresholds promise.


def thresholds_summary(thresholds: Mapping[str, Any], target: float, source: str | None) -> list[str]:
    """`source` is the file that they were chosen on, unless that is the very table that is labelled."""
    lines = []
    for name, found in thresholds.items():
        subject = f"For {shown(name, 40)}, the student" if len(thresholds) > 1 else "The student"
        seen = f"{found['escalated']:.1%} were escalated, and {found['agreement']:.1%} agreed"
        if found["judge_failed"]:
            seen += f". The judge failed on {found['judge_failed']}, which count as not agreeing"
        lines.append(
            f"{subject} answers above a probability of {found['threshold']:.4f}. Of {found['rows']} rows, {seen}."
        )
    answers = f"answers to rows like those of {source}" if source else "the answers given"
    promise = f"With 95% confidence, at least {100 * target:g}% of {answers} are the judge's."
    return [*lines, promise, "That bounds agreement and not truth: where the judge is wrong, so are they."]
