"""The model being trained: loading it, its tokens, its log-probabilities and its optimiser."""
