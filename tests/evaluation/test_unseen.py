"""The blind answer that stands beside a student on questions that training never asked."""

import json
from dataclasses import replace

import pytest

from evaluation.baselines import apart
from evaluation.outcomes import Generated, outcome_of
from evaluation.render.verdict import questions_table
from judge import Choice
from problems import Problem
from problems.prompt import reply_text


def answered(asked, options, label, state):
    """By a student that always gives the first option."""
    problem = Problem(state=state, question=Choice(instructions=asked, criteria=dict.fromkeys(options)), label=label)
    reply = Generated(reply_text(problem.question, options[0]), False)
    return replace(outcome_of(problem, reply, None, ()), unseen=True)


@pytest.mark.parametrize("count", [8, 1000])
@pytest.mark.parametrize("wording", ["Who did it?", "Who did thing {}?"])
def test_where_rows_have_their_own_options_guessing_is_no_lead_on_the_blind_answer(wording, count):
    names = [[f"Person {row}{letter}" for letter in "abcd"] for row in range(count)]
    rows = [answered(wording.format(row), four, four[row % 4], f"Story {row}") for row, four in enumerate(names)]
    standing = apart(rows)["unseen"]
    rival = standing["rivals"]["commonest"]
    assert standing["student"]["score"] == rival["score"] == 0.25
    assert rival["lead_interval"][0] < 0 < rival["lead_interval"][1]
    assert questions_table({"questions": apart(rows)})[0][-1] == "chance"


def test_the_heading_says_where_chance_stands_in_for_the_commonest_answer():
    usual = [answered("Which?", ["a", "b", "c"], "abc"[row % 3], f"Story {row}") for row in range(30)]
    quiz = [answered("Who?", [f"a{row}", f"b{row}"], f"a{row}", f"Story {row}") for row in range(30)]
    headings = [questions_table({"questions": apart(rows)})[0][3] for rows in (usual, usual + quiz)]
    assert headings == ["commonest answer", "commonest answer or chance"]


def test_answers_that_are_equally_common_get_exactly_their_share():
    rows = [answered("Which?", ["a", "b", "c"], "abc"[row % 3], f"Story {row}") for row in range(30)]
    assert apart(rows)["unseen"]["rivals"]["commonest"]["score"] == pytest.approx(1 / 3)


def test_labels_on_other_questions_do_not_hide_the_unseen_ones():
    seen = [replace(answered("Old?", ["a", "b"], "a", f"Story {row}"), unseen=False, judged="a") for row in range(30)]
    unseen = [replace(answered("New?", ["a", "b"], None, f"Story {row}"), judged="abbb"[row % 4]) for row in range(20)]
    found = apart(seen + unseen)
    assert found["source"] == "agreement" and found["unseen"]["student"]["score"] == 0.25
    assert found["unseen"]["rivals"]["commonest"]["score"] == 0.75


@pytest.mark.parametrize("words", [12, 100])
@pytest.mark.parametrize("wording", ["{guide} Is it {asked}?", "{guide} Is it {asked}? {guide}"])
def test_questions_that_begin_alike_each_have_their_line(wording, words):
    labels = {"late": "a", "lost": "b"}
    asked = {name: wording.format(guide="Read on. " * words, asked=name) for name in labels}
    rows = [answered(asked[name], ["a", "b"], labels[name], f"Story {row}") for name in labels for row in range(10)]
    found = json.loads(json.dumps(apart(rows)))
    assert found["unseen"]["rivals"]["commonest"]["score"] == 1
    assert [line[2].split("%")[0] for line in questions_table({"questions": found})[-2:]] == ["100.0", "0.0"]
