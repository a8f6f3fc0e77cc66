"""What the server's routes have in common: the limits on a request, and on how many may wait."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import orjson
from aiohttp import web
from aiohttp.http import HttpProcessingError
from pydantic import BaseModel, ValidationError

from judge.types import Judge, JudgeError, JudgeUnusable, Questions, State, Verdict

MAX_BODY_BYTES = 2**20
MAX_DEPTH = 64
MAX_WAITING = 1024  # Requests; past this the server says that it is busy rather than queue without end
QUESTIONS_A_TURN = 4  # Then other requests have theirs.
MANY_OPTIONS = 16  # A question with more takes a turn to itself.
PATIENCE = 60.0  # Seconds for a body to arrive, and at a stop, for the answers that are under way

Body = TypeVar("Body", bound=BaseModel)


class Rejected(Exception):
    def __init__(self, status: int, message: str, detail: Any = None) -> None:
        self.status, self.message, self.detail = status, message, detail or message

    def response(self) -> web.Response:
        """TypeSafe's clients read "detail", and OpenAI's "error"."""
        error = {"message": self.message, "type": "invalid_request_error" if self.status < 500 else "server_error"}
        headers = {"Retry-After": "1"} if self.status == 429 else None
        return reply({"detail": self.detail, "error": error}, self.status, headers)


@dataclass
class RequestHandler:
    judge: Judge
    questions: Questions  # For a request that brings none
    state_in: Callable[[str], State]  # For such a request. It raises ValueError for text that is no state.
    _waiting: int = 0

    def state_of(self, text: str) -> State:
        try:
            return self.state_in(text)
        except ValueError as error:
            raise Rejected(400, str(error)) from error

    @contextmanager
    def admitted(self) -> Iterator[None]:
        if self._waiting >= MAX_WAITING:
            raise Rejected(429, "Too many requests are waiting.")
        self._waiting += 1
        try:
            yield
        finally:
            self._waiting -= 1

    async def ask(self, state: State, questions: Questions) -> Verdict:
        try:
            with self.admitted():
                return await self._in_turns(state, questions)
        except (JudgeError, JudgeUnusable) as error:
            raise Rejected(400 if isinstance(error, JudgeError) else 503, str(error)) from error

    async def finish(self, _: web.Application) -> None:
        """A stop waits for the requests that are being answered, and for none that is only half sent."""
        deadline = time.monotonic() + PATIENCE
        while self._waiting and time.monotonic() < deadline:
            await asyncio.sleep(0.05)

    async def _in_turns(self, state: State, questions: Questions) -> Verdict:
        asked, parts = list(questions.items()), []
        size = 1 if any(len(question.options()) > MANY_OPTIONS for _, question in asked) else QUESTIONS_A_TURN
        for start in range(0, len(asked), size):
            parts.append(await self.judge.ask(state, dict(asked[start : start + size])))
            await asyncio.sleep(0)  # A judge need not have yielded.
        answers = {name: answer for part in parts for name, answer in part.answers.items()}
        answered_by = {name: who for part in parts for name, who in part.answered_by.items()}
        unseen = [name for part in parts for name in part.unseen]
        return Verdict(answers, parts[0].model, sum(part.input_tokens for part in parts), answered_by, unseen)


async def read_body(request: web.Request, form: type[Body]) -> Body:
    # A web page can post other types to a loopback server without the browser asking leave.
    if request.content_type != "application/json":
        raise Rejected(415, "Send Content-Type: application/json.")
    try:
        body = orjson.loads(await asyncio.wait_for(request.read(), PATIENCE))
        if _too_deep(body, MAX_DEPTH):
            raise Rejected(400, f"The body is nested more than {MAX_DEPTH} levels deep.")
        return form.model_validate(body)
    except TimeoutError:
        raise Rejected(408, f"The body did not arrive within {PATIENCE:g} s.") from None
    except web.HTTPRequestEntityTooLarge:
        raise Rejected(413, f"The body is over {MAX_BODY_BYTES} bytes.") from None
    except (orjson.JSONDecodeError, HttpProcessingError, web.RequestPayloadError) as error:
        raise Rejected(400, f"The body is not valid JSON: {error}") from error
    except ValidationError as error:
        faults = [{"loc": ["body", *e["loc"]], "msg": e["msg"], "type": e["type"]} for e in error.errors()[:20]]
        cause = "This server does not support it" if faults[0]["type"] == "extra_forbidden" else faults[0]["msg"]
        raise Rejected(422, f"{'.'.join(map(str, faults[0]['loc']))}: {cause}", faults) from error


def reply(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(status=status, body=orjson.dumps(body), content_type="application/json", headers=headers)


def _too_deep(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    return not levels or any(_too_deep(v, levels - 1) for v in (value.values() if isinstance(value, dict) else value))
