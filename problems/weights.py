"""The table [reward]: what a reply is paid for, and how much."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, StrictStr, model_validator

from judge.types import Question
from problems.record import check_answer

Weight = Annotated[float, Field(ge=0)]
Levels = Annotated[int, Field(ge=0)]

PARTS = ("imitation", "exploration", "score_within", "confidence", "reason", "comparison")


class Check(BaseModel):
    """The user's own typed question about each reply, and the answer that a good reply gets."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    name: Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_]{0,39}$")]
    question: Question
    expect: StrictBool | StrictInt | StrictStr = True
    tolerance: Levels = 0  # For a score
    weight: Weight = 1.0

    @model_validator(mode="after")
    def _check(self) -> "Check":
        check_answer(self.question, self.expect, f"{self.name}: the expected answer")
        if self.tolerance and self.question.type != "score":
            raise ValueError(f"{self.name}: only a score has a tolerance")
        return self


class RewardSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    imitation: Weight = 1.0
    malformed_penalty: Weight = 0.5  # How far below the worst valid reply a malformed one is, on imitation's scale
    exploration: Weight = 0.25
    score_within: Weight = 0.0
    score_tolerance: Levels = 1
    confidence: Weight = 0.0
    confidence_tolerance: Annotated[float, Field(ge=0, le=1)] = 0.15
    reason: Weight = 0.0
    comparison: Weight = 0.0
    checks: tuple[Check, ...] = ()

    @property
    def fields(self) -> tuple[str, ...]:
        """The student is asked for a confidence or a reason exactly when it is paid for one."""
        return tuple(name for name in ("confidence", "reason") if getattr(self, name))

    @property
    def weights(self) -> dict[str, float]:
        """By part, for those that count. Imitation is always there, for it also logs what was malformed."""
        weights = {name: getattr(self, name) for name in PARTS} | {check.name: check.weight for check in self.checks}
        return {name: weight for name, weight in weights.items() if weight or name == "imitation"}

    @model_validator(mode="after")
    def _check_names(self) -> "RewardSettings":
        if not any(weight for name, weight in self.weights.items() if name != "exploration"):
            raise ValueError("nothing is rewarded: give imitation or another part a weight")
        names = [*PARTS, *(check.name for check in self.checks)]
        if taken := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"the name {taken[0]!r} is taken; give that check another")
        return self
