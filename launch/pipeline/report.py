"""Reading a run's folder, and writing it up as report.html and a table of the wrong rows."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from evaluation import result
from evaluation.outcomes import Outcome
from evaluation.result import confidence, errors, with_truths
from grpo.errors import SetupError
from grpo.run import logs
from grpo.run.files import read_json, replacing
from grpo.run.folder import MARKS, VERSIONED, check_ours, has_mark, not_ours
from problems.io.writers import write_table
from problems.record import Problem

WRONG, WRONG_COLUMNS = "wrong.csv", ("state", "question", "truth", "answer", "probability", "reply", "id")
VERSIONS = {"config": 1, "paths": 1, "anchor": 1, "eval": 1}
VERSIONS |= dict.fromkeys(("eval-before", "eval-after"), result.VERSION)
HELD_OUT, REPORT = "held-out.jsonl", {"report.html": b"\n.verdict { font-size"}
OUTPUTS = MARKS | REPORT | {WRONG: ",".join(WRONG_COLUMNS).encode(), "best": b""}
OUTPUTS |= {f"{name}.json": VERSIONED for name in (*VERSIONS, "development")} | {"trained.json": VERSIONED}
APPENDED = ("judge.jsonl", "anchor-judge.jsonl", "spend.jsonl", "generated.jsonl")  # These may precede config.json.


def check_folder(folder: Path, from_table: bool = False) -> None:
    """Raises SetupError if `grpo train` would write over something that is not a run's."""
    check_ours(folder, OUTPUTS | ({HELD_OUT: VERSIONED} if from_table else {}))
    for path in (folder / name for name in APPENDED):
        if path.is_file() and path.stat().st_size and not has_mark(path.resolve(), VERSIONED):
            raise not_ours(path)


def read_run(folder: Path) -> dict[str, Any]:
    """The run's JSON files, by their stem."""
    if not (folder / "config.json").is_file():
        raise SetupError(f"{folder} is not a run's folder: it has no config.json")
    paths = {name: folder / f"{name}.json" for name in VERSIONS}
    return {name: read_json(path, VERSIONS[name]) for name, path in paths.items() if path.is_file()}


def write_report(folder: Path) -> Path:
    from evaluation.render.charts import page  # matplotlib is slow to import.

    files = read_run(folder)
    check_ours(folder, REPORT)
    metrics = list(logs.read(folder / "metrics.jsonl"))
    try:
        text = page(folder.resolve().name, metrics, files)
    except KeyError as error:
        raise SetupError(f"{folder} is incomplete: {error} is missing. Run its `grpo train` again.") from error
    with replacing(folder / "report.html") as partial:
        partial.write_text(text, encoding="utf-8", errors="replace")
    if "eval" in files and not os.path.lexists(folder / WRONG):
        write_wrong(folder / WRONG, result.outcomes_of(files["eval-after"]))
    return folder / "report.html"


def write_wrong(path: Path, outcomes: Sequence[Outcome], problems: Sequence[Problem] = ()) -> None:
    """An outcome has only its state's beginning, so the whole is taken from `problems`."""
    states, rows = {problem.id: problem.state for problem in problems}, []
    for outcome, truth in errors(outcomes):
        state = states.get(outcome.id.rpartition("/")[2], outcome.state)
        rows.append([state, outcome.question, truth, outcome.answer, confidence(outcome), outcome.text, outcome.id])
    if with_truths(outcomes):
        with replacing(path) as partial:
            write_table(partial, ".csv", WRONG_COLUMNS, rows)


def lists_wrong(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.readline().strip() == ",".join(WRONG_COLUMNS).encode()
    return False
