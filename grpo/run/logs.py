"""metrics.jsonl and completions.jsonl: appended to at every step, and cut back to the checkpoint on resume."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from grpo.records import Group, plain
from grpo.run.files import unwritable

VERSION = 1


def append(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    lines = "".join(json.dumps({"version": VERSION, **plain(record)}) + "\n" for record in records)
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(lines)
            file.flush()
            os.fsync(file.fileno())  # A checkpoint must never be ahead of the log.
    except OSError as error:
        raise unwritable(path, error) from error


def read(path: Path, until: float = math.inf) -> Iterator[dict[str, Any]]:
    return (record for record, _ in _records(path, until))


def _records(path: Path, step: float) -> Iterator[tuple[dict[str, Any], int]]:
    """Each record up to `step`, with the offset at which it ends."""
    if path.exists():
        with path.open("rb") as file:
            while (line := file.readline()).endswith(b"\n"):
                try:
                    record = json.loads(line)
                except ValueError:
                    continue
                if record["step"] > step:
                    return
                yield record, file.tell()


def rewind(path: Path, step: int) -> None:
    """Drop what was logged after `step`, as those steps are about to be done again."""
    if path.exists():
        os.truncate(path, max((end for _, end in _records(path, step)), default=0))


def completion_records(step: int, task: str, groups: Sequence[Group]) -> Iterator[dict[str, Any]]:
    for group in groups:
        for sample in group.samples:
            yield {
                "step": step,
                **({"task": task} if task else {}),
                "row": group.index,
                "prompt": group.prompt,
                "completion": sample.messages or sample.text,
                "truncated": sample.truncated,
                "rewards": sample.rewards,
                **({"gates": sample.gates} if sample.gates else {}),
                "reward": sample.reward,
                "advantage": sample.advantage,
                "columns": sample.columns,
            }
