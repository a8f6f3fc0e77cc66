import math

import pytest
from aiohttp import web

from judge import Choice, Decision, JudgeError, JudgeUnusable, Score
from tests.services import completion, outcomes, service

TEAM = {"team": Choice(instructions="Which?", criteria={"billing": None, "shipping": None})}


def ask(answer, questions=TEAM, **settings):
    async def handle(body, _):
        return answer(body)

    with service(handle) as (url, bodies):
        (outcome,) = outcomes(["Late parcel."], questions, spec="chat:m", url=url, retries=0, **settings)
    return getattr(outcome, "answers", outcome), bodies


def test_letters_probabilities_are_averaged_over_the_orders():
    def answer(body):
        first = 0.9 if "A. shipping" in body["messages"][0]["content"] else 0.3
        shares = {"A": 0.4 * first, " A": 0.4 * first, "B": 0.8 * (1 - first), "The": 0.2}
        return completion("A", {token: math.log(share) for token, share in shares.items()})

    assert ask(answer)[0]["team"] == pytest.approx({"billing": 0.2, "shipping": 0.8})


@pytest.mark.parametrize("status", [200, 400, 500])
def test_without_log_probabilities_a_strict_schema_is_used(status):
    questions = TEAM | {"urgent": Decision(instructions="Urgent?"), "mood": Score(criteria=["calm", "cross"])}
    reply = completion({"q1": "shipping", "q2": "false", "q3": "1"})

    def answer(body):
        if body.get("logprobs"):
            return web.json_response(completion("A"), status=status)
        return reply if "parcel" in body["messages"][0]["content"] else completion({"q1": "true"})

    answers, bodies = ask(answer, questions)
    assert answers == {
        "team": {"billing": 0, "shipping": 1},
        "urgent": {"true": 0, "false": 1},
        "mood": {"0": 0, "1": 1},
    }
    schemas = [body["response_format"]["json_schema"] for body in bodies[-2:]]
    assert all(schema["strict"] for schema in schemas)
    assert sorted(schema["schema"]["properties"]["q3"]["enum"] for schema in schemas) == [["0", "1"], ["1", "0"]]
    assert isinstance(ask(lambda _: completion("A"), mode="logprobs")[0], JudgeUnusable)


@pytest.mark.parametrize("text", ['I say {"q1": "billing"}', "billing", '{"q1": "sales"}', '{"q1": ["billing"]}', "{}"])
def test_nothing_is_read_out_of_prose(text):
    assert isinstance(ask(lambda _: completion(text, {"I": 0.0, "A": -9.0}))[0], JudgeError)


@pytest.mark.parametrize(
    ("content", "key"),
    [
        ('```JSON\n{"q1": "true"}\n```', "true"),
        ('<think>{"q1": "true"}</think>\n```\n{"q1": false}\n```', "false"),
        ('It is not.\n</think>\n{"q1": " No"}', "false"),
        ([{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": '{"q1": "True"}'}], "true"),
        ('<think>{"q1": "true"}', None),
        ('I would say {"q1": "true"}', None),
        ('{"q1": "true or false"}', None),
        ('{"q1": 1}', None),
        ('{"q1": null}', None),
    ],
)
def test_a_reply_counts_if_it_holds_one_answer_and_no_prose(content, key):
    reply = {"model": "m", "choices": [{"message": {"content": content}, "finish_reason": "stop"}]}
    answers, _ = ask(lambda _: reply, {"late": Decision(instructions="Late?")}, mode="schema")
    assert answers["late"][key] == 1 if key else isinstance(answers, JudgeError)
