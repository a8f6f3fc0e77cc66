"""From a judge's settings to the judge."""

from collections.abc import Callable

from judge.briefed import BriefedJudge, briefing
from judge.cache import CachedJudge
from judge.meter import Meter
from judge.mock import MockJudge
from judge.settings import OPENROUTER, TYPESAFE, JudgeSettings
from judge.types import Judge, JudgeError, JudgeUnusable


def default_url(spec: str) -> str | None:
    """None for a judge that needs no network. OpenRouter's names have a publisher in front; TypeSafe's have none."""
    kind, _, model = spec.partition(":")
    return {"chat": OPENROUTER, "systemone": OPENROUTER if "/" in model else TYPESAFE}.get(kind)


def open_judge(
    settings: JudgeSettings, meter: Meter | None = None, open_student: Callable[[str], Judge] | None = None
) -> CachedJudge:
    """`meter` accounts for a hosted judge's requests. Use the judge on one event loop, and close it there."""
    kind, _, model = settings.spec.partition(":")
    meter = meter or Meter()
    if settings.url and kind in ("local", "student", "mock"):
        raise JudgeUnusable(f"a URL makes no sense for {settings.spec}. Did you mean systemone:MODEL or chat:MODEL?")
    if kind == "replay":
        return CachedJudge.replaying(settings.cache, model)
    judge: Judge
    check = None
    url = settings.url or default_url(settings.spec) or ""
    # Imported only when chosen: torch takes seconds to load.
    if kind == "local":
        from judge.local import LocalJudge

        judge = local = LocalJudge(model, settings.orders)
        check = local.check_readable
        try:
            check(briefing(settings.guidelines, settings.examples), {})
        except JudgeError as error:
            raise JudgeUnusable(f"in the guidelines or examples, {error}") from error
    elif kind == "student":
        if not open_student:  # Reading one takes the trainer's code, which this package does not depend on.
            raise JudgeUnusable(f"open {settings.spec} with launch.open_judge")
        if settings.guidelines or settings.examples:
            raise JudgeUnusable("a student reads only the prompt that it was trained on, and no guidelines or examples")
        judge = open_student(model)
    elif kind == "systemone":
        from judge.remote.systemone import SystemOneJudge

        judge = SystemOneJudge(model, url, settings, meter)
    elif kind == "chat":
        from judge.remote.chat import ChatJudge

        judge = ChatJudge(model, url, settings, meter)
    else:
        judge = MockJudge()
    if settings.guidelines or settings.examples:
        judge = BriefedJudge(judge, settings.guidelines, settings.examples)
    return CachedJudge(judge, settings.cache, settings.max_failure_rate, check)
