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


class Verifiers:
    def __init__(self, settings: Sequence[VerifierSettings]) -> None:
        self.entries = [(entry, _load(entry)) for entry in settings]
        self.rewards = [loaded.as_reward(_column(entry)) for entry, loaded in self.entries if not entry.gate]
        self.gates = [loaded.as_gate(_column(entry)) for entry, loaded in self.entries if entry.gate]

    def references(self, item: Item) -> dict[str, Any]:
        """The columns that its rewards and gates read."""
        return {_column(entry): reference_in(item, entry.column) for entry, _ in self.entries}

    def check_references(self, items: Sequence[Item], place: Callable[[Item], str]) -> None:
        for entry, loaded in self.entries:
            missing = [item for item in items if reference_in(item, entry.column) is None]
            if missing and (loaded.needs_reference or (entry.column and len(missing) == len(items))):
                columns = " or ".join(entry.columns)
                raise ProblemError(f"{place(missing[0])}: the verifier {entry.name} needs a reference, under {columns}")

    def check_tools(self, known: Sequence[str]) -> None:
        for entry, _ in self.entries:
            options = entry.model_extra or {}
            named = {"tool_order": options.get("order"), "tool_arguments": [options.get("tool")]}.get(entry.use)
            if unknown := [str(name) for name in named or () if name not in known]:
                hint = suggestion(unknown[0], known)
                raise ProblemError(f"the verifier {entry.name}: problems.tools has no {unknown[0]!r}.{hint}")

    def leaks(self, template: str) -> list[str]:
        """Warnings of a prompt that shows the model a reference."""
        hidden = {name for entry, loaded in self.entries if loaded.needs_reference for name in entry.columns}
        shown = [name for name in placeholders(template) if name in hidden]
        return [f"Warning: the prompt shows the reference {{{name}}}. For braces, write them twice." for name in shown]


def reply_scores(
    reward: RewardSettings, verifiers: Verifiers, item: Item, trajectory: Trajectory
) -> tuple[float | None, dict[str, float | None]]:
    """One reply's reward and its parts, with no judge and no group, as an exported environment scores it."""
    text, weights = final_text(trajectory), {entry.name: entry.weight for entry in reward.verifiers if not entry.gate}
    marks = {
        entry.name: check(text, reference_in(item, entry.column), trajectory) for entry, check in verifiers.entries
    }
    parts, floor = {name: mark.score for name, mark in marks.items()}, -1.0
    if isinstance(item, Problem) and item.label is not None:
        reply = parse_reply(text, item.question, fields=reward.fields)
        typed = against_reference(item.question, [reply], certain(item.question, item.label), reward)
        parts |= {name: values[0] for name, values in typed.items() if name in reward.weights and name != "exploration"}
        weights, floor = weights | reward.weights, floor - reward.imitation * reward.malformed_penalty
    gates = [marks[entry.name].passed for entry in reward.verifiers if entry.gate]
    terms = [weights[name] * score for name, score in parts.items() if name in weights and score is not None]
    if False in gates:
        return floor, parts
    return math.fsum(terms) if terms and all(gates) else None, parts


def _column(entry: VerifierSettings) -> str:
    return f"{entry.name}_reference"


def _load(entry: VerifierSettings) -> Verifier:
    options = dict(entry.model_extra or {})
    if ":" not in entry.use and entry.use not in BUILT_IN:
        hint = suggestion(entry.use, BUILT_IN) or f" Write file.py:name, or one of {listing(BUILT_IN)}."
        raise ProblemError(f"there is no verifier {entry.use!r}.{hint}")
    found = BUILT_IN.get(entry.use) or code.load(entry.use)
    try:
        if entry.use in BUILT_IN:
            if isinstance(options.get("schema"), str):
                options["schema"] = code.load(options["schema"])
            inspect.signature(found).bind(**options)
            found = found(**options)
        else:
            found = verifier(found)
            inspect.signature(found.check).bind("text", "reference", "trajectory", **options)
            found = replace(found, check=partial(found.check, **options))
    except ValidationError as error:
        raise ProblemError(f"the verifier {entry.name}: {first_fault(error)}") from error
    except (TypeError, ValueError) as error:
        form = "" if entry.use in BUILT_IN else ". It must take text, reference and trajectory, and then its options"
        raise ProblemError(f"the verifier {entry.name}: {error}{form}") from error
    loaded: Verifier = verifier(found, accepts=entry.accepts, rejects=entry.rejects)
    return replace(loaded, name=entry.name)
