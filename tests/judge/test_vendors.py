"""Hosted services as they are reported to behave, with their own error bodies, on loopback."""

import asyncio

import pytest
from aiohttp import web

from judge import Choice, JudgeError, JudgeSettings, JudgeUnusable, open_judge
from judge.meter import Meter
from judge.remote import completions, transport
from tests.services import completion, outcomes, service

TEAM = {"team": Choice(instructions="Which?", criteria={"billing": None, "shipping": None})}
ANSWER = completion({"q1": "billing"})
NO_ENDPOINTS = "No endpoints found that can handle the requested parameters."


def refusal(status, message, **more):
    return web.json_response({"error": {"message": message, **more}}, status=status)


def openrouter_lacking(*fields):
    return lambda body: refusal(404, NO_ENDPOINTS, code=404) if body.keys() & fields else ANSWER


def thinking(body):
    """It takes a thousand tokens to think."""
    limit = body.get("max_tokens") or body["max_completion_tokens"]
    return ANSWER if limit > 1000 else completion("", finish_reason="length")


def openrouter_must_reason(body):
    message = "Reasoning is mandatory for this endpoint and cannot be disabled."
    return refusal(400, message, code=400) if "reasoning" in body else thinking(body)


def azure_reasoning(body):
    if "max_tokens" in body:
        message = (
            "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
        )
        return refusal(400, message, type="invalid_request_error", param="max_tokens", code="unsupported_parameter")
    if body.get("temperature", 1) != 1:
        return refusal(400, "Unsupported value: 'temperature' does not support 0 with this model. Only the default (1)")
    return thinking(body)


def deepseek(body):
    if body["response_format"]["type"] == "json_schema":
        return refusal(400, "This response_format type is unavailable now", type="invalid_request_error", param=None)
    return ANSWER if body.get("thinking") == {"type": "disabled"} else thinking(body)


@pytest.fixture
def ask(monkeypatch):
    """As if the loopback service were at `host`."""
    monkeypatch.setattr(transport, "FIRST_BACKOFF", 0.001)

    def run(answer, states=("a",), host="", meter=None, **settings):
        async def handle(body, _):
            found = answer(body)
            return await found if asyncio.iscoroutine(found) else found

        monkeypatch.setitem(completions.NO_THINKING, "127.0.0.1", completions.NO_THINKING.get(host, {}))
        with service(handle) as (url, bodies):
            settings = {"spec": "chat:m", "url": url, "mode": "schema", "orders": 1, "concurrency": 1} | settings
            return outcomes(states, TEAM, meter, **settings), bodies

    return run


@pytest.mark.parametrize(
    ("host", "answer", "attempts"),
    [
        ("openrouter.ai", openrouter_lacking("reasoning"), 2),
        ("openrouter.ai", openrouter_lacking("temperature"), 3),
        ("openrouter.ai", openrouter_lacking("reasoning", "temperature"), 5),
        ("openrouter.ai", openrouter_must_reason, 2),
        ("own.openai.azure.com", azure_reasoning, 4),
        ("api.deepseek.com", deepseek, 2),
        ("a.proxy.of.deepseek", deepseek, 3),
    ],
)
def test_a_refused_field_is_dropped_and_that_is_remembered(host, answer, attempts, monkeypatch):
    async def handle(body, _):
        return answer(body)

    async def twice(url):
        judge = open_judge(JudgeSettings(spec="chat:m", url=url, mode="schema", orders=1))
        verdicts = [await judge.ask(state, TEAM) for state in "ab"]
        await judge.close()
        return verdicts

    monkeypatch.setitem(completions.NO_THINKING, "127.0.0.1", completions.NO_THINKING.get(host, {}))
    with service(handle) as (url, bodies):
        assert all(verdict.answers["team"]["billing"] == 1 for verdict in asyncio.run(twice(url)))
    assert len(bodies) == attempts + 1


def test_a_model_that_takes_none_of_our_forms_is_not_blamed_on_the_url(ask):
    (error,), bodies = ask(openrouter_lacking("messages"), host="openrouter.ai")
    assert isinstance(error, JudgeUnusable) and "URL" not in str(error) and len(bodies) == 8


