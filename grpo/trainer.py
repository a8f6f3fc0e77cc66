"""GRPO (Group Relative Policy Optimization), top to bottom.

A language model is a policy: given a prompt, it picks one token after another. We want it to pick completions that
earn more reward. A reward has no gradient, so the model learns by trial:

    1. Draw a few prompts.
    2. Sample a *group* of G completions for each.
    3. Score every completion with the reward functions.
    4. Advantage: how much better did each completion do than the rest of its group?
    5. Loss: make the tokens of better completions more likely and those of worse ones less, but not by too much.
    6. Step the optimiser, and start again with the improved model.

Step 4 is the idea that names the method. PPO trains a second network to predict the reward that a prompt usually
earns. GRPO just samples the prompt several times and takes the mean (DeepSeekMath, arXiv:2402.03300).

Shapes:  P prompts,  G completions a prompt,  B completions in a micro-batch,  T tokens in a completion.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from grpo.batch import Batch, micro_batches
from grpo.config import Config
from grpo.data import Rows
from grpo.errors import SetupError, blaming
from grpo.group import Group, Prompt, Sample
from grpo.objectives import OBJECTIVES
from grpo.policy import Policy
from grpo.processes import Processes
from grpo.rewards import RewardFunc, reward_table, set_advantages
from grpo.rollout import RolloutFunc, from_rollout_func, greedy_replies, sample_groups
from grpo.run import Run
from grpo.sft import check_demonstrations, supervised_warm_up
from grpo.tasks import ActiveTask, Task, active_tasks, find_task
from grpo.text import Text
from grpo.tools import ToolFunc
from grpo.update import Lesson, Updater


class Trainer:
    """Trains `config.model` on the prompts of `train_dataset`, or resumes doing so. docs/python.md has the rest."""

    def __init__(
        self,
        config: Config,
        train_dataset: Rows = (),
        reward_funcs: RewardFunc | Sequence[RewardFunc] = (),
        *,
        gates: Sequence[RewardFunc] = (),
        tools: Sequence[ToolFunc] = (),
        tasks: Sequence[Task] = (),
        sft_dataset: Rows = (),
        rollout_func: RolloutFunc | None = None,
        advantage_func: Callable[[Tensor, list[Group]], Tensor] | None = None,
        on_step: Callable[["Trainer", dict[str, Any]], str | None] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self.config, self._sft_dataset = config, sft_dataset
        self._rollout_func, self._advantage_func = rollout_func, advantage_func
        # Whatever can be wrong with the input is found before the model loads.
        self._processes = Processes(config)
        self._tasks = active_tasks(config, Task("", train_dataset, reward_funcs, gates, tools), tasks)
        if advantage_func and all(task.config.objective != "grpo" for task in self._tasks):
            raise SetupError("advantage_func does nothing unless the objective is grpo")
        self._run = Run(config, self._processes, self._tasks, sft_dataset, metadata)
        text = Text(config)
        for task in self._tasks:
            task.open(text, own_rollout=bool(rollout_func))
        check_demonstrations(sft_dataset, self._tasks, text)

        self.policy = Policy.load(config, text, self._processes, self._run.checkpoint)
        self._updater = Updater(self.policy, config, self._processes, self._run.state.max_steps)
        self._reference: Policy | None = None
        self._warm = self._run.checkpoint is not None
        self._on_step = partial(on_step, self) if on_step else None
        # What TRL's reward and rollout functions expect to find.
        self.state, self.accelerator = self._run.state, self._processes.accelerator
        self.model, self.processing_class = self.policy.model, text.tokenizer

    def train(self) -> None:
        config, state, tasks = self.config, self.state, self._tasks  # Most runs have a single task.
        self.warm_up()
        if any(task.needs_reference for task in tasks):
            # The KL penalty keeps the policy near this copy of where it started.
            self._reference = self._reference or self.policy.frozen_copy()

        # `recording` restores the last checkpoint, keeps the logs, and saves when the loop ends or is interrupted.
        with self._run.recording(self.policy, self._reference, self._updater, self._on_step) as record:
            while record.next_round():
                kept, drawn = zip(*map(self._collect, tasks), strict=True)  # Steps 1 to 3
                lessons = list(map(self._lesson, tasks, kept))  # Step 4

                # Sampling is costly, so the same completions may serve several updates. Each runs the model over every
                # micro-batch for its tokens' log-probabilities, backpropagates the loss, and then steps the optimiser.
                for _ in range(min(config.num_iterations, state.max_steps - state.global_step)):
                    update = self._updater.update(lessons, state.global_step)  # Steps 5 and 6
                    record.step(drawn, update)

    def _collect(self, task: ActiveTask) -> tuple[list[Group], list[Group]]:
        """Draw, sample and score. Returns the P groups to train on, and every group that was drawn.

        A *flat* group, whose completions all earned the same, teaches nothing. With `max_redraws`, fresh prompts take
        the places of flat groups ("dynamic sampling" in DAPO, arXiv:2503.14476).
        """
        wanted, source = task.config.prompts_per_step, partial(self._sample_and_score, task)
        drawn: list[Group] = []
        for _ in range(1 + task.config.max_redraws):
            if missing := wanted - sum(not group.flat for group in drawn):
                start = self.state.prompts_drawn[task.name] + len(drawn)
                drawn += self._processes.map(task.given if task.offline else source, range(start, start + missing))
        self.state.prompts_drawn[task.name] += len(drawn)
        kept = drawn if len(drawn) == wanted else sorted(drawn, key=lambda group: group.flat)[:wanted]
        return kept, drawn

    def _sample_and_score(self, task: ActiveTask, positions: Sequence[int]) -> list[Group]:
        """The scored groups for these positions in the endless, shuffled stream of prompts."""
        groups, rows = task.prompts.at(positions)  # Step 1
        # A slow reward, such as a judge on another machine, may start on the coming rows and on each sampled group.
        task.rewards.prefetch([*rows, *task.prompts.next_rows(positions, self.state.global_step)])
        preview = partial(task.rewards.preview, task.prompts.rows, self.state)
        task.add_baselines(self._reference, groups, rows)  # Only CGPO's objectives have any.
        if self._rollout_func:
            from_rollout_func(self._rollout_func, self, groups, task.config, self.policy.text)
        else:
            sample_groups(self.policy, groups, positions, task.config, task.fill, on_sampled=preview)  # Step 2
        task.add_reference_logprobs(self._reference, self.policy, groups)
        task.rewards.score(groups, rows, self.state)  # Step 3
        return groups

    def _lesson(self, task: ActiveTask, groups: list[Group]) -> Lesson:
        """What to learn from the scored groups: micro-batches with their advantages, and the loss to apply to them."""
        config = task.config
        if other := OBJECTIVES.get(config.objective):  # DPO and the rest are in objectives.py.
            return replace(other(groups, config, self.policy, self._reference, self._processes), weight=task.weight)

        rewards = reward_table(groups)  # [P, G]
        if self._advantage_func:
            with blaming("advantage_func"):
                set_advantages(groups, self._advantage_func(rewards, groups))
        else:
            set_advantages(groups, group_advantages(rewards, config.scale_rewards))

        # Each process takes its share of the groups, and runs as many at once as its memory allows.
        batches = micro_batches(self._processes.share(groups), config.beta, self.policy)
        loss = partial(grpo_loss, config=config, denominator=loss_denominator(groups, config))
        return Lesson(batches, loss, config.temperature, task.weight)

    def warm_up(self) -> None:
        """Imitate `sft_dataset` for a few steps, once. GRPO can only reinforce what the model sometimes does."""
        if not self._warm:
            supervised_warm_up(self.policy, self._sft_dataset, self._tasks, self.config, self._processes)
            self._warm = True

    def save_model(self, folder: str | Path | None = None) -> None:
        """The policy as it is now. `train` does this by itself at the end, into the run's `model`."""
        self.policy.save(self._run.model_folder(folder))

    def generate(self, prompts: Sequence[Prompt], task: str | None = None) -> list[Sample]:
        """The policy's greedy reply to each prompt, for evaluation. Every process must make the same call."""
        if isinstance(prompts, str):
            raise SetupError("generate takes a list of prompts")
        own = find_task(self._tasks, task)
        return self._processes.map(lambda share: greedy_replies(self.policy, share, own.config, own.fill), prompts)


