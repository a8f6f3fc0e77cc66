"""Reading a run's JSON files back. One that has been damaged is refused by its name."""

import json
from pathlib import Path
from typing import Any

from evaluation.result import outcomes_of
from grpo.errors import SetupError
from grpo.run.folder import RunFolder


def read_stored(run: RunFolder, name: str) -> dict[str, Any]:
    """One of a run's JSON files, as `whole` gives it."""
    path = run.path / f"{name}.json"
    try:
        return whole(run.read(name), path)
    except (KeyError, TypeError, AttributeError) as error:  # Its upgrade reads a few keys at once.
        raise _incomplete(path, error) from error


def whole(stored: dict[str, Any], path: Path) -> dict[str, Any]:
    """A copy in which to ask for a key that is missing, at any depth, raises a SetupError that names the file."""

    class Whole(dict[str, Any]):
        def __missing__(self, key: str) -> None:
            raise _incomplete(path, KeyError(key))

    checked: dict[str, Any] = json.loads(json.dumps(stored), object_hook=Whole)
    if "rows" in stored:  # They go on to other processes and to users' verifiers, so they stay plain.
        checked["rows"] = stored["rows"]
        try:
            outcomes_of(checked)
        except TypeError as error:
            raise _incomplete(path, error) from error
    return checked


def _incomplete(path: Path, error: Exception) -> SetupError:
    fault = f"{error} is missing" if isinstance(error, KeyError) else "a row or a value has the wrong form"
    return SetupError(f"{path} is incomplete: {fault}. Restore it, or repeat the job with another --out.")
