"""Typed questions in, validated probabilities out."""

from judge.cache import CachedJudge
from judge.settings import JudgeSettings, open_judge
from judge.types import Choice, Decision, Judge, JudgeError, JudgeUnusable, Question, Score, Verdict

__all__ = [
    "CachedJudge",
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
