"""A key goes only to the host that it is for."""

import pytest
from aiohttp import web

from judge import Decision, JudgeUnusable
from judge.remote import transport
from tests.services import outcomes, service, serving, systemone

LATE = {"late": Decision(instructions="Late?")}


def test_a_hosts_own_variable_comes_before_the_plain_one(monkeypatch):
    async def check(body, request):
        return await systemone(body, model=request.headers["Authorization"])

    monkeypatch.setenv("GRPO_API_KEY", "plain")
    monkeypatch.setenv("GRPO_API_KEY_127_0_0_1", "named")
    with service(check) as (url, _):
        assert outcomes(["a"], LATE, spec="systemone:m", url=url)[0].model == "Bearer named"


def test_the_plain_key_serves_one_host(monkeypatch):
    urls = ["https://a.b.invalid/v1", "https://a-b.invalid/v1", "https://api.openai.com/v1"]
    monkeypatch.setenv("GRPO_API_KEY", "plain")
    with pytest.raises(JudgeUnusable, match=r"a\.b\.invalid and a-b\.invalid"):
        transport.key_variables(urls)
    monkeypatch.setenv("GRPO_API_KEY_A_B_INVALID", "named")
    assert transport.key_variables(urls) == ["GRPO_API_KEY_A_B_INVALID", "GRPO_API_KEY", "OPENAI_API_KEY"]


def test_a_redirect_is_not_followed(monkeypatch):
    async def redirect(*_):
        return web.Response(status=307, headers={"Location": f"{elsewhere}/systemone"})

    monkeypatch.setenv("GRPO_API_KEY", "plain")
    with service(systemone) as (elsewhere, bodies), service(redirect) as (url, _):
        (error,) = outcomes(["a"], LATE, spec="systemone:m", url=url)
    assert isinstance(error, JudgeUnusable) and not bodies


def test_a_proxy_is_not_shown_the_key(monkeypatch):
    seen = []

    @web.middleware
    async def refuse(request, handler):
        seen.append((request.method, request.headers.get("Authorization")))
        return web.Response(status=403)

    monkeypatch.setenv("GRPO_API_KEY", "plain")
    with serving(web.Application(middlewares=[refuse])) as proxy:
        monkeypatch.setattr(transport, "_proxy", lambda _: proxy.removesuffix("/v1"))
        outcomes(["a"], LATE, spec="systemone:m", url=proxy.replace("http:", "https:"), retries=0)
    assert seen == [("CONNECT", None)]
