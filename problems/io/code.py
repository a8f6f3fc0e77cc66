"""Loading the user's own code, named as `file.py:name` or `module:name`."""

import hashlib
import sys
import traceback
from functools import cache
from importlib import import_module, util
from pathlib import Path
from types import ModuleType
from typing import Any

from problems.record import ProblemError, suggestion


def file_of(spec: Any) -> Path | None:
    source = spec.rpartition(":")[0] if isinstance(spec, str) else ""
    return Path(source) if source.endswith(".py") else None


def moved(spec: str, file: object) -> str:
    return f"{file}:{spec.rpartition(':')[2]}"


def load(spec: str) -> Any:
    (source, _, name), path = spec.rpartition(":"), file_of(spec)
    if not source or not name:
        raise ProblemError(f"{spec!r} names no code. Write file.py:name or module:name.")
    if path and not path.is_file():
        raise ProblemError(f"cannot load {name}: there is no file {path}")
    try:
        module = _run_file(path.resolve(), path.read_bytes()) if path else import_module(source)
    except (Exception, SystemExit) as error:
        hint = f" For the file here, write {source}.py:{name}." if Path(f"{source}.py").is_file() else ""
        frames = traceback.extract_tb(error.__traceback__)
        line = next((f", line {own.lineno}" for own in frames if path and own.filename == str(path.resolve())), "")
        raise ProblemError(f"cannot load {source}{line}: {type(error).__name__}: {error}.{hint}") from error
    if not hasattr(module, name):
        raise ProblemError(f"{source} has nothing called {name}.{suggestion(name, dir(module))}")
    return getattr(module, name)


@cache
def _run_file(path: Path, source: bytes) -> ModuleType:
    """Once for each `source`, so that a notebook sees an edit."""
    # Under a name of its own and off sys.path, so that a file called judge.py or json.py hides nothing.
    name = f"_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    spec = util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = util.module_from_spec(spec)
    exec(compile(source, path, "exec"), vars(module))  # The loader would trust bytecode from within the same second.
    return module
