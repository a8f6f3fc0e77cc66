"""Files of problems: JSON Lines, one problem a line."""

import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from pydantic import ValidationError

from judge.log import is_damaged, parse_line
from problems.io.strict_json import json_rows
from problems.io.text import MAX_FILE_BYTES, read_lines, read_text
from problems.plain import Item
from problems.record import Problem, ProblemError, first_fault, suggestion

SHOWN_FAULTS = 20
Record = TypeVar("Record")
Listed = TypeVar("Listed", bound=Item)


def read_problems(path: Path | str, notes: list[str] | None = None) -> list[Problem]:
    """Every problem in the file, or one ProblemError that lists the bad lines."""
    return [problem for _, problem in read_records(Path(path), Problem.model_validate, notes)]


def read_labelled(path: Path) -> list[Problem]:
    """The problems that have a label, each once."""
    numbered = read_records(path, Problem.model_validate)
    repeats(path, numbered)
    return distinct(problem for _, problem in numbered if problem.label is not None)


def holds_problems(path: Path) -> bool:
    """Whether this is a file of problems, and not a table that is still to be imported."""
    if path.suffix.lower() != ".jsonl" or not path.is_file():
        return False
    _, first = next((row for line in read_lines(path) for row in json_rows(line)), (0, None))
    return isinstance(first, dict) and isinstance(first.get("question"), dict)


def read_records(path: Path, make: Callable[[Any], Record], notes: list[str] | None = None) -> list[tuple[int, Record]]:
    """With each one's line. What is worth knowing but no error goes into `notes`, or else is logged."""
    told = [] if notes is None else notes
    if _is_store(path):  # A file that a person wrote is theirs to mend. A store is never rewritten.
        records = validate_rows(path, _store_rows(path), make, skipped=told)
    else:
        text = read_text(path, told)
        if path.suffix.lower() in (".csv", ".tsv") and not text.lstrip().startswith(("{", "[")):
            advice = "Turn it into problems with `grpo problems import`, or for plain rows give a prompt template."
            raise ProblemError(f"{path} is a table. {advice}")
        records = validate_rows(path, json_rows(text), make)
    for note in told if notes is None else ():
        logging.getLogger(__name__).warning(note)
    return records


def validate_rows(
    path: Path, rows: Iterable[tuple[int, Any]], make: Callable[[Any], Record], skipped: list[str] | None = None
) -> list[tuple[int, Record]]:
    """Bad rows are an error, unless there is a list to say that they were `skipped`."""
    records, faults = [], []
    for line, value in rows:
        try:
            if not isinstance(value, dict):
                raise value if isinstance(value, ValueError) else ValueError("not a JSON object")
            records.append((line, make(value)))
        except ValueError as error:
            faults.append(f"{path}, line {line}: {explain(error)}")
        if len(faults) > SHOWN_FAULTS and skipped is None:
            break
    if faults and (skipped is None or not records):
        raise refusal(faults)
    if not records:
        raise ProblemError(f"{path} holds no problems")
    if skipped is not None:
        skipped += [f"{fault} (skipped)" for fault in faults]
    return records


def refusal(faults: Sequence[str], *closing: str) -> ProblemError:
    """For a file with bad rows. It lists the first few, and says if that is not all."""
    more = ["There are more."] * (len(faults) > SHOWN_FAULTS)
    return ProblemError("\n".join([*faults[:SHOWN_FAULTS], *more, *closing]))


def repeats(path: Path, numbered: Sequence[tuple[int, Item]]) -> list[str]:
    """A note for each problem that is listed again, or ProblemError if it is with another label."""
    notes, first_lines, labelled = [], dict[str, int](), dict[str, tuple[int, Any]]()
    for line, problem in numbered:
        if first_lines.setdefault(problem.id, line) != line:
            notes.append(f"{path}, line {line}: repeats line {first_lines[problem.id]}")
        if problem.label is not None:
            earlier, label = labelled.setdefault(problem.id, (line, problem.label))
            if label != problem.label:
                raise ProblemError(f"{path}, line {line}: repeats line {earlier} with a different label")
    return notes


def distinct(items: Iterable[Listed]) -> list[Listed]:
    """A problem that is listed twice would count twice, and narrow the intervals. A copy with a label is kept."""
    kept: dict[str, Listed] = {}
    for item in items:
        if item.label is not None or kept.get(item.id, item).label is None:
            kept[item.id] = item
    return list(kept.values())


def _is_store(path: Path) -> bool:
    """Whether `grpo problems generate` appended to this file: it alone writes JSON with no spaces."""
    if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return b',"meta":{"generated":{"task":"' in file.read(2**16)


def _store_rows(path: Path) -> Iterator[tuple[int, Any]]:
    with path.open("rb") as file:
        for line, data in enumerate(file, 1):
            if (record := parse_line(data)) is not None:
                yield line, record
            elif is_damaged(data):
                yield line, ValueError("damaged")


def check_output(path: Path, inputs: Iterable[Path], may_exist: bool = True) -> None:
    if path.resolve() in {source.resolve() for source in inputs}:
        raise ProblemError(f"{path} is one of the files that this command reads. Choose another --out.")
    if path.exists() and not may_exist:
        raise ProblemError(f"{path} exists. Choose another name, or pass --force.")


def write_problems(path: Path | str, problems: Iterable[Item], overwrite: bool = False) -> None:
    write_together([(Path(path), problems)], overwrite)


def write_together(files: Sequence[tuple[Path, Iterable[Item]]], overwrite: bool) -> None:
    """Writes nothing if any of the files exists with other contents, unless told to overwrite."""
    contents = {
        path: "".join(json.dumps(problem.record(), ensure_ascii=False) + "\n" for problem in problems).encode()
        for path, problems in files
    }
    try:
        for path, data in contents.items():
            if not overwrite and path.is_file() and path.read_bytes() not in (data, b""):
                raise ProblemError(f"{path} exists and holds something else. Choose another name, or pass --force.")
        for path, data in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            _replace(path, data)
    except OSError as error:
        raise ProblemError(f"cannot write {path}: {error.strerror}") from error


def _replace(path: Path, data: bytes) -> None:
    """All at once, and readable by nobody who could not read it before. A link stays a link."""
    if path.exists() and not path.is_file():  # A pipe or a device must be written to, not replaced.
        path.write_bytes(data)
        return
    target = path.resolve()
    with TemporaryDirectory(dir=target.parent, prefix=".partial-") as folder:
        (partial := Path(folder, target.name)).write_bytes(data)
        if target.exists():
            with suppress(PermissionError):
                os.chown(partial, -1, target.stat().st_gid)
            shutil.copymode(target, partial)
        partial.replace(target)


def explain(error: ValueError) -> str:
    """One line for a fault in one problem."""
    if not isinstance(error, ValidationError):
        return str(error)
    fault = first_fault(error)
    fault = fault._replace(place=re.sub(r"\.(choice|decision|score)\b", "", fault.place, count=1))
    if fault.kind == "unknown":
        hint = suggestion(fault.place.rpartition(".")[2], [*Problem.model_fields, "instructions", "criteria"])
        return f'unknown field "{fault.place}".{hint or " Put extra fields under meta."}'
    return 'question.type must be "choice", "decision" or "score"' if "union_tag" in fault.kind else str(fault)
