"""Rounds of sampling that are made before their turn, so that a slow reward scores them while the model trains.

With `steps_ahead = 2`, step 5 samples the groups of step 7, starts to score them, and then trains on its own groups,
which were sampled at step 3. Which weights sample which prompts is so fixed by the step, and never by a reward's speed.
"""

from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from grpo.model.processes import Processes
from grpo.prompts import Prompts, Stream
from grpo.records import Group, Sample, plain
from grpo.rewards import Scoring

Stored = dict[str, Any]  # A round as a checkpoint holds it


@dataclass
class Round:
    groups: list[Group]  # Only this process's share of them has samples.
    step: int  # How many updates had been made when they were sampled
    scoring: Scoring | None = None  # Of that share, until its result is taken

    def stored(self, processes: Processes) -> Stored:
        """It waits for the scores, which may be paid for. If any failed, the round will be scored again."""
        share, is_scored = processes.share(self.groups), self.scoring and not self.scoring.exception()
        is_scored = all(processes.gather(bool(is_scored or not share)))
        groups, logged = self.scoring.result() if self.scoring and is_scored else (share, [])
        own = {group.position: list(map(_stored_sample, group.samples)) for group in groups}
        shares, logs = zip(*processes.gather((own, logged)), strict=True)
        samples = {position: found for share in shares for position, found in share.items()}
        metrics = [entry for log in logs for entry in log]
        return {"step": self.step, "samples": samples, "is_scored": is_scored, "metrics": metrics}

    @classmethod
    def restored(cls, stored: Stored, prompts: Prompts | Stream, processes: Processes) -> "Round":
        """A run may resume on another number of processes, and so with other shares."""
        groups = [
            replace(prompts.at(position), samples=[Sample(**fields) for fields in samples])
            for position, samples in sorted(stored["samples"].items())
        ]
        scoring: Scoring = Future()
        scoring.set_result((list(processes.share(groups)), stored["metrics"] if processes.is_main else []))
        return cls(groups, stored["step"], scoring if stored["is_scored"] else None)


def _stored_sample(sample: Sample) -> dict[str, Any]:
    return vars(sample) | {"columns": plain(sample.columns)}
