"""The OpenAI-compatible chat route, as the judge and the generator both use it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import orjson

from judge.remote.transport import NotFound, Refused, Service
from judge.thinking import spoken
from judge.types import JudgeError, Result

ROUTE = "chat/completions"
CUT_OFF = "the answer was cut off. If the model thinks first, turn that off in extra_body"
ROOM_TO_THINK = 4096  # Tokens, for a model that cannot be told not to
# By host. Thinking would use up the token limit, and one of OpenRouter's providers might drop a field in silence.
NO_THINKING: dict[str, dict[str, Any]] = {
    "openrouter.ai": {"reasoning": {"effort": "none"}, "provider": {"require_parameters": True}},
    "api.deepseek.com": {"thinking": {"type": "disabled"}},
}
# For a pattern in a refusal, what to change in the next request
_BY_WORDS = (
    ("max_completion_tokens", {"max_completion_tokens"}),
    ("temperature", {"no temperature"}),
    ("reasoning|thinking", {"no reasoning", "no thinking", "room"}),
    ("response_format|json_schema", {"json_object"}),
    ("max_tokens or model output limit", {"room"}),
)


class _OnlyThought(Refused):
    """The token limit was reached before the answer began."""


@dataclass(frozen=True)
class Completion:
    text: str
    cut_off: bool
    model: str
    logprobs: Any


class Chat:
    """One model's chat route. Models refuse different fields, so a refused request is sent again without them."""

    def __init__(self, service: Service, model: str, room: int = ROOM_TO_THINK) -> None:
        self._service, self._model, self._room = service, model, room
        # The changes to our usual request that this model has turned out to need
        self._concessions = frozenset(["max_completion_tokens"] if service.host == "api.openai.com" else [])

    async def complete(
        self, prompt: str, max_tokens: int, read: Callable[[Completion], Result], **fields: Any
    ) -> Result:
        plans, sent, refusals = [self._concessions], [], []
        for plan in plans:  # It grows as the service says what it will not take.
            if (body := self.body(prompt, max_tokens, fields, plan)) in sent:
                continue
            sent.append(body)
            try:
                result = await self._service.post(ROUTE, body, lambda reply: read(self._answer_in(reply)))
            except (Refused, NotFound) as error:
                refusals.append(error)
                plans += [plan | concession for concession in _concessions_for(error)]
            else:
                self._concessions |= plan
                return result
        raise refusals[-1]

    def _answer_in(self, reply: dict[str, Any]) -> Completion:
        completion = read_completion(reply)
        if self._room and completion.cut_off and not spoken(completion.text):
            raise _OnlyThought(CUT_OFF)
        return completion

    def body(self, prompt: str, max_tokens: int, fields: dict[str, Any], concessions: frozenset[str]) -> dict[str, Any]:
        limit = "max_completion_tokens" if "max_completion_tokens" in concessions else "max_tokens"
        body: dict[str, Any] = {"model": self._model, "messages": [{"role": "user", "content": prompt}]}
        body[limit] = max_tokens + (self._room if "room" in concessions else 0)
        body |= fields | NO_THINKING.get(self._service.host, {})
        if "json_object" in concessions and "response_format" in body:
            body["response_format"] = {"type": "json_object"}  # Each prompt states the form too.
        return {key: value for key, value in body.items() if f"no {key}" not in concessions}


def _concessions_for(error: Exception) -> list[set[str]]:
    if isinstance(error, _OnlyThought):
        return [{"room"}]
    said = str(error).lower() if getattr(error, "status", 404) in (400, 404, 422) else ""
    if "no endpoints found" in said and "parameter" in said:  # OpenRouter does not say which.
        return [{"no reasoning"}, {"no temperature"}, {"json_object"}]
    return [concession for words, concession in _BY_WORDS if re.search(words, said)]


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
    if isinstance(text, list):  # Mistral's, in which a thought is a part of another type
        text = "".join(str(part.get("text")) for part in text if isinstance(part, dict) and part.get("type") == "text")
    if not text and (choice["message"].get("refusal") or choice.get("finish_reason") == "content_filter"):
        raise Refused(f"the model refused: {str(choice['message'].get('refusal') or 'a content filter')[:300]}")
    if not isinstance(text, str) or not (text.strip() or cut_off):
        raise JudgeError("the reply has no text")  # Seen on cold starts, so worth another try.
    return Completion(text, cut_off, str(reply.get("model") or ""), choice.get("logprobs"))


def whole_json(text: str) -> Any:
    """The text as JSON, or None. Some servers ignore the schema, so a thought or a fence may come too, but no prose."""
    text = spoken(text).strip()
    if text.startswith("```") and text.endswith("```"):
        text = re.sub(r"\A```+ *\w*", "", text).rstrip("`")
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return None
