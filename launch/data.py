"""The problems of one run, read and checked against each other."""

from dataclasses import dataclass
from pathlib import Path

from judge.types import as_text
from launch.settings import Settings
from problems.files import read_numbered, repeats
from problems.record import Problem, ProblemError, listing
from problems.split import overlaps, split_problems

HELD_OUT_SHARE = 0.2


@dataclass(frozen=True)
class Data:
    train: list[Problem]
    held_out: list[Problem]
    answers: list[Problem]
    development: list[Problem]
    notes: list[str]
    places: dict[str, str]  # By id, a problem's file and line


def data_so_far(settings: Settings) -> Data | None:
    """None if the training problems are still to be generated. The other files are checked all the same."""
    if not settings.generate:
        return load_data(settings)
    _read(settings, [])
    return None


def load_data(settings: Settings) -> Data:
    own, notes = settings.problems, list[str]()
    assert own.train, "generated problems must be on file by now"
    files = _read(settings, notes)
    train, held_out, answers, development = (
        [problem for _, problem in files[path]] if path else []
        for path in (own.train, own.eval, own.answers, settings.anchor and settings.anchor.problems)
    )
    if not own.eval:
        # Not the run's seed: runs that are to be compared must hold out the same problems.
        train, held_out = split_problems(train, HELD_OUT_SHARE, seed=0)
        notes.append(f"problems.eval is not set, so {len(held_out)} of the problems in {own.train} are held out.")
    # A problem that is listed twice would count twice, and narrow the intervals.
    held_out, development = (list({p.id: p for p in problems}.values()) for problems in (held_out, development))

    # The held-out set may not even pick the best model, so it is kept apart from the development set too.
    apart = [(path, held_out, "held-out") for path in (own.eval and own.train, own.answers)]
    apart += [(path, development, "development") for path in (own.train, own.answers, own.eval)]
    for path, kept, name in apart:
        if path and (found := overlaps([problem for _, problem in files[path]], kept)):
            lines = [str(files[path][number][0]) for number, _, _ in found]
            raise ProblemError(
                f"{path}, line {listing(lines, 50)}: a {name} problem has the same {found[0][2]}, so its score would "
                "mean nothing. `grpo problems decontaminate` removes such lines."
            )
    places = {problem.id: f"{path}, line {line}" for path, numbered in files.items() for line, problem in numbered}
    return Data(train, held_out, answers, development, notes + _unlike(train, held_out + development), places)


def _read(settings: Settings, notes: list[str]) -> dict[Path, list[tuple[int, Problem]]]:
    own, anchor = settings.problems, settings.anchor
    paths = filter(None, (own.train, own.eval, own.answers, anchor.problems if anchor else None))
    files = {path: read_numbered(path, notes) for path in paths}
    for path, numbered in files.items():
        repeats(path, numbered)
        labels_needed = path == own.answers or (anchor and not anchor.judge and path == anchor.problems)
        for line, problem in numbered if labels_needed else ():
            if problem.label is None:
                raise ProblemError(f"{path}, line {line}: a problem for the warm-up or the anchor needs a label")
    if anchor and len({problem.id for _, problem in files[anchor.problems]}) < 2:
        raise ProblemError(f"{anchor.problems}: the anchor needs more than one problem, and dozens to see anything")
    return files


def _unlike(train: list[Problem], held_out: list[Problem]) -> list[str]:
    """Tables that are imported one by one can end up with other levels or spellings for the same question."""

    def offered(problem: Problem) -> set[str]:
        question = problem.question
        return {as_text(question.criteria)} if question.type == "score" else set(question.options())

    trained: dict[str, set[str]] = {}
    for problem in train:
        trained.setdefault(as_text(problem.question.instructions), set()).update(offered(problem))
    unseen = {name for p in held_out for name in offered(p) - trained.get(as_text(p.question.instructions), offered(p))}
    warning = "Warning: a held-out question offers {}, and never does in training. Import both with the same --options."
    return [warning.format(listing(sorted(unseen), 5))] if unseen else []
