"""Writing a run up, as report.html and a table of the wrong rows, without writing over a user's files."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from evaluation.outcomes import Outcome
from evaluation.result import confidence, errors, outcomes_of, with_truths
from grpo.errors import SetupError
from grpo.run import logs
from grpo.run.files import replacing
from grpo.run.folder import MARKS, VERSIONED, RunFolder, check_ours, has_mark, not_ours
from launch.prepare.stored import read_stored
from problems.io.writers import write_table
from problems.record import Problem

WRONG_COLUMNS = "state", "question", "truth", "answer", "probability", "reply", "id"
REPORTED = "config", "paths", "anchor", "eval", "eval-before", "eval-after"
# What `grpo train` replaces, each with something that ours holds in its first bytes
REPORT = {"report.html": b"\n.verdict { font-size"}
OUTPUTS = MARKS | REPORT | {"wrong.csv": ",".join(WRONG_COLUMNS).encode(), "best": b""}
OUTPUTS |= {f"{name}.json": VERSIONED for name in (*REPORTED, "development", "trained")}


def check_folder(folder: Path, from_table: bool = False) -> None:
    """Raises SetupError if `grpo train` would write over something that is not a run's."""
    run = RunFolder(folder)
    check_ours(folder, OUTPUTS | ({run.held_out.name: VERSIONED} if from_table else {}))
    # These may precede config.json.
    for path in (run.judge_cache, run.anchor_cache, run.spending, run.generated, folder / "trial.json"):
        if path.is_file() and path.stat().st_size and not has_mark(path.resolve(), VERSIONED):
            raise not_ours(path)


def read_run(folder: Path) -> dict[str, Any]:
    """The run's JSON files, by their stem."""
    if not (run := RunFolder(folder)).has("config"):
        raise SetupError(f"{folder} is not a run's folder: it has no config.json")
    files = {name: read_stored(run, name) for name in REPORTED if run.has(name)}
    if files.get("eval", {}).get("free_text", {}).get("warm_up") and run.warm_up_stage.has("eval-before"):
        files["untrained"] = read_stored(run.warm_up_stage, "eval-before")
    return files


def write_report(folder: Path) -> Path:
    from evaluation.render.report import page  # matplotlib is slow to import.

    run = RunFolder(folder)
    try:
        files = read_run(folder)
        text = page(folder.resolve().name, list(logs.read(run.metrics)), files)
    except KeyError as error:
        raise SetupError(f"{folder} is incomplete: {error} is missing. Run its `grpo train` again.") from error
    check_ours(folder, REPORT)
    with replacing(folder / "report.html") as partial:
        partial.write_text(text, encoding="utf-8", errors="replace")
    if "eval" in files and not os.path.lexists(run.wrong):
        write_wrong(run.wrong, outcomes_of(files["eval-after"]))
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
