"""Tokens, latency and cost. Kept in a file, the account is shared by processes and survives a restart."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from judge.log import Log
from judge.types import JudgeUnusable

VERSION = 1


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
    def __init__(self, path: Path | None = None) -> None:
        self._log, self._usage = Log(path) if path else None, Usage()

    def record(self, usage: Usage) -> None:
        if self._log is None:
            return self._usage.add(asdict(usage))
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
