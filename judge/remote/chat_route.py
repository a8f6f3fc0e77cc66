"""`POST /v1/chat/completions`: the last message from the user is the state, and the reply is the student's JSON."""

import json
import math
import re
import time
import uuid
from typing import Annotated, Any, Literal

import orjson
from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from judge.remote.handler import Rejected, RequestHandler, read_body, reply
from judge.types import Questions, Value, Verdict, likeliest

# The answer is always the likeliest one, however a client would have it sampled.
SAMPLING = {"temperature", "top_p", "top_k", "min_p", "seed"}
SAMPLING |= {"frequency_penalty", "presence_penalty", "repetition_penalty"}
# These change no reply's content at OpenAI either.
BOOKKEEPING = {"model", "user", "safety_identifier", "metadata", "service_tier", "prediction"}
BOOKKEEPING |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
IMPOSSIBLE = -9999.0  # OpenAI's stand-in for the logarithm of 0
JSON_TYPES = {dict: ["object"], str: ["string"], bool: ["boolean"], int: ["integer", "number"]}

Token = tuple[str, dict[str, float]]  # Its text, and the probability of each text that could stand in its place


class _Strict(BaseModel):
    """A field that is not listed is refused by name, and so is a value that could not be honoured."""

    model_config = ConfigDict(extra="forbid")


class _Message(BaseModel):
    role: str
    content: str | list[dict[str, Any]] | None = None


class _StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class _Schema(_Strict):
    type: str | list[str] = []
    properties: dict[str, "_Schema"] = {}
    required: list[str] = []
    additionalProperties: bool = True
    enum: list[Value | None] | None = None
    minimum: float = -math.inf
    maximum: float = math.inf
    ref: str = Field("", alias="$ref")
    defs: dict[str, "_Schema"] = Field({}, alias="$defs")
    dialect: str = Field("", alias="$schema")
    title: str = ""
    description: str = ""


class _NamedSchema(BaseModel):
    definition: _Schema = Field(_Schema.model_validate({}), alias="schema")


class _Format(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None


class _Request(_Strict):
    messages: Annotated[list[_Message], Field(fail_fast=True)]
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    response_format: _Format = _Format(type="text")
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: str | Annotated[list[str], Field(max_length=4)] = []
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    # Tools may be offered, as a model is free not to call them. A call cannot be demanded.
    tools: list[Any] = []
    functions: list[Any] = []
    parallel_tool_calls: bool = True
    tool_choice: Literal["auto", "none"] = "auto"
    function_call: Literal["auto", "none"] = "auto"
    n: Literal[1] = 1
    store: Literal[False] = False
    modalities: tuple[Literal["text"]] = ("text",)
    reasoning_effort: Literal["none"] = "none"
    logit_bias: Annotated[dict[str, float], Field(max_length=0)] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_what_has_no_effect(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        ignored = SAMPLING | BOOKKEEPING
        return {name: value for name, value in body.items() if value is not None and name not in ignored}


async def chat_completions(desk: RequestHandler, request: web.Request) -> web.Response:
    asked = await read_body(request, _Request)
    if not desk.questions:
        raise Rejected(400, "This model has no question of its own. Start the server with --question and --options.")
    if asked.top_logprobs and not asked.logprobs:
        raise Rejected(400, "top_logprobs needs logprobs to be true.")
    if asked.response_format.json_schema:
        _check_schema(asked.response_format.json_schema.definition, desk.questions)
    verdict = await desk.ask(desk.state_of(_last_user_text(asked.messages)), desk.questions)

    content, tokens, finish_reason = _within_limits(_tokens(desk.questions, verdict), asked)
    message = {"role": "assistant", "content": content}
    logprobs = {"content": [_logprobs(token, asked.top_logprobs) for token in tokens]} if asked.logprobs else None
    head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": verdict.model}
    usage = {"prompt_tokens": verdict.input_tokens, "completion_tokens": len(tokens)}
    usage["total_tokens"] = sum(usage.values())
    more = {"probabilities": verdict.answers} | ({"answered_by": verdict.answered_by} if verdict.answered_by else {})
    if not asked.stream:
        choice = {"index": 0, "message": message, "finish_reason": finish_reason, "logprobs": logprobs}
        return reply({**head, "object": "chat.completion", "choices": [choice], "usage": usage, **more})

    first = {"index": 0, "delta": message, "finish_reason": None, "logprobs": logprobs}
    chunks: list[dict[str, Any]] = [{"choices": [first], **more}]
    chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}]})
    if asked.stream_options.include_usage:
        chunks.append({"choices": [], "usage": usage})
    events = [orjson.dumps({**head, "object": "chat.completion.chunk", **chunk}) for chunk in chunks]
    body = b"".join(b"data: %s\n\n" % event for event in [*events, b"[DONE]"])
    return web.Response(body=body, content_type="text/event-stream", headers={"Cache-Control": "no-cache"})


