"""Crossed problems: every label that they make must follow from a text's own label, or from its words."""

import re
from collections import Counter
from itertools import pairwise, product
from string import ascii_lowercase

from judge import Choice, Decision, Score
from problems import Problem
from problems.prepare.cross import IS_IT, IS_IT_NOT, crossed
from problems.prepare.words import vocabulary_of

FILLERS = [f"xx{first}{second}" for first, second in product(ascii_lowercase, repeat=2)]
TYPICAL = {"red": "cherry", "green": "meadow", "blue": "ocean", True: "superb", False: "awful"}
COLOUR = Choice(instructions="Which colour?", criteria=dict.fromkeys(["red", "green", "blue"]))
LIKED = Decision(instructions="Was it liked?")


def reviews(count=300):
    """A few of each answer's texts have its typical word, and each filler is in two texts."""
    rows = []
    for number, label in product(range(count // 5), TYPICAL):
        state = f"common {len(rows)} {FILLERS[len(rows) // 2]} {TYPICAL[label] if number < 10 else ''}"
        rows.append(Problem(state=state, question=LIKED if type(label) is bool else COLOUR, label=label))
    return rows


def asked_about(question):
    """The word that a made decision asks about, and whether it is negated."""
    for wording in (*IS_IT, *IS_IT_NOT):
        if found := re.fullmatch(re.escape(wording).replace(r"\{\}", r"(\w+)"), question.instructions):
            return found[1], wording in IS_IT_NOT
    raise AssertionError(question)


def test_typical_words_are_those_that_go_with_one_answer():
    vocabulary = vocabulary_of(reviews())
    typical = {answer: words for by_answer in vocabulary.typical.values() for answer, words in by_answer.items()}
    assert typical == {answer: [word] for answer, word in TYPICAL.items()}
    assert "common" not in vocabulary.rare and vocabulary.rare.count(FILLERS[0]) == 2


def test_a_crossed_problems_label_follows_from_its_texts_label_or_words():
    originals, kinds = {problem.state: problem for problem in reviews()}, Counter()
    for problem in crossed(list(originals.values()), 0):
        label, question = originals[problem.state].label, problem.question
        fitting = {label, TYPICAL[label], *problem.state.split()}
        if question == LIKED:
            assert problem.label is label
        elif question.type == "choice":
            assert (question.criteria[problem.label] or problem.label) in fitting
            kinds["own choice" if question.instructions == COLOUR.instructions else "choice of words"] += 1
        else:
            word, is_negated = asked_about(question)
            assert problem.label == ((word in fitting) != is_negated)
            source = "filler" if word in FILLERS else "option" if word in TYPICAL else "typical"
            kinds[source, is_negated, problem.label] += 1
    assert len(kinds) == 2 + 3 * 2 * 2


def test_a_texts_problems_come_together_in_an_order_that_the_seed_decides():
    made = crossed(reviews(), 0)
    assert sum(first.state != second.state for first, second in pairwise(made)) == len(reviews()) - 1
    assert made == crossed(reviews(), 0) != crossed(reviews(), 1)


def test_the_first_texts_are_asked_no_negated_question():
    made = crossed(reviews(), 0)
    first = list(dict.fromkeys(problem.state for problem in made))[:75]
    decisions = [problem for problem in made if problem.question.type == "decision" and problem.question != LIKED]
    assert {problem.state in first for problem in decisions if asked_about(problem.question)[1]} == {False}


def test_a_judge_is_asked_only_the_problems_that_the_file_has():
    rows = [Problem(state=problem.state, question=problem.question) for problem in reviews()]
    made = crossed(rows, 0)
    assert sorted(problem.id for problem in made if problem.label is None) == sorted(problem.id for problem in rows)
    assert len(made) > 1.3 * len(rows)


def test_no_text_is_taught_two_answers_to_one_question():
    def choice(asked, row, label):
        question = Choice(instructions=asked, criteria={"good": None, "bad": None})
        return Problem(state=f"Review {row}", question=question, label=label)

    rows = [choice(*asked) for row in range(50) for asked in (("The food?", row, "good"), ("The room?", row, "bad"))]
    labels = {(problem.id, problem.label) for problem in crossed(rows, 0)}
    assert len(labels) == len(dict(labels)) > 2 * len(rows)


def test_a_rating_and_a_choice_of_what_a_text_is_not_stay_as_they_are():
    questions = (
        Choice(instructions="Which is it NOT?", criteria=COLOUR.criteria),
        Score(instructions="How good?", criteria=["low", "high"]),
    )
    rows = [Problem(state=f"{row}", question=questions[row % 2], label=1 if row % 2 else "red") for row in range(50)]
    assert sorted(problem.id for problem in crossed(rows, 0)) == sorted(problem.id for problem in rows)
