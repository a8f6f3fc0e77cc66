"""HTTP to a vLLM server, with failures that say what to do."""

import asyncio
import json
from collections.abc import Iterator, Sequence
from concurrent.futures import as_completed
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import aiohttp

from grpo import background
from grpo.errors import ServerError

AT_ONCE = 512  # Requests. Each holds a socket, and a process is often allowed only 1,024.
POLL, BRIEF = 0.5, 5.0  # Seconds between tries, and for a request that takes no work


@dataclass(frozen=True)
class Client:
    url: str
    timeout: float  # Seconds for one request

    def get(self, route: str) -> Any:
        return background.submit(self._ask("GET", route)).result()

    def post(self, route: str, **body: Any) -> Any:
        return background.submit(self._ask("POST", route, body)).result()

    def post_all(self, route: str, bodies: Sequence[dict[str, Any]]) -> Iterator[tuple[int, Any]]:
        """Each body's number and answer, as they arrive."""
        places = asyncio.Semaphore(AT_ONCE)

        async def ask(number: int) -> tuple[int, Any]:
            async with places:
                return number, await self._ask("POST", route, bodies[number])

        futures = [background.submit(ask(number)) for number in range(len(bodies))]
        try:
            yield from (future.result() for future in as_completed(futures))
        finally:
            for future in futures:
                future.cancel()

    def is_up(self) -> bool:
        with suppress(ServerError):
            Client(self.url, BRIEF).get("/health")
            return True
        return False

    def fault(self, what: str) -> ServerError:
        advice = "Start it as docs/scaling.md shows, and run the same command again to resume."
        return ServerError(f"the vLLM server at {self.url} {what}. {advice}")

    async def _ask(self, method: str, route: str, body: Any = None) -> Any:
        timeout = aiohttp.ClientTimeout(total=self.timeout)
        try:
            async with aiohttp.request(method, self.url + route, json=body, timeout=timeout) as response:
                text = await response.text(errors="replace")
        except TimeoutError:
            raise self.fault(f"did not answer {route} within {self.timeout:g} s (raise ddp_timeout)") from None
        except aiohttp.ClientError as error:
            raise self.fault(f"is down: {error}") from None
        if not response.ok:
            raise self.fault(f"answered {route} with {response.status}: {text[:300]}")
        return json.loads(text) if response.content_type == "application/json" else text
