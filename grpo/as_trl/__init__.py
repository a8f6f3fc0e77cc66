"""`GRPOConfig` and `GRPOTrainer`: TRL 1.20's signatures and defaults, translated onto `Config` and `Trainer`."""
