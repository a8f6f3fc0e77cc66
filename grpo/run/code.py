"""Telling an edited reward, tool or hook from the one that a run began with.

`code_fingerprint` hashes a function's source, with the user's functions and constants that it names, in any file.
Comments, layout and libraries are left out. Runs store it, so what goes into it must never change.

`captured_values` hashes the values that a function can read, such as those of a closure or an attribute. It hashes
them one by one, so that those that prove to be state and not settings can be left out later.
"""

import ast
import hashlib
import inspect
import linecache
import math
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from datetime import date, timedelta
from enum import Enum
from functools import lru_cache, partial
from itertools import islice
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType
from typing import Any

_OURS = {"evaluation", "grpo", "grpo_kernels", "judge", "launch", "problems"}
_LIBRARIES = (sysconfig.get_path("stdlib"), "<frozen")
_PLAIN = (str, bytes, Number, type(None), PurePath, Enum, range, date, timedelta)
_SECRET = re.compile(r"api_?key|secret|password|(\b|_)token\b", re.IGNORECASE)  # A new key is no new reward.
_DEPTH, _ITEMS, _ELEMENTS = 16, 100, 100_000


def code_fingerprint(func: Any) -> str:
    return _hashed("\n".join(sorted(set(_sources(func, {})))))


def captured_values(functions: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    """For each function, a hash of each value that it can read, under a hash of the way to that value."""
    captured = {}
    for name, func in functions.items():
        names, known = set[str](), -1
        while known < len(names):  # An attribute counts if any code names it, and may lead to more code.
            known = len(names)
            captured[name] = {_hashed(place): _hashed(text) for place, text in _values(func, "", names, {}, _DEPTH)}
    return captured


def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def _values(value: Any, place: str, names: set[str], seen: dict[int, Any], depth: int) -> Iterator[tuple[str, str]]:
    if isinstance(value, _PLAIN):
        yield place, repr(value)
    elif depth and id(value) not in seen:
        seen[id(value)] = value
        text, parts = _contents(value, names)
        inner = [
            found
            for key, part in parts.items()
            if not (isinstance(part, str) and _SECRET.search(key))
            for found in _values(part, f"{place}/{key}", names, seen, depth - 1)
        ]
        yield from [(place, text + repr(inner))] if len(parts) > _ITEMS else [(place, text), *inner]


def _contents(value: Any, names: set[str]) -> tuple[str, dict[str, Any]]:
    """What it is, and what it holds. The names that its code uses are added to `names`."""
    if isinstance(value, dict):
        items = {repr(key): item for key, item in list(value.items()) if isinstance(key, (*_PLAIN, tuple))}
        return repr(sorted(items)), dict(sorted(items.items()))
    if isinstance(value, list | tuple):
        return str(len(value)), {str(number): item for number, item in enumerate(list(value))}
    if isinstance(value, Set):
        return repr(sorted(repr(item) for item in list(value) if isinstance(item, (*_PLAIN, tuple)))), {}
    if isinstance(value, re.Pattern):
        return repr((value.pattern, value.flags)), {}
    if isinstance(value, partial):
        return "partial", {"func": value.func, "args": value.args, "keywords": value.keywords}
    if inspect.ismethod(value):
        return "method", {"func": value.__func__, "self": value.__self__}
    if isinstance(value, property | staticmethod | classmethod):
        return "method", {"func": value.fget if isinstance(value, property) else value.__func__}
    if isinstance(value, FunctionType):
        return _function_contents(value, names)
    if inspect.ismodule(value) and not _is_users_module(value):
        return value.__name__, {}
    if inspect.isroutine(value) and not hasattr(value, "__wrapped__"):
        return getattr(value, "__name__", ""), {}
    if hasattr(type(value), "tolist") and hasattr(type(value), "shape"):
        return repr(value.tolist() if math.prod(value.shape) <= _ELEMENTS else value.shape), {}
    wanted = sorted({*names, "__call__", "__wrapped__", "name_or_path"} - {"__class__", "__dict__", "__init__"})
    attributes = {}
    for name in wanted:
        with suppress(AttributeError):
            attributes[name] = inspect.getattr_static(value, name)  # This runs no property.
    slots = {name: getattr(value, name, None) for name, part in attributes.items() if inspect.ismemberdescriptor(part)}
    return (value if inspect.isclass(value) else type(value)).__name__, attributes | slots


def _function_contents(func: FunctionType, names: set[str]) -> tuple[str, dict[str, Any]]:
    parts: dict[str, Any] = {"defaults": func.__defaults__, "keyword defaults": func.__kwdefaults__}
    parts |= _closed_over(func)
    used = _names_in(func)
    if _is_users(func) or str(func.__module__).startswith("problems.verifiers"):
        names |= used
    if not _is_users(func):
        return func.__name__, parts
    for scope in (func.__globals__, vars(func)):
        parts |= {name: scope[name] for name in sorted(used & scope.keys())}
    return repr(_written(func.__code__)), parts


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
        bases = [base for base in value.__mro__ if base.__module__.partition(".")[0] not in _OURS]
        members = [member for base in bases for member in vars(base).values()]
        parts = [getattr(member, "__func__", member) for member in members]
        parts = [part for part in parts if isinstance(part, FunctionType) and _is_users(part)]
    elif isinstance(value, FunctionType):
        parts = [*dict(_closed_over(value)).values(), getattr(value, "__wrapped__", None)]
        if _is_users(value):
            yield from _written(value.__code__)
            parts += _named_by(value)
    else:
        parts = [type(value), *filter(callable, getattr(value, "__dict__", {}).values() if callable(value) else ())]
    for part in parts:
        yield from [ast.unparse(part)] if isinstance(part, ast.stmt) else _sources(part, seen)


def _is_users(func: FunctionType) -> bool:
    return str(func.__module__).partition(".")[0] not in _OURS and _is_users_file(func.__code__.co_filename)


def _is_users_module(module: Any) -> bool:
    file = getattr(module, "__file__", None) if inspect.ismodule(module) else None
    return bool(file) and _is_users_file(str(file)) and module.__name__.partition(".")[0] not in _OURS


def _is_users_file(file: str) -> bool:
    return not file.startswith(_LIBRARIES) and "site-packages" not in file and "dist-packages" not in file


def _closed_over(func: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(func.__code__.co_freevars, func.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            yield name, cell.cell_contents


def _written(code: CodeType) -> list[str]:
    def first_line(node: Any) -> int:
        return int(min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))))

    kinds = ast.Lambda if code.co_name == "<lambda>" else (ast.FunctionDef, ast.AsyncFunctionDef)
    nodes = [node for node in ast.walk(_tree(code.co_filename)) if isinstance(node, kinds)]
    found = [ast.unparse(node) for node in nodes if first_line(node) == code.co_firstlineno]
    return found or list(map(_compiled, _nested(code)))  # Typed at a prompt, it has no source.


def _compiled(code: CodeType) -> str:
    constants = [value for value in code.co_consts if not isinstance(value, CodeType | frozenset)]
    return repr((code.co_code, code.co_names, constants))


def _nested(code: CodeType) -> list[CodeType]:
    return [code, *(inner for value in code.co_consts if isinstance(value, CodeType) for inner in _nested(value))]


def _names_in(func: FunctionType) -> set[str]:
    return {name for code in _nested(func.__code__) for name in code.co_names}


def _named_by(func: FunctionType) -> Iterator[Any]:
    """The values that it names in its file and in the user's modules, and the statements that assign constants."""
    names = _names_in(func)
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
            is_constant = isinstance(statement, ast.Assign | ast.AnnAssign) and _is_literal(statement.value)
            if is_constant and any(isinstance(node, ast.Name) and node.id in names for node in ast.walk(statement)):
                yield statement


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
