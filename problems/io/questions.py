"""All that is asked of a table: one question, several, or a decision for each tag in a column of lists."""

import ast
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from operator import itemgetter, or_
from pathlib import Path
from typing import Any

from judge.types import as_text
from problems.io.importer import Import, Imported, import_rows, make_problems, one_line, split_names
from problems.io.rows import Row, folded
from problems.io.strict_json import decode_json
from problems.io.table import SUFFIXES, read_table
from problems.io.text import read_text
from problems.record import ProblemError, listing

MAX_QUESTIONS = 64  # Tags included
MAX_LIST_CHARACTERS = 10_000
SHOWN_NOTES = 3
Tags = list[str] | None  # A row's. None if its cell is empty
MARKS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
NAMES, DESCRIPTIONS = ("name", "option", "label"), ("description", "meaning")  # Headings in a table of options


def imports(
    questions: Sequence[str], labels: Sequence[str], kinds: Sequence[str], options_files: Sequence[Path], **flags: Any
) -> list[Import]:
    """The first --label goes with the first --question, and so on. So do --type and --options-file, if repeated."""
    if labels and len(labels) != len(questions):
        raise ProblemError(f"give one --question for each --label, not {len(questions)} for {len(labels)}")
    if len(set(map(folded, questions))) < len(questions):
        raise ProblemError("two --question are the same, so the student could not tell them apart")
    if len(questions) > 1 and any(flags.get(name) for name in ("keep", "rename", "options")):
        raise ProblemError(
            "--keep, --rename and --options are for one --question. Give several an --options-file each."
        )
    if options_files and flags.get("options"):
        raise ProblemError("give --options or --options-file, and not both")

    def for_each(flag: str, given: Sequence[Any]) -> list[Any]:
        if len(questions) > 1 and len(given) not in (0, 1, len(questions)):
            raise ProblemError(f"give {flag} once, or once for each --question")
        return list(given) if len(given) == len(questions) else [given[-1] if given else None] * len(questions)

    hows, each = [], (for_each("--label", labels), for_each("--type", kinds), for_each("--options-file", options_files))
    for text, label, kind, file in zip(questions, *each, strict=True):
        how = Import(question=text, label=label, kind=kind, **flags)
        described = read_options(file) if file and file.name != "-" else {}
        hows.append(replace(how, options=tuple(described), descriptions=described) if described else how)
    if len(hows) == 1:
        return hows
    names = labels or [f"q{number}" for number in range(1, len(hows) + 1)]
    return [replace(how, name=name, task=how.task or name) for how, name in zip(hows, names, strict=True)]


def import_table(path: Path, hows: Sequence[Import], like: Imported | None = None) -> Imported:
    """With `like`, it asks the very same questions as that import did."""
    for how in hows:
        _check_flags(how)
    notes: list[str] = []
    columns = dict.fromkeys(name for how in hows for name in (*how.state, how.label, how.family) if name)
    if not (rows := list(read_table(path, list(columns), notes, hows[0].encoding))):
        raise ProblemError(f"{path} has a header and no rows")
    parts = []
    for how, earlier in zip(hows, like.asked if like else [None] * len(hows), strict=True):
        kind = (earlier or how).kind or ("tags" if _holds_lists(rows, how) else None)
        parts.append((_import_tags if kind == "tags" else import_rows)(path, rows, how, earlier))
    result = _joined(parts, notes)
    if (count := sum(len(how.options) if how.kind == "tags" else 1 for how in result.asked)) > MAX_QUESTIONS:
        raise ProblemError(f"{path}: there may be {MAX_QUESTIONS} questions in all, tags included, and not {count}")
    return result


