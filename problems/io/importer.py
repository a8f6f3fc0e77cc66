"""From a table's rows to problems, with an account of every row that did not become one."""

import random
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from tqdm import tqdm

from judge.types import Question, State, as_text, key_of
from problems.io.files import explain, refusal
from problems.io.rows import Row, folded
from problems.record import Problem, ProblemError, listing, suggestion

YES_OR_NO = {"yes": True, "true": True, "no": False, "false": False}
# Too ambiguous to make a column a decision, but clear once the user has said that it is one.
SHORT_YES_OR_NO = {"y": True, "t": True, "1": True, "n": False, "f": False, "0": False}
NAME = "question_name"  # The key of `meta` that names a problem's question
UNLABELLED = "has no label, and was kept without one"
_QUESTION: TypeAdapter[Question] = TypeAdapter(Question)


@dataclass(frozen=True)
class Import:
    """How to read a table. docs/problems.md describes each field as its flag."""

    state: Sequence[str]
    question: str
    label: str | None = None
    kind: str | None = None
    options: Sequence[str] = ()
    keep: Sequence[str] = ()
    rename: Mapping[str, str] = field(default_factory=dict)
    wrong_options: int | None = None
    family: str | None = None
    task: str | None = None
    seed: int = 0
    encoding: str | None = None
    descriptions: Mapping[str, str] = field(default_factory=dict)  # By option
    name: str | None = None  # The question's, where there are several
    taught: Question | None = None  # This question, as it was put to the student that training goes on from

    def renamed(self, labels: Iterable[str]) -> list[str]:
        new_names = {folded(old): new.strip() for old, new in self.rename.items()}
        return [new_names.get(folded(label), label) for label in labels]


@dataclass
class Imported:
    problems: list[Problem] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # A line for each bad row
    notes: list[str] = field(default_factory=list)  # All else that the user should know
    lines: list[int] = field(default_factory=list)  # Each problem's
    asked: list[Import] = field(default_factory=list)  # For each --question, with its kind and options settled


def import_rows(path: Path, rows: list[Row], how: Import, like: Import | None = None) -> Imported:
    """With `like`, it asks the very same question as that import did, even if some of its labels are missing here."""
    labels = [one_line(unicodedata.normalize("NFC", as_text(row.cells.get(how.label or "")))) for row in rows]
    how = replace(how, options=split_names(how.options, labels), keep=split_names(how.keep, labels))
    labels, how = _with_whole_numbers(labels, replace(how, kind=like.kind, options=like.options) if like else how)
    if not like:
        _check_names(path, labels, how)
    labelled = _kept(rows, labels, how)
    notes = [f"--keep left out {len(rows) - len(labelled)} rows with other labels"] * (len(labelled) < len(rows))
    if not labelled:
        raise ProblemError(f"{path} has a header and no rows")

    found, is_listed = _spellings(label for _, label in labelled), bool(how.options)
    how = _as_taught(how, found)
    answers = list(how.options or found)
    kind = how.kind or ("decision" if is_yes_or_no(answers) else "choice")
    faults = [f"{path}, line {row.line}: {row.fault}" for row, _ in labelled if row.fault]
    try:
        if len(faults) < len(labelled):
            answers = _checked_answers(answers, kind, how, labelled)
    except ProblemError as error:  # A bad row may well be the cause.
        cause = [] if faults and len(answers) < 2 else [f"{path}: {error}"]
        raise refusal(faults, *cause) from None
    if kind == "score":
        notes.append(f"The levels count from 0: {', '.join(f'{n} is {name}' for n, name in enumerate(answers))}")
    elif kind == "choice" and not is_listed:
        notes += _odd_labels(path, labelled)

    result = make_problems(path, labelled, replace(how, kind=kind, options=answers))
    return replace(result, notes=notes + result.notes)


