"""A `systemone:` judge against services that misbehave."""

import asyncio
import random
import time
from collections import Counter
from email.utils import formatdate

import pytest
from aiohttp import web

from judge import Choice, Decision, JudgeError, JudgeSettings, JudgeUnusable, Score, Verdict, open_judge
from judge.meter import Meter
from judge.remote import transport
from tests.services import outcomes, service, systemone

QUESTIONS = {
    "team": Choice(instructions="Which?", criteria={"billing": None, "shipping": "Deliveries"}),
    "urgent": Decision(instructions="Urgent?"),
    "mood": Score(instructions="Mood?", criteria=["calm", "cross", "furious"]),
}
KEY = "secret-key-123456"


@pytest.fixture(autouse=True)
def _short_backoff(monkeypatch):
    monkeypatch.setattr(transport, "FIRST_BACKOFF", 0.001)


def ask(url, states, meter=None, **settings):
    return outcomes(states, QUESTIONS, meter, spec="systemone:m", url=url, **settings)


def agree(verdict, expected):
    return all(verdict.answers[name] == pytest.approx(answer) for name, answer in expected.answers.items())


def test_ten_thousand_requests_to_a_flaky_service_end_right_or_as_failures(tmp_path):
    attempts, served = Counter(), Counter()

    async def flaky(body, request):
        attempts[body["state"]] += 1
        rng, reply = random.Random(f"{body['state']} {attempts[body['state']]}"), await systemone(body)
        fault = rng.choice(["429", "503", "stall", "reset", "in 200", "html", "option", "sum", "type", "missing"])
        served[fault := fault if rng.random() < 0.2 else "good"] += 1
        if fault in ("429", "503"):
            return web.Response(status=int(fault))
        if fault == "stall":
            await asyncio.sleep(60)
        if fault == "reset":
            request.transport.abort()
        if fault == "html":
            return web.Response(text="<html>Bad gateway</html>", content_type="text/html")
        return reply | {
            "in 200": {"error": {"code": 502, "message": "upstream"}},
            "option": {"answers": reply["answers"] | {"team": {"type": "choice", "choice": "sales"}}},
            "sum": {"answers": reply["answers"] | {"mood": reply["answers"]["mood"] | {"probabilities": {"0": 0.4}}}},
            "type": {"answers": reply["answers"] | {"urgent": reply["answers"]["team"]}},
            "missing": {"answers": {"team": reply["answers"]["team"]}},
        }.get(fault, {})

    states, cache = [f"state {number}" for number in range(10_000)], tmp_path / "cache.jsonl"
    with service(flaky) as (url, _):
        live = ask(url, states, cache=cache, retries=2, timeout=2, concurrency=128, max_failure_rate=1)
    assert len(served) == 11
    assert 0 < sum(isinstance(outcome, JudgeError) for outcome in live) < 300  # 0.2 ** 3 of them is 80.
    truth, replayed = outcomes(states, QUESTIONS, spec="mock"), outcomes(states, QUESTIONS, spec="replay", cache=cache)
    for got, stored, expected in zip(live, replayed, truth, strict=True):
        if isinstance(got, Verdict):
            assert agree(got, expected) and stored == got
        else:
            assert type(got) is type(stored) is JudgeError and str(stored) == str(got)


def test_identical_requests_are_merged_and_the_rest_are_bounded():
    active = Counter()

    async def slow(body, _):
        active["now"] += 1
        active["most"] = max(active["most"], active["now"])
        await asyncio.sleep(0.02)
        active["now"] -= 1
        return await systemone(body)

    with service(slow) as (url, bodies):
        assert all(isinstance(got, Verdict) for got in ask(url, [str(n % 20) for n in range(100)], concurrency=3))
    assert (len(bodies), active["most"]) == (20, 3)


def test_retry_after_is_waited_for():
    times = []

    async def busy_once(body, _):
        times.append(time.monotonic())
        return await systemone(body) if times[1:] else web.Response(status=429, headers={"Retry-After": "0.3"})

    with service(busy_once) as (url, _):
        assert isinstance(ask(url, ["a"])[0], Verdict)
    assert times[1] - times[0] >= 0.3


def test_retry_after_in_each_of_its_forms():
    assert transport.retry_after({"retry-after-ms": "250", "retry-after": "1"}) == 0.25
    assert transport.retry_after({"retry-after": formatdate(time.time() + 3600, usegmt=True)}) > 3000
    assert [transport.retry_after({"retry-after": value}) for value in ("soon", "nan", "-3")] == [None, None, 0]


@pytest.mark.parametrize(("status", "advice"), [(401, "GRPO_API_KEY"), (402, "Add credit"), (404, "Check the URL")])
def test_what_no_retry_can_mend_stops_at_once_and_hides_the_key(status, advice, monkeypatch):
    async def refuse(_, request):
        return web.json_response({"error": {"message": request.headers["Authorization"]}}, status=status)

    monkeypatch.setenv("GRPO_API_KEY", KEY)
    with service(refuse) as (url, bodies):
        (error,) = ask(url, ["a"])
    assert isinstance(error, JudgeUnusable) and len(bodies) == 1
    assert advice in str(error) and "Bearer [key]" in str(error)


