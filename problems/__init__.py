"""What is trained on and how a reply scores: records, readers, prompts, the strict parser and rewards."""

from problems.files import read_problems, write_problems
from problems.parse import Reply, parse_reply
from problems.prompt import student_prompt
from problems.record import Problem, ProblemError

__all__ = ["Problem", "ProblemError", "Reply", "parse_reply", "read_problems", "student_prompt", "write_problems"]
