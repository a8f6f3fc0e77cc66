"""The problems of one run, read and checked against each other."""

from dataclasses import dataclass

from launch.settings import ProblemSettings
from problems.files import read_numbered
from problems.record import Problem, ProblemError
from problems.split import overlaps, split_problems

HELD_OUT_SHARE = 0.2


@dataclass(frozen=True)
class Data:
    train: list[Problem]
    held_out: list[Problem]
    answers: list[Problem]
    notes: list[str]


def load_data(settings: ProblemSettings) -> Data:
    notes: list[str] = []
    files = {path: read_numbered(path, notes) for path in (settings.train, settings.eval, settings.answers) if path}
    train = [problem for _, problem in files[settings.train]]
    if settings.eval:
        held_out = [problem for _, problem in files[settings.eval]]
    else:
        # Not the run's seed: runs that are to be compared must hold out the same problems.
        train, held_out = split_problems(train, HELD_OUT_SHARE, seed=0)
        notes.append(f"problems.eval is not set, so {len(held_out)} of the problems in {settings.train} are held out.")
    # A problem that is listed twice would count twice, and narrow the intervals.
    held_out = list({problem.id: problem for problem in held_out}.values())

    for path in (settings.eval and settings.train, settings.answers):
        if path and (found := overlaps([problem for _, problem in files[path]], held_out)):
            number, _, shared = found[0]
            raise ProblemError(
                f"{path}, line {files[path][number][0]}: a held-out problem has the same {shared}, so its score would "
                f"mean nothing ({len(found)} such lines). Remove them, or make both files with `grpo problems split`."
            )
    answers = files[settings.answers] if settings.answers else []
    for line, problem in answers:
        if problem.label is None:
            raise ProblemError(f"{settings.answers}, line {line}: a problem in problems.answers needs a label")
    return Data(train, held_out, [problem for _, problem in answers], notes)
