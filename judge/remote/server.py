"""Any judge over HTTP: `POST /v1/systemone`, and the routes that OpenAI's clients use."""

import hmac
import json
import math
import random
import re
import time
import uuid
from collections.abc import Awaitable, Callable
from datetime import date
from functools import partial
from typing import Annotated, Any, Literal

import orjson
from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, model_validator

from judge.remote.handler import MAX_BODY_BYTES, Rejected, RequestHandler, read_body, reply
from judge.remote.systemone import MAX_QUESTIONS, write_answer
from judge.settings import is_loopback
from judge.types import Judge, Probabilities, Question, Questions, State, Value, Verdict, as_text, likeliest

# Fields that change no reply's content at OpenAI or OpenRouter either
BOOKKEEPING = {"model", "user", "safety_identifier", "metadata", "service_tier", "prediction", "session_id", "trace"}
BOOKKEEPING |= {"provider", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
IMPOSSIBLE = -9999.0  # OpenAI's stand-in for the logarithm of 0
JSON_TYPES = {dict: ["object"], str: ["string"], bool: ["boolean"], int: ["integer", "number"]}

Token = tuple[str, dict[str, float]]  # Its text, and the probability of each text that could stand in its place


class _Strict(BaseModel):
    """A field that is not listed is refused by name, and so is a value that could not be honoured."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_what_has_no_effect(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {name: value for name, value in body.items() if value is not None and name not in BOOKKEEPING}


class _SystemOneRequest(_Strict):
    state: State
    questions: Annotated[dict[str, Question], Field(min_length=1, max_length=MAX_QUESTIONS)] | None = None
    assets: Annotated[dict[str, Any], Field(max_length=0)] = {}  # Images


class _Message(BaseModel):
    role: str
    content: str | list[dict[str, Any]] | None = None


class _StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class _Schema(_Strict):
    """One level of a JSON Schema. Inner ones are read only where a reply reaches them, so a huge one costs nothing."""

    type: str | list[str] = []
    properties: dict[str, Any] = {}
    required: list[str] = []
    additionalProperties: bool = True
    enum: list[Value | None] | None = None
    minimum: float = -math.inf
    maximum: float = math.inf
    ref: str = Field("", alias="$ref")
    defs: dict[str, Any] = Field({}, alias="$defs")
    dialect: str = Field("", alias="$schema")
    title: str = ""
    description: str = ""


class _Format(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] = {}


class ChatRequest(_Strict):
    messages: Annotated[list[_Message], Field(fail_fast=True)]
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    response_format: _Format = _Format(type="text")
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: str | Annotated[list[str], Field(max_length=4)] = []
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    temperature: Annotated[float, Field(ge=0, le=2)] = 0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    top_k: int = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    seed: int | None = None
    # An answer is one token, so there is no repetition for these to act on.
    frequency_penalty: float = 0
    presence_penalty: float = 0
    repetition_penalty: float = 1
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

    @property
    def stops(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))


def make_app(
    judge: Judge,
    key: str | None = None,
    questions: Questions | None = None,
    state_in: Callable[[str], State] = str.strip,
    host: str = "127.0.0.1",  # Where it will listen
    chat: Callable[[RequestHandler, web.Request], Awaitable[web.Response]] | None = None,  # In place of typed answers
) -> web.Application:
    """`questions` are for a request that brings none. `state_in` makes a state of a chat message."""
    answering, started = RequestHandler(judge, questions or {}, state_in), int(time.time())

    @web.middleware
    async def guard(request: web.Request, handler: Any) -> Any:
        offered = request.headers.get("Authorization", "").encode(errors="replace")
        named = re.sub(r":\d+$", "", request.host).strip("[]").lower()
        try:
            # A web page can point its own name at loopback, and its browser then lets it read the answers.
            if is_loopback(host) and not is_loopback(named):
                raise Rejected(403, "The Host header must be localhost or a loopback address.")
            if key and request.path != "/health" and not hmac.compare_digest(offered, f"Bearer {key}".encode()):
                raise Rejected(401, "The key is missing or wrong.")
            return await handler(request)
        except Rejected as rejection:
            return rejection.response()
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
            advice = "Use POST /v1/chat/completions or POST /v1/systemone."
            return Rejected(error.status, f"{request.method} {request.path} is not supported. {advice}").response()

    listing = {"id": judge.name, "object": "model", "created": started, "owned_by": "typed-grpo"}

    async def model(request: web.Request) -> web.Response:
        if (name := request.match_info["name"]) != judge.name:
            raise Rejected(404, f"There is no model {name!r}. This server has {judge.name!r}.")
        return reply(listing)

    async def models(_: web.Request) -> web.Response:
        released = date.fromtimestamp(started).isoformat()
        typesafe = {"name": judge.name, "description": "Answers to any model name.", "release_date": released}
        return reply({"models": [typesafe], "object": "list", "data": [listing]})

    async def health(_: web.Request) -> web.Response:
        return reply({"status": "ok"})

    app = web.Application(middlewares=[guard], client_max_size=MAX_BODY_BYTES)
    app.router.add_post("/v1/systemone", partial(_systemone, answering))
    app.router.add_post("/v1/chat/completions", partial(chat or _chat_completions, answering))
    app.add_routes([web.get("/v1/models", models), web.get("/v1/models/{name:.+}", model), web.get("/health", health)])
    app.on_shutdown.append(answering.finish)
    return app


async def _systemone(handler: RequestHandler, request: web.Request) -> web.Response:
    asked = await read_body(request, _SystemOneRequest)
    if not (questions := asked.questions or handler.questions):
        fault = {"loc": ["body", "questions"], "msg": "Field required", "type": "missing"}
        raise Rejected(422, 'This model has no question of its own, so send "questions".', [fault])
    verdict = await handler.ask(asked.state if asked.questions else handler.state_of(as_text(asked.state)), questions)
    answers = {name: write_answer(question, verdict.answers[name]) for name, question in questions.items()}
    for name, who in verdict.answered_by.items():
        answers[name]["answered_by"] = who
    for name in verdict.unseen:
        answers[name]["unseen"] = True
    usage = {"input_tokens": verdict.input_tokens, "output_tokens": 0}
    return reply({"model": verdict.model, "answers": answers, "usage": usage})


async def _chat_completions(handler: RequestHandler, request: web.Request) -> web.Response:
    """The last message from the user is the state, and the reply is the JSON that the student was taught to write."""
    asked = await read_body(request, ChatRequest)
    if not handler.questions:
        raise Rejected(400, "This model has no question of its own. Start the server with --question and --options.")
    if asked.top_logprobs and not asked.logprobs:
        raise Rejected(400, "top_logprobs needs logprobs to be true.")
    if asked.response_format.type == "json_schema":
        _check_schema(asked.response_format.json_schema.get("schema"), handler.questions)
    verdict = await handler.ask(handler.state_of(_last_user_text(asked.messages)), handler.questions)

    content, tokens, finish_reason = _within_limits(_tokens(handler.questions, verdict, asked), asked)
    logprobs = {"content": [_logprobs(token, asked.top_logprobs) for token in tokens]} if asked.logprobs else None
    notes = {"probabilities": verdict.answers, "answered_by": verdict.answered_by, "unseen": verdict.unseen}
    more = {key: value for key, value in notes.items() if value}
    counts = verdict.input_tokens, len(tokens)
    return chat_response(asked, verdict.model, content, finish_reason, counts, logprobs, **more)


def chat_response(
    asked: ChatRequest,
    model: str,
    content: str,
    finish_reason: str,
    tokens: tuple[int, int],
    logprobs: Any = None,
    **more: Any,
) -> web.Response:
    """`tokens` are the prompt's and the reply's. A stream has the whole reply in its first chunk."""
    message = {"role": "assistant", "content": content}
    head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
    usage = {"prompt_tokens": tokens[0], "completion_tokens": tokens[1], "total_tokens": sum(tokens)}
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


def text_of(message: _Message) -> str:
    if not isinstance(message.content, list):
        return message.content or ""
    if not all(isinstance(part.get("text"), str) for part in message.content):
        raise Rejected(400, "Only text can be read, and a message has something else.")
    return "\n".join(part["text"] for part in message.content)


def _last_user_text(messages: list[_Message]) -> str:
    content = next((text_of(message) for message in reversed(messages) if message.role == "user"), "")
    if not content.strip():
        raise Rejected(400, "The last message from the user is what is asked about, and there is none, or it is empty.")
    return content


def _form(questions: Questions, answers: dict[str, Any]) -> dict[str, Any]:
    """For several questions, each one's reply stands under its name."""
    replies: dict[str, Any] = {name: {question.type: answers[name]} for name, question in questions.items()}
    return replies if len(replies) > 1 else next(iter(replies.values()))


def _check_schema(root: Any, questions: Questions) -> None:
    """Every reply that the model could give must fit."""

    def fits(form: dict[str, Any] | list[Value], given: Any, may_refer: bool = True) -> bool:
        try:
            schema = _Schema.model_validate(given)
        except ValidationError as error:
            fault = error.errors()[0]
            keyword = ".".join(map(str, ["schema", *fault["loc"]]))
            raise Rejected(400, f"response_format cannot be honoured: {keyword}: {fault['msg']}") from error
        if schema.ref:
            target = root.get("$defs", {}).get(schema.ref.removeprefix("#/$defs/"))
            if not (may_refer and fits(form, target, may_refer=False)):
                return False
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


def _tokens(questions: Questions, verdict: Verdict, asked: ChatRequest) -> list[Token]:
    """Nothing is generated, so each answer is one token, and the JSON around it is certain, word by word."""
    gap = "\0"  # JSON has this only in escaped form, so no name can be taken for it.
    frame = json.dumps(_form(questions, dict.fromkeys(questions, gap)), ensure_ascii=False)
    frame = frame.replace(f": {json.dumps(gap)}}}", f": {gap}}}")
    tokens, in_order, rng = list[Token](), iter(questions.items()), random.Random(asked.seed)
    for piece in re.findall(rf"{gap}|\w+| |[^\w {gap}]+", frame):
        if piece != gap:
            tokens.append((piece, {piece: 1.0}))
            continue
        name, question = next(in_order)
        probabilities = verdict.answers[name]
        texts = {key: json.dumps(question.value(key), ensure_ascii=False) for key in probabilities}
        answer = _sampled(probabilities, asked, rng) if asked.temperature else likeliest(probabilities)
        tokens.append((texts[answer], {texts[key]: p for key, p in probabilities.items()}))
    return tokens


def _sampled(probabilities: Probabilities, asked: ChatRequest, rng: random.Random) -> str:
    ranked = sorted(probabilities, key=probabilities.__getitem__, reverse=True)
    ranked = ranked[: asked.top_k] if asked.top_k > 0 else ranked
    weights = [(probabilities[key] / probabilities[ranked[0]]) ** (1 / asked.temperature) for key in ranked]
    kept = 1
    while kept < len(ranked) and sum(weights[:kept]) < asked.top_p * sum(weights) and weights[kept] >= asked.min_p:
        kept += 1
    return rng.choices(ranked[:kept], weights[:kept])[0]


def _within_limits(tokens: list[Token], asked: ChatRequest) -> tuple[str, list[Token], str]:
    """The content, its tokens, and why it ends."""
    kept, content = tokens[: asked.max_completion_tokens or asked.max_tokens], ""
    for count, (text, _) in enumerate(kept, 1):
        content += text
        if found := [content.index(stop) for stop in asked.stops if stop in content]:
            return content[: min(found)], kept[:count], "stop"
    return content, kept, "length" if len(kept) < len(tokens) else "stop"


def _logprobs(token: Token, top: int) -> dict[str, Any]:
    text, probabilities = token

    def entry(candidate: str) -> dict[str, Any]:
        logprob = math.log(probabilities[candidate]) if probabilities[candidate] else IMPOSSIBLE
        return {"token": candidate, "logprob": logprob, "bytes": list(candidate.encode())}

    ranked = sorted(probabilities, key=probabilities.__getitem__, reverse=True)
    return entry(text) | {"top_logprobs": list(map(entry, ranked[:top]))}
