"""One question to each hosted judge, before a model loads or a GPU is billed."""

from grpo.run.folder import RunFolder
from judge.cache import SOUNDING
from judge.meter import Meter
from judge.settings import JudgeSettings
from judge.specs import default_url, open_judge
from judge.types import JudgeError, JudgeUnusable, finish
from launch.prepare.data import Data
from launch.settings.schema import Settings
from problems.label import reference_answer
from problems.plain import typed
from problems.record import Problem

PLAIN = Problem(state=SOUNDING[0], question=SOUNDING[1]["answer"])


def sound_judges(settings: Settings, data: Data, folder: RunFolder | None) -> None:
    """With a run's `folder`, the question is one that the run needs anyway, and its answer is kept for it."""
    meter, judge = Meter(folder.spending if folder else None), settings.training_judge(folder)
    if judge and default_url(judge.spec):
        imitating = [name for name, task in settings.all_tasks.items() if task.reward.imitates_judge]
        held_out = [problem for name in imitating for problem in typed(data.tasks[name].held_out)]
        # Without a folder, the run is for another machine, and a cached answer would not show that the judge works.
        finish(_ask_once(judge if folder else judge.model_copy(update={"cache": None}), meter, held_out[:1]))
    if (anchor := settings.anchor_judge(folder)) and default_url(anchor.spec):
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
