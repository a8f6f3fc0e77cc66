"""Loading the user's own code, named as `file.py:name` or `module:name`."""

import ast
import hashlib
import sys
import traceback
from functools import cache
from importlib import import_module, invalidate_caches, util
from pathlib import Path
from types import ModuleType
from typing import Any

from problems.record import ProblemError, suggestion

_INSTALLED_FIRST = {"evaluation", "grpo", "grpo_kernels", "judge", "launch", "problems", *sys.stdlib_module_names}
_FOLDERS: list[str] = []  # Those that we have put on sys.path, the latest first
_IMPORTED: dict[str, tuple[Path, bytes]] = {}  # By module, the file beside the user's that it was last, and its text


def file_of(spec: Any) -> Path | None:
    source = spec.rpartition(":")[0] if isinstance(spec, str) else ""
    return Path(source) if source.endswith(".py") else None


def moved(spec: str, file: object) -> str:
    """The same name in another file."""
    return f"{file}:{spec.rpartition(':')[2]}"


def load(spec: str) -> Any:
    (source, _, name), path = spec.rpartition(":"), file_of(spec)
    if not source or not name:
        raise ProblemError(f"{spec!r} names no code. Write file.py:name or module:name.")
    if path and not path.is_file():
        raise ProblemError(f"cannot load {name}: there is no file {path}")
    try:
        module = _run_file(path.resolve()) if path else import_module(source)
    except (Exception, SystemExit) as error:
        hint = f" For the file here, write {source}.py:{name}." if Path(f"{source}.py").is_file() else ""
        frames = traceback.extract_tb(error.__traceback__)
        line = next((f", line {at.lineno}" for at in frames if path and at.filename == str(path.resolve())), "")
        raise ProblemError(f"cannot load {source}{line}: {type(error).__name__}: {error}.{hint}") from error
    if not hasattr(module, name):
        raise ProblemError(f"{source} has nothing called {name}.{suggestion(name, dir(module))}")
    return getattr(module, name)


def with_imports(file: Path) -> list[Path]:
    """The file, and the modules and packages beside it that it imports, directly or not."""
    found = [file]
    for importer in found:  # It grows.
        for name in _imported_names(importer):
            module, package = file.parent / f"{name}.py", file.parent / name
            files = [module] if module.is_file() else sorted(package.rglob("*.py")) if package.is_dir() else []
            found += [new for new in files if new not in found]
    return found


def fingerprint(spec: str) -> str:
    """Of a file and what it imports from beside it, comments and layout aside. A module has only its name."""
    texts = [ast.unparse(_parsed(source)) for source in with_imports(file)] if (file := file_of(spec)) else [spec]
    return hashlib.sha256("\n".join(sorted(texts)).encode(errors="replace")).hexdigest()[:16]


def _parsed(file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # Loading it will say so.
        return ast.Module([], [])


def _imported_names(file: Path) -> set[str]:
    nodes = list(ast.walk(_parsed(file)))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module and not node.level]
    return {name.partition(".")[0] for name in names} - _INSTALLED_FIRST


def _run_file(path: Path) -> ModuleType:
    """Afresh if it or what it imports has been edited, so that a notebook sees that."""
    sources = {file: file.read_bytes() for file in with_imports(path)}
    dotted = (".".join(file.relative_to(path.parent).with_suffix("").parts) for file in sources)
    names = {name.removesuffix(".__init__"): file for name, file in zip(dotted, sources, strict=True)}
    # Another folder's module of the same name, or an older text of this one, must not stand in for it.
    if any(_IMPORTED.get(name) not in (None, (file, sources[file])) for name, file in names.items()):
        for name in names.keys() & _IMPORTED.keys():
            if getattr(sys.modules.get(name), "__file__", "") == str(_IMPORTED[name][0]):
                del sys.modules[name]
            Path(util.cache_from_source(str(names[name]))).unlink(missing_ok=True)
    _IMPORTED.update({name: (file, sources[file]) for name, file in names.items()})
    # Behind the installed packages, so that a file called judge.py or json.py hides nothing.
    sys.path[:] = [entry for entry in sys.path if entry not in _FOLDERS]
    if str(path.parent) not in sys.path:
        _FOLDERS[:] = dict.fromkeys([str(path.parent), *_FOLDERS])
    sys.path += _FOLDERS
    invalidate_caches()
    # If a file beside it imports it, both must have the one module, and so share its state.
    if getattr(imported := sys.modules.get(path.stem), "__file__", None) == str(path):
        return imported  # type: ignore[return-value]
    module = _run_source(path, tuple(sources.values()))
    if imported is None and path.stem.isidentifier() and getattr(util.find_spec(path.stem), "origin", "") == str(path):
        sys.modules[path.stem] = module
    return module


@cache
def _run_source(path: Path, sources: tuple[bytes, ...]) -> ModuleType:
    name = f"_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"  # Its own name could be a package's.
    spec = util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = util.module_from_spec(spec)
    exec(compile(sources[0], path, "exec"), vars(module))  # The loader would trust bytecode from the same second.
    return module
