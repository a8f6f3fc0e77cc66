"""A paper's loss: SAPO (arXiv:2511.20347) fades a token out as it goes off-policy, where GRPO clips it."""

import sys

from grpo import Config, Trainer


def sapo(logprobs, batch):
    ratio = (logprobs - batch.old_logprobs).where(batch.mask, 0).exp()  # [B, T]
    temperature = 1.0 + 0.05 * (batch.advantages <= 0)  # Pushing a token down is the less stable, so it fades sooner.
    return -4 / temperature * (temperature * (ratio - 1)).sigmoid() * batch.advantages


if __name__ == "__main__":
    small = {"max_steps": 4, "max_completion_length": 16, "learning_rate": 1e-5}
    config = Config(model=sys.argv[1], output_dir="runs/sapo", loss_type="grpo", updates_per_generation=2, **small)
    rows = [{"prompt": f"Name a {thing}:"} for thing in ("colour", "city", "fruit", "tool")]
    Trainer(config, rows, lambda completions, **_: [-len(text) for text in completions], loss_func=sapo).train()
