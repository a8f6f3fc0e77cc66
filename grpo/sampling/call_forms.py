"""The ways in which model families write a tool call. transformers parses those that have tags."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from transformers.utils.chat_parsing import parse_response

from grpo.model.template import Call

Schemas = Sequence[dict[str, Any]]
# From a turn's answer to what it says and what it calls. Raises ValueError for a call that cannot be read.
Reader = Callable[[str, Schemas], tuple[str, list[Call]]]

_WHOLE = {"transform": {"function": "{content}"}}
_NAMED = {"transform": {"function": {"name": "{name}", "arguments": "{content}"}}}
_LISTED = {"transform": {"function": {"name": "{name}", "arguments": "{arguments}"}}, "transform_each": True}


def _tags(pattern: str) -> dict[str, Any]:
    return {"content": "xml-inline", "content_args": {"tag_pattern": pattern}, **_NAMED}


# By family: the tag that announces a call, the patterns before and after its body, and how that body is read.
_TAGGED: dict[str, tuple[str, str, str, dict[str, Any]]] = {
    "Qwen2.5, Qwen3, Hermes": ("<tool_call>", "<tool_call>", "</tool_call>", {"content": "json", **_WHOLE}),
    "Qwen3.5, Qwen3-Coder, Nemotron": (
        "<tool_call>",
        r"<tool_call>\s*<function=(?P<name>[^>]+)>",
        "</tool_call>",
        _tags(r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"),
    ),
    "GLM, Laguna": (
        "<tool_call>",
        r"<tool_call>\s*(?P<name>[\w.-]+)",
        "</tool_call>",
        _tags(r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"),
    ),
    "Gemma 4": (
        "<|tool_call>",
        r"<\|tool_call>call:(?P<name>[\w.-]+)",
        r"<tool_call\|>",
        {"content": "json", "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]}, **_NAMED},
    ),
    "LFM2": (
        "<|tool_call_start|>",
        r"<\|tool_call_start\|>\s*",
        r"<\|tool_call_end\|>",
        {"content": "python-call-list", **_LISTED},
    ),
    "Mistral": (
        "[TOOL_CALLS]",
        r"\[TOOL_CALLS\](?P<name>[\w.-]+)\[ARGS\]",
        r"(?=\[TOOL_CALLS\])",
        {"content": "json", **_NAMED},
    ),
    "DeepSeek V4": (
        "\uff5c invoke",
        r'(?:<.DSML. calls>\s*)?<.DSML. invoke name="(?P<name>[^"]+)">',
        r"</.DSML. invoke>(?:\s*</.DSML. calls>)?",
        _tags(r'<.DSML. parameter name="(?P<key>[^"]+)"[^>]*>(?P<value>.*?)</.DSML. parameter>'),
    ),
}


def readers(response_template: Mapping[str, Any] | None) -> Iterator[Reader]:
    """First by a tokenizer's own `response_template`, if it has one."""
    if response_template:
        yield partial(_parse, response_template, None)
    for tag, before, after, body in _TAGGED.values():
        yield partial(_parse, _response_template(before, after, body), tag)
    yield _read_llama
    yield _read_olmo


def read_plain(turn: str, _: Schemas) -> tuple[str, list[Call]]:
    """Ours: lines of {"tool": NAME, "arguments": {...}}, which nothing may follow."""
    if found := re.search(r'^\s*\{\s*"(?:tool|arguments)"\s*:', turn, re.MULTILINE):
        said, calls = turn[: found.start()], turn[found.start() :]
        return said.strip(), [_call(value, "tool") for value in _json_values(calls)]
    if re.search(r'\{\s*"tool"\s*:', turn):
        raise ValueError("it must begin a line")
    return turn, []


def _response_template(before: str, after: str, body: Mapping[str, Any]) -> dict[str, Any]:
    said = {"repeats": True, "join": "", "content_args": {"strip": False}}
    calls = {"open_pattern": before, "close_pattern": after, "repeats": True, **body}
    return {"start_anchor": "\0", "fields": {"content": said, "tool_calls": calls}}  # No prompt is passed to anchor in.


def _parse(template: Mapping[str, Any], tag: str | None, turn: str, schemas: Schemas) -> tuple[str, list[Call]]:
    try:
        message = parse_response(turn, template, prefix="", tools=list(map(_with_objects, schemas)))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(str(error).partition("\n")[0].rstrip(".")) from None
    said, found = message.get("content", ""), message.get("tool_calls", [])
    if tag and tag in said:
        raise ValueError(f"what follows {tag} is not in the form of a call")
    if found and turn.count("<parameter=") > turn.count("</parameter>"):
        raise ValueError("a <parameter> is not closed")
    calls = [call for listed in found for call in (listed if isinstance(listed, list) else [listed])]
    return said.strip() if calls else turn, [_call(call.get("function"), "name") for call in calls]


def _with_objects(schema: dict[str, Any]) -> dict[str, Any]:
    """Where nothing is quoted, only a declared type tells 12 from "12", and transformers does not follow a $ref."""
    function = schema["function"]
    properties = {
        name: {"type": "object"} | described if "$ref" in json.dumps(described) else described
        for name, described in function["parameters"]["properties"].items()
    }
    return {"name": function["name"], "parameters": {"properties": properties}}


def _read_llama(turn: str, _: Schemas) -> tuple[str, list[Call]]:
    """{"name": NAME, "parameters": {...}}"""
    calls = turn.strip().removeprefix("<|python_tag|>")
    if not re.match(r'\s*\{\s*"(?:name"|type"\s*:\s*"function").*"(?:parameters|arguments)"', calls, re.DOTALL):
        return turn, []
    return "", [_call(value, "name") for value in _json_values(calls)]


def _read_olmo(turn: str, schemas: Schemas) -> tuple[str, list[Call]]:
    """<function_calls>NAME(KEY=VALUE)</function_calls>, with a call on each line"""

    def as_list(found: re.Match[str]) -> str:
        return f"<|tool_call_start|>[{', '.join(found[1].strip().splitlines())}]<|tool_call_end|>"

    listed = re.sub("<function_calls>(.*?)</function_calls>", as_list, turn, flags=re.DOTALL)
    return _parse(_response_template(*_TAGGED["LFM2"][1:]), "<function_calls>", listed, schemas)


def _json_values(turn: str) -> Iterator[Any]:
    while turn := turn.strip().removeprefix(";").strip():
        value, end = json.JSONDecoder().raw_decode(turn)
        yield value
        turn = turn[end:]


def _call(value: Any, name: str) -> Call:
    """Models also call the arguments "parameters", quote them, or leave them out if there are none."""
    arguments = value.get("arguments", value.get("parameters", {})) if isinstance(value, dict) else None
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(arguments, dict) and isinstance(value.get(name), str)):
        raise ValueError(f'it must be an object with "{name}" and "arguments"')
    return Call(value[name], arguments)
