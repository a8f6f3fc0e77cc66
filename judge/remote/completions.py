"""The OpenAI-compatible chat route, as the judge and the generator both use it."""

import re
from dataclasses import dataclass
from typing import Any

import orjson

from judge.remote.transport import Service
from judge.types import JudgeError

ROUTE = "chat/completions"


@dataclass(frozen=True)
class Completion:
    text: str
    cut_off: bool
    model: str
    logprobs: Any


def request(service: Service, model: str, prompt: str, max_tokens: int, **fields: Any) -> dict[str, Any]:
    limit = "max_completion_tokens" if service.host == "api.openai.com" else "max_tokens"
    body = {"model": model, "messages": [{"role": "user", "content": prompt}], limit: max_tokens, **fields}
    if service.host == "openrouter.ai":
        # Thinking would use up the token limit, and a host that lacks a parameter would silently drop it.
        body |= {"reasoning": {"effort": "none"}, "provider": {"require_parameters": True}}
    return body


def strict_object(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def response_format(name: str, properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"name": name, "strict": True, "schema": strict_object(properties)}}


def read_completion(reply: dict[str, Any]) -> Completion:
    try:
        choice = reply["choices"][0]
        text, cut_off = choice["message"].get("content") or "", choice.get("finish_reason") == "length"
    except (LookupError, TypeError, AttributeError):
        raise JudgeError("the reply is not a chat completion") from None
    if not isinstance(text, str) or not (text.strip() or cut_off):
        raise JudgeError("the reply has no text")  # Seen on cold starts, so worth another try.
    return Completion(text, cut_off, str(reply.get("model") or ""), choice.get("logprobs"))


def whole_json(text: str) -> Any:
    """The text as JSON, or None. A code fence may surround it, as some servers ignore the schema; prose may not."""
    text = text.strip()
    if text.startswith("```") and text.endswith("```"):
        text = re.sub(r"\A```(json)?", "", text[:-3])
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return None
