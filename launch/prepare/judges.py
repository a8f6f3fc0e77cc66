"""Whether a run's judges answer, which is asked before a model loads or a GPU is billed, and may be believed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from evaluation.outcomes import set_hash
from evaluation.trust import certificate
from grpo.errors import SetupError
from grpo.run import migrate
from grpo.run.files import read_json
from grpo.run.folder import RunFolder
from judge.cache import PROBE, CachedJudge
from judge.meter import Meter
from judge.settings import JudgeSettings
from judge.specs import default_url, open_judge
from judge.types import JudgeError, JudgeUnusable, finish
from launch.prepare.data import Data
from launch.settings.schema import Settings, TrainingJudge
from problems.io.files import read_labelled
from problems.label import reference_answer
from problems.plain import typed
from problems.record import Problem

PLAIN = Problem(state=PROBE[0], question=PROBE[1]["answer"])


def ask_first_questions(settings: Settings, data: Data, folder: RunFolder | None) -> None:
    """With a run's `folder`, the question is one that the run needs anyway, and its answer is kept for it."""
    meter, judge = Meter(folder.spending if folder else None), settings.training_judge(folder)
    if judge and default_url(judge.spec):
        imitating = [name for name, task in settings.all_tasks.items() if task.reward.imitates_judge]
        held_out = [problem for name in imitating for problem in typed(data.tasks[name].held_out)]
        # Without a folder, the run is for another machine, and a cached answer would not show that the judge works.
        finish(_ask_once(judge if folder else judge.model_copy(update={"cache": None}), meter, held_out[:1]))
    if (anchor := settings.second_judge(folder)) and default_url(anchor.spec):
        finish(_ask_once(anchor, meter, typed(data.pooled("development"))[:1]))


async def _ask_once(settings: JudgeSettings, meter: Meter, problems: list[Problem]) -> None:
    judge = open_judge(settings, meter)
    try:
        for problem in [*problems, PLAIN]:
            try:
                await reference_answer(judge, problem)
                return
            except JudgeError as error:
                if error.unanswered or problem is PLAIN:  # Otherwise, it may only be that problem.
                    raise JudgeUnusable(f"{settings.spec} did not answer a first question: {error}") from error
    finally:
        await judge.close()


def read_certificate(path: Path) -> dict[str, Any]:
    if "classes" not in (found := read_json(path, certificate.VERSION)):
        raise SetupError(f"{path} is not from `grpo judge certify --out`")
    return migrate.certificate(found, certificate.lowest_bar(found["classes"], found["tolerance"]))


def standing(path: Path, judge: str, problems: Sequence[Problem], models: Sequence[str] = ()) -> tuple[str, str]:
    """The certificate's status, or "mismatched", and the same in words. `models` have answered as that judge."""
    found = read_certificate(path)
    cause = certificate.mismatch(found, judge, problems)
    # The labelled set need not travel with its certificate. Where it is at hand, it must be what was measured.
    labelled = Path(found.get("file", ""))
    if not cause and labelled.is_file() and set_hash(read_labelled(labelled)) != found["set"]:
        cause = f"{labelled} has changed since"
    if cause := cause or certificate.other_version(found["models"], models):
        return "mismatched", f"the judge's certificate does not apply: {cause}"
    if found["status"] == "insufficient" and "lowest_bar" in found:
        return "insufficient", f"the judge's certificate has a bar of {found['bar']:.0%}, which is too near chance"
    words = {"certified": f"is certified at a bar of {found['bar']:.0%}", "refused": "was refused a certificate"}
    return found["status"], f"the judge {words.get(found['status'], 'has too few labels behind its certificate')}"


def check_certificate(
    settings: TrainingJudge | None, judge: CachedJudge | None, problems: list[Problem]
) -> dict[str, Any] | None:
    """What the run records about its judge. Raises SetupError for a judge that may not be a reward."""
    if not settings or not judge:
        return None
    status, words, terms = "none", "the judge has no certificate", {}
    if settings.certificate:
        status, words = standing(settings.certificate, judge.name, problems, judge.models)
        found = read_certificate(settings.certificate)
        terms = {key: found[key] for key in ("bar", "tolerance")}
    barred = status in ("refused", "mismatched") or (status != "certified" and settings.require_certificate)
    if barred and not settings.override_certificate:
        raise SetupError(f"{words}. See `grpo judge certify`, or set judge.override_certificate to train all the same.")
    words += ", and that was overridden" if barred else ""
    return {"status": status, **terms, "overridden": barred, "words": words}
