"""Wires a run together. `train` and `evaluate` are what `grpo train` and `grpo eval` do: see docs/pipeline.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from launch.pipeline.evaluate import evaluate
    from launch.pipeline.start import train

__all__ = ["evaluate", "train"]

_HOMES = {"evaluate": "evaluate", "train": "start"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `grpo --help` is instant.
    if name not in _HOMES:
        raise AttributeError(f"module 'launch' has no attribute {name!r}")
    return getattr(import_module(f"launch.pipeline.{_HOMES[name]}"), name)
