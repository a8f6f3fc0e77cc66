"""`POST /v1/systemone`, answered by any judge."""

import hmac
from datetime import date
from typing import Annotated, Any

import orjson
from aiohttp import web
from aiohttp.http import HttpProcessingError
from pydantic import BaseModel, Field, ValidationError

from judge.remote.wire import MAX_QUESTIONS, write_answer
from judge.types import Judge, JudgeError, JudgeUnusable, Question, State

MAX_BODY_BYTES = 2**20
MAX_DEPTH = 64
MAX_WAITING = 1024  # Requests; past this the server says that it is busy rather than queue without end


class _Request(BaseModel):
    state: State
    questions: Annotated[dict[str, Question], Field(min_length=1, max_length=MAX_QUESTIONS)]
    assets: Annotated[dict[str, Any], Field(max_length=0)] | None = None  # Images: refused rather than ignored


def make_app(judge: Judge, key: str | None = None) -> web.Application:
    waiting, started = 0, date.today().isoformat()

    @web.middleware
    async def authorise(request: web.Request, handler: Any) -> Any:
        offered = request.headers.get("Authorization", "").encode(errors="replace")
        if key and not hmac.compare_digest(offered, f"Bearer {key}".encode()):
            return _reply(401, {"detail": "The key is missing or wrong."})
        return await handler(request)

    async def systemone(request: web.Request) -> web.Response:
        nonlocal waiting
        # A web page can post other types to a loopback server without the browser asking leave.
        if request.content_type != "application/json":
            return _reply(415, {"detail": "Send Content-Type: application/json."})
        try:
            body = orjson.loads(await request.read())
            if _too_deep(body, MAX_DEPTH):
                return _reply(400, {"detail": f"The body is nested more than {MAX_DEPTH} levels deep."})
            asked = _Request.model_validate(body)
        except web.HTTPRequestEntityTooLarge:
            return _reply(413, {"detail": f"The body is over {MAX_BODY_BYTES} bytes."})
        except (orjson.JSONDecodeError, HttpProcessingError, web.RequestPayloadError) as error:
            return _reply(400, {"detail": f"The body is not valid JSON: {error}"})
        except ValidationError as error:
            faults = [{"loc": ["body", *e["loc"]], "msg": e["msg"], "type": e["type"]} for e in error.errors()[:20]]
            return _reply(422, {"detail": faults})
        if waiting >= MAX_WAITING:
            return _reply(429, {"detail": "Too many requests are waiting."}, {"Retry-After": "1"})
        waiting += 1
        try:
            verdict = await judge.ask(asked.state, asked.questions)
        except (JudgeError, JudgeUnusable) as error:
            return _reply(400 if isinstance(error, JudgeError) else 503, {"detail": str(error)})
        finally:
            waiting -= 1
        answers = {name: write_answer(question, verdict.answers[name]) for name, question in asked.questions.items()}
        usage = {"input_tokens": verdict.input_tokens, "output_tokens": 0}
        return _reply(200, {"model": verdict.model, "answers": answers, "usage": usage})

    async def models(_: web.Request) -> web.Response:
        model = {"name": judge.name, "description": "Answers to any model name.", "release_date": started}
        return _reply(200, {"models": [model]})

    app = web.Application(middlewares=[authorise], client_max_size=MAX_BODY_BYTES)
    app.add_routes([web.post("/v1/systemone", systemone), web.get("/v1/models", models)])
    return app


def _reply(status: int, body: Any, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(status=status, body=orjson.dumps(body), content_type="application/json", headers=headers)


def _too_deep(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    return not levels or any(_too_deep(v, levels - 1) for v in (value.values() if isinstance(value, dict) else value))
