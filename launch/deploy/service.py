"""What `grpo serve` puts behind its routes: a student, perhaps with a judge to fall back on; or a judge alone."""

from pathlib import Path

from evaluation.render.cascade import thresholds_summary
from grpo.errors import SetupError
from judge.cache import CachedJudge
from judge.mock import MockJudge
from judge.types import Judge
from launch.deploy.cascade import Cascade, Escalated, calibration_states, require_enough, run_of, unseen
from launch.deploy.duty import require_questions
from launch.pipeline.start import tell
from launch.student.card import Duty


def open_model(model: str) -> Judge:
    if model == "mock":
        return MockJudge()
    if model.startswith("local:"):
        from judge.local import LocalJudge

        return LocalJudge(model.removeprefix("local:"))
    from launch.student.model import Student

    return Student(model)


async def open_cascade(
    model: str, duty: Duty, judge: CachedJudge, target: float, calibration: Path | None, escalated: Path | None
) -> Cascade:
    require_questions(duty, model)
    run = run_of(model)
    if not calibration and not (run and (run / "held-out.jsonl").is_file()):
        raise SetupError("--fallback needs --calibration, a table of rows like those to come. They need no labels.")
    source = calibration or Path(run or "", "held-out.jsonl")
    require_enough(sample := unseen(calibration_states(source, duty, target), model, duty), source, target)
    kept = Escalated(escalated, judge.name) if escalated else None

    from launch.student.model import Student

    cascade = Cascade(Student(model), judge, duty.questions, kept)
    tell(*thresholds_summary(await cascade.calibrate(sample, target), target, str(source)))
    return cascade
