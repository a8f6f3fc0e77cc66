"""A fingerprint of the user's own code behind a function, by which an edited reward is told from the one that was run.

It covers the function, and the functions and constants of the user's that it names, in any file. Comments, layout,
libraries and values that are only known at run time are left out.
"""

import ast
import hashlib
import inspect
import linecache
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from types import CodeType, FunctionType
from typing import Any

_OURS = {"evaluation", "grpo", "grpo_kernels", "judge", "launch", "problems"}
_LIBRARIES = (sysconfig.get_path("stdlib"), "<frozen")


def code_fingerprint(func: Any) -> str:
    return hashlib.sha256("\n".join(sorted(set(_sources(func, {})))).encode()).hexdigest()[:16]


def _sources(value: Any, seen: dict[int, Any]) -> Iterator[str]:
    if id(value) in seen or isinstance(value, str | bytes | int | float | None) or inspect.ismodule(value):
        return
    seen[id(value)] = value
    parts: list[Any]
    if isinstance(value, partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, dict | list | tuple):  # A table of functions, but not one of data
        items = islice(value.values() if isinstance(value, dict) else value, 100)
        parts = [item for item in items if isinstance(item, FunctionType)]
    elif inspect.ismethod(value):
        parts = [value.__func__, type(value.__self__)]
    elif inspect.isclass(value):
        own = [kind for kind in value.__mro__ if kind.__module__.partition(".")[0] not in _OURS]
        members = [member for kind in own for member in vars(kind).values()]
        parts = [getattr(member, "__func__", member) for member in members]
        parts = [part for part in parts if isinstance(part, FunctionType) and _is_users(part)]
    elif isinstance(value, FunctionType):
        parts = [*_closed_over(value), getattr(value, "__wrapped__", None)]
        if _is_users(value):
            yield from _written(value.__code__)
            parts += _named_by(value)
    else:
        parts = [type(value), *filter(callable, getattr(value, "__dict__", {}).values() if callable(value) else ())]
    for part in parts:
        yield from [part.text] if isinstance(part, _Constant) else _sources(part, seen)


class _Constant:
    def __init__(self, statement: ast.stmt) -> None:
        self.text = ast.unparse(statement)


def _is_users(func: FunctionType) -> bool:
    return str(func.__module__).partition(".")[0] not in _OURS and _is_users_file(func.__code__.co_filename)


def _is_users_module(module: Any) -> bool:
    file = getattr(module, "__file__", None) if inspect.ismodule(module) else None
    return bool(file) and _is_users_file(str(file)) and module.__name__.partition(".")[0] not in _OURS


def _is_users_file(file: str) -> bool:
    return not file.startswith(_LIBRARIES) and "site-packages" not in file and "dist-packages" not in file


def _closed_over(func: FunctionType) -> Iterator[Any]:
    for cell in func.__closure__ or ():
        with suppress(ValueError):  # It has no value yet.
            yield cell.cell_contents


def _written(code: CodeType) -> list[str]:
    def first_line(node: Any) -> int:
        return int(min(own.lineno for own in (node, *getattr(node, "decorator_list", ()))))

    kinds = ast.Lambda if code.co_name == "<lambda>" else (ast.FunctionDef, ast.AsyncFunctionDef)
    nodes = [node for node in ast.walk(_tree(code.co_filename)) if isinstance(node, kinds)]
    found = [ast.unparse(node) for node in nodes if first_line(node) == code.co_firstlineno]
    return found or list(map(_compiled, _nested(code)))  # Typed at a prompt, it has no source.


def _compiled(code: CodeType) -> str:
    constants = [own for own in code.co_consts if not isinstance(own, CodeType | frozenset)]
    return repr((code.co_code, code.co_names, constants))


def _nested(code: CodeType) -> list[CodeType]:
    return [code, *(inner for own in code.co_consts if isinstance(own, CodeType) for inner in _nested(own))]


def _named_by(func: FunctionType) -> Iterator[Any]:
    """What it names at the top of its file, and of the user's modules that it names."""
    names = {name for code in _nested(func.__code__) for name in code.co_names}
    scopes = [(func.__code__.co_filename, func.__globals__)]
    for module in filter(_is_users_module, map(func.__globals__.get, names)):
        scopes.append((str(module and module.__file__), vars(module)))
    for node in _tree(func.__code__.co_filename).body:
        module = sys.modules.get(node.module or "") if isinstance(node, ast.ImportFrom) else None
        if _is_users_module(module):  # Only for its constants
            scopes.append((str(module and module.__file__), {}))
    for file, scope in scopes:
        yield from map(scope.get, names)
        for statement in _tree(file).body:
            if isinstance(statement, ast.Assign | ast.AnnAssign) and _is_literal(statement.value):
                assigned = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
                yield from [_Constant(statement)] * bool(assigned & names)


def _is_literal(value: ast.expr | None) -> bool:
    """A script also assigns its Config and Trainer there, which may change without the reward doing so."""
    calls = [ast.unparse(node.func) for node in ast.walk(value or ast.Pass()) if isinstance(node, ast.Call)]
    return set(calls) <= {"re.compile", "set", "frozenset", "dict", "tuple"}


def _tree(file: str) -> ast.Module:
    linecache.checkcache(file)
    return _parsed("".join(linecache.getlines(file)))


@lru_cache(32)
def _parsed(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:  # A notebook's cell may hold magics.
        return ast.Module([], [])
