"""As tables: what a model gets wrong, and how far its probabilities can be trusted."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from evaluation.outcomes import Outcome
from evaluation.render.figures import shown
from evaluation.result import MALFORMED, confidence, errors
from judge.types import key_of

MAX_MATRIX, WORST = 8, 10  # Answers in a whole confusion matrix; and rows in a list of the worst

Table = list[list[str]]


def answers_table(scores: Mapping[str, Any], most: int | None = None) -> Table:
    """`scores` is one question's. With more answers than `most`, only the worst are listed."""
    answers, title = scores["answers"], "answer"
    if len(answers) > MAX_MATRIX:
        answers = sorted(answers, key=lambda own: own["f1"])[:most]
        title = f"the worst {len(answers)} answers" if len(answers) < len(scores["answers"]) else "answer, worst first"
    rows = [[shown(own["answer"], 50), str(own["n"]), *(_share(own[key]) for key in _SCORES)] for own in answers]
    return [[title, "rows", "precision", "recall", "F1"], *rows]


def confusion_table(scores: Mapping[str, Any]) -> Table:
    counts = Counter({(own["truth"], own["answer"]): own["n"] for own in scores["confusion"]})
    keys = [own["answer"] for own in scores["answers"]]
    if len(keys) > MAX_MATRIX:
        worst = [(pair, count) for pair, count in counts.most_common() if pair[0] != pair[1]][:WORST]
        rows = [[shown(truth, 50), shown(given, 50), str(count)] for (truth, given), count in worst]
        return [["the worst pairs: truth", "taken for", "rows"], *rows] if rows else []
    given = keys + [MALFORMED] * any(answer == MALFORMED for _, answer in counts)
    rows = [[shown(truth, 30), *(str(counts[truth, answer]) for answer in given)] for truth in keys]
    return [["truth, and answer given", *(shown(answer, 30) for answer in given)], *rows]


def errors_table(outcomes: Sequence[Outcome], width: int = 300) -> Table:
    rows, several = [], len({own.question for own in outcomes}) > 1
    for own, truth in errors(outcomes)[:WORST]:
        given = MALFORMED if own.answer is None else key_of(own.answer)
        asked = shown(own.state, width) + f" ({shown(own.question, width)})" * several
        rows.append([asked, shown(key_of(truth), 50), shown(given, 50), _share(confidence(own))])
    return [["the surest errors", "truth", "answer", "probability"], *rows] if rows else []


def coverage_table(points: Sequence[Mapping[str, float]]) -> Table:
    """Five of the points, from all rows down."""
    chosen = [own for own in points[::-1] if own["coverage"] >= 0.3]
    chosen = chosen[:4] + chosen[5:6]
    rows = [[f"{own['coverage']:.0%}", _share(own["accuracy"]), f"{own['threshold']:.3f}"] for own in chosen]
    return [["on its surest rows", "accuracy", "least probability"], *rows] if rows else []


def temperature_summary(found: Mapping[str, Any]) -> str:
    fit = f"A temperature of {found['temperature']:.2f} was fitted on {found['fitted_on']} development rows."
    if not found["n"]:
        return fit
    change = f"from {found['raw_calibration_error']:.3f} to {found['calibration_error']:.3f}"
    return f"{fit} On {found['n']} held-out rows, it takes the calibration error {change}."


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


_SCORES = ("precision", "recall", "f1")
