"""Services on loopback, on a thread of their own, so that both async clients and the command line can reach them."""

import asyncio
import itertools
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager

from aiohttp import web
from pydantic import TypeAdapter

from judge import JudgeSettings, Question, open_judge
from judge.remote.systemone import write_answer
from judge.specs import MockJudge

QUESTIONS = TypeAdapter(dict[str, Question])


@contextmanager
def serving(app):
    """Yields the address, which ends in /v1."""
    loop, runner = asyncio.new_event_loop(), web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start())
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextmanager
def grpo_serve(model, *flags):
    """The command itself, in a process of its own. Yields its address."""
    command = [sys.executable, "-m", "grpo", "serve", model, "--port=0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | {"GRPO_API_KEY": ""}) as server:
        try:
            yield next(found[0] for line in server.stderr if (found := re.search(r"http://127.0.0.1:\d+/v1", line)))
        finally:
            server.terminate()
        assert server.wait() == 0


@contextmanager
def service(answer):
    """`answer(body, request)` gives a response, or what to send as JSON. Yields the address and the bodies received."""
    bodies = []

    async def handle(request):
        bodies.append(await request.json())
        reply = await answer(bodies[-1], request)
        return reply if isinstance(reply, web.StreamResponse) else web.json_response(reply)

    app = web.Application()
    app.add_routes([web.post("/v1/systemone", handle), web.post("/v1/chat/completions", handle)])
    with serving(app) as url:
        yield url, bodies


async def systemone(body, _=None, model="m-1", cost=0.001):
    """The mock judge's answers, on the wire."""
    questions = QUESTIONS.validate_python(body["questions"])
    verdict = await MockJudge().ask(body["state"], questions)
    answers = {name: write_answer(question, verdict.answers[name]) for name, question in questions.items()}
    return {"model": model, "answers": answers, "usage": {"input_tokens": 10, "output_tokens": 1, "cost": cost}}


def completion(content, top_logprobs=None, finish_reason="stop"):
    choice = {"message": {"content": content if isinstance(content, str) else json.dumps(content)}}
    if top_logprobs:
        candidates = [{"token": token, "logprob": logprob} for token, logprob in top_logprobs.items()]
        choice["logprobs"] = {"content": [{"top_logprobs": candidates}]}
    usage = {"prompt_tokens": 100, "completion_tokens": 10}
    return {"model": "chat-1", "choices": [choice | {"finish_reason": finish_reason}], "usage": usage}


def outcomes(states, questions, meter=None, **settings):
    """A verdict or an exception for each state, all asked at once of a newly opened judge."""

    async def run():
        judge = open_judge(JudgeSettings(**settings), meter)
        try:
            return await asyncio.gather(*(judge.ask(state, questions) for state in states), return_exceptions=True)
        finally:
            await judge.close()

    return asyncio.run(run())


def writer():
    """For `service`: a generating model that writes as many new, valid problems as it is asked for."""
    numbers = itertools.count()

    async def answer(body, _=None):
        fields = body["response_format"]["json_schema"]["schema"]["properties"]["problems"]["items"]["properties"]
        item = {"question": "Late?", "answer": True}
        if "options" in fields:
            item = {"question": "Team?", "options": [{"name": n, "description": ""} for n in "ab"], "answer": 0}
        if "levels" in fields:
            item = {"question": "Mood?", "levels": ["calm", "cross"], "answer": 1}
        count = int(body["messages"][0]["content"].split()[1])
        return completion({"problems": [{"state": f"Case {next(numbers)}", **item} for _ in range(count)]})

    return answer
