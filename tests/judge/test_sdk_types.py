"""What we would send to each provider, against that provider's own types. Nothing is sent."""

import asyncio

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming
from openrouter.components import ChatRequest, DecisionsRequest
from pydantic import TypeAdapter
from typesafe_sdk._schemas.models import SystemOneRequest

from judge import Choice, Decision, JudgeError, Score
from judge.meter import Meter
from judge.remote import transport
from judge.settings import OPENROUTER, ServiceSettings
from problems.prepare.generate import GenerateSettings, Generator
from tests.services import outcomes

OPENAI = "https://api.openai.com/v1"
QUESTIONS = {
    "choice": Choice(instructions={"ask": "Which?"}, criteria={"a": None, "b": "Other", "c": 3}),
    "bare": Decision(),
    "half": Decision(instructions="So?", criteria={"true": "It is"}),
    "score": Score(instructions="How much?", criteria=[1, None, {"level": "high"}]),
}


@pytest.fixture
def sent(monkeypatch):
    bodies = []

    async def post(_, route, body, read):
        bodies.append(body)
        raise JudgeError("held back")

    monkeypatch.setattr(transport.Service, "post", post)
    for variable in transport.KEY_VARIABLES.values():
        monkeypatch.setenv(variable, "unused")
    return bodies


def within(part, whole):
    """These types pass over a field that they do not know, so every field of ours must come back out of them."""
    if isinstance(part, dict):
        return all(value is None or (key in whole and within(value, whole[key])) for key, value in part.items())
    return all(map(within, part, list(whole))) if isinstance(part, list) else part == whole


@pytest.mark.parametrize(("model", "kind"), [("model", SystemOneRequest), ("publisher/model", DecisionsRequest)])
def test_typed_requests(model, kind, sent):
    outcomes(["Text", {"a": [1]}], QUESTIONS, spec=f"systemone:{model}")
    assert len(sent) == 2
    assert all(within(body, kind.model_validate(body).model_dump(by_alias=True)) for body in sent)


@pytest.mark.parametrize("url", [OPENAI, OPENROUTER])
def test_chat_requests(url, sent, tmp_path):
    for mode in ("logprobs", "schema"):
        outcomes(["Text"], QUESTIONS, spec="chat:model", url=url, mode=mode)
    service, order = (
        transport.Service(url, ServiceSettings(), Meter()),
        GenerateSettings(task="A", count=3, kinds=["choice", "score"], model="model"),
    )
    asyncio.run(Generator(tmp_path / "store", order, service).top_up(lambda _: None))
    names = {body.get("response_format", {}).get("json_schema", {}).get("name") for body in sent}
    assert names == {None, "answers", "problems"}
    openai = TypeAdapter(CompletionCreateParamsNonStreaming)
    for body in sent:
        if url == OPENAI:
            assert within(body, openai.validate_python(body))
        else:
            assert within(body, ChatRequest.model_validate(body).model_dump(by_alias=True))
