"""The dataset as an endless stream of prompts, in which one number, the position, says where a run stands."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from itertools import count

import torch

from grpo.errors import SetupError, blaming
from grpo.records import Group, Row, Rows, is_chat


class Prompts:
    def __init__(self, rows: Rows, name: str, per_step: int, seed: int, shuffle: bool) -> None:
        if isinstance(rows, str | Mapping) or not hasattr(rows, "__len__"):
            raise SetupError(f"{name} must be a list of dicts or a datasets.Dataset, not a {type(rows).__name__}")
        if len(rows) == 0:
            raise SetupError(f"{name} has no rows")
        self.fingerprint = fingerprint(rows, name)
        self.rows, self.is_shuffled = rows, shuffle
        # As in TRL, an epoch leaves out the rows that would not fill its last step.
        self.epoch_size = len(rows) - len(rows) % per_step or len(rows)
        self._generator, self._orders = torch.Generator().manual_seed(seed), list[torch.Tensor]()

    def at(self, position: int) -> Group:
        """A group that has no samples yet."""
        index = self._index(position)
        row = self.rows[index]
        return Group(index, row["prompt"], [], position=position, row=row)

    def _index(self, position: int) -> int:
        epoch, offset = divmod(position, self.epoch_size)
        if not self.is_shuffled:
            return offset
        while len(self._orders) <= epoch:  # Each epoch's order follows from the one before, and is cheap to keep.
            self._orders.append(torch.randperm(len(self.rows), generator=self._generator))
        return int(self._orders[epoch][offset])


class Stream:
    """Rows that can only be read in order, and only as they are needed. A resumed run reads its way back."""

    fingerprint, is_shuffled = "a stream", False  # At most within a buffer
    REMEMBERED = 10_000  # Rows, for a step that is drawn again

    def __init__(self, rows: Iterable[Row], name: str, size: int, check: Callable[[Row, str], Row], ahead: int) -> None:
        self._remembered = self.REMEMBERED + ahead  # Rows that are sampled ahead are drawn again at their turn.
        self._rows, self._name, self.epoch_size, self._check = rows, name, size, check
        self._endless, self._recent, self._read = self._cycle(), dict[int, Row](), 0
        self.at(0)

    def at(self, position: int) -> Group:
        with blaming(self._name) if self._read else nullcontext():
            while self._read <= position:
                self._recent[self._read] = next(self._endless)
                self._recent.pop(self._read - self._remembered, None)
                self._read += 1
            row = self._check(self._recent[position], f"{self._name}[{position}]")
        return Group(position, row["prompt"], [], position=position, row=row)

    def _cycle(self) -> Iterator[Row]:
        for epoch in count():
            if hasattr(self._rows, "set_epoch"):
                self._rows.set_epoch(epoch)
            before = self._read
            yield from self._rows
            if self._read == before:
                raise SetupError(f"it has no rows left after {before}" if before else f"{self._name} has no rows")


def is_stream(rows: object) -> bool:
    has_no_length = isinstance(rows, Iterable) and not hasattr(rows, "__len__")
    return has_no_length or isinstance(rows, torch.utils.data.IterableDataset)


def check_row(row: object, where: str) -> None:
    if not isinstance(row, Mapping) or "prompt" not in row:
        raise SetupError(f'{where} must be a dict with a "prompt"')
    if not (prompt := row["prompt"]) or not (isinstance(prompt, str) or is_chat(prompt)):
        raise SetupError(f'{where}: the prompt must be text or a list of messages with "role" and "content"')


def fingerprint(rows: Rows, name: str) -> str:
    """A hash of the rows, each of which is checked on the way. A value that is not JSON counts by its type alone."""
    digest = hashlib.sha256()
    for number, row in enumerate(rows):
        check_row(row, f"{name}[{number}]")
        columns = sorted(row.items(), key=lambda column: str(column[0]))
        digest.update(json.dumps(columns, skipkeys=True, default=lambda value: type(value).__name__).encode())
    return digest.hexdigest()
