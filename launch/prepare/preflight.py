"""One question to each hosted judge, before a model loads or a GPU is billed."""

from pathlib import Path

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


def sound_judges(settings: Settings, data: Data, folder: Path | None) -> None:
    """With a run's `folder`, the question is one that the run needs anyway, and its answer is kept for it."""
    meter, judge, anchor = Meter(folder and folder / "spend.jsonl"), settings.judge, settings.anchor
    if judge and default_url(judge.spec):
        imitated = [name for name, own in settings.all_tasks.items() if own.reward.imitates_judge]
        held_out = [problem for name in imitated for problem in typed(data.tasks[name].held_out)]
        own = judge.model_copy(update={"cache": folder and (judge.cache or folder / "judge.jsonl")})
        finish(_sound(own, meter, held_out[:1]))
    if anchor and anchor.judge and default_url(anchor.judge):
        own_anchor = JudgeSettings(spec=anchor.judge, url=anchor.url, cache=folder and folder / "anchor-judge.jsonl")
        finish(_sound(own_anchor, meter, typed(data.pooled("development"))[:1]))


async def _sound(settings: JudgeSettings, meter: Meter, problems: list[Problem]) -> None:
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
