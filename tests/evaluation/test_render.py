"""What a reader sees of a run: in the terminal, the report and the model card."""

import re

import pytest

from evaluation import baselines
from evaluation.compare import change
from evaluation.outcomes import Generated, outcome_of
from evaluation.render.card import SHOWN, model_card
from evaluation.render.report import page
from evaluation.render.summary import closing_summary
from evaluation.render.verdict import standing_table, verdict
from problems import Problem
from problems.prompt import reply_text

# Of each task's 100 problems, how many the student, its judge and TF-IDF get right
RIGHT = {f"task_{number}": (90, 90, 70) for number in range(9)} | {"weak": (50, 90, 80), "close": (80, 80, 82)}


@pytest.fixture(scope="module")
def run():
    before, after, judge, tfidf = [], [], {}, {}
    for task, counts in RIGHT.items():
        question = {"type": "decision", "instructions": f"{task}?"}
        for row in range(100):
            problem = Problem(state=f"{task} {row}", question=question, label=row % 2 == 0, task=task)
            answer, judge[problem.id], tfidf[problem.id] = (problem.label == (row < count) for count in counts)
            before.append(outcome_of(problem, Generated("Hm", False), None, ()))
            after.append(outcome_of(problem, Generated(reply_text(problem.question, answer), False), None, ()))

    def standing(task):
        return baselines.beside([row for row in after if task in ("", row.task)], {"judge": judge, "tfidf": tfidf})

    result = change(before, after) | {"yardstick": {task: standing(task) for task in RIGHT}, "probabilities": None}
    result["judge"] = {"failed": 0, "corrections": []}
    return result | {"verdict": verdict(result, standing("")), "warnings": ["it never says 'Ann Lee'."]}, before, after


def test_one_sentence_says_where_the_student_ends_and_the_next_where_it_falls_short(run):
    headline, *shortfalls, gain = run[0]["verdict"].splitlines()
    assert headline == (
        "Improved: the student ends at 85.5% held-out accuracy over 11 tasks, "
        "worse than its judge (89.1%) and better than the best cheap rival (TF-IDF, 72.0%)."
    )
    assert shortfalls == [
        "It scores no higher than TF-IDF, within noise, on close.",
        "It is worse than its judge on weak.",
        "It is worse than TF-IDF on weak.",
    ]
    assert "+35.5 points" in gain and "+85.5" not in run[0]["verdict"]


def test_each_task_has_one_row_that_fits_a_terminal(run):
    rows = {task: rest for task, *rest in standing_table(run[0])[1:]}
    assert rows.keys() == RIGHT.keys() and rows["task_0"] == ["100", "90.0%", "90.0%", "70.0%", "improved", ""]
    assert rows["weak"] == ["100", "50.0%", "90.0%", "80.0%", "within noise", "its judge, TF-IDF"]
    lines = closing_summary(run[0], {"before": run[1], "after": run[2]}).strip().split("\n\n")[-1].splitlines()
    assert len(lines) == 2 + len(RIGHT) and max(map(len, lines)) <= 80


def test_a_run_that_has_no_verdict_gives_none_on_a_task(run):
    assert standing_table(run[0] | {"verdict": "No verdict: a mock judge."})[0][-1] == "cheap rival"


def test_a_card_has_the_verdict_and_the_tasks_but_no_warning_that_may_quote_a_row(run):
    card = model_card("router", {"train": dict.fromkeys(("model", *SHOWN), "1"), "resolved": {}}, None, run[0])
    assert f"## Evaluation\n\n{run[0]['verdict'].splitlines()[0]}\n" in card and card.count("| task_") == 9
    assert "warnings" in card and "Ann Lee" not in card


@pytest.mark.parametrize(
    ("logged", "titles"),
    [
        ({"loss": 1.0, "kl": 0.0, "judge/failed": 0.0}, ["Loss"]),
        ({"loss": 0.0, "reward": 0.0}, ["Reward"]),
        ({"loss": 1.0, "kl": 0.1, "judge/failed": 0.0, "malformed": 0.5}, ["Loss", "Shares", "KL from the reference"]),
    ],
)
def test_no_chart_is_drawn_of_what_the_run_did_not_have(logged, titles):
    html = page("run", [{"step": step, "step_time": 1.0, **logged} for step in (1, 2)], {"config": {}})
    assert re.findall(">(Loss|Reward|Shares|KL from the reference)[^>]*</text", html) == titles and html.count(
        "<svg"
    ) == len(titles)
    assert "judge failed" not in html and "Before and after" not in html
