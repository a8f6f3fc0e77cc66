"""Taking turns, so that processes with uneven work can share a model of which each holds only a part.

Every pass through such a model needs all the processes. So before a pass, and before it waits for the others, a process
says what it wants, and the most urgent wish is granted. Those who wanted something else *stand in*: they go through
the same motions with nothing of their own, and ask again. No code above this has to count its passes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple, Protocol
from weakref import ref

import torch
import torch.distributed as dist

from grpo.errors import TrainingError


class Job(IntEnum):
    """From the least urgent to the most."""

    WAIT = 0
    COLLECT = 1  # Whole weights, for the main process
    READ = 2  # A forward pass
    LEARN = 3  # A forward and a backward pass


class Wish(NamedTuple):
    job: int = Job.WAIT
    model: int = 0  # In the order of enrolment
    copy: int = 0  # 0 is the weights that are trained. The others are frozen copies.


class Shared(Protocol):
    def settle(self) -> None:
        """Finish the last turn, if that was left half done."""

    def stand_in(self, wish: Wish) -> None: ...


# Like the process group, this belongs to the whole process. It keeps no model alive.
_models: list[ref[Shared]] = []


def enrol(model: Shared) -> int:
    """Every process must make the call. Returns the model's number."""
    wait()
    _models.append(ref(model))
    return len(_models) - 1


def wait() -> None:
    """Stands in until every process waits. If no model was ever shared, it returns at once."""
    if _models:
        take(Wish())


def take(wish: Wish) -> None:
    """Returns when all the processes are about to do this."""
    for model in filter(None, (own() for own in _models)):
        model.settle()
    while (granted := _most_urgent(wish)) != wish:
        if not (wanted := _models[granted.model]()):
            raise TrainingError("another process is using a sharded model that this one has dropped")
        wanted.stand_in(granted)


def _most_urgent(wish: Wish) -> Wish:
    own = torch.tensor(wish, device="cuda" if torch.cuda.is_available() else "cpu")
    wishes = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    with contact():
        dist.all_gather(wishes, own)
        return Wish(*max(torch.stack(wishes).tolist()))


@contextmanager
def contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        advice = "Run the same command again to resume from the last checkpoint."
        raise TrainingError(f"another process died or stopped answering. {advice}") from error
