"""From a judge's settings to the judge."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, field_validator

from judge.cache import CachedJudge


class JudgeSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    spec: str
    cache: Path | None = None
    orders: Annotated[int, Field(ge=1)] = 4  # Rotations of the options over which a judge that reads letters averages

    @field_validator("spec")
    @classmethod
    def _check_spec(cls, spec: str) -> str:
        kind, _, model = spec.partition(":")
        if kind != "local" or not model:
            raise ValueError(f"{spec!r} is not a judge. Write local:MODEL")
        return spec


def open_judge(settings: JudgeSettings) -> CachedJudge:
    from judge.local import LocalJudge  # Brings in torch.

    return CachedJudge(LocalJudge(settings.spec.partition(":")[2], settings.orders), settings.cache)
