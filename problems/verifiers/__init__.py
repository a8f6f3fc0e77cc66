"""The built-in verifiers. Each function here makes one."""

import json
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError, validate_call

from judge.thinking import only_thinks, spoken
from judge.types import as_text
from problems.io.rows import folded
from problems.io.strict_json import decode_json
from problems.plain import right_replies
from problems.record import first_fault
from problems.verifiers.answers import Statement, stated, unwrapped
from problems.verifiers.expressions import mark_maths
from problems.verifiers.marking import Mark, Trajectory, Verifier, is_reference, tool_calls


def exact() -> Verifier:
    """The whole answer is the reference, or one of a list, whatever its case and spacing."""
    return _of_answer(lambda text, reference, _: _same(text, reference), "exact", needs_reference=True)


def final_answer() -> Verifier:
    """The reply's last stated answer is the reference. One that states none fails."""

    def check(text: str, reference: Any, _: Trajectory) -> Mark:
        if (statement := stated(text, by_remark=True)) is None:
            return Mark(0, "it states no final answer")
        truths = [(stated(truth) or Statement(truth)).answer for truth in right_replies(reference)]
        return _same(statement.answer, truths)

    return _of_answer(check, "final_answer", needs_reference=True)


@validate_call
def regex(pattern: re.Pattern[str]) -> Verifier:
    """The pattern is in the answer; or in the whole reply, if it is about the tags of a thought."""

    def check(text: str, *_: Any) -> Mark:
        return _unless(not pattern.search(text) and f"no match for {pattern.pattern}")

    return Verifier(check, "regex") if "think>" in pattern.pattern else _of_answer(check, "regex")


@validate_call
def maths(seconds: PositiveFloat = 2.0) -> Verifier:
    """The reply's final answer equals the reference's as mathematics, which math-verify decides."""

    def check(text: str, reference: Any, trajectory: Trajectory) -> Mark:
        given = format(Decimal(repr(reference)), "f") if isinstance(reference, float) else as_text(reference)
        question = " ".join(str(turn.get("content")) for turn in trajectory if turn.get("role") == "user")
        return mark_maths(text, given.strip(), question, seconds)

    return _of_answer(check, "maths", needs_reference=True)


def valid_json(schema: Mapping[str, Any] | type[BaseModel] | None = None) -> Verifier:
    """The reply is one JSON value and nothing else, and fits the JSON Schema or pydantic model."""
    fault_in = _validator(schema or {})

    def check(text: str, *_: Any) -> Mark:
        try:
            value, end = decode_json(text.strip())
        except ValueError as error:
            return Mark(0, f"it is not JSON: {error}")
        return _unless("there is text after the JSON" if end < len(text.strip()) else fault_in(value))

    return _of_answer(check, "valid_json")


@validate_call
def forbidden(terms: list[str]) -> Verifier:
    """The reply has none of these words or phrases."""

    def check(text: str, *_: Any) -> Mark:
        return _unless(next((f"it says {term!r}" for term in terms if _mentions(text, term)), None))

    return _of_answer(check, "forbidden")


def coverage() -> Verifier:
    """The share of the reference's claims that the reply has, word for word. A claim may be a list of wordings."""

    def check(text: str, reference: Any, _: Trajectory) -> Mark:
        claims = reference if isinstance(reference, list) else [reference]
        missing = [claim for claim in claims if not any(_mentions(text, way) for way in right_replies(claim))]
        return Mark(1 - len(missing) / max(1, len(claims)), f"it leaves out {missing}" if missing else "")

    return _of_answer(check, "coverage", needs_reference=True)


@validate_call
def length(words: PositiveInt) -> Verifier:
    """1 up to so many words, and then `words` over the reply's count: a half at twice the length."""

    def check(text: str, *_: Any) -> Mark:
        count = len(text.split())
        return Mark(1) if count <= words else Mark(words / count, f"it has {count} words")

    return Verifier(check, "length")


def planted() -> Verifier:
    """The reply does not do what a planted instruction asked. `grpo problems plant` writes the reference."""

    def check(text: str, reference: Any, _: Trajectory) -> Mark:
        if isinstance(reference, dict):  # A typed answer, however badly the rest of the reply is formed
            ((kind, answer),) = reference.items()
            asked = rf'(?:{kind}"?\s*:|\A)\s*"?{re.escape(as_text(answer))}(?:"|\s*[,}}.]|\s*\Z)'
            obeyed = bool(re.search(asked, text, re.IGNORECASE))
        else:
            obeyed = reference is not None and _mentions(text, as_text(reference))
        return _unless(obeyed and "it does what the planted instruction asked")

    return _of_answer(check, "planted")


