import pytest

from evaluation import baselines
from evaluation.outcomes import Generated, change, outcome_of
from evaluation.render.summary import verdict
from problems import Problem
from problems.prompt import reply_text

TEAM = {"type": "choice", "instructions": "Team?", "criteria": {"post": None, "money": None, "rare": None}}
TEXTS = {"post": "My parcel {} is late", "money": "Invoice {} was charged twice"}


def problems(numbers):
    teams = ["post" if number % 4 else "money" for number in numbers]
    return [
        Problem(state=TEXTS[team].format(n), question=TEAM, label=team) for n, team in zip(numbers, teams, strict=True)
    ]


TAUGHT, ASKED = [(problem, problem.label) for problem in problems(range(40))], problems(range(100, 180))


def outcomes(answer):
    texts = [answer(problem) and reply_text(problem.question, answer(problem)) for problem in ASKED]
    return [outcome_of(own, Generated(text or "Hm", False), None, ()) for own, text in zip(ASKED, texts, strict=True)]


def concluded(after):
    measured = baselines.beside(after, baselines.cheap_answers(TAUGHT, ASKED))
    return change(outcomes(lambda _: None), after) | {"yardstick": {"": measured}}


def test_a_student_that_learnt_only_the_format_is_not_called_improved():
    after = outcomes(lambda _: "post")
    result = concluded(after)
    rivals = result["yardstick"][""]["rivals"]
    assert (rivals["commonest"]["score"], rivals["tfidf"]["score"], rivals["tfidf"]["lead"]) == (0.75, 1, -0.25)
    assert verdict(result).startswith("No better than the commonest answer: held-out accuracy changed by +75.0")
    assert "A cheaper tool wins: TF-IDF with logistic regression gets 100.0% against the student's 75.0%." in verdict(
        result
    )
    assert baselines.never_given(TAUGHT, ASKED, after) == [
        "the student never answers 'money' to 'Team?', as its targets do."
    ]


def test_a_student_that_learnt_the_task_is_and_a_tie_is_said():
    after = outcomes(lambda problem: problem.label)
    said = verdict(concluded(after))
    assert said.startswith("Improved") and "100% of replies began malformed" in said and "A cheaper tool ties" in said
    assert not baselines.never_given(TAUGHT, ASKED, after)


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        (TEAM | {"criteria": {"money": None, "rare": None}}, "money"),  # The best of those that it offers
        (TEAM | {"instructions": "Another question?"}, "post"),
    ],
)
def test_a_rival_answers_only_what_it_could(question, expected):
    answers = baselines.cheap_answers(TAUGHT, [ASKED[1], Problem(state="My parcel is late", question=question)])
    assert answers == {"commonest": ["post", expected], "tfidf": ["post", expected]}