def make_problems(path: Path, labelled: Iterable[tuple[Row, str]], how: Import) -> Imported:
    """One for each distinct state, from rows with their labels, once the kind and options are settled."""
    values: Mapping[str, Any] = YES_OR_NO | SHORT_YES_OR_NO
    expected = "yes or no; map it with --rename"
    if how.kind != "decision":
        values = {folded(name): level if how.kind == "score" else name for level, name in enumerate(how.options)}
        expected = f"one of {listing(how.options)}"

    @cache  # Most tables ask one question, which is then checked once and held once.
    def question_with(options: tuple[str, ...]) -> Question:
        return make_question(how.kind or "choice", how.question, options, how.descriptions)

    def problem_of(row: Row, label: str) -> Problem:
        if row.fault or (state := state_of({name: row.cells[name] for name in how.state})) is None:
            raise ValueError(row.fault or f"the column {how.state[0]!r} is empty")
        if (value := values.get(folded(label))) is None and label:
            raise ValueError(f"the label {label[:80]!r} is not {expected}")
        question = question_with(_offered(state, value, how))
        meta: dict[str, Any] = {NAME: how.name} if how.name else {}
        family = as_text(_tidy(row.cells[how.family])) if how.family else ""
        return Problem(state=state, question=question, label=value, task=how.task, family=family or None, meta=meta)

    result, by_state = Imported(asked=[how]), dict[str, tuple[int, Problem]]()
    for row, label in tqdm(labelled, unit="row", disable=None, leave=False, delay=1):
        where = f"{path}, line {row.line}"
        try:
            problem = problem_of(row, label)
        except ValueError as error:
            result.faults.append(f"{where}: {explain(error)}")
            continue
        line, first = by_state.setdefault(as_text(problem.state), (row.line, problem))
        if first is problem:
            result.notes += [f"{where}: {UNLABELLED}"] * bool(how.label and not label)
        elif problem.label in (None, first.label):
            result.notes.append(f"{where}: repeats line {line}, and was left out")
        elif first.label is None:
            by_state[as_text(problem.state)] = row.line, problem
            result.notes.append(f"{where}: repeats line {line}, and gives it a label")
        else:
            result.faults.append(f"{where}: repeats line {line} with a different label")
    kept = by_state.values()
    return replace(result, lines=[line for line, _ in kept], problems=[problem for _, problem in kept])


def renames(items: Sequence[str]) -> dict[str, str]:
    pairs = [item.rpartition("=") for item in items]
    if not all(old.strip() and new.strip() for old, _, new in pairs):
        raise ProblemError("--rename takes OLD=NEW")
    return {old: new for old, _, new in pairs}


def make_question(kind: str, text: str, options: Sequence[str], descriptions: Mapping[str, str]) -> Question:
    described = {folded(name): meaning for name, meaning in descriptions.items() if meaning}
    meanings = {name: described.get(folded(name)) for name in options}
    criteria: Any = meanings
    if kind == "score":
        criteria = [f"{name}: {meaning}" if meaning else name for name, meaning in meanings.items()]
    elif kind == "decision":
        criteria = {key_of(YES_OR_NO[name]): described[name] for name in described if name in YES_OR_NO} or None
    return _QUESTION.validate_python({"type": kind, "instructions": text, "criteria": criteria})


def is_yes_or_no(answers: Sequence[str]) -> bool:
    return bool(answers) and all(folded(name) in YES_OR_NO for name in answers)


def state_of(cells: Mapping[str, Any]) -> State | None:
    """From a row's state columns. None if they are all empty."""
    tidied = {name: _tidy(cell) for name, cell in cells.items()}
    if all(cell in ("", None, [], {}) for cell in tidied.values()):
        return None
    state = tidied if len(tidied) > 1 else next(iter(tidied.values()))
    return state if isinstance(state, str | dict | list) else as_text(state)


def split_names(given: Sequence[str], labels: Sequence[str]) -> list[str]:
    """Names may be given one by one or joined by commas, unless the commas are part of a label."""
    if len(given) == 1 and folded(given[0]) not in map(folded, labels):
        given = given[0].split(",")
    return [name.strip() for name in given if name.strip()]


def one_line(value: Any) -> str:
    return " ".join(as_text(value).split())


def _as_taught(how: Import, labels: list[str]) -> Import:
    """A student keeps the options that its next table happens to lack, unless the user has chosen others."""
    if not how.taught or how.kind not in (None, how.taught.type) or how.taught.type == "decision" or how.keep:
        return how
    described = {name: as_text(text) for name, text in how.taught.options().items()}
    if how.taught.type == "score":
        described = dict(level.partition(": ")[::2] for level in described.values())
    renamed = set(map(folded, how.rename)) - set(map(folded, how.rename.values()))
    known = [name for name in described if folded(name) not in renamed]
    new = [label for label in labels if folded(label) not in map(folded, known)]
    options = how.options or known + new
    if how.taught.type == "score" and new and not how.options:
        raise ProblemError(f"the student has no level {new[0]!r}. List all the levels, lowest first, with --options.")
    return replace(how, kind=how.taught.type, options=options, descriptions=how.descriptions or described)


