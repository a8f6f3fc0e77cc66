"""Whom the server answers, how it shares itself out, and what each field of OpenAI's request does."""

import asyncio
import json
import math
import threading
import urllib.error
import urllib.request
from typing import Literal

import openai
import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from pydantic import BaseModel, create_model

from judge import Choice, Decision, Score, specs
from judge.remote import server
from judge.remote.handler import RequestHandler
from judge.remote.server import make_app
from judge.specs import MockJudge
from tests.services import serving

MOOD = {"answer": Choice(instructions="Mood?", criteria={"calm": None, "très fâché": None, "sad": None})}
ASKING = {"model": "any", "messages": [{"role": "user", "content": "Where is it?"}]}
TOOL = {"name": "note", "parameters": {"type": "object"}}


def client_of(url, key="unused"):
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0)


@pytest.fixture(scope="module")
def client():
    with serving(make_app(MockJudge(), questions=MOOD)) as url:
        yield client_of(url)


@pytest.fixture
def chat(client):
    return lambda **fields: client.chat.completions.create(**ASKING, extra_body=fields)


@pytest.mark.parametrize("key", [None, "right"])
def test_on_loopback_it_answers_only_to_loopback_names(key):
    with serving(make_app(MockJudge(), key)) as url:
        client = client_of(url, "right")
        for name in ("LocalHost:8000", "127.0.0.1", "[::1]:80"):
            assert client.models.list(extra_headers={"Host": name}).data
        for name in ("localhost.invalid", "127.0.0.1.invalid:8000", "a.invalid@localhost"):
            with pytest.raises(openai.PermissionDeniedError, match="Host"):
                client.models.list(extra_headers={"Host": name})


def test_on_another_address_the_key_is_what_counts():
    with serving(make_app(MockJudge(), "right", host="0.0.0.0")) as url:
        assert client_of(url, "right").models.list(extra_headers={"Host": "students.invalid"}).data


@pytest.mark.parametrize(("count", "options"), [(63, 2), (4, 250)])
def test_a_heavy_request_lets_another_through(count, options):
    finished, handler = [], RequestHandler(MockJudge(), {}, str.strip)

    async def ask(count):
        question = Choice(criteria=dict.fromkeys(map(str, range(options))))
        verdict = await handler.ask("Hi", {str(n): question for n in range(count)})
        finished.append(len(verdict.answers))

    async def both():
        await asyncio.gather(ask(count), ask(1))

    asyncio.run(both())
    assert finished == [1, count]


def test_it_answers_while_it_works_on_a_long_text(monkeypatch):
    begun, answered, waits, answer = threading.Event(), threading.Event(), [], specs._arbitrary

    def slowly(state, question):
        begun.set()
        waits.append(answered.wait(20))
        return answer(state, question)

    monkeypatch.setattr(specs, "_arbitrary", slowly)
    with serving(make_app(MockJudge(), questions=MOOD)) as url:
        long = ASKING | {"messages": [{"role": "user", "content": "word " * 10_000}]}
        thread = threading.Thread(target=client_of(url).chat.completions.create, kwargs=long)
        thread.start()
        begun.wait(20)
        client_of(url).models.list()
        answered.set()
        thread.join()
    assert waits == [True]


def test_a_model_can_be_looked_up_and_other_routes_are_refused_by_name(client):
    assert client.models.retrieve("mock") == client.models.list().data[0]
    with pytest.raises(openai.NotFoundError, match="no model 'some/other'"):
        client.models.retrieve("some/other")
    with pytest.raises(openai.NotFoundError, match="/v1/responses is not supported"):
        client.responses.create(model="any", input="Hi")


