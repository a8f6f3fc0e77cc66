"""Reading a run's folder, and drawing it as report.html."""

from pathlib import Path
from typing import Any

from evaluation import result
from evaluation.render.report import page
from grpo.errors import SetupError
from grpo.run import logs
from grpo.run.files import read_json, replacing

VERSIONS = {"config": 1, "paths": 1, "anchor": 1, "eval": 1}
VERSIONS |= dict.fromkeys(("eval-before", "eval-after"), result.VERSION)


def read_run(folder: Path) -> dict[str, Any]:
    """The run's JSON files, by their stem."""
    if not (folder / "config.json").is_file():
        raise SetupError(f"{folder} is not a run's folder: it has no config.json")
    paths = {name: folder / f"{name}.json" for name in VERSIONS}
    return {name: read_json(path, VERSIONS[name]) for name, path in paths.items() if path.is_file()}


def write_report(folder: Path) -> Path:
    files = read_run(folder)
    metrics = list(logs.read(folder / "metrics.jsonl"))
    try:
        text = page(folder.resolve().name, metrics, files)
    except KeyError as error:
        raise SetupError(f"{folder} is incomplete: {error} is missing. Run its `grpo train` again.") from error
    with replacing(folder / "report.html") as partial:
        partial.write_text(text, encoding="utf-8", errors="replace")
    return folder / "report.html"
