"""A step in which nothing could be scored is no step. Its rewards may be down, or its prompts may be beyond them."""

import time
from collections.abc import Callable, Iterator

from grpo.errors import RewardDown, RewardError
from grpo.model.processes import Processes
from grpo.records import Group, State, samples_of

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 30.0  # Seconds


def score_patiently(
    score: Callable[[list[Group]], list[Group]],
    groups: list[Group],
    others: Iterator[list[Group]],
    patience: float,
    state: State,
    processes: Processes,
) -> list[Group]:
    """`groups` with their scores, once that can be done. If only some of the `others` can be scored, those instead."""
    waited, pause = 0.0, FIRST_PAUSE
    while True:
        try:
            if scored := _if_any(score(groups)):
                return scored
            if instead := _if_any(score(next(others))):
                return _if_any(score(groups)) or instead  # The outage may have ended just then.
            cause: Exception = RewardError("no reward function has given any score")
        except RewardDown as error:
            cause = error
        if waited >= patience or any(processes.gather(bool(state.signals))):
            saved = f"The run is saved at step {state.global_step}." if state.global_step else "Nothing was trained."
            advice = "Run it again to resume. To wait longer, raise reward_patience."
            raise RewardError(f"gave up on a step after {waited:g} s: {cause}. {saved} {advice}") from cause.__cause__
        if not waited:
            processes.say(f"Warning: {cause}. Step {state.global_step + 1} waits for up to {patience:g} s.")
        pause = min(pause, patience - waited)
        _sleep(pause, state)
        waited, pause = waited + pause, min(2 * pause, LONGEST_PAUSE)


def _if_any(groups: list[Group]) -> list[Group] | None:
    return groups if any(sample.reward is not None or sample.violates for sample in samples_of(groups)) else None


def _sleep(seconds: float, state: State) -> None:
    end = time.monotonic() + seconds
    while not state.signals and (left := end - time.monotonic()) > 0:
        time.sleep(min(left, 0.2))
