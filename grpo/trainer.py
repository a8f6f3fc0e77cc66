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

`train` is the loop that every run goes through. After it come steps 4 and 5 in full, and then one optional extra.

Shapes:  P prompts,  G completions a prompt,  B completions in a micro-batch,  T tokens in a completion.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from grpo.config import Config
from grpo.interfaces import Figures, Objective, Run
from grpo.model.policy import Policy
from grpo.records import Batch, Group, State, samples_of, tokens_in_loss
from grpo.tasks import ActiveTask


def train(
    tasks: Sequence[ActiveTask], policy: Policy, optimizer: torch.optim.Optimizer, run: Run, config: Config
) -> None:
    state = run.state  # How many steps have been made, and how many prompts drawn
    while run.continues():
        batches = []
        for task in tasks:  # Prompts with their rewards. Most runs have one task; the gradients of several add up.
            groups = task.draw(task.config.prompts_per_step, state)  # 1. P groups, each a prompt so far
            groups = task.sample(groups, policy, state)  # 2. G completions in each
            task.sample_ahead(groups, policy, state)  # Off by default. It keeps us busy while a slow judge thinks.
            groups = task.score(groups, policy, state)  # 3. A reward for each completion
            groups, discarded = redraw_flat_groups(groups, task, policy, state)  # Off by default
            groups = task.objective.advantages(groups)  # 4. See `group_advantages`.
            batches += [(task, batch) for batch in task.objective.micro_batches(groups, policy)]  # They fit in memory.
            run.groups_done(task.name, groups + discarded)

        # Sampling is costly, so its completions may be split among updates, or reused. By default they serve one.
        for update in range(min(config.updates_per_round, state.max_steps - state.global_step)):
            policy.zero_gradients()
            for number, (task, batch) in enumerate(batches):
                if batch.part != update % config.parts:  # If they are split, each update takes the next part.
                    continue
                with torch.set_grad_enabled(batch.teaches):  # With every advantage 0, there is no gradient to find.
                    # The forward pass: how likely does the model find each token that it sampled?
                    logprobs, entropy = policy.logprobs(batch.samples, task.config.temperature)  # [B, T]
                    if batch.old_logprobs is None:  # These are the weights that sampled. Later ones compare with them.
                        batch = replace(batch, old_logprobs=logprobs.detach())
                        batches[number] = task, batch
                    loss, figures = task.objective.loss(logprobs, replace(batch, entropy=entropy))  # 5. `grpo_loss`
                    loss = task.weight * loss / batch.denominator  # See `loss_denominator`.
                if batch.teaches:
                    loss.backward()
                run.batch_done(task.name, batch, logprobs, loss.item(), figures | {"entropy": entropy})

            norm = torch.nn.utils.get_total_norm(policy.sum_gradients())  # Summed over processes, if there are several
            if norm.isfinite():  # Otherwise this update would ruin the weights, and is skipped.
                if 0 < config.max_grad_norm < norm:
                    torch.nn.utils.clip_grads_with_norm_(policy.weights().values(), config.max_grad_norm, norm)
                for settings in optimizer.param_groups:
                    settings["lr"] = run.learning_rate()
                optimizer.step()  # 6. If that goes too far, `model/trust_region.py` may take part of it back.
            run.step_done(norm.item())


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


