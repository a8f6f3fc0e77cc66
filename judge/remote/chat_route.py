"""`POST /v1/chat/completions`: the last message from the user is the state, and the reply is the student's JSON."""

import json
import time
import uuid
from typing import Any, Literal

import orjson
from aiohttp import web
from pydantic import BaseModel

from judge.remote.desk import Desk, Rejected, read_body, reply
from judge.types import Questions, Verdict, likeliest


class _Message(BaseModel):
    role: str
    content: str | list[dict[str, Any]] | None = None


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _Request(BaseModel):
    """Settings for sampling are let through, as nothing is sampled."""

    messages: list[_Message]
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n: Literal[1] | None = None


async def chat_completions(desk: Desk, request: web.Request) -> web.Response:
    asked = await read_body(request, _Request)
    if not desk.questions:
        raise Rejected(400, "This model has no question of its own. Start the server with --question and --options.")
    verdict = await desk.ask(desk.state_of(_last_user_text(asked.messages)), desk.questions)

    message = {"role": "assistant", "content": _content(desk.questions, verdict)}
    head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": verdict.model}
    usage = {"prompt_tokens": verdict.input_tokens, "completion_tokens": 0, "total_tokens": verdict.input_tokens}
    more = {"probabilities": verdict.answers} | ({"answered_by": verdict.answered_by} if verdict.answered_by else {})
    if not asked.stream:
        choice = {"index": 0, "message": message, "finish_reason": "stop", "logprobs": None}
        return reply({**head, "object": "chat.completion", "choices": [choice], "usage": usage, **more})

    chunks: list[dict[str, Any]] = [{"choices": [{"index": 0, "delta": message, "finish_reason": None}], **more}]
    chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]})
    if asked.stream_options and asked.stream_options.include_usage:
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


def _content(questions: Questions, verdict: Verdict) -> str:
    """For several questions, each one's reply stands under its name."""
    replies = {name: {own.type: own.value(likeliest(verdict.answers[name]))} for name, own in questions.items()}
    return json.dumps(replies if len(replies) > 1 else next(iter(replies.values())), ensure_ascii=False)
