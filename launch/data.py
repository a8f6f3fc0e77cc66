"""The problems of one run, read and checked against each other."""

from dataclasses import dataclass

from judge.types import as_text
from launch.settings import ProblemSettings, Settings
from problems.files import read_numbered, repeats
from problems.record import Problem, ProblemError, listing
from problems.split import overlaps, split_problems

HELD_OUT_SHARE = 0.2


@dataclass(frozen=True)
class Data:
    train: list[Problem]
    held_out: list[Problem]
    answers: list[Problem]
    notes: list[str]
    places: dict[str, str]  # By id, a problem's file and line


def data_so_far(settings: Settings) -> Data | None:
    """None if the training problems are still to be generated. The other files are checked all the same."""
    if not settings.generate:
        return load_data(settings.problems)
    for path in filter(None, (settings.problems.eval, settings.problems.answers)):
        repeats(path, read_numbered(path, []))
    return None


def load_data(settings: ProblemSettings) -> Data:
    assert settings.train, "generated problems must be on file by now"
    notes: list[str] = []
    files = {path: read_numbered(path, notes) for path in (settings.train, settings.eval, settings.answers) if path}
    train = [problem for _, problem in files[settings.train]]
    if settings.eval:
        held_out = [problem for _, problem in files[settings.eval]]
    else:
        # Not the run's seed: runs that are to be compared must hold out the same problems.
        train, held_out = split_problems(train, HELD_OUT_SHARE, seed=0)
        notes.append(f"problems.eval is not set, so {len(held_out)} of the problems in {settings.train} are held out.")
    for listed in files.items():
        repeats(*listed)
    # A problem that is listed twice would count twice, and narrow the intervals.
    held_out = list({problem.id: problem for problem in held_out}.values())

    for path in (settings.eval and settings.train, settings.answers):
        if path and (found := overlaps([problem for _, problem in files[path]], held_out)):
            lines = [str(files[path][number][0]) for number, _, _ in found]
            raise ProblemError(
                f"{path}, line {listing(lines, 50)}: a held-out problem has the same {found[0][2]}, so its score would "
                "mean nothing. `grpo problems decontaminate` removes such lines."
            )
    answers = files[settings.answers] if settings.answers else []
    for line, problem in answers:
        if problem.label is None:
            raise ProblemError(f"{settings.answers}, line {line}: a problem in problems.answers needs a label")
    places = {problem.id: f"{path}, line {line}" for path, numbered in files.items() for line, problem in numbered}
    return Data(train, held_out, [problem for _, problem in answers], notes + _unlike(train, held_out), places)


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
