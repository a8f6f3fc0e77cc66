"""POSTing JSON to a service that may be slow, busy, broken or expensive."""

import asyncio
import hashlib
import math
import os
import random
import re
import time
from collections.abc import Callable, Iterable, Mapping
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import orjson
import tenacity

from judge.meter import CostTracker, Meter
from judge.settings import ServiceSettings, is_loopback
from judge.types import JudgeError, JudgeUnusable, Result

# A provider's key goes to that provider and nowhere else.
KEY_VARIABLES = {
    "openrouter.ai": "OPENROUTER_API_KEY",
    "api.typesafe.ai": "TYPESAFE_API_KEY",
    "api.openai.com": "OPENAI_API_KEY",
}
OWN_KEY_VARIABLE = "GRPO_API_KEY"

MAX_REQUEST_BYTES = 32 * 2**20
MAX_REPLY_BYTES = 16 * 2**20
FIRST_BACKOFF, MAX_BACKOFF, MAX_RETRY_AFTER = 0.5, 20.0, 300.0  # Seconds
_JITTER = random.Random()  # Not the global generator, whose state belongs to the run


class Refused(JudgeError):
    """The service will not take this request, however often it is sent."""

    def __init__(self, message: str, status: int = 200) -> None:
        super().__init__(message)
        self.status = status


class NotFound(JudgeUnusable):
    """Of the model or route. Unlike other reasons to stop, it may hold for only one form of a request."""


class _Busy(JudgeError):
    """Or out of reach. `wait` is the pause that the service asked for."""

    def __init__(self, message: str, wait: float | None = None) -> None:
        super().__init__(message)
        self.wait = wait


def key_variable(host: str) -> str:
    """The environment variable with this host's key. A dash is spelt __, so that a.b and a-b do not share one."""
    if host in KEY_VARIABLES:
        return KEY_VARIABLES[host]
    named = f"{OWN_KEY_VARIABLE}_{re.sub('[^A-Z0-9]', '_', host.upper().replace('-', '__'))}"
    return OWN_KEY_VARIABLE if os.environ.get(OWN_KEY_VARIABLE, "").strip() and named not in os.environ else named


def key_variables(urls: Iterable[str]) -> list[str]:
    """For services that are used together. A key that names no host cannot be meant for two."""
    variables = {host: key_variable(host) for host in (urlsplit(url).hostname or "" for url in urls)}
    if len(hosts := [host for host, name in variables.items() if name == OWN_KEY_VARIABLE]) > 1:
        advice = f"Unset it, and give each host's key in a variable such as {OWN_KEY_VARIABLE}_API_EXAMPLE_COM."
        raise JudgeUnusable(f"the key in {OWN_KEY_VARIABLE} would go to {' and '.join(hosts)}. {advice}")
    return list(variables.values())


