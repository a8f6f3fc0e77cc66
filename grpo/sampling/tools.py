"""Python functions as tools: their descriptions for the model, and running a call so that nothing it does is fatal."""

import asyncio
import inspect
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from grpo import background
from grpo.errors import SetupError

ToolFunc = Callable[..., Any]


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Result(NamedTuple):
    text: str
    fault: str | None = None  # "malformed" if the model is to blame, "failed" if the tool raised


class Tools:
    def __init__(self, funcs: Sequence[ToolFunc]) -> None:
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
                parameters = self._models[name].model_json_schema()
            except Exception as error:
                raise SetupError(f"the tool {name} cannot be described to a model: {error}") from error
            for part in (parameters, *parameters["properties"].values()):
                part.pop("title", None)
            del parameters["additionalProperties"]
            described = {"name": name, "description": inspect.getdoc(func) or "", "parameters": parameters}
            self.schemas.append({"type": "function", "function": described})

    async def run(self, call: Call) -> Result:
        if call.name not in self._funcs:
            return Result(f"Error: there is no tool {call.name!r}. The tools: {', '.join(self._funcs)}.", "malformed")
        try:
            given = self._models[call.name].model_validate(call.arguments)
        except ValidationError as error:
            first = error.errors()[0]
            return Result(f"Error: {'.'.join(map(str, first['loc']))}: {first['msg']}.", "malformed")
        arguments = {str(field.alias): getattr(given, key) for key, field in type(given).model_fields.items()}
        try:
            work = partial(self._funcs[call.name], **arguments)
            value = await asyncio.wrap_future(background.call(work, on_a_thread=True))
            value = await value if inspect.isawaitable(value) else value
            value = value.model_dump(mode="json") if isinstance(value, BaseModel) else value
            return Result(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))
        except (Exception, SystemExit) as error:
            return Result(f"Error: {type(error).__name__}: {error}", "failed")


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
