"""A problem: a state, a typed question about it, and perhaps the true answer."""

import difflib
import hashlib
import json
import re
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property
from typing import Annotated, Any, NamedTuple, TypeVar

import orjson
from pydantic import BaseModel, ConfigDict, JsonValue, Strict, ValidationError, field_validator, model_validator

from judge.types import Question, State, Value, as_text

VERSION = 1
Answer = Annotated[bool, Strict()] | Annotated[int, Strict()] | Annotated[str, Strict()]
Member = TypeVar("Member")
Key = TypeVar("Key", bound=Hashable)


class ProblemError(ValueError):
    """Input that cannot be made into problems. The message says where, and what to do."""


class Problem(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    state: State
    question: Question
    label: Answer | None = None
    task: str | None = None
    family: str | None = None  # Problems of one family stay on one side of a split
    meta: dict[str, JsonValue] = {}

    @cached_property
    def id(self) -> str:
        """A hash of state and question, whatever the order of their keys and of a choice's options."""
        content = [self.state, self.question.type, self.question.instructions, self.question.options()]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]

    @cached_property
    def question_id(self) -> str:
        """Likewise of the question alone."""
        content = [self.question.type, self.question.instructions, self.question.options()]
        return hashlib.sha256(orjson.dumps(content, option=orjson.OPT_SORT_KEYS)).hexdigest()[:16]

    def record(self) -> dict[str, Any]:
        """The problem as a line of a file holds it."""
        fields = {name: value for name, value in self.model_dump().items() if value not in (None, {})}
        return {"version": VERSION, "id": self.id, **fields}

    @model_validator(mode="before")
    @classmethod
    def _read_record(cls, record: Any) -> Any:
        if not isinstance(record, dict):
            return record
        record, has_version = dict(record), "version" in record
        if record.pop("version", VERSION) != VERSION:
            raise ValueError(f"only format version {VERSION} can be read. Is this from a newer typed-grpo?")
        # Our id always follows from the content. An id of the user's own is kept beside it.
        given_id, meta = record.pop("id", None), record.get("meta") or {}
        is_our_id = has_version and re.fullmatch("[0-9a-f]{16}", str(given_id))
        if given_id is not None and not is_our_id and isinstance(meta, dict):
            meta = {"id": given_id, **meta}
        return record | {"meta": meta}

    @field_validator("state", mode="before")
    @classmethod
    def _check_state(cls, state: Any) -> Any:
        if not isinstance(state, str | dict | list) or not (state.strip() if isinstance(state, str) else state):
            raise ValueError("must be text, an object or a list, and not empty")
        return state

    @field_validator("label", mode="before")
    @classmethod
    def _check_label_type(cls, label: Any) -> Any:
        if isinstance(label, float) and label.is_integer():
            return int(label)  # pandas writes a column of integers that has a gap as floats.
        if not isinstance(label, str | int | None):
            raise ValueError("must be an option's name, true or false, or a level's number")
        return label

    @field_validator("task", "family", mode="before")
    @classmethod
    def _accept_numbers(cls, name: Any) -> Any:
        return str(name) if type(name) is int else name

    @model_validator(mode="after")
    def _check_label(self) -> "Problem":
        if not as_text(self.question.instructions).strip():
            raise ValueError('the question needs "instructions"')
        if self.label is not None:
            check_answer(self.question, self.label, "the label")
        return self


def check_answer(question: Question, answer: Any, what: str) -> None:
    if question.type == "choice" and isinstance(answer, str) and answer in question.options():
        return  # The usual case, without going through up to 255 options
    values = answers_to(question)
    if type(answer) is not type(values[0]) or answer not in values:
        raise ValueError(f"{what} {json.dumps(answer)} is not one of {listing(map(json.dumps, values))}")


def answers_to(question: Question) -> list[Value]:
    return [question.value(key) for key in question.options()]


def by_question(problems: Iterable[Problem]) -> dict[str, list[Problem]]:
    return grouped(problems, lambda problem: problem.question_id)


def grouped(members: Iterable[Member], key: Callable[[Member], Key]) -> dict[Key, list[Member]]:
    """The groups, and the members of each, are in the order in which they came."""
    groups: dict[Key, list[Member]] = {}
    for member in members:
        groups.setdefault(key(member), []).append(member)
    return groups


def listing(names: Iterable[str], most: int = 12) -> str:
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")


def suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


class Fault(NamedTuple):
    place: str  # Dotted
    message: str
    kind: str  # pydantic's name for it, or "unknown" for a field that should not be there
    given: Any

    def __str__(self) -> str:
        return f"{self.place}: {self.message}" if self.place else self.message


def first_fault(error: ValidationError) -> Fault:
    """A misspelt field is reported twice, as unknown and as missing. The first says more."""
    unknown = [fault for fault in error.errors() if fault["type"] in ("extra_forbidden", "unexpected_keyword_argument")]
    first = (unknown or error.errors())[0]
    place, message = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
    return Fault(place, message, "unknown" if unknown else first["type"], first["input"])
