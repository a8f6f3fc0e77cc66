"""Python functions as tools: their descriptions for the model, and running a call so that nothing it does is fatal.

Each call gets a thread of its own, so that calls overlap and one that hangs can be abandoned. But only the main thread
may set a signal's handler, which is how many tools limit their own time. Such a tool is found out when it first tries,
even if it catches every Exception, and from then on the waiting main thread runs its calls.
"""

import _signal  # type: ignore[import-not-found]
import asyncio
import copy
import inspect
import json
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, create_model
from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema
from transformers.utils.chat_template_utils import parse_google_format_docstring

from grpo import background
from grpo.errors import SetupError
from grpo.model.template import Call

ToolFunc = Callable[..., Any]
in_a_tool = ContextVar("in_a_tool", default=False)


class Result(NamedTuple):
    text: str
    fault: str | None = None  # "malformed" if the model is to blame, "failed" if the tool raised, or "timed_out"
    seconds: float = 0.0


class Tools:
    def __init__(self, funcs: Sequence[ToolFunc], parallel: bool = True) -> None:
        if not isinstance(funcs, list | tuple) or not all(map(inspect.isroutine, funcs)):
            raise SetupError("tools must be a list of functions")
        self._funcs = {func.__name__: func for func in funcs}
        if len(self._funcs) < len(funcs) or "<lambda>" in self._funcs:
            raise SetupError("each tool needs a name of its own")
        self._models: dict[str, type[BaseModel]] = {}
        self.schemas: list[dict[str, Any]] = []
        for name, func in self._funcs.items():
            try:
                self._models[name] = _arguments_model(func)
                self.schemas.append(_schema(func, self._models[name]))
            except Exception as error:
                raise SetupError(f"the tool {name} cannot be described to a model: {error}") from error
        self.main_thread = MainThread()
        plain = {name for name, func in self._funcs.items() if not inspect.iscoroutinefunction(func)}
        self._on_main = set() if parallel else plain

    def with_methods(self, methods: Sequence[ToolFunc]) -> "Tools":
        """The same tools, with these of another object in place of their namesakes."""
        tools = copy.copy(self)
        tools._funcs = self._funcs | {method.__name__: method for method in methods}
        return tools

    def check(self, call: Call) -> None:
        """For a demonstration, which may show wrong values but no wrong names."""
        if call.name not in self._funcs or call.arguments.keys() - self._fields(call.name).keys():
            raise SetupError(f"there is no tool {call.name}({', '.join(call.arguments)})")

    def without_padding(self, call: Call) -> Call:
        """Arrow gives every call the arguments of all, as nulls. One stays if it could mean something to the tool."""
        fields = self._fields(call.name) if call.name in self._funcs else {}

        def means_something(name: str) -> bool:
            with suppress(KeyError, ValidationError):
                TypeAdapter(fields[name].annotation).validate_python(None)
                return fields[name].default is not None
            return False

        kept = {name: value for name, value in call.arguments.items() if value is not None or means_something(name)}
        return Call(call.name, kept)

    async def run(self, call: Call, seconds: float | None = None) -> Result:
        if call.name not in self._funcs:
            return Result(f"Error: there is no tool {call.name!r}. The tools: {', '.join(self._funcs)}.", "malformed")
        try:
            given = self._models[call.name].model_validate(call.arguments)
        except ValidationError as error:
            first = error.errors()[0]
            return Result(f"Error: {'.'.join(map(str, first['loc']))}: {first['msg']}.", "malformed")
        arguments = {str(field.alias): getattr(given, key) for key, field in type(given).model_fields.items()}
        work, result = partial(self._funcs[call.name], **arguments), None
        if call.name not in self._on_main:
            try:
                result = await asyncio.wait_for(_run_on_own_thread(work), seconds)
            except TimeoutError:
                return Result("Error: out of time.", "timed_out", seconds or 0.0)
        if not result:
            self._on_main.add(call.name)
            result = await asyncio.wrap_future(self.main_thread.call(partial(_run_here, work)))
        return result

    def _fields(self, tool: str) -> dict[str, Any]:
        return {str(field.alias): field for field in self._models[tool].model_fields.values()}


