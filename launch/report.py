"""`grpo report`, which `grpo train` also calls."""

from argparse import Namespace
from pathlib import Path

from evaluation.report import page
from grpo import logs
from grpo.errors import SetupError
from grpo.files import read_json, replacing

FILES = ("config", "paths", "anchor", "eval", "eval-before", "eval-after")


def run_report(args: Namespace) -> None:
    if not (args.run_folder / "config.json").is_file():
        raise SetupError(f"{args.run_folder} is not a run's folder: it has no config.json")
    print(write_report(args.run_folder))


def write_report(folder: Path) -> Path:
    files = {name: read_json(path, 1) for name in FILES if (path := folder / f"{name}.json").is_file()}
    metrics = [record for record, _ in logs.read_until(folder / "metrics.jsonl", 2**63)]
    try:
        text = page(folder.resolve().name, metrics, files)
    except KeyError as error:
        raise SetupError(f"{folder} is incomplete: {error} is missing. Run its `grpo train` again.") from error
    with replacing(folder / "report.html") as partial:
        partial.write_text(text, encoding="utf-8", errors="replace")
    return folder / "report.html"
