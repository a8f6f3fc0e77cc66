"""Saying in plain words when a run has stopped learning."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, variance
from typing import Any

from grpo.errors import TrainingError
from grpo.records import Group, samples_of
from grpo.tasks import ActiveTask

Steps = Sequence[Mapping[str, Any]]  # The metrics of each

# Steps for which a symptom must last. One flat step is luck.
PATIENCE = 5
MAX_SAMPLER_GAP = 0.1  # Nats a token, on average. It is meant to lie well above bf16's rounding.
MIN_KEPT = 0.25  # Of a step, by the trust region
# A collapse is judged over a sixth of the run, up to this many rounds. Over fewer, a long run would have one by chance.
LONGEST_WINDOW = 50
MOSTLY_FLAT = 2 / 3  # Of the groups
SLIGHTLY, CLEARLY = 1, 3  # In standard errors


def symptoms(
    history: Steps, tasks: Sequence[ActiveTask], groups: Mapping[str, list[Group]], max_steps: int
) -> Iterator[tuple[str, str]]:
    """A key and a message for each thing that is wrong, given the metrics of the steps so far."""
    last, recent = history[-1], history[-PATIENCE:]
    if last["grad_norm"] is None:
        if len(recent) == PATIENCE and all(step["grad_norm"] is None for step in recent):
            raise TrainingError(f"the gradient was not finite for {PATIENCE} steps in a row. Lower the learning rate.")
        yield f"gradient {last['step']}", "the gradient was not finite, so this update was skipped."
    if len(recent) == PATIENCE and all(step.get("trust_region/kept", 1) < MIN_KEPT for step in recent):
        cut = f"the trust region has taken back over {1 - MIN_KEPT:.0%} of every update for {PATIENCE} steps"
        yield "trust region", f"{cut}. Lower the learning rate, or if the run learns too slowly, raise trust_region."
    for task in tasks:
        where = f"in the task {task.name}, " if task.name else ""
        steps = [of_task(step, task.name) for step in recent]
        for key, message in () if task.offline else _task_symptoms(steps, task, groups[task.name]):
            yield f"{task.name} {key}".strip(), where + message
        if evidence := collapse(history, task, max_steps):
            advice = "Train again with a lower learning_rate, with larger groups, or with a trust_region of 0.1."
            yield f"{task.name} collapsed".strip(), f"{where}the model has collapsed: {evidence}. {advice}"


def collapse(history: Steps, task: ActiveTask, max_steps: int) -> str | None:
    """The evidence, if the replies to a prompt have come to agree, and the good ones among them have been lost.

    Flat groups alone show nothing. A solved prompt has them too, and so has one that was always too hard. But in
    neither does the best reply of a group get worse.
    """
    every = task.config.updates_per_round  # A round's updates all log the same groups.
    window = min(max(PATIENCE, max_steps // every // 6), LONGEST_WINDOW)
    rounds = history[::every]
    if not (task.sampler.draws and task.objective.compares_within_groups) or len(rounds) < 2 * window:
        return None
    first, last = ([of_task(step, task.name) for step in part] for part in (rounds[:window], rounds[-window:]))
    if "reward_best_of_group" not in first[0]:  # An earlier release began the log.
        return None

    def rise(name: str) -> float:
        """In standard errors."""
        (then, doubt), (now, more_doubt) = _estimate(first, name), _estimate(last, name)
        return (now - then) / (math.hypot(doubt, more_doubt) + 1e-9)

    # Where flat groups are redrawn, only the places that stayed empty count.
    mixed = [(1 - step["frac_reward_zero_std"]) * step["groups_drawn"] / task.config.prompts_per_step for step in last]
    flat = 1 - fmean(min(share, 1) for share in mixed)
    has_gained = rise("reward") > SLIGHTLY or rise("violated") < -SLIGHTLY
    if round(flat - MOSTLY_FLAT, 9) < 0 or rise("reward_best_of_group") > -CLEARLY or has_gained:
        return None
    (then, _), (now, _) = (_estimate(steps, "reward_best_of_group") for steps in (first, last))
    lately = f"{flat:.0%} of the groups of the last {window * every} steps were flat"
    return f"{lately}, and a group's best reward has fallen from {then:.3g} to {now:.3g}"


def _estimate(steps: Steps, name: str) -> tuple[float, float]:
    """A metric's mean and standard error. A few steps may agree by chance, so the spread within them counts too."""
    means = [step.get(name) or 0.0 for step in steps]
    within = fmean((step.get(f"{name}_std") or 0.0) ** 2 / step["groups_drawn"] for step in steps)
    return fmean(means), math.sqrt(max(variance(means), within) / len(steps))


