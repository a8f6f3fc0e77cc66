"""`grpo problems import`, `check`, `split` and `decontaminate`."""

import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Sequence

from judge.types import as_text
from problems.files import SHOWN_FAULTS, read_numbered, read_problems, repeats, write_problems, write_together
from problems.importer import Import, import_table
from problems.record import Problem, ProblemError, listing
from problems.split import overlaps, split_problems
from problems.table import folded


def run_import(args: Namespace) -> None:
    if args.out.resolve() == args.table.resolve():
        raise ProblemError("--out is the table itself. Choose another file.")
    for flag, text in [("--question", args.question), ("--label", args.label), *(("--state", s) for s in args.state)]:
        if text is not None and not text.strip():
            raise ProblemError(f"{flag} is empty")
    if args.label and folded(args.label) in map(folded, args.state):
        raise ProblemError(f"--state and --label both name {args.label!r}, which would show the student the answer")
    pairs = [item.rpartition("=") for item in args.rename]
    if not all(old.strip() and new.strip() for old, _, new in pairs):
        raise ProblemError("--rename takes OLD=NEW")
    names = ("state", "question", "label", "kind", "options", "keep", "wrong_options", "family", "task", "seed")
    how = Import(rename={old: new for old, _, new in pairs}, **{name: getattr(args, name) for name in names})
    result = import_table(args.table, how)
    if result.faults and (not args.skip_bad or not result.problems):
        advice = f"Nothing was written. Fix the bad rows ({len(result.faults)} in all), or pass --skip-bad."
        raise ProblemError("\n".join([*result.faults[:SHOWN_FAULTS], advice]))
    write_problems(args.out, result.problems, args.force)
    _tell([*result.notes, *(f"{fault} (skipped)" for fault in result.faults)])
    print(f"{args.out}: {describe(result.problems)}")


def run_check(args: Namespace) -> None:
    for path in args.files:
        notes: list[str] = []
        numbered = read_numbered(path, notes)
        _tell([*notes, *repeats(path, numbered)])
        print(f"{path}: {describe([problem for _, problem in numbered])}")


def run_split(args: Namespace) -> None:
    notes: list[str] = []
    parts = split_problems(read_problems(args.file, notes), args.test_size, args.seed)
    paths = [(args.out or args.file.parent) / f"{args.file.stem}.{side}.jsonl" for side in ("train", "test")]
    write_together(list(zip(paths, parts, strict=True)), args.force)
    _tell(notes)
    for path, problems in zip(paths, parts, strict=True):
        print(f"{path}: {describe(problems)}")


def run_decontaminate(args: Namespace) -> None:
    if any(args.out.resolve() == path.resolve() for path in args.against):
        raise ProblemError("--out is a held-out file. Choose another.")
    lines, problems = zip(*read_numbered(args.file), strict=True)
    found = overlaps(problems, [problem for path in args.against for problem in read_problems(path)])
    removed = {number for number, _, _ in found}
    kept = [problem for number, problem in enumerate(problems) if number not in removed]
    if not kept:
        raise ProblemError(f"every problem in {args.file} is held out too")
    write_problems(args.out, kept, args.force)
    _tell(f"{args.file}, line {lines[number]}: a held-out problem has the same {tie}" for number, _, tie in found)
    print(f"{args.out}: {describe(kept)}, {len(removed)} removed")


def describe(problems: Sequence[Problem]) -> str:
    def counted(values: Iterable[str]) -> str:
        return listing(f"{value} {count}" for value, count in sorted(Counter(values).items()))

    labels = [as_text(problem.label) for problem in problems if problem.label is not None]
    summary = (
        f"{len(problems)} problems ({counted(problem.question.type for problem in problems)}), {len(labels)} labelled"
    )
    return f"{summary} ({counted(labels)})" if labels else summary


def _tell(notes: Iterable[str]) -> None:
    for note in notes:
        print(note, file=sys.stderr)
