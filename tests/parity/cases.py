"""What is compared with TRL. Unless a case says otherwise: dapo, beta 0.1, temperature 0.8 and four SGD steps."""

from tests.parity.harness import Case

ARCHITECTURES = ("llama", "qwen3_5")

REUSE = {"num_iterations": 2, "learning_rate": 0.3}
GDPO, WEIGHTS = {"multi_objective_aggregation": "normalize_then_sum"}, {"reward_weights": [2.0, 0.5]}
BOTH_CLIPS = ("clip_ratio/low_mean", "clip_ratio/high_mean")
PER_MICRO_BATCH = ("entropy", "kl")

CASES = [
    Case("dapo", active=("kl", "frac_reward_zero_std", "completions/clipped_ratio")),
    Case("our sampler's draws", sampled=True, active=("kl",)),
    Case("our sampler's draws, top-k and top-p", {"top_k": 20, "top_p": 0.8, "temperature": 1.3}, sampled=True),
    Case("our sampler's draws, shuffled data", {"shuffle_dataset": True, "seed": 7, "top_k": 2}, sampled=True),
    *(Case(loss, {"loss_type": loss}) for loss in ("grpo", "dr_grpo", "bnpo", "cispo")),
    *(
        Case(f"{loss}, two iterations", REUSE | {"loss_type": loss}, active=BOTH_CLIPS)
        for loss in ("dapo", "grpo", "dr_grpo", "bnpo")
    ),
    Case("cispo, capped", REUSE | {"loss_type": "cispo", "epsilon_high": 1.1}, active=("cispo_clip_ratio",)),
    Case(
        "GSPO",
        REUSE | {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.03, "epsilon_high": 0.04},
        active=BOTH_CLIPS,
    ),
    Case("asymmetric clipping", REUSE | {"epsilon": 0.1, "epsilon_high": 0.28}, active=BOTH_CLIPS),
    Case("three iterations, last round cut short", REUSE | {"num_iterations": 3, "max_steps": 5}, active=BOTH_CLIPS),
    Case("KL without bias correction", REUSE | {"use_bias_correction_kl": False}, active=("kl",)),
    Case("no KL, temperature 1", {"beta": 0.0, "temperature": 1.0}, active=("frac_reward_zero_std",)),
    Case("rewards scaled by batch", {"scale_rewards": "batch"}, unlike=("frac_reward_zero_std",)),
    Case("GDPO", GDPO, unlike=("frac_reward_zero_std",)),
    Case("GDPO, weighted, with gaps", GDPO | WEIGHTS, missing_rewards=True, unlike=("frac_reward_zero_std",)),
    Case("rewards not scaled", {"scale_rewards": "none"}),
    Case(
        "reward weights and None",
        {"reward_weights": [0.7, 2.0]},
        missing_rewards=True,
        active=("rewards/spread/unscored", "rewards/brevity/unscored"),
    ),
    Case("truncated rows masked", {"mask_truncated_completions": True}, active=("completions/clipped_ratio",)),
    Case("truncated rows masked, grpo", {"mask_truncated_completions": True, "loss_type": "grpo"}),
    Case("env_mask", env_mask=True),
    Case("env_mask, GSPO", REUSE | {"loss_type": "grpo", "importance_sampling_level": "sequence"}, env_mask=True),
    Case("linear schedule, warm-up", {"lr_scheduler_type": "linear", "warmup_steps": 2, "max_steps": 5}),
    Case("cosine schedule", {"lr_scheduler_type": "cosine", "warmup_steps": 1, "max_steps": 5}),
    Case("constant with warm-up", {"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 2}),
    Case("gradient clipping", {"max_grad_norm": 0.2, "learning_rate": 0.5}),
    Case("micro-batches on both sides", trl_micro_batches=2, only_ours={"token_budget": 1}, unlike=PER_MICRO_BATCH),
    Case("activation checkpointing", only_ours={"activation_checkpointing": True}),
    Case(
        "AdamW, 20 steps",
        {"optim": "adamw", "learning_rate": 3e-3, "weight_decay": 0.1, "max_steps": 20, "max_grad_norm": 1.0},
    ),
]
