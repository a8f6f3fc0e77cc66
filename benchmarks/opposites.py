"""How often does a student give opposite answers to a question and its opposite?

    python -m benchmarks.opposites runs/questions unseen.jsonl "Is it good?" "Is it bad?" "Is it not good?"

The first question is a decision that the file asks. Each of the others is its opposite, and is asked of the same rows.
"""

import argparse
from pathlib import Path
from statistics import fmean

from judge import Decision
from launch.student.model import Student
from problems import Problem, read_problems


def says_yes(answers, rows, wording):
    """`answers` gives the probabilities of each problem's answers."""
    asked = [Problem(state=row.state, question=Decision(instructions=wording)) for row in rows]
    return [found["true"] > found["false"] for found in answers(asked)]


def differing(first, second):
    return fmean(one != other for one, other in zip(first, second, strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("student")
    parser.add_argument("problems", type=Path)
    parser.add_argument("question")
    parser.add_argument("opposites", nargs="+")
    args = parser.parse_args()
    rows = [row for row in read_problems(args.problems) if row.question.instructions == args.question]
    if not rows:
        parser.error(f"{args.problems} does not ask {args.question!r}")
    student, labels = Student(args.student), [row.label for row in rows]
    first = says_yes(student.answers, rows, args.question)
    print("| Question | Rows | Right | Opposite to the first |")
    print(f"| {args.question} | {len(rows)} | {1 - differing(first, labels):.0%} | |")
    for opposite in args.opposites:
        found = says_yes(student.answers, rows, opposite)
        print(f"| {opposite} | {len(rows)} | {differing(found, labels):.0%} | {differing(found, first):.0%} |")