def group_advantages(rewards: Tensor, scale: str) -> Tensor:
    """How much better each completion did than its group; `rewards` is [P, G], NaN where there is no score.

        A = (r - mean(r)) / (std(r) + 1e-4)

    Subtracting the mean takes out how easy the prompt was. Dividing by the group's spread gives every prompt an
    equal say, which also inflates differences that are only noise; `scale` chooses the spread, or none.
    """
    centred = rewards - rewards.nanmean(dim=1, keepdim=True)
    if scale != "none":
        compared = rewards if scale == "group" else rewards.reshape(1, -1)
        squares = (compared - compared.nanmean(dim=1, keepdim=True)) ** 2
        count = (~compared.isnan()).sum(dim=1, keepdim=True)
        std = (squares.nansum(dim=1, keepdim=True) / (count - 1)).sqrt()
        centred = centred / (std + 1e-4)
    return centred.nan_to_num(0.0)  # A completion without a score is neither encouraged nor discouraged.


def grpo_loss(logprobs: Tensor, batch: Batch, config: Config, denominator: float) -> tuple[Tensor, dict[str, Tensor]]:
    """One micro-batch's part of the loss, and per-token figures for the log. `logprobs` [B, T] carries the gradient.

        ratio = p(token) / p_old(token)          p_old: the policy that sampled the completion
        loss  = -min(ratio * A, clip(ratio, 1 - eps, 1 + eps) * A) + beta * KL(p || p_ref)

    In the first update after sampling, p is still p_old, so `old_logprobs` is just `logprobs` without its gradient,
    kept for any later updates. Every ratio is 1 and nothing is clipped. But the ratio has a gradient, that of log p,
    and so the whole gradient is -A * grad log p(token): the classic policy gradient.
    """
    mask, advantages = batch.mask, batch.advantages  # [B, T] and [B, 1]: every token shares its completion's A
    lengths = mask.sum(dim=1, keepdim=True).clamp(min=1)  # [B, 1]

    # Masking comes before exp(), or an overflow at an ignored token would turn the gradient into NaN.
    log_ratio = (logprobs - batch.old_logprobs).where(mask, 0)  # [B, T]
    ratio = log_ratio.exp()
    if config.importance_sampling_level == "sequence":
        # GSPO (arXiv:2507.18071): one ratio for the whole completion, the geometric mean of its tokens'.
        ratio = (log_ratio.sum(dim=1, keepdim=True) / lengths).exp()  # [B, 1]

    if config.loss_type == "cispo":
        # CISPO (arXiv:2506.13585) caps a token's weight, where clipping would silence the token.
        loss = -ratio.detach().clamp(max=config.clip_high) * advantages * logprobs.where(mask, 0)
        figures = {"cispo_clip_ratio": (ratio > config.clip_high) & (advantages > 0)}
    else:
        # Once a token has moved far enough in the direction of its advantage, the clipped term is the smaller one.
        # That term is a constant, so the token stops pulling, and one lucky batch cannot carry the policy away.
        low, high = 1 - config.epsilon, 1 + config.clip_high  # `epsilon_high`, if that is set
        loss = -torch.minimum(ratio * advantages, ratio.clamp(low, high) * advantages)
        figures = {"clip_low": (ratio < low) & (advantages < 0), "clip_high": (ratio > high) & (advantages > 0)}

    if batch.ref_logprobs is not None:
        # An estimate of KL(p || p_ref) from the sampled token alone. It is never negative, and 0 where the two agree.
        gap = (batch.ref_logprobs - logprobs).where(mask, 0)  # [B, T]
        kl = gap.exp() - gap - 1
        if config.use_bias_correction_kl:
            # The token was drawn from p_old. Weighting by p / p_old makes the gradient that of the true KL.
            kl = kl * log_ratio.exp()
        loss = loss + config.beta * kl
        figures["kl"] = kl

    weights = mask / lengths if config.loss_type == "grpo" else mask  # [B, T]
    return (loss * weights).sum() / denominator, figures


def loss_denominator(groups: list[Group], config: Config) -> float:
    """What the summed token losses are divided by, which is all that sets most loss types apart.

    It is counted over the whole step, so the gradient is the same however micro-batches and processes split it.
    """
    samples = [sample for group in groups for sample in group.samples]
    if config.loss_type == "grpo":
        # The original: a mean over each completion's tokens, then over completions. Tokens of long ones count less.
        return len(samples)
    if config.loss_type == "dr_grpo":
        # Dr. GRPO (arXiv:2503.20783): a constant, so that lengths have no influence on the weights at all.
        return len(samples) * config.max_completion_length
    # DAPO, BNPO and CISPO: a mean over all of the step's tokens.
    return max(1, sum(sum(sample.mask) for sample in samples))
