"""The supervised warm-up: a few steps of imitation, so that GRPO starts from a model that sometimes earns a reward."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from grpo.batch import Batch, pack_groups
from grpo.config import Config
from grpo.data import Prompts, Row, Rows
from grpo.errors import SetupError
from grpo.group import Sample
from grpo.policy import Policy
from grpo.processes import Processes
from grpo.text import Text
from grpo.update import Updater


def supervised_warm_up(policy: Policy, rows: Rows, config: Config, processes: Processes) -> None:
    """A row's `completion` may be a list of texts. All are taught equally, as one group that shares the prompt."""
    if len(rows) == 0 or not config.sft_steps:
        return
    config = replace(config, learning_rate=config.sft_learning_rate, lr_scheduler_type="constant", temperature=1.0)
    prompts, text = Prompts(rows, config, "sft_dataset"), policy.text
    updater = Updater(policy, config, processes, config.sft_steps)
    for step in range(config.sft_steps):
        groups, drawn = prompts.at(range(step * config.prompts_per_step, (step + 1) * config.prompts_per_step))
        for group, row in zip(groups, drawn, strict=True):
            group.samples += _samples(row, group.index, text)
        tokens = sum(len(sample.ids) for group in groups for sample in group.samples)
        batches = [Batch.of(some, policy.device) for some in pack_groups(processes.share(groups), policy.token_budget)]
        update = updater.update(batches, partial(imitation_loss, tokens=tokens), step)
        processes.say(f"warm-up {step + 1}/{config.sft_steps}  loss {update.loss:.3f}")
    policy.model.zero_grad()


def imitation_loss(logprobs: Tensor, batch: Batch, tokens: int) -> tuple[Tensor, dict[str, Tensor]]:
    return -logprobs.where(batch.mask, 0).sum() / tokens, {}


def check_demonstrations(rows: Rows, text: Text) -> None:
    for number, row in enumerate(rows):
        _samples(row, number, text)


def _samples(row: Row, number: int, text: Text) -> list[Sample]:
    given = row.get("completion")
    listed = given if isinstance(given, list) else [given]
    texts = [item.get("content") if isinstance(item, dict) else item for item in listed]
    several_turns = len(listed) > 1 and any(isinstance(item, dict) for item in listed)
    if not texts or several_turns or not all(isinstance(item, str) for item in texts):
        raise SetupError(f'sft_dataset[{number}]: "completion" must be text, a list of texts, or one assistant message')
    prompt_ids, closing = text.encode(row["prompt"]), text.closing_id(row["prompt"])
    rows = [[*text.encode_bare(str(completion)), closing] for completion in texts]
    text.check_fits(len(prompt_ids), max(map(len, rows)), f"sft_dataset[{number}]")
    return [Sample(prompt_ids, ids, [True] * len(ids)) for ids in rows]
