"""Messages as people and libraries save them, brought to the one form that every chat template reads."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from grpo.errors import SetupError
from grpo.records import Message


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


def assistant_message(content: str, calls: Sequence[Call] = ()) -> Message:
    listed = [{"type": "function", "function": call._asdict()} for call in calls]
    return {"role": "assistant", "content": content} | ({"tool_calls": listed} if calls else {})


def calls_of(message: Message) -> list[Call]:
    """Of a tidy message."""
    return [Call(**call["function"]) for call in message.get("tool_calls", ())]


def thought_of(message: Message) -> str:
    return next((str(message[key]) for key in ("reasoning_content", "thinking", "reasoning") if message.get(key)), "")


def tidy(message: Message) -> Message:
    """Content as text, and calls in transformers' form. A key with no value, as Arrow pads rows with, is dropped."""
    kept = {key: value for key, value in message.items() if value is not None and key != "tool_calls"}
    calls = [_tidy_call(call) for call in message.get("tool_calls") or ()]
    return kept | {"content": _content(message)} | ({"tool_calls": calls} if calls else {})


def _content(message: Message) -> str:
    content, role = message.get("content"), message["role"]
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list) or (role == "tool" and not any(map(_is_text_part, content))):
        return json.dumps(content, ensure_ascii=False)
    for part in content:
        if not (isinstance(part, str) or _is_text_part(part)):
            kind = part.get("type") if isinstance(part, dict) else type(part).__name__
            raise SetupError(f"a message from the {role} has a part of the type {kind!r}, and only text can be read")
    return "".join(part if isinstance(part, str) else part["text"] for part in content)


def _is_text_part(part: Any) -> bool:
    kinds = "text", "input_text", "output_text"
    return isinstance(part, dict) and part.get("type") in kinds and isinstance(part.get("text"), str)


def _tidy_call(call: Any) -> dict[str, Any]:
    """It may be bare, or in OpenAI's form, whose arguments are JSON text."""
    try:
        function = call.get("function") or call
        given = function.get("arguments") or {}
        tidied = Call(function["name"], dict(json.loads(given) if isinstance(given, str) else given))
    except (AttributeError, KeyError, TypeError, ValueError):
        raise SetupError(f'a tool call needs a "name" and an object of "arguments": {str(call)[:200]}') from None
    return ({"id": call["id"]} if call.get("id") else {}) | {"type": "function", "function": tidied._asdict()}