class Service:
    def __init__(self, url: str, settings: ServiceSettings, meter: Meter) -> None:
        self.url, self.host = url, urlsplit(url).hostname or ""
        self._settings, self._costs = settings, CostTracker(self.host, settings, meter)
        self._variable = key_variable(self.host)
        self._key = os.environ.get(self._variable, "").strip()
        if self.host in KEY_VARIABLES and not self._key:
            raise JudgeUnusable(f"{self.host} needs a key. Set the environment variable {self._variable}.")
        if self.host in KEY_VARIABLES and not url.startswith("https:"):
            raise JudgeUnusable(f"{self.host} must be reached by https://, or its key would travel in the clear")
        if not (self._key.isascii() and self._key.isprintable()):
            raise JudgeUnusable(f"{self._variable} has a line break or another character that no key has")
        self._session: aiohttp.ClientSession | None = None
        self._slots = asyncio.Semaphore(settings.concurrency)
        self._landed = asyncio.Event()
        self._bytes_in_flight = 0
        self._not_before = 0.0
        self._fatal: JudgeUnusable | None = None

    def identify(self, name: str) -> str:
        """`name` with all else that can change an answer: two servers may well call different models the same."""
        extra = orjson.dumps(self._settings.extra_body, option=orjson.OPT_SORT_KEYS)
        return f"{name} at {self.url}" + (f" body={hashlib.sha256(extra).hexdigest()[:8]}" if extra != b"{}" else "")

    async def post(self, route: str, body: dict[str, Any], read: Callable[[dict[str, Any]], Result]) -> Result:
        """`read` takes the reply apart. If it raises JudgeError, the request is tried again; if Refused, it is not."""
        try:
            data = orjson.dumps(_merged(body, self._settings.extra_body))
        except orjson.JSONEncodeError as error:
            raise JudgeError(f"the request cannot be sent as JSON: {error}") from error
        if len(data) > MAX_REQUEST_BYTES:
            raise JudgeError(f"the request is over {MAX_REQUEST_BYTES // 2**20} MB")
        attempts = self._settings.retries + 1
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(JudgeError) & tenacity.retry_if_not_exception_type(Refused),
            stop=tenacity.stop_after_attempt(attempts),
            wait=_pause,
        )
        try:
            return await retrying(self._attempt, route, data, read)
        except tenacity.RetryError as given_up:
            last = given_up.last_attempt.exception()
            failure = JudgeError(self._redact(f"{last} (attempt {attempts} and last)"))
            failure.unanswered = isinstance(last, _Busy)
            raise failure from None

    async def close(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None

    async def _attempt(self, route: str, data: bytes, read: Callable[[dict[str, Any]], Result]) -> Result:
        async with self._slots:
            await self._wait_for_turn()
            self._bytes_in_flight += len(data)
            started = time.monotonic()
            try:
                status, headers, content = await self._exchange(route, data)
            finally:
                self._bytes_in_flight -= len(data)
                self._landed.set()
        # A service may repeat the key, in an error or anywhere else.
        content = content.replace(self._key.encode(), b"[key]") if len(self._key) >= 8 else content
        try:
            reply = orjson.loads(content)
        except orjson.JSONDecodeError:
            reply = None
        error, usage = _error_in(reply), reply.get("usage") if isinstance(reply, dict) else None
        succeeded = status == 200 and not error
        if usage or succeeded:
            self._costs.add(usage, time.monotonic() - started, len(data))
        if not succeeded:
            raise self._failure(status, headers, error, content)
        if not isinstance(reply, dict):
            raise _Busy(f"{self.url} answered with something other than a JSON object")
        return read(reply)

    async def _wait_for_turn(self) -> None:
        while True:
            if self._fatal:
                raise self._fatal
            if (pause := self._not_before - time.monotonic()) > 0:
                await asyncio.sleep(pause)
            elif self._costs.allows(self._bytes_in_flight):
                break
            else:
                self._landed.clear()
                await self._landed.wait()
        if self._settings.requests_per_second:
            self._not_before = time.monotonic() + 1 / self._settings.requests_per_second

    async def _exchange(self, route: str, data: bytes) -> tuple[int, Mapping[str, str], bytes]:
        if self._session is None:
            self._session = aiohttp.ClientSession(
                headers={"Content-Type": "application/json", "User-Agent": "typed-grpo"},
                timeout=aiohttp.ClientTimeout(total=self._settings.timeout),
                connector=aiohttp.TCPConnector(limit=0),
                proxy=_proxy(self.url),
            )
        # A proxy is sent the session's headers in the clear, and a redirect could lead the key to another host.
        url, headers = f"{self.url}/{route}", {"Authorization": f"Bearer {self._key}"} if self._key else {}
        try:
            async with self._session.post(url, data=data, headers=headers, allow_redirects=False) as response:
                content = bytearray()
                async for chunk in response.content.iter_any():
                    content += chunk
                    if len(content) > MAX_REPLY_BYTES:
                        self._costs.estimate(len(data))
                        raise JudgeError(f"the reply is over {MAX_REPLY_BYTES // 2**20} MB")
                return response.status, response.headers, bytes(content)
        except TimeoutError:
            self._costs.estimate(len(data))
            raise _Busy(f"no reply from {self.url} within {self._settings.timeout:g} s") from None
        except (aiohttp.ClientError, OSError) as error:
            if isinstance(error, aiohttp.ServerDisconnectedError | aiohttp.ClientPayloadError):  # It was sent.
                self._costs.estimate(len(data))
            raise _Busy(f"the connection to {self.url} failed: {type(error).__name__}") from None

    def _failure(self, status: int, headers: Mapping[str, str], error: Any, content: bytes) -> Exception:
        """What an error reply means: try again, give up on this request, or stop."""
        details = error if isinstance(error, dict) else {}
        if status == 200:  # Some services have sent 200 before they know, and then put the status in the body.
            status = int(code) if (code := str(details.get("code"))).isdecimal() and len(code) == 3 else 502
        cause = details.get("message") or error or content.decode(errors="replace")
        message = f"{self.host} answered {status}: {' '.join(self._redact(str(cause)).split())[:300]}"
        if status in (403, 429) and re.search(b"insufficient_quota|key limit exceeded", content.lower()):
            return self._stop(f"{message.rstrip('.')}. Add credit to the account, or raise the key's limit.")
        is_throttled = status == 429 or (status == 402 and b"openrouter_in_flight_budget" in content)
        if is_throttled or status in (408, 409) or (status >= 500 and status != 501):
            if (wait := retry_after(headers)) and wait > MAX_RETRY_AFTER:
                return self._stop(f"{message} It asks for a pause of {wait:.0f} s. Try again then.")
            if wait and is_throttled:  # The limit is the account's, so every request waits.
                self._not_before = max(self._not_before, time.monotonic() + wait)
            return _Busy(message, wait)
        if status in (401, 402):
            advice = f"Check the key in {self._variable}." if status == 401 else "Add credit to the account."
            return self._stop(f"{message} {advice}")
        if status in (404, 405, 501) or status < 400:
            advice = "Try another model." if b"parameter" in content else "Check the URL and the model's name."
            return NotFound(f"{message} {advice}")
        return Refused(message, status)  # 403 too: it is often a filter that one request's text ran into.

    def _stop(self, message: str) -> JudgeUnusable:
        self._fatal = JudgeUnusable(message)
        return self._fatal

    def _redact(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text


def _pause(state: tenacity.RetryCallState) -> float:
    """Before the next attempt. Jitter keeps requests that failed together from coming back together."""
    error = state.outcome and state.outcome.exception()
    if isinstance(error, _Busy) and error.wait is not None:
        return error.wait * _JITTER.uniform(1, 1.2)
    return tenacity.wait_exponential(FIRST_BACKOFF, MAX_BACKOFF)(state) * _JITTER.uniform(0.5, 1)


def retry_after(headers: Mapping[str, str]) -> float | None:
    """In seconds, from a header in milliseconds, in seconds or as a date."""
    for name, unit in (("retry-after-ms", 1e-3), ("retry-after", 1.0)):
        try:
            seconds = float(headers[name]) * unit
        except KeyError:
            continue
        except ValueError:
            try:
                seconds = parsedate_to_datetime(headers[name]).timestamp() - time.time()
            except ValueError:
                continue
        if math.isfinite(seconds):
            return max(0.0, seconds)
    return None


def _merged(body: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
    """The user's `provider` adds to ours. Any other field replaces ours, as its keys may exclude each other."""
    both = isinstance(body.get("provider"), dict) and isinstance(extra.get("provider"), dict)
    return body | extra | ({"provider": body["provider"] | extra["provider"]} if both else {})


def _error_in(reply: Any) -> Any:
    if isinstance(reply, list) and len(reply) == 1:  # As Gemini sends one
        reply = reply[0]
    if not isinstance(reply, dict):
        return None
    choices = reply.get("choices")
    first = choices[0] if isinstance(choices, list) and choices and isinstance(choices[0], dict) else {}
    failed = "the generation failed" if first.get("finish_reason") == "error" else None
    return reply.get("error") or first.get("error") or failed or reply.get("detail")


def _proxy(url: str) -> str | None:
    """The environment's proxy. aiohttp's own switch for this would also read .netrc, on a thread, for each request."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    return None if is_loopback(host) or proxy_bypass(host) else getproxies().get(parts.scheme)
