"""A trained student: what it knows of its task, and its answers."""

from judge import specs
from judge.cache import CachedJudge
from judge.meter import Meter
from judge.settings import JudgeSettings
from judge.types import Judge, JudgeUnusable
from launch.student.card import trained_folder


def open_judge(settings: JudgeSettings, meter: Meter | None = None) -> CachedJudge:
    """`judge.open_judge`, which also takes student:FOLDER."""
    return specs.open_judge(settings, meter, _open_student)


def _open_student(model: str) -> Judge:
    from launch.student.model import Student  # torch takes seconds to load.

    if not trained_folder(model):
        raise JudgeUnusable(f"{model} is not a finished run or an export: it has no student.json")
    student = Student(model)
    student.name = f"student:{student.name}@{student.revision}"
    return student
