"""The same run on Modal's GPUs."""