def _with_whole_numbers(labels: list[str], how: Import) -> tuple[list[str], Import]:
    """A spreadsheet's 2.0 is 2. Among labels such as 2.1 it is a name, and stays as typed."""
    names = {*labels, *how.options, *how.keep, *how.rename}
    has_fractions = any(re.fullmatch(r"\d+[.,][\d.]+", _whole(name)) for name in names)
    if has_fractions and how.kind != "score" and set(labels) - {""} <= set(how.options or labels):
        return labels, how
    return list(map(_whole, labels)), replace(
        how,
        options=list(map(_whole, how.options)),
        keep=list(map(_whole, how.keep)),
        rename={_whole(old): new for old, new in how.rename.items()},
        descriptions={_whole(name): meaning for name, meaning in how.descriptions.items()},
    )


def _whole(name: str) -> str:
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", name.strip())


def _odd_labels(path: Path, labelled: list[tuple[Row, str]]) -> list[str]:
    """Each label becomes an option of every problem, so one that is used once and may be a slip is worth a note."""
    counts = Counter(folded(label) for _, label in labelled if label)
    usual = [label for label, count in counts.items() if count > 1]
    if 2 * len(usual) <= len(counts):
        return []
    odd = [(f"{path}, line {row.line}", label) for row, label in labelled if counts[folded(label)] == 1]
    return [
        f"{where}: {label!r} is used once, and becomes an option.{suggestion(label, usual)}" for where, label in odd
    ]


def _check_names(path: Path, labels: list[str], how: Import) -> None:
    found = _spellings(labels)
    for flag, names, known in (("--rename", how.rename, found), ("--keep", how.keep, [*found, *how.rename.values()])):
        for name in names:
            if folded(name) not in map(folded, known):
                hint = suggestion(name, found) or f" Its labels: {listing(found)}"
                raise ProblemError(f"{flag}: no row of {path} has the label {name!r}.{hint}")


def _kept(rows: list[Row], labels: list[str], how: Import) -> list[tuple[Row, str]]:
    """The rows that --keep lets through, each with its label after --rename."""
    keep, renamed = set(map(folded, how.keep)), zip(rows, labels, how.renamed(labels), strict=True)
    return [(row, new) for row, old, new in renamed if row.fault or not keep or keep & {folded(old), folded(new)}]


def _spellings(labels: Iterable[str]) -> list[str]:
    """Each label once, in alphabetical order and in its most usual spelling, or lower case in a tie."""
    counts = Counter(filter(None, labels))
    best = {folded(label): label for label in sorted(counts, key=lambda label: (counts[label], label))}
    return [best[name] for name in sorted(best)]


def _checked_answers(answers: list[str], kind: str, how: Import, labelled: list[tuple[Row, str]]) -> list[str]:
    if how.wrong_options is not None and (kind != "choice" or not how.label):
        raise ProblemError("--wrong-options needs a choice, and --label to say which option is right")
    if kind == "decision":
        return answers
    if len(set(map(folded, answers))) < len(answers):
        raise ProblemError("--options names an option twice")
    if kind == "score" and not how.options and answers:
        numbers = {int(name): name for name in answers if re.fullmatch(r"-?\d{1,6}", name)}
        if len(numbers) < len(answers) or max(numbers) - min(numbers) >= 10:
            first_lines = {label: row.line for row, label in reversed(labelled)}
            found = listing(f"{name} (line {first_lines[name]})" for name in answers)
            raise ProblemError(f"list the score's 2 to 10 levels, lowest first, with --options. Found: {found}")
        answers = [numbers.get(level, str(level)) for level in range(min(numbers), max(numbers) + 1)]
    if len(answers) < 2:
        raise ProblemError(f"a {kind} needs at least two options, not {len(answers)}. List them with --options.")
    if kind == "score" and len(answers) > 10:
        raise ProblemError(f"a score has at most 10 levels, not {len(answers)}. Merge some with --rename.")
    if min(len(answers), (how.wrong_options or len(answers)) + 1) > 255:
        raise ProblemError(f"a choice has at most 255 options, not {len(answers)}. Use --wrong-options or --keep.")
    return answers


def _offered(state: State, value: Any, how: Import) -> tuple[str, ...]:
    if how.wrong_options is None:
        return tuple(how.options)
    if value is None:
        raise ValueError("has no label, which --wrong-options needs")
    # Seeded by the row's content, so that its options do not depend on the other rows.
    wrong = [name for name in how.options if name != value]
    drawn = random.Random(f"{how.seed} {as_text(state)}").sample(wrong, min(how.wrong_options, len(wrong)))
    return tuple(name for name in how.options if name == value or name in drawn)


def _tidy(cell: Any) -> Any:
    return unicodedata.normalize("NFC", cell).strip() if isinstance(cell, str) else cell
