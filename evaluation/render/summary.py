"""What each command prints: the end of a run, an evaluation with its mistakes, a comparison, a certificate."""

from collections import Counter
from collections.abc import Mapping, Sequence

from evaluation.outcomes import ERROR, Outcome, both_ends, source_in
from evaluation.render import BRACKETS, Block, Result, Table, laid_out, rate_of, share, shown, table
from evaluation.render.verdict import TITLES, before_and_after, correlation, questions_table, standing_table, titles
from evaluation.result import MALFORMED, answer_key, confidence, errors, outcomes_of
from judge.letters import REVIEW
from judge.meter import Usage
from judge.types import as_text, key_of

EXAMPLES = 4
VERDICTS: dict[float | None, str] = {True: "pass", False: "fail", None: "no answer"}
MAX_MATRIX, WORST = 8, 10  # Answers in a whole confusion matrix; and rows in a list of the worst


def closing_summary(result: Result, outcomes: Mapping[str, Sequence[Outcome]]) -> str:
    """`outcomes` are by a name for each model. The verdict comes last, to be on the screen when the run ends."""
    replies = ["Some held-out replies:"]
    for example in evenly_spaced(outcomes, EXAMPLES):
        label = "" if (new := example["after"]).label is None else f"  (label: {shown(as_text(new.label))})"
        state = both_ends(new.state, 90) if "free_text" in result else new.state
        replies.append(f"  {shown(state)}{label}")
        for name, outcome in example.items():
            marks = f"  [{marks_of(outcome)}]" if marks_of(outcome) else ""
            replies.append(f"    {name:<{max(map(len, outcomes)) + 1}}{shown(outcome.text)}{marks}")
    blocks = ["\n".join(replies), *before_and_after(result)]
    if found := result["probabilities"]:
        blocks += [_coverage_table(found["coverage"], result["after"]), temperature_summary(found)]
    notes = list(map(correction_summary, result["judge"]["corrections"]))
    if result["judge"]["failed"]:
        notes.append(f"The judge gave no answer to {result['judge']['failed']} of these problems.")
    notes += [f"Warning: {warning}" for warning in result["warnings"]]
    blocks += ["\n".join(notes), result["verdict"], standing_table(result), questions_table(result)]
    return laid_out(blocks) + "\n"


