"""All that surrounds the loop: the run's folder, checkpoints, logs, warnings and the warm-up."""
