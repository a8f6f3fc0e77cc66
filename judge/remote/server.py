"""Any judge over HTTP: `POST /v1/systemone`, and the routes that OpenAI's clients use."""

import hmac
import re
import time
from collections.abc import Callable
from datetime import date
from functools import partial
from typing import Annotated, Any

from aiohttp import web
from pydantic import BaseModel, Field

from judge.remote.chat_route import chat_completions
from judge.remote.handler import MAX_BODY_BYTES, Rejected, RequestHandler, read_body, reply
from judge.remote.systemone import MAX_QUESTIONS, write_answer
from judge.settings import is_loopback
from judge.types import Judge, Question, Questions, State, as_text


class _Request(BaseModel):
    state: State
    questions: Annotated[dict[str, Question], Field(min_length=1, max_length=MAX_QUESTIONS)] | None = None
    assets: Annotated[dict[str, Any], Field(max_length=0)] | None = None  # Images: refused rather than ignored


def make_app(
    judge: Judge,
    key: str | None = None,
    questions: Questions | None = None,
    state_in: Callable[[str], State] = str.strip,
    host: str = "127.0.0.1",  # Where it will listen
) -> web.Application:
    """`questions` are for a request that brings none. `state_in` makes a state of a chat message."""
    desk, started = RequestHandler(judge, questions or {}, state_in), int(time.time())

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
    app.router.add_post("/v1/systemone", partial(_systemone, desk))
    app.router.add_post("/v1/chat/completions", partial(chat_completions, desk))
    app.add_routes([web.get("/v1/models", models), web.get("/v1/models/{name:.+}", model), web.get("/health", health)])
    app.on_shutdown.append(desk.finish)
    return app


async def _systemone(desk: RequestHandler, request: web.Request) -> web.Response:
    asked = await read_body(request, _Request)
    if not (questions := asked.questions or desk.questions):
        fault = {"loc": ["body", "questions"], "msg": "Field required", "type": "missing"}
        raise Rejected(422, 'This model has no question of its own, so send "questions".', [fault])
    verdict = await desk.ask(asked.state if asked.questions else desk.state_of(as_text(asked.state)), questions)
    answers = {name: write_answer(question, verdict.answers[name]) for name, question in questions.items()}
    for name, who in verdict.answered_by.items():
        answers[name]["answered_by"] = who
    usage = {"input_tokens": verdict.input_tokens, "output_tokens": 0}
    return reply({"model": verdict.model, "answers": answers, "usage": usage})
