"""The dataset as an endless stream of prompts, in which one number, the position, says where a run stands."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from grpo.config import Config
from grpo.errors import SetupError
from grpo.group import Group

Row = Mapping[str, Any]
Rows = Sequence[Row]


class Prompts:
    def __init__(self, rows: Rows, config: Config, name: str = "train_dataset") -> None:
        if isinstance(rows, str | Mapping) or not hasattr(rows, "__len__"):
            raise SetupError(f"{name} must be a list of dicts or a datasets.Dataset, not a {type(rows).__name__}")
        if len(rows) == 0:
            raise SetupError(f"{name} has no rows")
        self.fingerprint = fingerprint(rows, name)
        self.rows, self._config = rows, config
        # As in TRL, an epoch leaves out the rows that would not fill its last step.
        self.epoch_size = len(rows) - len(rows) % config.prompts_per_step or len(rows)
        self._generator_states = [torch.Generator().manual_seed(config.seed).get_state()]
        self._epoch, self._order = -1, list[int]()

    @property
    def max_steps(self) -> int:
        config = self._config
        steps_per_epoch = math.ceil(self.epoch_size / config.prompts_per_step) * config.num_iterations
        return config.max_steps if config.max_steps > 0 else math.ceil(config.num_train_epochs * steps_per_epoch)

    def at(self, positions: Sequence[int]) -> tuple[list[Group], list[Row]]:
        """A group, still without samples, and its row for each position."""
        indices = [self._index(position) for position in positions]
        rows = [self.rows[index] for index in indices]
        return [Group(index, row["prompt"], []) for index, row in zip(indices, rows, strict=True)], rows

    def next_rows(self, positions: Sequence[int], step: int) -> list[Row]:
        """The rows that will take these positions' places in the next round, if there is one and nothing is redrawn."""
        last = step + self._config.num_iterations >= self.max_steps
        return [] if last else self.at([position + self._config.prompts_per_step for position in positions])[1]

    def _index(self, position: int) -> int:
        epoch, offset = divmod(position, self.epoch_size)
        if not self._config.shuffle_dataset:
            return offset
        # Each epoch's order follows from the generator's state as that epoch began, which is cheap to keep.
        while epoch != self._epoch:
            self._epoch = min(epoch, len(self._generator_states) - 1)
            generator = torch.Generator().set_state(self._generator_states[self._epoch])
            self._order = torch.randperm(len(self.rows), generator=generator).tolist()
            if self._epoch + 1 == len(self._generator_states):
                self._generator_states.append(generator.get_state())
        return self._order[offset]


def is_chat(turns: Any) -> bool:
    def is_message(turn: Any) -> bool:
        return isinstance(turn, dict) and "role" in turn and ("content" in turn or "tool_calls" in turn)

    return isinstance(turns, list) and bool(turns) and all(map(is_message, turns))


def fingerprint(rows: Rows, name: str) -> str:
    """A hash of the rows, each of which is checked on the way. A value that is not JSON counts by its type alone."""
    digest = hashlib.sha256()
    for number, row in enumerate(rows):
        if not isinstance(row, Mapping) or "prompt" not in row:
            raise SetupError(f'{name}[{number}] must be a dict with a "prompt"')
        prompt = row["prompt"]
        if not prompt or not (isinstance(prompt, str) or is_chat(prompt)):
            raise SetupError(
                f'{name}[{number}]: the prompt must be text or a list of messages with "role" and "content"'
            )
        columns = sorted(row.items(), key=lambda column: str(column[0]))
        digest.update(json.dumps(columns, skipkeys=True, default=lambda value: type(value).__name__).encode())
    return digest.hexdigest()