def of_task(metrics: Mapping[str, Any], task: str) -> Mapping[str, Any]:
    prefix = f"tasks/{task}/" if task else ""
    return {key.removeprefix(prefix): value for key, value in metrics.items() if key.startswith(prefix)}


def _task_symptoms(recent: Steps, task: ActiveTask, groups: list[Group]) -> Iterator[tuple[str, str]]:
    last, rewards, gates = recent[-1], task.rewards.names, task.rewards.gates
    for name in (*rewards, *gates):
        if last.get(f"rewards/{name}/timed_out"):
            yield f"timeout {name}", f"the reward {name} ran past reward_timeout, so it scored none of those replies."
    for name, failure in list(task.rewards.early_failures.items()):
        yield name, f"{name} raised {failure}, so that reward may not have started early."
    for column in sorted(task.rewards.hidden_columns):
        advice = "Rename that to use it."
        yield f"column {column}", f'rewards get the trainer\'s own "{column}", and not the column. {advice}'
    unscored = [(group.index, sample) for group in groups for sample in group.samples if sample.reward is None]
    if rows := [row for row, sample in unscored if task.sampler.draws and sample.passes]:
        yield "no score", f"no reward scored {len(rows)} of the replies, first in row {rows[0]}, so they teach nothing."
    gap = last.get("sampling/sampling_logp_difference/mean") or 0
    if task.config.use_vllm and not task.config.filters_tokens and gap > MAX_SAMPLER_GAP:
        yield "vllm", f"vLLM's log-probabilities are {gap:.2f} from the trainer's, so it may lack some of the weights."
    yield from _failing_tools(recent, groups)
    if len(recent) < PATIENCE:
        return
    lately = f"for {PATIENCE} steps"
    if all(step.get("frac_no_target") == 1 for step in recent):
        yield "no target", f"no reply has been scored and passed every gate {lately}, so nothing is being learned."
    if not task.sampler.draws:
        return
    if all(step.get("baseline_unscored") for step in recent):
        yield "baseline", f"some baseline replies have had no reward {lately}, so their groups teach nothing."
    for name in gates:
        if all(step[f"gates/{name}/unscored"] == 1 for step in recent):
            yield f"unscored {name}", f"the gate {name} has given no answer {lately}, so no reply can pass."
    if all(step.get("frac_all_violate") == 1 for step in recent):
        advice = "Add a supervised warm-up, or make the rule a weighted reward until some replies keep it."
        yield "violated", f"every reply has violated a gate {lately}, so there is none to learn from. {advice}"
    elif task.objective.compares_within_groups and all(step["frac_reward_zero_std"] == 1 for step in recent):
        message = (
            f"every group has been flat {lately}: all replies to a prompt earn the same, so nothing is being learned. "
            "If the reward is high, the prompts are solved. If not, the model has collapsed onto one reply or never "
            "finds a good one: lower the learning rate, reward exploration, or add a supervised warm-up. "
            'Under the objective grpo, try scale_rewards="mean".'
        )
        yield "flat", message
    if all(step["completions/clipped_ratio"] == 1 for step in recent):
        yield "cut off", f"every reply has been cut off {lately}. Raise max_completion_length if they should end."
    for name in rewards:
        means = {step[f"rewards/{name}/mean"] for step in recent}
        if means == {None}:
            yield f"unscored {name}", f"the reward {name} has given no score at all {lately}."
        elif len(means) == 1 and not any(step[f"rewards/{name}/std"] for step in recent):
            message = f"the reward {name} has never varied {lately} (always {means.pop():g}), so it teaches nothing."
            yield f"constant {name}", message


def _failing_tools(recent: Steps, groups: list[Group]) -> Iterator[tuple[str, str]]:
    results = (result for sample in samples_of(groups) for result in sample.tool_results)
    errors = {result["name"]: result["content"] for result, fault in results if fault in ("failed", "timed_out")}
    for name, error in errors.items():
        calls, failures = (sum(step.get(f"tools/{name}/{key}", 0) for step in recent) for key in ("calls", "failures"))
        if failures == calls > 1:
            yield f"tool {name}", f"the tool {name} has failed on all of its last {calls} calls. {error[:300]}"