def read_options(path: Path) -> dict[str, str]:
    """An --options-file: each option's description, which may be empty, in the file's order."""
    options: dict[str, str] = {}
    for name, description in _option_pairs(path):
        if not (name := one_line(name)):
            raise ProblemError(f"{path}: the option that is described as {as_text(description)[:40]!r} has no name")
        if folded(name) in map(folded, options):
            raise ProblemError(f"{path} names the option {name!r} twice")
        options[name] = one_line(description)
        if len(options) > 255:
            raise ProblemError(f"{path} has more than 255 options")
    if not options:
        raise ProblemError(f"{path} has no options")
    return options


def _option_pairs(path: Path) -> list[tuple[Any, Any]]:
    if path.suffix.lower() == ".json":
        try:
            value, _ = decode_json(read_text(path).strip())
        except ValueError as error:
            raise ProblemError(f"{path} is not valid JSON: {error}") from error
        if isinstance(value, dict):
            return list(value.items())
        if isinstance(value, list) and not any(isinstance(item, dict | list) for item in value):
            return [(item, "") for item in value]
    if path.suffix.lower() in SUFFIXES:
        return _options_in_table(path)
    lines = (line.strip().removeprefix("- ") for line in read_text(path).splitlines())
    return [f"{line} ".partition(": ")[::2] for line in lines if line and not line.startswith("#")]


def _options_in_table(path: Path) -> list[tuple[Any, Any]]:
    pairs = []
    for row in read_table(path, [], []):
        if row.fault:
            raise ProblemError(f"{path}, line {row.line}: {row.fault}")
        cells = row.by_name()
        meanings = [cells.pop(heading) for heading in DESCRIPTIONS if heading in cells]
        names = [cells[heading] for heading in NAMES if heading in cells]
        # Two of these make it clear that the first row is a header, and which column is which.
        if bool(meanings) + bool(names) + (len(cells) == 1) < 2:
            raise ProblemError(f"{path} needs a header, with the columns name and description")
        pairs.append((names[0] if names else cells.popitem()[1], meanings[0] if meanings else ""))
    return pairs


def abridged(notes: Sequence[str]) -> list[str]:
    """The first few of each kind, and a count of the rest."""
    kinds, counts, shown = [re.sub(r"\d+|'.*'", "", note) for note in notes], Counter[str](), []
    totals = Counter(kinds)
    for note, kind in zip(notes, kinds, strict=True):
        counts[kind] += 1
        if counts[kind] <= SHOWN_NOTES:
            more = totals[kind] - SHOWN_NOTES if counts[kind] == SHOWN_NOTES else 0
            shown.append(f"{note} (and {more:,} more like this)" if more else note)
    return shown


def _check_flags(how: Import) -> None:
    for flag, text in [("--question", how.question), ("--label", how.label), *(("--state", s) for s in how.state)]:
        if text is not None and not text.strip():
            raise ProblemError(f"{flag} is empty")
    if how.label and folded(how.label) in map(folded, how.state):
        raise ProblemError(f"--state and --label both name {how.label!r}, which would show the student the answer")


def _import_tags(path: Path, rows: list[Row], how: Import, like: Import | None) -> Imported:
    """An empty list is a no for every tag. An empty cell is a row with no label."""
    if how.keep or how.wrong_options:
        raise ProblemError("--keep and --wrong-options are not for tags. Choose among them with --options.")
    lists = [_tags(row.cells.get(how.label or "")) for row in rows]
    if _are_vectors(lists):
        lists = _marked_tags(path, rows, lists, like.options if like else split_names(how.options, []))
    lists = [listed and how.renamed(listed) for listed in lists]
    found = {folded(tag): tag for tag in sorted(tag for listed in lists for tag in listed or ())}
    tags = like.options if like else split_names(how.options, [*found]) or [found[key] for key in sorted(found)]
    if not 0 < len(tags) <= MAX_QUESTIONS:
        raise ProblemError(f"{path}: there may be 1 to {MAX_QUESTIONS} tags, not {len(tags)}. List some in --options.")
    unasked = [found[key] for key in sorted(found.keys() - set(map(folded, tags)))]

    parts = []
    for tag in tags:
        labels = ["" if listed is None else str(folded(tag) in map(folded, listed)) for listed in lists]
        name, question = f"{how.name}_{tag}" if how.name else tag, _about_tag(how, tag)
        decision = replace(how, question=question, kind="decision", name=name, options=(), descriptions={})
        parts.append(make_problems(path, list(zip(rows, labels, strict=True)), decision))
    notes = [f"Each of these tags is a question, with yes or no for an answer: {listing(tags)}"] * (not like)
    notes += [f"{path}: these tags are not asked about: {listing(unasked)}"] * bool(unasked)
    return replace(_joined(parts, notes), asked=[replace(how, kind="tags", options=tags)])


