"""Is the model better? Scores on a frozen set, with intervals."""
