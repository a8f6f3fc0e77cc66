"""What a service's replies cost in tokens, time and dollars, and whether the cap allows another request."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from judge.log import Log
from judge.settings import ServiceSettings
from judge.types import JudgeUnusable

VERSION = 1
BYTES_A_TOKEN = 4


@dataclass
class Usage:
    requests: int = 0  # Those that got a reply, usable or not
    input_tokens: int = 0
    output_tokens: int = 0
    seconds: float = 0.0  # Summed over the requests
    cost: float = 0.0  # US dollars, over the requests whose cost is known
    unpriced: int = 0  # Requests whose cost is not

    def add(self, entry: dict[str, Any]) -> None:
        for name, value in vars(self).items():
            setattr(self, name, value + entry.get(name, 0))

    def __str__(self) -> str:
        latency = f", {1000 * self.seconds / self.requests:.0f} ms each" if self.requests else ""
        cost = "cost unknown" if self.unpriced == self.requests > 0 else f"${self.cost:.4f}"
        partly = f" and {self.unpriced} requests of unknown cost" if 0 < self.unpriced < self.requests else ""
        tokens = f"{self.input_tokens} tokens in and {self.output_tokens} out"
        return f"{self.requests} requests{latency}, {tokens}, {cost}{partly}"


class Meter:
    """A running total. Kept in a file, it is shared by processes and survives a restart."""

    def __init__(self, path: Path | None = None, part_of: "Meter | None" = None) -> None:
        self._log, self._usage = Log(path) if path else None, Usage()
        self.capped = part_of or self  # The meter by which `max_cost` goes

    def record(self, usage: Usage) -> None:
        if self.capped is not self:
            self.capped.record(usage)
        if self._log is None:
            return self._usage.add(vars(usage))
        try:
            self._log.append({"version": VERSION, **vars(usage)})
        except OSError as error:
            raise JudgeUnusable(f"cannot record the spending in {self._log.path}: {error.strerror}") from error

    def total(self) -> Usage:
        for _, entry in self._log.read_new() if self._log else ():
            if entry.get("version") != VERSION:
                raise JudgeUnusable("the record of spending was written by a newer typed-grpo. Upgrade to open it.")
            self._usage.add(entry)
        return self._usage


class CostTracker:
    """Prices one service's replies, records them on a meter, and holds the meter's total to `max_cost`."""

    def __init__(self, host: str, settings: ServiceSettings, meter: Meter) -> None:
        self._host, self._cap, self._meter = host, settings.max_cost, meter
        self._price_in, self._price_out = settings.input_price, settings.output_price
        self._unpriced_in_a_row = self._priced_bytes = self._unpriced_bytes = 0
        self._priced_cost = 0.0

    def allows(self, bytes_in_flight: int) -> bool:
        """Whether one more request fits under the cap, counting those in flight at the cost of a byte so far."""
        if self._cap is None:
            return True
        spent = self._meter.capped.total()
        if spent.cost >= self._cap:
            advice = "Raise max_cost to go on."
            raise JudgeUnusable(f"${spent.cost:.4f} is spent, which reaches the cap of ${self._cap:g}. {advice}")
        if self._unpriced_in_a_row >= 3:
            has_prices = None not in (self._price_in, self._price_out)
            lacking = "tokens to price" if has_prices else "cost, so max_cost needs input_price and output_price"
            raise JudgeUnusable(f"{self._host} reports no {lacking}")
        # A few small requests say little about many large ones, so no more is in flight than has been priced.
        if not 0 < bytes_in_flight <= self._priced_bytes:
            return not bytes_in_flight
        return spent.cost + self._priced_cost * bytes_in_flight / self._priced_bytes < self._cap

    def add(self, reported: Any, seconds: float, size: int) -> None:
        usage = reported if isinstance(reported, dict) else {}
        tokens_in, cost = _tokens_in(usage), _reported_cost(usage)
        tokens_out = _tokens_out(usage, tokens_in or 0)
        if cost is None and self._price_in is not None and self._price_out is not None and tokens_in is not None:
            cost = (tokens_in * self._price_in + tokens_out * self._price_out) / 1e6
        if cost is not None:
            self._priced_cost, self._priced_bytes = self._priced_cost + cost, self._priced_bytes + size
        self._unpriced_in_a_row = self._unpriced_in_a_row + 1 if cost is None else 0
        self._meter.record(Usage(1, int(tokens_in or 0), int(tokens_out), seconds, cost or 0.0, int(cost is None)))
        self.estimate(size if cost is None else 0)

    def estimate(self, size: int) -> None:
        """For an attempt that may be billed though no cost came back. It is charged as soon as a byte has a price."""
        self._unpriced_bytes += size
        rate = (self._price_in or 0) / 1e6 / BYTES_A_TOKEN
        rate = self._priced_cost / self._priced_bytes if self._priced_bytes else rate
        if self._unpriced_bytes and rate:
            self._meter.record(Usage(cost=rate * self._unpriced_bytes))
            self._unpriced_bytes = 0


def _tokens_in(usage: dict[str, Any]) -> float | None:
    """`prompt_tokens` includes cached tokens. Anthropic's `input_tokens` does not."""
    if (fresh := _number(usage, "input_tokens")) is None:
        return _number(usage, "prompt_tokens")
    cached = sum(_number(usage, name) or 0 for name in ("cache_creation_input_tokens", "cache_read_input_tokens"))
    return fresh + cached


def _tokens_out(usage: dict[str, Any], tokens_in: float) -> float:
    """OpenAI counts thinking among the completion's tokens. xAI and Gemini bill it beside them."""
    written = _number(usage, "output_tokens", "completion_tokens") or 0
    details = usage.get("completion_tokens_details") or usage.get("output_tokens_details")
    thought = _number(details, "reasoning_tokens") or _number(usage, "reasoning_tokens") or 0
    beyond_prompt = (_number(usage, "total_tokens") or 0) - tokens_in
    return max(beyond_prompt, written + thought if thought > written else written)


def _reported_cost(reported: dict[str, Any]) -> float | None:
    """With the user's own provider key, OpenRouter's `cost` is only its fee."""
    if not reported.get("is_byok"):
        return _number(reported, "cost")
    upstream = _number(reported.get("cost_details"), "upstream_inference_cost")
    return None if upstream is None else upstream + (_number(reported, "cost") or 0)


def _number(reported: Any, *names: str) -> float | None:
    values: list[Any] = [reported.get(name) for name in names] if isinstance(reported, dict) else []
    return next((value for value in values if type(value) in (int, float) and value >= 0), None)