def _are_vectors(lists: list[Tags]) -> bool:
    """Whether each list has a place for every tag, as [0, 1, 0] has. A list of the tags' numbers repeats none."""
    filled = [listed for listed in lists if listed]
    if not all(re.fullmatch(r"true|false|1(\.0*)?|0(\.\d*)?", mark.lower()) for marks in filled for mark in marks):
        return False
    lengths = set(map(len, filled))
    return (len(lengths) == 1 and lengths != {1}) or any(len(set(marks)) < len(marks) for marks in filled)


def _marked_tags(path: Path, rows: list[Row], lists: list[Tags], tags: Sequence[str]) -> list[Tags]:
    for row, marks in zip(rows, lists, strict=True):
        if marks and not all(mark.lower() in MARKS for mark in marks):
            raise ProblemError(f"{path}, line {row.line}: each place of the label must be 0 or 1, not {listing(marks)}")
        if marks and len(marks) != len(tags):
            advice = f"Name the tag of each place, in order, with --options, which now has {len(tags)}."
            raise ProblemError(f"{path}, line {row.line}: the label is a 0 or 1 in {len(marks)} places. {advice}")
    return [marks and [tag for tag, mark in zip(tags, marks, strict=True) if MARKS[mark.lower()]] for marks in lists]


def _about_tag(how: Import, tag: str) -> str:
    meaning = f" ({how.descriptions[tag]})" if how.descriptions.get(tag) else ""
    if "{tag}" in how.question:
        return how.question.replace("{tag}", tag + meaning)
    return f'{how.question} Does "{tag}"{meaning} apply?'


def _holds_lists(rows: list[Row], how: Import) -> bool:
    cells = [cell for row in rows if as_text(cell := row.cells.get(how.label or "")).strip()]
    return any(_as_list(cell) is not None for cell in cells[:1000])


def _as_list(cell: Any) -> list[Any] | None:
    """As JSON and Parquet hold one, or as JSON, pandas and NumPy write one in a CSV."""
    if isinstance(cell, str) and cell.strip().startswith("[") and len(cell) <= MAX_LIST_CHARACTERS:
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            spaced = re.sub(r"'\s+'", "', '", cell.strip())
            if "'" not in spaced and '"' not in spaced:  # Numbers or booleans
                spaced = re.sub(r"(?<=[\w.])\s+(?=\w)", ", ", spaced).title()
            cell = ast.literal_eval(spaced)
    return cell if isinstance(cell, list) else None


def _tags(cell: Any) -> Tags:
    if (listed := _as_list(cell)) is None:
        if not as_text(cell).strip():
            return None
        listed = re.split(r"[,;|]", as_text(cell).strip("[] "))
    return list(filter(None, map(one_line, listed)))


def _joined(parts: list[Imported], notes: list[str]) -> Imported:
    """In the order of the rows. What is wrong with a row is told once, however many questions meet it."""
    placed = sorted((pair for part in parts for pair in zip(part.lines, part.problems, strict=True)), key=itemgetter(0))
    return Imported(
        problems=[problem for _, problem in placed],
        lines=[line for line, _ in placed],
        faults=list(reduce(or_, (Counter(part.faults) for part in parts)).elements()),
        notes=list(dict.fromkeys([*notes, *(note for part in parts for note in part.notes)])),
        asked=[how for part in parts for how in part.asked],
    )
