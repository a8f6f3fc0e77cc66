"""`python -m benchmarks.cascade RUN TABLE` checks the cascade's promise, by asking the judge about every row."""

import argparse
import csv
import tempfile
from pathlib import Path
from statistics import fmean

import launch
from judge import JudgeSettings
from judge.types import finish
from launch.student.card import read_card, spec_of
from problems import Problem
from problems.label import answers_to_all


def labelled(run: str, table: Path, **flags) -> list[dict]:
    with tempfile.TemporaryDirectory() as folder:
        launch.predict(run, table, out := Path(folder, "out.csv"), **flags)
        with out.open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("table", type=Path, help='with the columns "text" and "intent"')
    parser.add_argument("--judge", default="local:google/flan-t5-base")
    args = parser.parse_args()

    alone, (question,) = labelled(args.run, args.table), spec_of(read_card(args.run)).questions.values()
    judge = launch.open_judge(JudgeSettings(spec=args.judge, cache=Path(args.run, "judge.jsonl")))
    judged = finish(answers_to_all(judge, [Problem(state=row["text"], question=question) for row in alone]))
    print(
        f"The judge's accuracy: {fmean(answer == row['intent'] for answer, row in zip(judged, alone, strict=True)):.1%}"
    )
    for target in (None, 0.9, 0.95):
        rows = labelled(args.run, args.table, fallback=args.judge, agreement=target) if target else alone
        agreement = fmean(row["answer"] == answer for row, answer in zip(rows, judged, strict=True))
        escalated = fmean(row.get("answered_by") == "judge" for row in rows)
        accuracy = fmean(row["answer"] == row["intent"] for row in rows)
        print(f"Target {target}: agreement {agreement:.1%}, escalated {escalated:.1%}, accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
