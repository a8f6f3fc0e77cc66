"""A script for TRL. The parity test runs it as it is, and again with only its import changed."""

import sys

import torch
from datasets import Dataset
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from tests.parity import harness

base, adapter, output_dir, settings = sys.argv[1:]
model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter, is_trainable=True)
weights = []


def spread(completion_ids, trainer_state, **_):
    torch.manual_seed(trainer_state.global_step)  # Both then deal the completions among the updates alike.
    return [sum(ids) % 11 / 4 for ids in completion_ids]


class Record(TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        weights.append(torch.cat([weight.detach().flatten() for weight in model.parameters() if weight.requires_grad]))

    on_train_begin = on_step_end


args = GRPOConfig(
    output_dir=output_dir,
    **harness.BASE | {"use_cpu": True, "bf16": False, "shuffle_dataset": True, "max_steps": 6} | settings,
)
trainer = GRPOTrainer(
    model=model,
    reward_funcs=spread,
    args=args,
    train_dataset=Dataset.from_list(harness.ROWS * 2),
    processing_class=AutoTokenizer.from_pretrained(base),
    rollout_func=harness.fixed_completions(harness.Case("script")),
    callbacks=[Record()],
)
result = trainer.train()
