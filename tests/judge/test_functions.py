"""A judge that is a function in the user's own file."""

import json
import re
from pathlib import Path

import pytest

from judge import Choice, Decision, JudgeError, JudgeSettings, JudgeUnusable, Score, open_judge
from launch.cli import main
from tests.services import outcomes

PAGE = Path(__file__).parents[2] / "docs/judges.md"
TEAM = Choice(instructions="Which team?", criteria={"billing": None, "shipping": None})


@pytest.fixture
def ask(tmp_path):
    def run(source, question=TEAM, states=("Hi",), **settings):
        (tmp_path / "mine.py").write_text(source)
        found = outcomes(states, {"q": question}, spec=f"{tmp_path}/mine.py:judge", **settings)
        return [outcome if isinstance(outcome, Exception) else outcome.answers["q"] for outcome in found]

    return run


@pytest.mark.parametrize("keyword", ["def", "async def"])
@pytest.mark.parametrize(
    ("question", "returned", "expected"),
    [
        (TEAM, "'shipping'", {"billing": 0, "shipping": 1}),
        (Decision(), "state == 'Hi'", {"true": 1, "false": 0}),
        (Decision(), "{True: 0.25, 'false': 0.75}", {"true": 0.25, "false": 0.75}),
        (Score(criteria=["low", "high"]), "1", {"0": 0, "1": 1}),
    ],
)
def test_it_returns_probabilities_or_one_answer(keyword, question, returned, expected, ask):
    assert ask(f"{keyword} judge(state, question): return {returned}", question) == [expected]


@pytest.mark.parametrize(
    ("returned", "cause"), [("'sales'", "not offered"), ("{'billing': 0.4}", "sum to"), ("1 / 0", "ZeroDivisionError")]
)
def test_a_bad_answer_fails_only_its_own_request(returned, cause, ask):
    bad, good = ask(f"def judge(state, question): return {returned} if state == 'a' else 'billing'", states="ab")
    assert isinstance(bad, JudgeError) and cause in str(bad) and good["billing"] == 1


def test_an_edited_file_is_another_judge_to_the_cache(ask, tmp_path):
    for team in ("billing", "billing", "shipping"):
        assert ask(f"def judge(state, question): return {team!r}", cache=tmp_path / "cache")[0][team] == 1
    assert len((tmp_path / "cache").read_text().splitlines()) == 2


def test_a_file_that_cannot_be_used_is_refused_at_once(ask, tmp_path):
    with pytest.raises(JudgeUnusable, match="FileNotFoundError"):
        open_judge(JudgeSettings(spec=f"{tmp_path}/absent.py:judge"))
    for source, cause in (("def judge(", "SyntaxError"), ("other = 1", "no function called judge")):
        with pytest.raises(JudgeUnusable, match=cause):
            ask(source)


def test_a_run_asks_the_judge_that_the_docs_show(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "keywords.py").write_text(re.search(r"```py\n(.*?)```", PAGE.read_text(), re.S)[1])
    (tmp_path / "messages.csv").write_text(
        "text\n" + "".join(f"Case {n} of {('billing', 'shipping')[n % 2]}\n" for n in range(40))
    )
    table = ["messages.csv", "--state=text", "--question=Which team?", "--options", "billing", "shipping"]
    small = [f"--set=train.model={model_folder()}", "--set=train.max_steps=1"]
    assert main(["train", *table, "--judge=keywords.py:mentions", "--out=run", *small]) == 0
    records = [json.loads(line) for line in (tmp_path / "run/judge.jsonl").read_text().splitlines()]
    assert records and all(record["judge"].startswith("keywords.py:mentions@") for record in records)
    assert {round(max(record["answers"]["answer"].values()), 3) for record in records} == {0.917}
