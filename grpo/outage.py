"""A step in which nothing could be scored is no step. Its rewards may be down, or its prompts may be beyond them."""

import time
from collections.abc import Callable, Iterator
from itertools import islice

from grpo.errors import RewardDown, RewardError
from grpo.model.processes import Processes
from grpo.records import Group, State, samples_of

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 30.0  # Seconds
FIRST_TRIES = 4  # Of later prompts, before any pause


def score_patiently(
    score: Callable[[list[Group]], list[Group]],
    groups: list[Group],
    others: Iterator[list[Group]],
    patience: float,
    state: State,
    processes: Processes,
) -> list[Group]:
    """`groups` with their scores, once that can be done. If only some of the `others` can be scored, those instead."""
    pause, since = FIRST_PAUSE, None
    while True:
        try:
            if scored := _if_any(score(groups)):
                return scored
            for later in islice(others, 1 if since else FIRST_TRIES):
                if instead := _if_any(score(later)):
                    return _if_any(score(groups)) or instead  # The outage may have ended just then.
            cause: Exception = RewardError("no reward function has given any score")
        except RewardDown as error:
            cause = error
        since = since or time.monotonic()
        waited = max(processes.gather(time.monotonic() - since))
        if waited >= patience or any(processes.gather(bool(state.signals))):
            saved = f"The run is saved at step {state.global_step}." if state.global_step else "Nothing was trained."
            advice = "Run it again to resume. To wait longer, raise reward_patience."
            raise RewardError(f"gave up on a step after {waited:.0f} s: {cause}. {saved} {advice}") from cause.__cause__
        if pause == FIRST_PAUSE:
            processes.say(f"Warning: {cause}. Step {state.global_step + 1} waits for up to {patience:g} s.")
        _sleep(min(pause, patience - waited), state)
        pause = min(2 * pause, LONGEST_PAUSE)


def _if_any(groups: list[Group]) -> list[Group] | None:
    return groups if any(sample.reward is not None or sample.violates for sample in samples_of(groups)) else None


def _sleep(seconds: float, state: State) -> None:
    end = time.monotonic() + seconds
    while not state.signals and (left := end - time.monotonic()) > 0:
        time.sleep(min(left, 0.2))
