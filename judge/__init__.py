"""Typed questions in, validated probabilities out."""

from judge.settings import JudgeSettings
from judge.specs import open_judge
from judge.types import Choice, Decision, Judge, JudgeError, JudgeUnusable, Question, Score, Verdict

__all__ = ["Choice", "Decision", "Question", "Score", "Verdict"]  # What is asked, and the answer
__all__ += ["Judge", "JudgeError", "JudgeSettings", "JudgeUnusable", "open_judge"]
