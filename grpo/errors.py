"""Failures whose message alone tells the user what to do."""


class SetupError(ValueError):
    """The settings, data, model or output folder cannot make a run."""


class TrainingError(RuntimeError):
    """A run that had started cannot go on."""


class RewardError(TrainingError):
    """A reward function raised, or returned something other than one finite number or None for each row."""
