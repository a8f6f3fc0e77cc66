"""Wires a run together. `train`, `evaluate` and `predict` are what those commands do: see docs/python.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from launch.deploy.predict import predict
    from launch.pipeline.evaluate import evaluate
    from launch.pipeline.start import train
    from launch.student import open_judge

__all__ = ["evaluate", "open_judge", "predict", "train"]

_HOMES = {"evaluate": "pipeline.evaluate", "train": "pipeline.start"}
_HOMES |= {"predict": "deploy.predict", "open_judge": "student"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `grpo --help` is instant.
    if name not in _HOMES:
        raise AttributeError(f"module 'launch' has no attribute {name!r}")
    return getattr(import_module(f"launch.{_HOMES[name]}"), name)
