"""Splitting the optimiser's state, or the whole model, among the processes. See docs/sharding.md."""
