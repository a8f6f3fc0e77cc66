"""A custom advantage, with a value for each token: the later a token, the more of the credit or blame it takes."""

import sys

import torch

from grpo import Config, Trainer

DISCOUNT = 0.95


def discounted(rewards, groups):
    centred = (rewards - rewards.nanmean(dim=1, keepdim=True)).nan_to_num()  # [P, G]
    return [
        [
            advantage * DISCOUNT ** torch.arange(len(sample.ids)).flip(0)
            for advantage, sample in zip(row, group.samples, strict=True)
        ]
        for row, group in zip(centred, groups, strict=True)
    ]


def brevity(completions, **_):
    return [-len(text) / 10 for text in completions]


if __name__ == "__main__":
    small = {"max_steps": 4, "max_completion_length": 16, "learning_rate": 1e-5}
    config = Config(model=sys.argv[1], output_dir="runs/discounted", **small)
    rows = [{"prompt": f"Name a {thing}:"} for thing in ("colour", "city", "fruit", "tool")]
    Trainer(config, rows, brevity, advantage_func=discounted).train()