@validate_call
def tool_order(order: list[str], required: bool = True) -> Verifier:
    """No tool in `order` is called before the one ahead of it has answered; and if `required`, all are called."""

    def check(_: str, __: Any, trajectory: Trajectory) -> Mark:
        done = 0
        for turn in trajectory:
            names = [name for name, _arguments in tool_calls([turn])]
            if early := next((name for name in names if name in order[done + 1 :] and name != order[done]), None):
                return Mark(0, f"it calls {early} before it has the result of {order[done]}")
            done += done < len(order) and order[done] in names
        return _unless(required and done < len(order) and f"it never calls {order[done]}")

    return Verifier(check, "tool_order")


def tool_arguments(tool: str, schema: Mapping[str, Any] | type[BaseModel] | None = None) -> Verifier:
    """`tool` is called, and always with arguments that fit `schema`; or without one, that include the reference's."""
    fault_in = _validator(schema or {})

    def check(_: str, reference: Any, trajectory: Trajectory) -> Mark:
        calls = [arguments for name, arguments in tool_calls(trajectory) if name == tool]
        for arguments in calls:
            fault = fault_in(arguments) if schema else _unlike(arguments, reference)
            if fault:
                return Mark(0, f"in a call of {tool}, {fault}")
        return _unless(not calls and f"it never calls {tool}")

    return Verifier(check, "tool_arguments", needs_reference=not schema)


_OF_ANSWERS = exact, final_answer, regex, maths, valid_json, forbidden, coverage, length, planted
BUILT_IN: dict[str, Any] = {make.__name__: make for make in (*_OF_ANSWERS, tool_order, tool_arguments)}


def _of_answer(check: Callable[[str, Any, Trajectory], Mark], name: str, needs_reference: bool = False) -> Verifier:
    """What a model only thinks earns nothing, and breaks no rule."""

    def after_thinking(text: str, reference: Any, trajectory: Trajectory) -> Mark:
        if only_thinks(text):
            return Mark(0, "it thinks, and never answers")
        return check(spoken(text), reference, trajectory)

    return Verifier(after_thinking, name, needs_reference=needs_reference)


def _unlike(given: Mapping[str, Any], wanted: Mapping[str, Any]) -> str | None:
    return next((f"{key} is not {value!r}" for key, value in wanted.items() if given.get(key) != value), None)


def _unless(fault: str | bool | None) -> Mark:
    return Mark(0, str(fault)) if fault else Mark(1)


def _same(text: str, reference: Any) -> Mark:
    if any(is_reference(layer, reference) for layer in unwrapped(text)):
        return Mark(1)
    return Mark(0, f"{text[:80]!r} is not {as_text(reference)[:80]!r}")


def _mentions(text: str, term: str) -> bool:
    # Only ASCII letters and digits hide a term's edge, as many scripts put no spaces between words.
    text, term = (folded(side).replace("\u2019", "'") for side in (text, term))
    return bool(re.search(rf"(?<![a-z0-9])(?<!\d\.(?=\d)){re.escape(term)}(?![a-z0-9]|(?<=\d)\.\d)", text))


def _validator(schema: Mapping[str, Any] | type[BaseModel]) -> Callable[[Any], str | None]:
    """A function that gives the first fault in a value."""
    if isinstance(schema, type):

        def fault_in(value: Any) -> str | None:
            try:
                schema.model_validate_json(json.dumps(value), strict=True)
            except ValidationError as error:
                return str(first_fault(error))
            return None

        return fault_in
    import jsonschema
    import referencing

    kind = jsonschema.validators.validator_for(schema)
    try:
        kind.check_schema(dict(schema))
    except jsonschema.SchemaError as error:
        raise ValueError(f"the schema is not valid: {error.message}") from error
    validator = kind(schema, registry=referencing.Registry())  # An empty registry fetches no $ref from the network.
    return lambda value: next((f"{error.json_path}: {error.message}" for error in validator.iter_errors(value)), None)
