"""Typed questions in, validated probabilities out."""

from judge.settings import JudgeSettings
from judge.specs import open_judge
from judge.types import Choice, Decision, Judge, JudgeError, JudgeUnusable, Question, Score, Verdict

__all__ = [
    "Choice",
    "Decision",
    "Judge",
    "JudgeError",
    "JudgeSettings",
    "JudgeUnusable",
    "Question",
    "Score",
    "Verdict",
    "open_judge",
]
