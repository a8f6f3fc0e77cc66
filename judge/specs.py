"""From a judge's settings to the judge."""

from judge.cache import CachedJudge
from judge.meter import Meter
from judge.mock import MockJudge
from judge.settings import JudgeSettings
from judge.types import Judge, JudgeUnusable


def open_judge(settings: JudgeSettings, meter: Meter | None = None) -> CachedJudge:
    """`meter` accounts for a hosted judge's requests. Use the judge on one event loop, and close it there."""
    kind, _, model = settings.spec.partition(":")
    meter = meter or Meter()
    if settings.url and kind in ("local", "mock"):
        raise JudgeUnusable(f"a URL makes no sense for {settings.spec}. Did you mean systemone:MODEL or chat:MODEL?")
    if kind == "replay":
        return CachedJudge.replaying(settings.cache, model)
    judge: Judge
    # Imported only when chosen: torch takes seconds to load.
    if kind == "local":
        from judge.local import LocalJudge

        judge = LocalJudge(model, settings.orders)
    elif kind == "systemone":
        from judge.systemone import SystemOneJudge

        judge = SystemOneJudge(model, settings, meter)
    elif kind == "chat":
        from judge.chat import ChatJudge

        judge = ChatJudge(model, settings, meter)
    else:
        judge = MockJudge()
    return CachedJudge(judge, settings.cache, settings.max_failure_rate)
