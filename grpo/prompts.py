"""The dataset as an endless stream of prompts, in which one number, the position, says where a run stands."""

import hashlib
import json
from collections.abc import Mapping

import torch

from grpo.errors import SetupError
from grpo.records import Group, Rows, is_chat


class Prompts:
    def __init__(self, rows: Rows, name: str, per_step: int, seed: int, shuffle: bool) -> None:
        if isinstance(rows, str | Mapping) or not hasattr(rows, "__len__"):
            raise SetupError(f"{name} must be a list of dicts or a datasets.Dataset, not a {type(rows).__name__}")
        if len(rows) == 0:
            raise SetupError(f"{name} has no rows")
        self.fingerprint = fingerprint(rows, name)
        self.rows, self._shuffle = rows, shuffle
        # As in TRL, an epoch leaves out the rows that would not fill its last step.
        self.epoch_size = len(rows) - len(rows) % per_step or len(rows)
        self._generator_states = [torch.Generator().manual_seed(seed).get_state()]
        self._epoch, self._order = -1, list[int]()

    def at(self, position: int) -> Group:
        """A group that has no samples yet."""
        index = self._index(position)
        row = self.rows[index]
        return Group(index, row["prompt"], [], position=position, row=row)

    def _index(self, position: int) -> int:
        epoch, offset = divmod(position, self.epoch_size)
        if not self._shuffle:
            return offset
        # Each epoch's order follows from the generator's state as that epoch began, which is cheap to keep.
        while epoch != self._epoch:
            self._epoch = min(epoch, len(self._generator_states) - 1)
            generator = torch.Generator().set_state(self._generator_states[self._epoch])
            self._order = torch.randperm(len(self.rows), generator=generator).tolist()
            if self._epoch + 1 == len(self._generator_states):
                self._generator_states.append(generator.get_state())
        return self._order[offset]


def fingerprint(rows: Rows, name: str) -> str:
    """A hash of the rows, each of which is checked on the way. A value that is not JSON counts by its type alone."""
    digest = hashlib.sha256()
    for number, row in enumerate(rows):
        if not isinstance(row, Mapping) or "prompt" not in row:
            raise SetupError(f'{name}[{number}] must be a dict with a "prompt"')
        prompt = row["prompt"]
        if not prompt or not (isinstance(prompt, str) or is_chat(prompt)):
            wanted = 'text or a list of messages with "role" and "content"'
            raise SetupError(f"{name}[{number}]: the prompt must be {wanted}")
        columns = sorted(row.items(), key=lambda column: str(column[0]))
        digest.update(json.dumps(columns, skipkeys=True, default=lambda value: type(value).__name__).encode())
    return digest.hexdigest()