def evenly_spaced(outcomes: Mapping[str, Sequence[Outcome]], count: int) -> list[dict[str, Outcome]]:
    """Examples are never picked by how they turned out."""
    places = sorted({index * len(outcomes["after"]) // count for index in range(count)})
    return [{name: rows[at] for name, rows in outcomes.items()} for at in places]


def marks_of(outcome: Outcome) -> str:
    """What is wrong with a reply's form, and what the rules, the truth and the judge made of it."""
    marks = [outcome.failure, *(f"violates {name}" for name, passed in outcome.checks.items() if passed is False)]
    marks.append(None if outcome.f1 is None else f"F1 {outcome.f1:.2f}")
    for name, mark in outcome.approvals.items():
        marks.append(f"{name}: " + (f"{mark:.2f}" if type(mark) is float else VERDICTS[mark]))
    marks.append({1: "preferred to before", -1: "before is preferred"}.get(outcome.preferred or 0))
    return ", ".join(filter(None, marks))


def correction_summary(report: Result) -> str:
    about = f"The judge's bias on {shown(report['question'], 60)!r}"
    if not report["changed"]:
        return f"{about}: going by {report['by']}, none of {report['n']} answers was changed."
    moves = {key: (report["before"].get(key, 0), report["after"].get(key, 0)) for key in report["offsets"]}
    largest = sorted(moves, key=lambda key: -abs(moves[key][1] - moves[key][0]))[:4]
    counts = ", ".join(f"{shown(key, 30)} from {moves[key][0]} to {moves[key][1]}" for key in largest)
    changed = f"{report['changed']} of {report['n']} answers"
    return f"{about} was corrected by {report['by']}, which changed {changed}: {counts}."


def temperature_summary(found: Result) -> str:
    fit = f"A temperature of {found['temperature']:.2f} was fitted on {found['fitted_on']} development rows."
    if not found["n"]:
        return fit
    change = f"from {found['raw_calibration_error']:.3f} to {found['calibration_error']:.3f}"
    return f"{fit} On {found['n']} held-out rows, it takes the calibration error {change}."


def evaluation_summary(result: Result) -> str:
    overall, names = result["overall"], titles(result["overall"])
    parts = [part for by in (result["by_kind"], result["by_task"]) if len(by) > 1 for part in by.items()]
    leading = [key for key in names if key in (ERROR, *TITLES)]
    rows = [
        [shown(name, 30), str(scores["n"]), *(rate_of(scores, key) for key in leading)]
        for name, scores in [("all", overall), *parts]
    ]
    numbers = {"brier": "Brier score", "ranked_probability_score": "ranked probability score"}
    numbers["calibration_error"] = "calibration error"
    facts = {title: f"{overall[key]:.3f}" for key, title in numbers.items() if overall[key] is not None}
    facts |= {title: rate_of(overall, key) for key, title in names.items() if key not in leading}
    facts["Spearman's correlation"] = correlation(overall) if "spearman" in overall else ""
    facts["reply length"] = f"{overall['reply_tokens']:.1f} tokens" if overall["reply_tokens"] else ""
    facts["order flips"] = rate_of(overall, "order_flips")
    facts["pass@k"] = ", ".join(f"{k}: {chance:.1%}" for k, chance in overall["pass_at"].items())
    facts["malformed"] = ", ".join(f"{failure} {count}" for failure, count in overall["malformed"].items())
    facts["unscored, so failed"] = ", ".join(f"{count} for {names[key]}" for key, count in overall["unscored"].items())
    is_imitated = result["settings"].get("judge") and "free_text" not in result["settings"]
    if is_imitated and overall["agreement_n"] < overall["n"]:
        facts["no answer from the judge"] = str(overall["n"] - overall["agreement_n"])
    facts["failed requests"] = f"{result['failed']}, counted as empty replies" if result.get("failed") else ""
    if "seconds_a_problem" in result:
        facts["time"] = f"{result['seconds_a_problem']:.3f} s a problem, in batches"
    for key, title in (("usage", "the endpoint"), ("judge_usage", "the judge")):
        facts[title] = str(Usage(**result[key])) if result.get(key, {}).get("requests") else ""
    blocks: list[Block] = [table(["", "problems", *(names[key] for key in leading)], rows)]
    blocks += [questions_table(result), BRACKETS]
    blocks += ["\n".join(f"{title:<25} {fact}" for title, fact in facts.items() if fact)]
    blocks.append(_coverage_table(overall["coverage"], overall))
    blocks += [block for scores in result["by_answer"] for block in mistakes(scores)]
    return laid_out([*blocks, errors_table(outcomes_of(result), 60)])


def _coverage_table(coverage: Sequence[Result], summary: Result) -> Table:
    """The surest 100, 90, 80, 70 and 50%."""
    chosen = [point for point in coverage[::-1] if point["coverage"] >= 0.3]
    rows = [
        [f"{at['coverage']:.0%}", share(at["accuracy"]), f"{at['threshold']:.3f}"] for at in chosen[:4] + chosen[5:6]
    ]
    return table(["on its surest rows", source_in(summary), "least probability"], rows)


def mistakes(scores: Result) -> list[Block]:
    """One question, with its worst answers and what they were taken for."""
    return [shown(scores["question"], 300), answers_table(scores, WORST), confusion_table(scores)]


def answers_table(scores: Result, most: int | None = None) -> Table:
    """`scores` is one question's. With more answers than `most`, only the worst are listed."""
    answers, title = scores["answers"], "answer"
    if len(answers) > MAX_MATRIX:
        answers = sorted(answers, key=lambda answer: answer["f1"])[:most]
        title = f"the worst {len(answers)} answers" if len(answers) < len(scores["answers"]) else "answer, worst first"
    keys = "precision", "recall", "f1"
    rows = [[shown(one["answer"], 50), str(one["n"]), *(share(one[key]) or "-" for key in keys)] for one in answers]
    return table([title, "rows", "precision", "recall", "F1"], rows)


def confusion_table(scores: Result) -> Table:
    counts = Counter({(cell["truth"], cell["answer"]): cell["n"] for cell in scores["confusion"]})
    keys = [answer["answer"] for answer in scores["answers"]]
    if len(keys) > MAX_MATRIX:
        rows = [
            [shown(true, 50), shown(given, 50), str(n)] for (true, given), n in counts.most_common() if true != given
        ]
        return table(["the worst pairs: truth", "taken for", "rows"], rows[:WORST])
    given = keys + [MALFORMED] * any(answer == MALFORMED for _, answer in counts)
    rows = [[shown(truth, 30), *(str(counts[truth, answer]) for answer in given)] for truth in keys]
    return table(["truth, and answer given", *(shown(answer, 30) for answer in given)], rows)


def errors_table(outcomes: Sequence[Outcome], width: int = 300) -> Table:
    rows, several = [], len({outcome.question for outcome in outcomes}) > 1
    for outcome, truth in errors(outcomes)[:WORST]:
        asked = shown(outcome.state, width) + f" ({shown(outcome.question, width)})" * several
        rows.append([asked, shown(key_of(truth), 50), shown(answer_key(outcome), 50), share(confidence(outcome))])
    return table(["the surest errors", "truth", "answer", "probability"], rows)


def certificate_summary(result: Result) -> str:
    rows, names = [], {"decision true": "sensitivity", "decision false": "specificity"}
    for class_ in result["classes"]:
        label = f"level {class_['label']}" if class_["kind"] == "score" else class_["label"]
        name = shown(names.get(f"{class_['kind']} {label}", label), 50)
        rate = rate_of(class_ | {"rate_interval": class_["interval"]}, "rate")
        rows.append([name, f"{class_['right']} of {class_['n']}", rate])
    notes = [f"{BRACKETS} Accuracy is {result['accuracy']:.1%}, with {result['missing']} verdicts missing."]
    if "score" in result["kinds"]:
        notes.append(f"A score may miss its level by {result['tolerance']}.")
    for key, cause in (("order_flips", "Reversing the options"), ("length_flips", "Padding the state")):
        if result.get(key) is not None:
            notes.append(f"{cause} changes {rate_of(result, key)} of {result[f'{key}_n']} answers.")
    bar = f"the bar of {result['bar']:.0%}"
    verdicts = {
        "certified": f"Certified: every interval lies above {bar}.",
        "refused": f"Refused: an interval lies wholly below {bar}.",
        "insufficient": f"Insufficient: an interval spans {bar}, so more labels are needed.",
    }
    if least := result.get("lowest_bar"):
        verdicts["insufficient"] = f"Insufficient: {bar} is too near chance. Give a --bar of {least} or more."
    rates = table([f"{result['n']} labels", "right", "rate"], rows)
    return laid_out([rates, "\n".join(notes), verdicts[result["status"]]])


def audit_summary(result: Result) -> str:
    lines = []
    for row in result["disputes"]:
        fields = {key: value for key, value in row["state"].items() if key != REVIEW} | {"rejected as": row["reason"]}
        lines += [*(f"{key:<13}{shown(as_text(value), 200)}" for key, value in fields.items()), ""]
    disputed = f"{len(result['disputes'])} of {result['disputed_n']}, {rate_of(result, 'disputed')}"
    closing = f"Of {result['rejected']} distinct rejected replies, the judge takes to be right {disputed}."
    return "\n".join([*lines, closing, "The judge may be the one that is wrong: read them."])


def thresholds_summary(thresholds: Result, target: float, source: str | None) -> list[str]:
    """`source` is the file that they were chosen on, unless that is the very table that is labelled."""
    lines = []
    for name, found in thresholds.items():
        subject = f"For {shown(name, 40)}, the student" if len(thresholds) > 1 else "The student"
        seen = f"{found['escalated']:.1%} were escalated, and {found['agreement']:.1%} agreed"
        if found["judge_failed"]:
            seen += f". The judge failed on {found['judge_failed']}, which count as not agreeing"
        rule = f"{subject} answers above a probability of {found['threshold']:.4f}"
        lines.append(f"{rule}. Of {found['rows']} rows, {seen}.")
    answers = f"answers to rows like those of {source}" if source else "the answers given"
    promise = f"With 95% confidence, at least {100 * target:g}% of {answers} are the judge's."
    return [*lines, promise, "That bounds agreement and not truth: where the judge is wrong, so are they."]
