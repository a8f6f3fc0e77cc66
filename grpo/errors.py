"""Failures whose message alone tells the user what to do."""

from collections.abc import Iterator
from contextlib import contextmanager


class SetupError(ValueError):
    """The settings, data, model or output folder cannot make a run."""


class TrainingError(RuntimeError):
    """A run that had started cannot go on."""


class HookError(TrainingError):
    """The user's code failed before the update, so the last step is still whole and can be saved."""


class RewardError(HookError):
    """A reward function raised, or returned something other than one finite number or None for each row."""


class RewardDown(RewardError):
    """A reward function raised an error whose `transient` is true, so it is worth calling again later."""


class ServerError(HookError):
    """The vLLM server is down, or cannot sample from this policy."""


class Impatient(KeyboardInterrupt):
    """A second Ctrl-C, after which nothing should be waited for."""


@contextmanager
def located(where: str) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise SetupError(f"{where}: {error}") from error


@contextmanager
def blaming(hook: str) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise HookError(f"{hook}: {error}") from error
    except Exception as error:
        raise HookError(f"{hook} raised {type(error).__name__}: {error}") from error
