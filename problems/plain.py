"""A plain row, as TRL has them: a prompt and any other columns."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from judge.types import as_text
from problems.record import Problem, listing

REFERENCES = ("reference", "answer", "label", "solution")  # Where a verifier looks, unless it is told
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^\W\d][\w -]*)\}")


@dataclass(frozen=True)
class PlainRow:
    prompt: Any  # Text or messages; None for a pair whose two sides hold their own prompt
    columns: Mapping[str, Any]  # The row as it was read
    task: str | None = None
    values: tuple[str, ...] = ()  # What a template was filled in with, which stay the same if that is reworded
    label_columns: tuple[str, ...] = REFERENCES  # The first of these that has a value holds the truth.

    @classmethod
    def of(cls, row: Mapping[str, Any], template: str | None = None, system: str | None = None) -> "PlainRow":
        """`template` makes the user's message, with {column} for each value."""
        prompt = row.get("prompt")
        if template and not (prompt and "planted" in row):  # A planted instruction is in the prompt, and no column.
            if missing := [name for name in placeholders(template) if row.get(name) in (None, "")]:
                raise ValueError(f"the prompt needs a value in {missing[0]!r}. The columns: {listing(row)}")
            prompt = _PLACEHOLDER.sub(lambda found: as_text(row[found[1]]) if found[1] else found[0][0], template)
        if not _is_prompt(prompt) and not (prompt is None and _is_prompt(row.get("chosen"))):
            raise ValueError('"prompt" must be text, or a list of messages with "role" and "content"')
        if isinstance(prompt, str) and (template or system):
            prompt = [{"role": "user", "content": prompt}]
        if system and prompt and prompt[0]["role"] != "system":
            prompt = [{"role": "system", "content": system}, *prompt]
        names = [] if "planted" in row else sorted(set(placeholders(template or "")))
        return cls(prompt, row, as_text(row.get("task")) or None, tuple(as_text(row[name]) for name in names))

    @cached_property
    def id(self) -> str:
        content = [self.prompt, self.columns.get("chosen"), self.columns.get("rejected")]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def state(self) -> str:
        """What is asked, without the system prompt that rows share."""
        turns = self.prompt or self.columns["chosen"]
        if isinstance(turns, str):
            return turns
        asked = turns if self.prompt else turns[:-1]
        return "\n".join(as_text(turn.get("content")) for turn in asked if turn["role"] != "system")

    @property
    def truth(self) -> Any:
        """It may be a list of answers that are all right."""
        return next((found for name in self.label_columns if (found := reference_in(self, name)) is not None), None)

    @property
    def label(self) -> str | None:
        return as_text(self.truth) or None

    @property
    def family(self) -> str | None:
        return as_text(self.columns.get("family")) or None

    def as_chat(self) -> "PlainRow":
        """A prompt that is text becomes the user's message."""
        is_text = isinstance(self.prompt, str)
        return replace(self, prompt=[{"role": "user", "content": self.prompt}]) if is_text else self

    def record(self) -> Mapping[str, Any]:
        return self.columns


Item = Problem | PlainRow


def reference_in(item: Item, column: str | None) -> Any:
    """A typed problem's columns are its `label` and the keys of its `meta`."""
    columns = item.columns if isinstance(item, PlainRow) else {**item.meta, "label": item.label}
    # A table's columns are read in lower case.
    found = (columns.get(name, columns.get(name.casefold())) for name in ([column] if column else REFERENCES))
    return next((value for value in found if value not in (None, "", [])), None)


def right_replies(truth: Any) -> list[str]:
    """A label or a reference may be a list of replies that are all right."""
    replies = truth if isinstance(truth, list) else [truth]
    return [as_text(reply).strip() for reply in replies]


def tidied(row: Mapping[str, Any], template: str | None) -> dict[str, Any]:
    """A row for free text. Spaces around what fills the prompt are dropped, and a chat may be given as "messages"."""
    turns: Any = row.get("messages")
    if not template and "prompt" not in row and is_chat(turns):
        if turns[-1]["role"] == "assistant":
            return {"prompt": turns[:-1], "completion": turns[-1].get("content"), **row}
        return {"prompt": turns, **row}
    texts = {name: row[name] for name in placeholders(template or "{prompt}") if isinstance(row.get(name), str)}
    return {**row, **{name: unicodedata.normalize("NFC", text).strip() for name, text in texts.items()}}


def placeholders(template: str) -> list[str]:
    return [name for name in _PLACEHOLDER.findall(template) if name]


def _is_prompt(prompt: Any) -> bool:
    return bool(prompt.strip()) if isinstance(prompt, str) else is_chat(prompt)


def is_chat(turns: Any) -> bool:
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
        return False
    return all("role" in turn and ("content" in turn or "tool_calls" in turn) for turn in turns)


def typed(items: Sequence[Item]) -> list[Problem]:
    return [item for item in items if isinstance(item, Problem)]


def plain(items: Sequence[Item]) -> list[PlainRow]:
    return [item for item in items if isinstance(item, PlainRow)]
