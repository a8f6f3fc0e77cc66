"""The strict parser for a student's reply. Nothing is repaired, and every failure has a category."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from judge.thinking import only_thinks, spoken
from judge.types import Question, Value
from problems.io.strict_json import DuplicateKey, decode_json
from problems.record import answers_to

_UNREADABLE = ("empty", "cut_off", "not_json", "extra_text", "duplicate_key")
FAILURES = (*_UNREADABLE, "wrong_field", "wrong_type", "unknown_option", "out_of_range")


@dataclass(frozen=True)
class Reply:
    answer: Value | None = None
    failure: str | None = None  # One of FAILURES, exactly when there is no answer
    confidence: float | None = None
    reason: str | None = None


def parse_reply(text: str, question: Question, truncated: bool = False, fields: Sequence[str] = ()) -> Reply:
    """`truncated` says that the reply ran into the length limit instead of ending; `fields` are the prompt's."""
    if only_thinks(text):
        return Reply(failure="cut_off")
    text = spoken(text).strip()
    if not text:
        return Reply(failure="empty")
    # If there is an object anywhere, it is the reply, and whatever is around it is extra.
    start = 0 if text.startswith(("[", '"')) else max(text.find("{"), 0)
    try:
        value, end = decode_json(text, start)
    except DuplicateKey:
        return Reply(failure="duplicate_key")
    except ValueError as error:
        unfinished = text.startswith("{") and (truncated or _ends_early(text, error))
        return Reply(failure="cut_off" if unfinished else "not_json")
    if start > 0 or end < len(text):
        return Reply(failure="extra_text" if isinstance(value, dict) else "not_json")
    if truncated:
        return Reply(failure="cut_off")
    if not isinstance(value, dict):
        return Reply(failure="wrong_type")
    if value.keys() != {question.type, *fields}:
        return Reply(failure="wrong_field")
    return _answer(value, question)


def _answer(value: dict[str, Any], question: Question) -> Reply:
    answer, confidence, reason = value[question.type], value.get("confidence", 0), value.get("reason", "none")
    values = answers_to(question)
    if type(answer) is not type(values[0]):  # Exactly: true is no level, and 1 no decision.
        return Reply(failure="wrong_type")
    if type(confidence) not in (int, float) or not isinstance(reason, str):
        return Reply(failure="wrong_type")
    if answer not in values:
        return Reply(failure="out_of_range" if question.type == "score" else "unknown_option")
    if not 0 <= confidence <= 1:
        return Reply(failure="out_of_range")
    if not reason.strip():
        return Reply(failure="empty")
    return Reply(answer, None, value.get("confidence"), value.get("reason"))


def _ends_early(text: str, error: ValueError) -> bool:
    if not isinstance(error, json.JSONDecodeError):
        return False
    rest = text[error.pos :]
    begun = any(word.startswith(rest) for word in ("true", "false", "null", "-", "."))
    return error.msg.startswith("Unterminated") or begun
