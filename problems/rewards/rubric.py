"""A task's verifiers, loaded from its settings and tested."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import ValidationError

from problems.io import code
from problems.label import certain
from problems.parse import parse_reply
from problems.plain import Item, placeholders, reference_in
from problems.record import Problem, ProblemError, first_fault, listing, suggestion
from problems.rewards.settings import RewardSettings, VerifierSettings
from problems.rewards.typed import against_reference
from problems.verifiers import BUILT_IN
from problems.verifiers.marking import Trajectory, Verifier, final_text, verifier


class Rubric:
    def __init__(self, settings: Sequence[VerifierSettings]) -> None:
        self.entries = [(own, _load(own)) for own in settings]
        self.rewards = [loaded.as_reward(f"{own.name}_reference") for own, loaded in self.entries if not own.gate]
        self.gates = [loaded.as_gate(f"{own.name}_reference") for own, loaded in self.entries if own.gate]

    def references(self, item: Item) -> dict[str, Any]:
        """The columns that its rewards and gates read."""
        return {f"{own.name}_reference": reference_in(item, own.column) for own, _ in self.entries}

    def check_references(self, items: Sequence[Item], place: Callable[[Item], str]) -> None:
        for own, loaded in self.entries:
            missing = [item for item in items if reference_in(item, own.column) is None]
            if missing and (loaded.needs_reference or (own.column and len(missing) == len(items))):
                columns = " or ".join(own.columns)
                raise ProblemError(f"{place(missing[0])}: the verifier {own.name} needs a reference, under {columns}")

    def check_tools(self, known: Sequence[str]) -> None:
        for own, _ in self.entries:
            options = own.model_extra or {}
            named = {"tool_order": options.get("order"), "tool_arguments": [options.get("tool")]}.get(own.use)
            if unknown := [str(name) for name in named or () if name not in known]:
                hint = suggestion(unknown[0], known)
                raise ProblemError(f"the verifier {own.name}: problems.tools has no {unknown[0]!r}.{hint}")

    def leaks(self, template: str) -> list[str]:
        """Warnings of a prompt that shows the model a reference."""
        hidden = {name for own, loaded in self.entries if loaded.needs_reference for name in own.columns}
        shown = [name for name in placeholders(template) if name in hidden]
        return [f"Warning: the prompt shows the reference {{{name}}}. For braces, write them twice." for name in shown]


def reply_scores(
    reward: RewardSettings, rubric: Rubric, item: Item, trajectory: Trajectory
) -> tuple[float | None, dict[str, float | None]]:
    """One reply's reward and its parts, with no judge and no group, as an exported environment scores it."""
    text, weights = final_text(trajectory), {own.name: own.weight for own in reward.verifiers if not own.gate}
    marks = {own.name: loaded(text, reference_in(item, own.column), trajectory) for own, loaded in rubric.entries}
    parts, floor = {name: mark.score for name, mark in marks.items()}, -1.0
    if isinstance(item, Problem) and item.label is not None:
        reply = parse_reply(text, item.question, fields=reward.fields)
        typed = against_reference(item.question, [reply], certain(item.question, item.label), reward)
        parts |= {name: values[0] for name, values in typed.items() if name in reward.weights and name != "exploration"}
        weights, floor = weights | reward.weights, floor - reward.imitation * reward.malformed_penalty
    gates = [marks[own.name].passed for own in reward.verifiers if own.gate]
    terms = [weights[name] * score for name, score in parts.items() if name in weights and score is not None]
    if False in gates:
        return floor, parts
    return math.fsum(terms) if terms and all(gates) else None, parts


def _load(own: VerifierSettings) -> Verifier:
    options = dict(own.model_extra or {})
    if ":" not in own.use and own.use not in BUILT_IN:
        hint = suggestion(own.use, BUILT_IN) or f" Write file.py:name, or one of {listing(BUILT_IN)}."
        raise ProblemError(f"there is no verifier {own.use!r}.{hint}")
    found = BUILT_IN.get(own.use) or code.load(own.use)
    try:
        if own.use in BUILT_IN:
            if isinstance(options.get("schema"), str):
                options["schema"] = code.load(options["schema"])
            inspect.signature(found).bind(**options)
            found = found(**options)
        else:
            found = verifier(found)
            inspect.signature(found.check).bind("text", "reference", "trajectory", **options)
            found = replace(found, check=partial(found.check, **options))
    except ValidationError as error:
        raise ProblemError(f"the verifier {own.name}: {first_fault(error)}") from error
    except (TypeError, ValueError) as error:
        form = "" if own.use in BUILT_IN else ". It must take text, reference and trajectory, and then its options"
        raise ProblemError(f"the verifier {own.name}: {error}{form}") from error
    loaded: Verifier = verifier(found, accepts=own.accepts, rejects=own.rejects)
    return replace(loaded, name=own.name)