def grpo_loss(logprobs: Tensor, batch: Batch, config: Config) -> tuple[Tensor, Figures]:
    """Each token's loss [B, T], and figures for the log. `logprobs` [B, T] carries the gradient.

        ratio = p(token) / p_old(token)          p_old: the policy that sampled;  p_ref: the policy as training began
        loss  = -min(ratio * A, clip(ratio, 1 - eps, 1 + eps) * A) + beta * KL(p || p_ref)

    In the first update after sampling, p is still p_old, so every ratio is 1 and nothing is clipped. But the ratio has
    a gradient, that of log p, and so the whole gradient is -A * grad log p(token): the classic policy gradient.
    """
    mask, advantages = batch.mask, batch.advantages  # [B, T] and [B, 1]: every token shares its completion's A

    # Masking comes before exp(), or an overflow at an ignored token would turn the gradient into NaN.
    log_ratio = (logprobs - batch.old_logprobs).where(mask, 0)  # [B, T]
    ratio = log_ratio.exp()
    if config.importance_sampling_level == "sequence":
        # GSPO (arXiv:2507.18071): one ratio for the whole completion, the geometric mean of its tokens'.
        lengths = mask.sum(dim=1, keepdim=True).clamp(min=1)  # [B, 1]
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
        # KL(p || p_ref) is how far the policy has moved. This estimate, from one token, is never negative.
        gap = (batch.ref_logprobs - logprobs).where(mask, 0)  # [B, T]
        kl = gap.exp() - gap - 1
        if config.use_bias_correction_kl:
            # The token was drawn from p_old. Weighting by p / p_old makes the gradient that of the true KL.
            kl = kl * log_ratio.exp()
        loss = loss + config.beta * kl
        figures["kl"] = kl

    return loss * mask, figures


def loss_denominator(groups: list[Group], config: Config) -> float:
    """What the summed token losses are divided by, which is all that sets most loss types apart.

    It is counted over the whole step, so the gradient is the same however micro-batches and processes split it.
    """
    samples = samples_of(groups)
    if config.loss_type == "grpo":
        # The original: a mean over each completion's tokens, then over completions. Tokens of long ones count less.
        return len(samples)
    if config.loss_type == "dr_grpo":
        # Dr. GRPO (arXiv:2503.20783): a constant, so that lengths have no influence on the weights at all.
        return len(samples) * config.max_completion_length
    # DAPO, BNPO and CISPO: a mean over all of the step's tokens.
    return tokens_in_loss(groups)


class GRPO(Objective):
    """The functions above, as the loop's `task.objective`. `task.sample` calls `measure`. See also `objectives/`."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.needs_reference = config.beta > 0  # The KL penalty keeps the policy near a copy of where it started.

    def measure(self, groups: list[Group], policy: Policy) -> list[Group]:
        if not self.needs_reference:
            return groups
        return policy.reference.with_logprobs(groups, self.config.temperature, "ref_logprobs")

    def advantages(self, groups: list[Group]) -> list[Group]:
        advantages = group_advantages(reward_table(groups), self.config.advantage_scale)  # [P, G]
        return [group.with_advantages(row) for group, row in zip(groups, advantages.tolist(), strict=True)]

    def loss(self, logprobs: Tensor, batch: Batch) -> tuple[Tensor, Figures]:
        losses, figures = grpo_loss(logprobs, batch, self.config)  # [B, T]
        if self.config.loss_type == "grpo":  # Each completion counts once, however long it is.
            losses = losses / batch.mask.sum(dim=1, keepdim=True).clamp(min=1)
        return losses.sum(), figures

    def denominator(self, groups: list[Group]) -> float:
        return loss_denominator(groups, self.config)

    def teaches(self, group: Group) -> bool:
        return self.config.beta > 0 or any(sample.advantage for sample in group.samples)


def reward_table(groups: list[Group]) -> Tensor:  # [P, G]
    return torch.tensor([group.gated_rewards for group in groups], dtype=torch.float64)


def redraw_flat_groups(
    groups: list[Group], task: ActiveTask, policy: Policy, state: State
) -> tuple[list[Group], list[Group]]:
    """The groups to keep, and those to discard ("dynamic sampling" in DAPO, arXiv:2503.14476).

    A group is *flat* if all its completions earned the same. Its advantages are 0, so a fresh prompt takes its place.
    """
    wanted = len(groups)
    for _ in range(task.config.max_redraws):
        if missing := wanted - sum(not group.flat for group in groups):
            fresh = task.sample(task.draw(missing, state), policy, state)
            groups = sorted(groups + task.score(fresh, policy, state), key=lambda group: group.flat)
    return groups[:wanted], groups[wanted:]
