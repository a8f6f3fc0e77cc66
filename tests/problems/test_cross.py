"""Crossed problems: every label that they make must follow from a text's own label, or from its words."""

import random
import re
from collections import Counter
from itertools import pairwise, product
from string import ascii_lowercase

import pytest

from judge import Choice, Decision, Score
from problems import Problem
from problems.prepare import cross
from problems.prepare.cross import crossed
from problems.prepare.wordings import some_wording
from problems.prepare.words import vocabulary_of, without, words_in

FILLERS = [f"xx{first}{second}" for first, second in product(ascii_lowercase, repeat=2)]
TYPICAL = {"red": "cherry", "green": "meadow", "blue": "ocean", True: "superb", False: "awful"}
COLOUR = Choice(instructions="Which colour?", criteria=dict.fromkeys(["red", "green", "blue"]))
LIKED = Decision(instructions="Was it liked?")
NEGATION = re.compile(r"\b(not?|never|nothing|unrelated|other than|free of|lack|avoid)\b")


def reviews(count=300):
    """A few of each answer's texts have its typical word, and each filler is in two texts. Its number tells a text."""
    rows = []
    for number, label in product(range(count // 5), TYPICAL):
        state = f"common {len(rows)} {FILLERS[len(rows) // 2]} {TYPICAL[label] if number < 10 else ''}"
        rows.append(Problem(state=state, question=LIKED if type(label) is bool else COLOUR, label=label))
    return rows


def asked_about(question):
    """The word that a made decision asks about, and whether it is negated."""
    known = {*FILLERS, *TYPICAL, *TYPICAL.values(), "billing", "shipping", "fine"}
    (word,) = known.intersection(re.findall(r"\w+", question.instructions))
    return word, bool(NEGATION.search(question.instructions))


def number_of(problem):
    return int(problem.state.split()[1])


def test_typical_words_are_those_that_go_with_one_answer():
    vocabulary = vocabulary_of(reviews())
    typical = {answer: words for by_answer in vocabulary.typical.values() for answer, words in by_answer.items()}
    assert typical == {answer: [word] for answer, word in TYPICAL.items()}
    assert "common" not in vocabulary.rare and vocabulary.rare.count(FILLERS[0]) == 2


def test_a_question_whose_words_go_with_an_answer_only_by_luck_has_no_typical_words():
    def typical(count):
        words = {True: "superb", False: "awful"}
        rows = [(f"{row} {words[label] * (row < count)}", label) for row in range(100) for label in words]
        (found,) = vocabulary_of([Problem(state=s, question=LIKED, label=label) for s, label in rows]).typical.values()
        return found

    assert typical(8) == {} and typical(9) == {True: ["superb"], False: ["awful"]}  # z is the count's square root.


def test_a_crossed_problems_label_follows_from_its_texts_label_or_words():
    originals, kinds = reviews(), Counter()
    for problem in crossed(originals, 0):
        original, question = originals[number_of(problem)], problem.question
        label = original.label
        fitting = {label, TYPICAL[label], *original.state.split()}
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


def test_a_word_is_taken_out_of_a_text_only_to_ask_about_that_word():
    originals = reviews()
    cut = [problem for problem in crossed(originals, 0) if problem.state != originals[number_of(problem)].state]
    assert len(cut) > 20
    for problem in cut:
        (missing,) = set(originals[number_of(problem)].state.split()) - set(problem.state.split())
        assert words_in(problem.state) - {"common"}, "no word is left to go by"
        if problem.question.type == "choice":
            assert problem.label == missing
        else:
            word, is_negated = asked_about(problem.question)
            assert problem.label == ((word == missing) != is_negated)


@pytest.mark.parametrize(
    ("word", "text", "left"),
    [("won", "I WON, and he won't. A wonder", "I, and he won't. A wonder"), ("strasse", "Die Straße da", "Die da")],
)
def test_a_word_is_taken_out_just_where_it_would_be_found(word, text, left):
    assert without(word, text) == left and words_in(text) - words_in(left) == {word}


def test_a_text_less_a_word_is_not_trained_on_if_it_is_then_a_held_out_one():
    originals = {row.state for row in reviews()}
    cut = next(problem.state for problem in crossed(reviews(), 0) if problem.state not in originals)
    held_out = Problem(state=cut.upper(), question=LIKED, label=True)
    assert cut not in {problem.state for problem in crossed(reviews(), 0, [held_out])}


def test_json_keeps_all_its_words():
    rows = [Problem(state={"text": row.state}, question=row.question, label=row.label) for row in reviews()]
    assert {problem.state["text"] for problem in crossed(rows, 0)} == {row.state for row in reviews()}


@pytest.mark.parametrize("is_negated", [False, True])
def test_there_are_many_wordings_and_each_is_negated_once_or_not_at_all(is_negated):
    rng = random.Random(0)
    wordings = {some_wording(rng, is_negated) for _ in range(3000)}
    assert len(wordings) > 800
    assert {(len(NEGATION.findall(each)), each.count("{}"), each[-1]) for each in wordings} == {(is_negated, 1, "?")}


@pytest.mark.parametrize(("enough", "rounds"), [(1, 1), (2000, 2), (10**6, 3)])
def test_every_text_gets_whole_rounds_until_there_are_enough_problems(enough, rounds, monkeypatch):
    monkeypatch.setattr(cross, "ENOUGH", enough)
    made = crossed(reviews(), 0)
    asked = Counter(number_of(problem) for problem in made if problem.question == LIKED)
    assert len(asked) == 120 and set(asked.values()) == {rounds}
    assert len({problem.id for problem in made}) > 0.75 * len(made)  # A round does not repeat the one before.


def test_a_texts_problems_come_together_in_an_order_that_the_seed_decides(monkeypatch):
    monkeypatch.setattr(cross, "MOST_ROUNDS", 1)
    made = crossed(reviews(), 0)
    assert sum(number_of(first) != number_of(second) for first, second in pairwise(made)) == len(reviews()) - 1
    assert made == crossed(reviews(), 0) != crossed(reviews(), 1)


def test_the_first_texts_are_asked_no_negated_question():
    made = crossed(reviews(), 0)
    decisions = [problem for problem in made if problem.question.type == "decision" and problem.question != LIKED]
    first_negated = next(problem for problem in decisions if asked_about(problem.question)[1])
    assert 75 <= len({number_of(problem) for problem in made[: made.index(first_negated)]}) < 85


def test_a_judge_is_asked_only_the_problems_that_the_file_has():
    rows = [Problem(state=problem.state, question=problem.question) for problem in reviews()]
    made = crossed(rows, 0)
    assert Counter(problem.id for problem in made if problem.label is None) == {row.id: 3 for row in rows}
    assert len({problem.id for problem in made}) > 2 * len(rows) and len(made) > 1.3 * 3 * len(rows)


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
    assert Counter(problem.id for problem in made if problem.state in states) == {row.id: 3 for row in rows}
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