def test_a_providers_key_goes_to_no_other_address(monkeypatch):
    async def check(body, request):
        return await systemone(body, model=request.headers.get("Authorization", "no key"))

    monkeypatch.delenv("GRPO_API_KEY", raising=False)
    monkeypatch.setenv("OPENROUTER_API_KEY", KEY)
    with service(check) as (url, _):
        assert ask(url, ["a"])[0].model == "no key"
    monkeypatch.delenv("OPENROUTER_API_KEY")
    with pytest.raises(JudgeUnusable, match="OPENROUTER_API_KEY"):
        open_judge(JudgeSettings(spec="chat:publisher/model"))


def test_a_refused_request_is_not_retried_and_many_failures_stop_the_judge():
    async def refuse(*_):
        return web.json_response({"detail": "too long"}, status=422)

    with service(refuse) as (url, bodies):
        results = ask(url, map(str, range(30)))
    assert len(bodies) == 30
    assert Counter(isinstance(error, JudgeUnusable) for error in results) == {False: 19, True: 11}


def test_the_spending_cap_holds_across_restarts(tmp_path):
    with service(systemone) as (url, bodies):
        for start, cap, paid in ((0, 0.0095, 10), (100, 0.0095, 10), (200, 0.0145, 15)):
            results = ask(url, map(str, range(start, start + 40)), Meter(tmp_path / "spend"), max_cost=cap)
            assert len(bodies) == paid and "Raise max_cost" in str(results[-1])
    usage = Meter(tmp_path / "spend").total()
    assert (usage.requests, usage.input_tokens, usage.cost) == (15, 150, pytest.approx(0.015))


def test_a_cap_needs_a_cost_or_a_price():
    with service(lambda body, _: systemone(body, cost=None)) as (url, _):
        assert "needs input_price" in str(ask(url, map(str, range(9)), max_cost=1)[-1])
        ask(url, ["a", "b"], meter := Meter(), max_cost=1, input_price=2, output_price=5)
    assert meter.total().cost == pytest.approx(2 * (10 * 2 + 1 * 5) / 1e6)


def test_a_change_of_version_is_recorded_and_warned_of(caplog):
    with service(lambda body, _: systemone(body, model=f"m-{body['state']}")) as (url, _):
        assert [verdict.model for verdict in ask(url, "12", concurrency=1)] == ["m-1", "m-2"]
    assert "changed from 'm-1' to 'm-2'" in caplog.text


def test_more_questions_than_a_request_may_hold_are_split():
    questions = {f"is it {number}?": Decision(instructions=str(number)) for number in range(70)}
    with service(systemone) as (url, bodies):
        (verdict,) = outcomes(["a"], questions, spec="systemone:m", url=url)
    assert sorted(len(body["questions"]) for body in bodies) == [6, 64]
    assert agree(verdict, outcomes(["a"], questions, spec="mock")[0])


def test_failures_that_all_end_last_are_no_high_rate(tmp_path):
    async def some_never_work(body, _):
        if int(body["state"]) % 10:
            return await systemone(body)
        await asyncio.sleep(0.2)
        return web.Response(status=500)

    with service(some_never_work) as (url, _):
        for _ in range(2):  # The second time, the failures are all that is sent.
            results = ask(url, map(str, range(300)), retries=1, concurrency=64, cache=tmp_path / "cache")
            assert Counter(map(type, results)) == {Verdict: 270, JudgeError: 30}


def test_cheap_requests_do_not_let_dear_ones_past_the_cap():
    with service(lambda body, _: systemone(body, cost=len(body["state"]) / 1e6)) as (url, _):
        ask(url, ["a", *(f"{n:10000}" for n in range(40))], meter := Meter(), max_cost=0.02)
    assert meter.total().cost < 0.031


def test_a_long_retry_after_stops_everything():
    async def later(*_):
        return web.Response(status=429, headers={"Retry-After": "3600"})

    with service(later) as (url, bodies):
        assert all("3600 s" in str(error) for error in ask(url, "abcdef", concurrency=1)) and len(bodies) == 1


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("team", {"type": "choice", "choice": "billing", "probabilities": {"billing": 0, "shipping": 1}}),
        ("mood", {"type": "score", "score": 2, "probabilities": {"0": 1}}),
    ],
)
def test_a_reply_that_contradicts_itself_is_a_failure(name, answer):
    async def contradict(body, _):
        return {"answers": (await systemone(body))["answers"] | {name: answer}}

    with service(contradict) as (url, _):
        assert "its own probabilities" in str(ask(url, ["a"], retries=0)[0])