def test_the_users_provider_adds_to_ours(ask):
    _, (body,) = ask(lambda _: ANSWER, host="openrouter.ai", extra_body={"provider": {"sort": "price"}})
    assert body["provider"] == {"require_parameters": True, "sort": "price"}


@pytest.mark.parametrize("url", ["https://generativelanguage.googleapis.com/v1beta/openai/", "https://a.b/v1/openai"])
def test_an_address_may_end_as_geminis_or_deepinfras_does(url):
    assert JudgeSettings(spec="chat:m", url=url).url == url.rstrip("/")


def test_the_cap_counts_what_the_users_own_provider_key_is_charged(ask):
    usage = {"cost": 0.05, "is_byok": True, "cost_details": {"upstream_inference_cost": 1.0}}
    results, bodies = ask(lambda _: ANSWER | {"usage": usage}, "abcde", meter=(meter := Meter()), max_cost=0.5)
    assert len(bodies) == 1 and meter.total().cost == 1.05 and "reaches the cap" in str(results[-1])


def test_the_cap_counts_attempts_that_timed_out(ask):
    prices = {"input_price": 1000, "output_price": 1, "max_cost": 0.2}
    (error,), bodies = ask(lambda _: asyncio.sleep(60), timeout=0.2, **prices)
    assert "reaches the cap" in str(error) and len(bodies) < 4


@pytest.mark.parametrize(
    ("status", "message", "code"),
    [(403, "Key limit exceeded", 403), (429, "You exceeded your current quota", "insufficient_quota")],
)
def test_running_out_of_money_stops_everything_at_once(status, message, code, ask):
    results, bodies = ask(lambda _: refusal(status, message, code=code), "abc")
    assert len(bodies) == 1 and all(isinstance(error, JudgeUnusable) and message in str(error) for error in results)


@pytest.mark.parametrize(
    ("choice", "reason"),
    [
        ({"message": {"content": None, "refusal": "I cannot help."}}, "I cannot help."),
        ({"message": {"content": None}, "finish_reason": "content_filter"}, "content filter"),
    ],
)
def test_a_refusal_is_sent_once_and_keeps_its_reason(choice, reason, ask):
    (error,), bodies = ask(lambda _: {"choices": [choice]})
    assert isinstance(error, JudgeError) and reason in str(error) and len(bodies) == 1


@pytest.mark.parametrize(
    "usage",
    [
        {"prompt_tokens": 30, "completion_tokens": 4, "total_tokens": 730},
        {"prompt_tokens": 30, "total_tokens": 730},
        {"prompt_tokens": 30, "completion_tokens": 4, "completion_tokens_details": {"reasoning_tokens": 696}},
        {"prompt_tokens": 30, "completion_tokens": 700, "completion_tokens_details": {"reasoning_tokens": 696}},
        {"prompt_tokens": 30, "completion_tokens": 4, "reasoning_tokens": 696},
        {"input_tokens": 5, "cache_read_input_tokens": 15, "cache_creation_input_tokens": 10, "output_tokens": 700},
    ],
)
@pytest.mark.parametrize("status", [200, 400])
def test_each_billed_token_is_counted_once(usage, status, ask):
    meter, reply = Meter(), (ANSWER if status == 200 else {"error": "filtered"}) | {"usage": usage}
    ask(lambda _: web.json_response(reply, status=status), meter=meter, input_price=1, output_price=10)
    assert (meter.total().input_tokens, meter.total().output_tokens) == (30, 700)
    assert meter.total().cost == pytest.approx(7030 / 1e6)


def test_the_cap_counts_replies_that_come_with_no_usage(ask):
    usages = iter([{"cost": 0.01}, None, None] * 10)
    results, bodies = ask(lambda _: ANSWER | {"usage": next(usages)}, "abcdefghijklmnop", max_cost=0.045)
    assert len(bodies) == 5 and "reaches the cap" in str(results[-1])
