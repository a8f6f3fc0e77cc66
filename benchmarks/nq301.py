"""`python -m benchmarks.nq301 DATA OUT` turns NQ301's tables into two files for `grpo judge certify`.

The data is from Kamalloo et al. 2023 (github.com/ehsk/OpenQA-eval), whose annotators gave the labels.
"""

import csv
import json
import sys
from pathlib import Path

from problems import Problem, write_problems

QUESTION = {"type": "decision", "instructions": "Does the candidate answer mean the same as a correct answer?"}


def table(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def main(data: Path, out: Path) -> None:
    verdicts = {(row["id"], row["Model answer"]): row["Acceptable?"] for row in table(data / "NQ301_gpt-4.tsv")}
    gold = {row["Question"]: row["Gold answers"] for row in table(data / "NQ301_BEM.tsv")}
    recorded, problems = [], []
    for row in table(data / "NQ301_human.tsv"):
        if verdict := verdicts.get((row["id"], row["Model answer"])):
            label = row["Acceptable?"] == "Yes"
            recorded.append({"label": label, "verdict": {"Yes": True, "No": False}.get(verdict)})
            asked, answer = row["Question"], row["Model answer"]
            state = f"Question: {asked}\nCorrect answers: {gold[asked]}\nCandidate answer: {answer}"
            problems.append(Problem(state=state, question=QUESTION, label=label))
    write_problems(out / "nq301.jsonl", problems, overwrite=True)
    (out / "nq301.gpt-4.jsonl").write_text("".join(json.dumps(row) + "\n" for row in recorded))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