REFUSED = [
    {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": []}}},
    {"function_call": {"name": "note"}, "functions": [TOOL]},
    {"n": 2},
    {"store": True},
    {"logit_bias": {"5": -100}},
    {"modalities": ["text", "audio"]},
    {"audio": {"voice": "alloy", "format": "wav"}},
    {"reasoning_effort": "high"},
    {"verbosity": "high"},
    {"web_search_options": {}},
    {"moderation": {"model": "any"}},
    {"top_logprobs": 2},
    {"max_tokens": 0},
    {"stream_options": {"include_obfuscation": True}},
    {"response_format": {"type": "grammar"}},
    {"response_format": {"type": "json_schema"}},
    {
        "response_format": {
            "type": "json_schema",
            "json_schema": {"schema": {"properties": {"choice": {"pattern": "a"}}}},
        }
    },
    {"temperature": "hot"},
    {"guided_choice": ["a"]},
]


@pytest.mark.parametrize("fields", REFUSED, ids=lambda fields: next(iter(fields)))
def test_what_cannot_be_honoured_is_refused_by_name(fields, chat):
    with pytest.raises((openai.BadRequestError, openai.UnprocessableEntityError)) as caught:
        chat(**fields)
    assert next(iter(fields)) in caught.value.body["message"]


def test_each_of_openais_fields_has_been_considered():
    known = {*server.ChatRequest.model_fields, *server.BOOKKEEPING}
    assert CompletionCreateParamsStreaming.__annotations__.keys() <= known.union(*REFUSED)


def test_what_demands_nothing_changes_nothing(chat):
    fields = {"tools": [{"type": "function", "function": TOOL}], "tool_choice": "auto", "temperature": 0, "n": 1}
    fields |= {"audio": None, "user": "me", "modalities": ["text"], "response_format": {"type": "json_object"}}
    assert chat(**fields, max_tokens=16, stop="\n").choices == chat().choices


def test_a_temperature_samples_from_the_probabilities(chat):
    def answer(seed, **fields):
        return json.loads(chat(seed=seed, temperature=2, **fields).choices[0].message.content)["choice"]

    probabilities = chat().probabilities["answer"]
    weights = {key: math.sqrt(probability) for key, probability in probabilities.items()}
    drawn, likeliest = list(map(answer, range(300))), max(probabilities, key=probabilities.get)
    shares = {key: drawn.count(key) / 300 for key in weights}
    assert shares == pytest.approx({key: weight / sum(weights.values()) for key, weight in weights.items()}, abs=0.05)
    seed = next(seed for seed, key in enumerate(drawn) if key != likeliest)
    assert answer(seed) == drawn[seed]
    assert answer(seed, top_p=0.1) == answer(seed, top_k=1) == answer(seed, min_p=1) == likeliest


def test_a_misspelt_field_of_a_typed_request_is_refused(client):
    body = json.dumps({"state": "Hi", "question": {"type": "decision"}}).encode()
    request = urllib.request.Request(f"{client.base_url}systemone", body, {"Content-Type": "application/json"})
    with pytest.raises(urllib.error.HTTPError) as caught:
        urllib.request.urlopen(request)
    assert json.load(caught.value)["error"]["message"] == "body.question: This server does not support it"


def test_the_parts_of_a_schema_that_no_reply_reaches_are_not_read(chat):
    schema = {"properties": {"choice": {"type": "string"}, "never sent": {"pattern": "a"}}}
    assert chat(response_format={"type": "json_schema", "json_schema": {"schema": schema}}).choices == chat().choices


def test_logprobs_are_those_of_the_options(chat, client):
    reply = chat(logprobs=True, top_logprobs=2)
    tokens, probabilities = reply.choices[0].logprobs.content, reply.probabilities["answer"]
    assert "".join(token.token for token in tokens) == reply.choices[0].message.content
    assert math.exp(sum(token.logprob for token in tokens)) == pytest.approx(max(probabilities.values()))
    top = {json.loads(entry.token): math.exp(entry.logprob) for entry in tokens[-2].top_logprobs}
    assert top == pytest.approx({key: probabilities[key] for key in sorted(probabilities, key=probabilities.get)[1:]})
    first, *_ = client.chat.completions.create(**ASKING, logprobs=True, top_logprobs=2, stream=True)
    assert first.choices[0].logprobs.content == tokens


@pytest.mark.parametrize(
    ("fields", "content", "reason"),
    [
        ({"max_tokens": 2}, '{"choice', "length"),
        ({"max_completion_tokens": 1}, '{"', "length"),
        ({"stop": ["}", "ice"]}, '{"cho', "stop"),
        ({"stop": ": "}, '{"choice"', "stop"),
    ],
)
def test_limits_cut_the_content(fields, content, reason, chat):
    (choice,) = chat(**fields).choices
    assert (choice.message.content, choice.finish_reason) == (content, reason)


def test_a_schema_must_allow_every_reply(client):
    def parse(**fields):
        return client.chat.completions.parse(**ASKING, response_format=create_model("Reply", **fields))

    assert parse(choice=Literal["calm", "très fâché", "sad"]).choices[0].message.parsed.choice
    for fields in ({"choice": Literal["calm", "sad"]}, {"choice": int}, {"mood": str}, {"choice": str, "why": str}):
        with pytest.raises(openai.BadRequestError, match="response_format"):
            parse(**fields)


def test_a_schema_for_several_questions():
    class Late(BaseModel):
        decision: bool

    class Stars(BaseModel):
        score: int

    questions = {"late": Decision(instructions="Late?"), "stars": Score(criteria=["one", "two"])}
    with serving(make_app(MockJudge(), questions=questions)) as url:
        parse = client_of(url).chat.completions.parse
        reply = parse(**ASKING, response_format=create_model("Reply", late=Late, stars=Stars))
        assert reply.choices[0].message.parsed.late.decision == (reply.probabilities["late"]["true"] > 0.5)
        with pytest.raises(openai.BadRequestError, match="response_format"):
            parse(**ASKING, response_format=create_model("Reply", late=Stars, stars=Late))