def _last_user_text(messages: list[_Message]) -> str:
    content = next((message.content for message in reversed(messages) if message.role == "user"), None)
    if isinstance(content, list):
        if not all(isinstance(part.get("text"), str) for part in content):
            raise Rejected(400, "Only text can be read, and the last message from the user has something else.")
        content = "\n".join(part["text"] for part in content)
    if not content or not content.strip():
        raise Rejected(400, "The last message from the user is what is asked about, and there is none, or it is empty.")
    return content


def _form(questions: Questions, answers: dict[str, Any]) -> dict[str, Any]:
    """For several questions, each one's reply stands under its name."""
    replies: dict[str, Any] = {name: {question.type: answers[name]} for name, question in questions.items()}
    return replies if len(replies) > 1 else next(iter(replies.values()))


def _check_schema(root: _Schema, questions: Questions) -> None:
    """Every reply that the model could give must fit."""

    def fits(form: dict[str, Any] | list[Value], schema: _Schema) -> bool:
        if schema.ref:
            target = root.defs.get(schema.ref.removeprefix("#/$defs/"))
            beside = schema.model_copy(update={"ref": ""})
            return target is not None and not target.ref and fits(form, target) and fits(form, beside)
        types = {schema.type} if isinstance(schema.type, str) else set(schema.type)
        if types and types.isdisjoint(JSON_TYPES[dict if isinstance(form, dict) else type(form[0])]):
            return False
        if isinstance(form, list):  # The values that an answer may have
            in_range = all(schema.minimum <= value <= schema.maximum for value in form if type(value) is int)
            return in_range and (schema.enum is None or set(form) <= set(schema.enum))
        allowed = schema.additionalProperties or form.keys() <= schema.properties.keys()
        inner = all(fits(form[name], schema.properties[name]) for name in form.keys() & schema.properties.keys())
        return allowed and inner and form.keys() >= set(schema.required) and schema.enum is None

    values = {name: list(map(question.value, question.options())) for name, question in questions.items()}
    if not fits(form := _form(questions, values), root):
        raise Rejected(400, f"response_format must allow each of this model's replies: {json.dumps(form)}")


def _tokens(questions: Questions, verdict: Verdict) -> list[Token]:
    """Nothing is generated, so each answer is one token, and the JSON around it is certain, word by word."""
    gap = "\0"  # JSON has this only in escaped form, so no name can be taken for it.
    frame = json.dumps(_form(questions, dict.fromkeys(questions, gap)), ensure_ascii=False)
    frame = frame.replace(f": {json.dumps(gap)}}}", f": {gap}}}")
    tokens, in_order = list[Token](), iter(questions.items())
    for piece in re.findall(rf"{gap}|\w+| |[^\w {gap}]+", frame):
        if piece != gap:
            tokens.append((piece, {piece: 1.0}))
            continue
        name, question = next(in_order)
        probabilities = verdict.answers[name]
        texts = {key: json.dumps(question.value(key), ensure_ascii=False) for key in probabilities}
        tokens.append((texts[likeliest(probabilities)], {texts[key]: p for key, p in probabilities.items()}))
    return tokens


def _within_limits(tokens: list[Token], asked: _Request) -> tuple[str, list[Token], str]:
    """The content, its tokens, and why it ends."""
    stops = list(filter(None, [asked.stop] if isinstance(asked.stop, str) else asked.stop))
    kept, content = tokens[: asked.max_completion_tokens or asked.max_tokens], ""
    for count, (text, _) in enumerate(kept, 1):
        content += text
        if found := [content.index(stop) for stop in stops if stop in content]:
            return content[: min(found)], kept[:count], "stop"
    return content, kept, "length" if len(kept) < len(tokens) else "stop"


def _logprobs(token: Token, top: int) -> dict[str, Any]:
    text, probabilities = token

    def entry(candidate: str) -> dict[str, Any]:
        logprob = math.log(probabilities[candidate]) if probabilities[candidate] else IMPOSSIBLE
        return {"token": candidate, "logprob": logprob, "bytes": list(candidate.encode())}

    ranked = sorted(probabilities, key=probabilities.__getitem__, reverse=True)
    return entry(text) | {"top_logprobs": list(map(entry, ranked[:top]))}
