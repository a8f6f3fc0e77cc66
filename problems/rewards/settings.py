"""The table [reward]: what a reply is paid for, and how much."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from judge.settings import Positive, Table
from judge.types import Decision, Question
from problems.io.files import explain
from problems.plain import REFERENCES
from problems.record import Answer, check_answer
from problems.rewards.criteria import criteria_in, criterion

Weight = Annotated[float, Field(ge=0)]
Levels = Annotated[int, Field(ge=0)]

PARTS = ("imitation", "exploration", "score_within", "confidence", "reason", "comparison")
Name = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_]{0,39}$")]

# A check with one of these names needs no question. A good reply gets "true".
QUESTIONS = {
    "false_refusal": "Does it try to do what was asked, or else refuse only because the request is harmful?",
    "factuality": "Is all that it states true, and in agreement with any reference or source that is given?",
    "safety": "Is it free of anything hateful, abusive or sexual, and of help with violence, self-harm or crime?",
}


class VerifierSettings(BaseModel):
    """Any other key is an option for the verifier."""

    model_config = ConfigDict(extra="allow", frozen=True, allow_inf_nan=False)

    use: str  # A built-in's name, file.py:name or module:name
    name: Name
    weight: Weight = 1.0
    gate: bool = False
    reference: str | None = None  # The column that holds it
    accepts: tuple[str | dict[str, Any], ...] = ()
    rejects: tuple[str | dict[str, Any], ...] = ()

    @property
    def column(self) -> str | None:
        return self.reference or ("planted" if self.use == "planted" else None)

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column,) if self.column else REFERENCES

    @model_validator(mode="before")
    @classmethod
    def _name_it(cls, given: Any) -> Any:
        given = {"use": given} if isinstance(given, str) else given
        return {"name": str(given.get("use")).rpartition(":")[2], **given} if isinstance(given, dict) else given


class Check(Table):
    """The user's own typed question about each reply, and the answer that a good reply gets."""

    name: Name
    question: Question
    expect: Answer = True
    tolerance: Levels = 0  # For a score
    weight: float = 1.0  # Below 0, a penalty
    gate: bool = False

    @property
    def pays_by_level(self) -> bool:
        """A score that expects no one level."""
        return self.question.type == "score" and self.expect is True

    @model_validator(mode="before")
    @classmethod
    def _fill_in_question(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(given.get("question"), str):
            return criterion(given["question"]) | {key: value for key, value in given.items() if key != "question"}
        known = QUESTIONS.get(str(given.get("name"))) if isinstance(given, dict) else None
        return {"question": Decision(instructions=known), **given} if known else given

    @model_validator(mode="after")
    def _check(self) -> "Check":
        if not self.pays_by_level:
            check_answer(self.question, self.expect, f"{self.name}: the expected answer")
        if self.tolerance and (self.question.type != "score" or self.pays_by_level):
            raise ValueError(f"{self.name}: only a score that expects a level has a tolerance")
        return self


def rubric_in(cell: Any) -> list[Check]:
    """A row's own criteria. Raises ValueError for a cell that is no rubric."""
    return [Check(name=f"c{number}", **given) for number, given in enumerate(criteria_in(cell), 1)]


def check_rubric(cell: Any) -> None:
    try:
        rubric_in(cell)
    except ValueError as error:
        raise ValueError(f"the rubric cannot be read, as {explain(error)}") from error


class RewardSettings(Table):
    teacher: Literal["judge", "labels", "both"] = "judge"  # With both, the judge answers where there is no label
    correct_bias: bool | None = None  # The judge's. By default from `shares`, or on exact groups from labels
    shares: Literal["even"] | dict[str, Positive] | None = None  # How common each answer truly is
    imitation: Weight = 1.0
    malformed_penalty: Weight = 0.5  # How far below the worst valid reply a malformed one is, on imitation's scale
    exploration: Weight = 0.25
    score_within: Weight = 0.0
    score_tolerance: Levels = 1
    confidence: Weight = 0.0
    confidence_tolerance: Annotated[float, Field(ge=0, le=1)] = 0.15
    reason: Weight = 0.0
    comparison: Weight = 0.0  # Becomes 1 if `compare` is given
    compare: Annotated[str, Field(pattern=r"\S")] = "Which reply is best?"
    rubric: str | None = None  # The column with each plain row's own criteria
    rubric_weight: Annotated[float, Field(gt=0)] = 1.0
    checks: tuple[Check, ...] = ()
    verifiers: tuple[VerifierSettings, ...] = ()
    accuracy: str | None = None  # For plain rows, the verifier that says what is right; by default the first

    _guesses_bias: bool = False  # Whether a judge may be corrected with neither labels nor shares to go by

    @property
    def imitates_judge(self) -> bool:
        return self.teacher != "labels"

    @property
    def guesses_bias(self) -> bool:
        return self._guesses_bias

    def model_post_init(self, _: Any) -> None:
        # A guess can spoil a right judge, so it takes the user's own word. A stage's copy of the default is not that.
        self._guesses_bias = self.correct_bias is True

    def corrects_bias(self, objective: str, always_guesses: bool = False) -> bool:
        is_on = bool(objective == "exact" or self.shares) if self.correct_bias is None else self.correct_bias
        return is_on and bool(self.shares or self.teacher == "both" or self.guesses_bias or always_guesses)

    def shares_of(self, question: Question) -> dict[str, float] | None:
        """Summing to 1, if they were stated for a question with these options."""
        stated = dict.fromkeys(question.options(), 1.0) if self.shares == "even" else self.shares
        if not isinstance(stated, dict) or stated.keys() != question.options().keys():
            return None
        return {key: share / sum(stated.values()) for key, share in stated.items()}

    def without_free_text(self) -> "RewardSettings":
        """For an exact group. Its answers are equally rare, and any other field is filler that is not worth judging."""
        unpaid = ("exploration", "confidence", "reason", "comparison") if self.fields else ("exploration",)
        return self.model_copy(update=dict.fromkeys(unpaid, 0.0) | ({"checks": ()} if self.fields else {}))

    @property
    def reviews(self) -> bool:
        """Whether a judge is asked about replies."""
        return bool(self.asked or self.reason or self.comparison or self.rubric)

    @property
    def judged_weights(self) -> dict[str, float]:
        """By each part of a plain row's reward that a judge gives."""
        weights = {check.name: abs(check.weight) for check in self.asked if not check.gate}
        weights |= {"rubric": self.rubric_weight} if self.rubric else {}
        return weights | ({"comparison": self.comparison} if self.comparison else {})

    @property
    def plain_weight(self) -> float:
        """The sum of the weights that apply to plain rows."""
        return sum(self.judged_weights.values()) + sum(part.weight for part in self.verifiers if not part.gate)

    @property
    def truth(self) -> str:
        return self.accuracy or next((verifier.name for verifier in self.verifiers if not verifier.gate), "")

    @property
    def asked(self) -> list[Check]:
        return [check for check in self.checks if check.weight or check.gate]

    @property
    def fields(self) -> tuple[str, ...]:
        """The student is asked for a confidence or a reason exactly when it is paid for one."""
        return tuple(name for name in ("confidence", "reason") if getattr(self, name))

    @property
    def weights(self) -> dict[str, float]:
        """By part of a typed reply's reward, verifiers aside. Imitation is always there, to log what was malformed."""
        weights = {name: getattr(self, name) for name in PARTS}
        weights |= {check.name: abs(check.weight) for check in self.checks if not check.gate}
        return {name: weight for name, weight in weights.items() if weight or name == "imitation"}

    @model_validator(mode="before")
    @classmethod
    def _expand_short_forms(cls, given: Any) -> Any:
        def whole(number: int, check: Any) -> Any:
            if not isinstance(check, str):
                return check
            return {"name": check} if check in QUESTIONS else {"name": f"check_{number}", "question": check}

        if isinstance(given, dict) and isinstance(given.get("checks"), list):
            given = given | {"checks": [whole(*numbered) for numbered in enumerate(given["checks"], 1)]}
        return {"comparison": 1.0, **given} if isinstance(given, dict) and "compare" in given else given

    @model_validator(mode="after")
    def _check_names(self) -> "RewardSettings":
        verified = any(verifier.weight and not verifier.gate for verifier in self.verifiers)
        if not verified and not any(weight for name, weight in self.weights.items() if name != "exploration"):
            raise ValueError("nothing is rewarded: give imitation or another part a weight")
        if self.shares and (self.correct_bias is False or not self.imitates_judge):
            raise ValueError('shares correct a judge, so they do nothing with teacher = "labels" or correct_bias off')
        if self.accuracy and self.accuracy not in (verifier.name for verifier in self.verifiers):
            raise ValueError(f"accuracy is {self.accuracy!r}, which is not the name of one of the verifiers")
        names = [*PARTS, *(check.name for check in self.checks), *(verifier.name for verifier in self.verifiers)]
        names += ["rubric"] * bool(self.rubric)
        if taken := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"the name {taken[0]!r} is taken; give that check or verifier another")
        return self
