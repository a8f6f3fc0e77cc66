"""The user's guidelines and examples for a judge, from their files."""

from pathlib import Path
from typing import Any

from judge.types import as_text
from problems.io.files import holds_problems, read_labelled
from problems.io.importer import state_of
from problems.io.table import read_table
from problems.io.text import read_text
from problems.record import Problem, ProblemError


def read_brief(guidelines: Path | None, examples: Path | None) -> dict[str, Any]:
    """As settings of [judge]."""
    brief: dict[str, Any] = {"guidelines": read_text(guidelines).strip()} if guidelines else {}
    if examples:
        brief["examples"] = (
            list(map(_example, read_labelled(examples))) if holds_problems(examples) else _rows(examples)
        )
    for key, path in (("guidelines", guidelines), ("examples", examples)):
        if path and not brief[key]:
            raise ProblemError(f"{path} holds no {key}")
    return brief


def _example(problem: Problem) -> dict[str, Any]:
    question, answer = problem.question, problem.label
    if question.type == "score":  # A judge is shown the levels' descriptions, and not their numbers.
        answer = as_text(question.options()[str(answer)]) or answer
    return {"state": problem.state, "question": as_text(question.instructions), "answer": answer}


def _rows(path: Path) -> list[dict[str, Any]]:
    examples = []
    for row in read_table(path, [], []):
        cells = row.by_name()
        answer = cells.pop("answer", None) if "answer" in cells else cells.pop("label", None)
        if len(cells) != 1 or not as_text(answer).strip() or not (state := state_of(cells)):
            fault = (
                row.fault or 'an example needs two filled columns: a text, and one that is headed "answer" or "label"'
            )
            raise ProblemError(f"{path}, line {row.line}: {fault}")
        examples.append({"state": state, "answer": answer.strip() if isinstance(answer, str) else answer})
    return examples
