"""Crossed problems: every label that they make must follow from a text's own label, or from its words."""

import re
from collections import Counter
from itertools import pairwise, product
from string import ascii_lowercase

import pytest

from judge import Choice, Decision, Score
from problems import Problem
from problems.prepare.cross import IS_IT, IS_IT_NOT, crossed, vocabulary_of, words_in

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


def choices(asked, *options):
    return lambda _: (Choice(instructions=asked, criteria=dict.fromkeys(options)), options[0])


@pytest.mark.parametrize(
    "make",
    [
        choices("Which is it NOT?", "red", "blue"),
        choices("Which team cannot help?", "billing", "repairs"),
        choices("Is it late?", "no", "yes"),
        choices("Which team?", "billing", "Other"),
        choices("Which colour?", "both", "red", "blue"),
        choices("Which?", "A", "B"),
        lambda row: choices("Who got the cake?", f"Ben {row}", f"Anna {row}")(row),
        lambda _: (Score(instructions="How good?", criteria=["low", "high"]), 1),
    ],
)
def test_options_that_are_no_categories_are_neither_changed_nor_lent(make):
    rows = [Problem(state=f"{row}", question=make(row)[0], label=make(row)[1]) for row in range(50)]
    made, states = crossed(rows + reviews(), 0), {row.state for row in rows}
    assert sorted(problem.id for problem in made if problem.state in states) == sorted(row.id for row in rows)
    offered = {
        name
        for problem in made
        if problem.question.instructions == "Which colour?" and problem.state not in states
        for name in problem.question.options()
    }
    assert offered <= {*COLOUR.criteria, *"ABC"}


def test_an_option_that_the_text_names_fits_only_if_it_is_the_label():
    question = Choice(instructions="Which team?", criteria=dict.fromkeys(["billing", "shipping"]))
    rows = [Problem(state=f"shipping is fine {row}", question=question, label="billing") for row in range(12)]
    for seed in range(10):
        for problem in crossed(rows, seed):
            if problem.question.type == "decision" and asked_about(problem.question)[0] == "shipping":
                assert problem.label == asked_about(problem.question)[1]


def test_an_option_is_not_lent_to_a_wording_under_which_it_is_held_out():
    moods = [Choice(instructions=asked, criteria={"angry": None, "calm": None}) for asked in ("Mood?", "Which colour?")]
    rows = reviews() + [Problem(state=f"{row}", question=moods[0], label="calm") for row in range(20)]

    def lent(*held_out):
        made = [problem.question for problem in crossed(rows, 0, held_out)]
        return any("angry" in question.options() for question in made if question.instructions == "Which colour?")

    assert lent() and not lent(Problem(state="Other", question=moods[1]))


def test_the_words_of_json_are_those_of_its_strings():
    assert words_in({"urgent": False, "notes": ["Please\nrefund, it doesn't work", None]}) == {
        "please",
        "refund",
        "work",
    }
