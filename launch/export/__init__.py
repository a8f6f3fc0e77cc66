"""A trained model or a task, written out for other programs."""