class NeedsMainThread(BaseException):
    pass


class MainThread:
    def __init__(self) -> None:
        self._jobs = SimpleQueue[Callable[[], None] | None]()

    def call(self, work: Callable[[], Any]) -> Future[Any]:
        future = Future[Any]()
        self._jobs.put(partial(background.settle, future, work))
        return future

    def serve(self, calls: Coroutine[Any, Any, None]) -> None:
        """Waits for `calls`, and meanwhile does what they `call`."""
        self._jobs = SimpleQueue()
        jobs = self._jobs
        set_handler = _signal.signal  # `signal.signal` ends here, by whatever name it was imported.

        def guarded(*arguments: Any) -> Any:
            if in_a_tool.get():
                raise NeedsMainThread
            return set_handler(*arguments)

        _signal.signal = guarded
        try:
            done = background.submit(calls)
            done.add_done_callback(lambda _: jobs.put(None))
            for job in iter(jobs.get, None):
                job()
            done.result()
        finally:
            _signal.signal = set_handler


async def _run_on_own_thread(work: Callable[[], Any]) -> Result | None:
    """None if it needs the main thread."""
    start = time.monotonic()

    def watched() -> Any:
        in_a_tool.set(True)
        with suppress(NeedsMainThread):
            return work()
        return NeedsMainThread

    try:
        value = await asyncio.wrap_future(background.call(watched, on_a_thread=True))
        if value is NeedsMainThread:
            return None
        in_a_tool.set(True)
        return _returned(await value if inspect.isawaitable(value) else value, start)
    except NeedsMainThread:
        return None
    except (Exception, SystemExit) as error:
        return _raised(error, start)


def _run_here(work: Callable[[], Any]) -> Result:
    start = time.monotonic()
    try:
        value = work()
        return _returned(asyncio.run(value) if inspect.iscoroutine(value) else value, start)
    except (Exception, SystemExit) as error:
        return _raised(error, start)


def _returned(value: Any, start: float) -> Result:
    value = value.model_dump(mode="json") if isinstance(value, BaseModel) else value
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return Result(text, None, time.monotonic() - start)


def _raised(error: BaseException, start: float) -> Result:
    return Result(f"Error: {type(error).__name__}: {error}", "failed", time.monotonic() - start)


def _schema(func: ToolFunc, arguments: type[BaseModel]) -> dict[str, Any]:
    """transformers', as in TRL. It needs every argument described in the docstring, and knows only simple types."""
    with suppress(DocstringParsingException, TypeHintParsingException):
        return dict(get_json_schema(func))
    parameters = arguments.model_json_schema()
    for part in (parameters, *parameters["properties"].values()):
        part.pop("title", None)
    del parameters["additionalProperties"]
    description, of_arguments, _ = parse_google_format_docstring(inspect.getdoc(func) or "")
    for name in of_arguments.keys() & parameters["properties"].keys():
        parameters["properties"][name]["description"] = of_arguments[name]
    described = {"name": func.__name__, "description": description or "", "parameters": parameters}
    return {"type": "function", "function": described}


def _arguments_model(func: ToolFunc) -> type[BaseModel]:
    hints, fields = get_type_hints(func, include_extras=True), dict[str, Any]()
    for number, (name, parameter) in enumerate(inspect.signature(func).parameters.items()):
        if name not in hints or parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ValueError(f"its parameter {name} must be a named one with a type")
        default = ... if parameter.default is parameter.empty else parameter.default
        # By alias, as a parameter may be called `json` or `schema`, which pydantic keeps for itself.
        fields[f"argument_{number}"] = hints[name], Field(default, alias=name)
    model: type[BaseModel] = create_model(func.__name__, __config__=ConfigDict(extra="forbid"), **fields)
    return model
