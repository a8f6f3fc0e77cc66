"""A run's settings: their tables, and loading them from a file with overrides."""
