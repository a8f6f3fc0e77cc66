"""A stored evaluation with the settings of the training behind it, for `grpo compare`."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from evaluation import result
from evaluation.ranking import Entry
from grpo.config import INCIDENTAL, Config
from grpo.errors import SetupError
from grpo.run.files import read_json
from grpo.run.folder import RunFolder
from judge.settings import Table
from launch.prepare.stored import read_stored, whole
from launch.settings.load import leaves
from launch.settings.schema import TABLES

# What says how a service is reached and paid, or where its answers are kept, and not what is learnt
_PLUMBING = re.compile(r".*\.(url|cache|concurrency|requests_per_second|timeout|retries|max_cost|\w+_price)")


def read_entries(paths: list[Path]) -> list[Entry]:
    """A run that has no hash of its training rows is taken to have had those of the others, if they all agree."""
    entries = list(map(_read_entry, paths))
    if len(hashes := {entry.settings.get("training_rows") for entry in entries} - {None}) != 1:
        return entries
    rows = {"training_rows": hashes.pop()}
    return [entry._replace(settings={**entry.settings, **rows}) if entry.settings else entry for entry in entries]


def _read_entry(path: Path) -> Entry:
    file = path / "eval-after.json" if path.is_dir() else path
    found = whole(read_json(file, result.VERSION), file)
    if "rows" not in found:
        raise SetupError(f"{file} is not from `grpo eval --out`, nor a run's eval-before.json or eval-after.json")
    if failed := found.get("failed"):
        raise SetupError(f"{file}: {failed} requests failed, and would count against the model. Score it again.")
    model = Path(found.get("model", ""))  # `grpo eval` records it as it was given.
    run = RunFolder(file.parent if file.name == "eval-after.json" else model.parent if model.name == "model" else model)
    if (is_own_exam := file.name == "eval-after.json") and run.is_run and run.has("eval"):
        concluded = read_stored(run, "eval")
        found["standings"] = concluded["yardstick"] | {"": concluded["standing"]}
    if not run.begun_with:  # Any other model's config.json is Hugging Face's.
        return Entry(str(path), found, {})
    scoring = {"scored with": {key: found["settings"].get(key) for key in ("max_tokens", "fields")}}
    settings = _settings_of(run) | {key: holder[place] for key, holder, place in leaves(scoring)}
    return Entry(str(path), found, settings, is_own_exam, run.begun_with["train"]["seed"])


def _settings_of(run: RunFolder) -> dict[str, Any]:
    stored = run.read("config")
    tables = {name: _with_defaults(name, stored[name]) for name in TABLES if stored.get(name)}
    train = asdict(Config(model="")) | stored["train"]
    tables["train"] = {key: value for key, value in train.items() if key not in {*INCIDENTAL, "seed"}}
    # What a run has made for itself is in its own folder, and so differs between seeds only by name.
    for stage in (run.exact_stage, run.warm_up_stage):
        if stage.is_run:
            tables["train"]["model"] = stage.read("config")["train"]["model"]
    if (model := Path(tables["train"]["model"])).is_dir():
        tables["train"]["model"] = str(model.resolve())
    if "generate" in tables:
        del tables["problems"]["train"]
    else:
        tables["training_rows"] = stored.get("training_rows")  # A file may have been edited between two runs.
    return {key: holder[place] for key, holder, place in leaves(tables) if not _PLUMBING.fullmatch(key)}


def _with_defaults(name: str, table: Any) -> Any:
    """Of any setting that is newer than the run, here and in the tables of its tasks."""
    if not isinstance(table, dict):
        return table
    kind: Any = TABLES.get(name, dict)
    defaults = kind.model_construct().model_dump(mode="json") if issubclass(kind, Table) else {}
    return defaults | {key: _with_defaults(key, inner) for key, inner in table.items()}
