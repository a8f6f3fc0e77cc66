import pytest

from evaluation import baselines
from evaluation.compare import change
from evaluation.outcomes import Generated, outcome_of
from evaluation.render.verdict import verdict
from problems import Problem
from problems.prompt import reply_text

TEAM = {"type": "choice", "instructions": "Team?", "criteria": {"post": None, "money": None, "rare": None}}
TEXTS = {"post": "My parcel {} is late", "money": "Invoice {} was charged twice"}


def problems(numbers):
    teams = ["post" if number % 4 else "money" for number in numbers]
    return [
        Problem(state=TEXTS[team].format(n), question=TEAM, label=team) for n, team in zip(numbers, teams, strict=True)
    ]


TAUGHT = [(problem, problem.label) for problem in problems(range(40))]
ASKED = {problem.id: problem for problem in problems(range(100, 180))}


def outcomes(answer):
    def reply(problem):
        return Generated(reply_text(problem.question, answer(problem)) if answer(problem) else "Hm", False)

    return {id_: outcome_of(problem, reply(problem), None, ()) for id_, problem in ASKED.items()}


def verdict_on(after):
    standing = baselines.beside(list(after.values()), baselines.cheap_answers(TAUGHT, ASKED))
    before = outcomes(lambda _: None)
    return standing["rivals"], verdict(change(list(before.values()), list(after.values())), standing).splitlines()


def test_a_student_that_learnt_only_the_format_is_not_called_improved():
    after = outcomes(lambda _: "post")
    rivals, (headline, gain) = verdict_on(after)
    assert (rivals["commonest"]["score"], rivals["tfidf"]["score"], rivals["tfidf"]["lead"]) == (0.75, 1, -0.25)
    assert headline == (
        "No better than the commonest answer: the student ends at 75.0% held-out accuracy, "
        "worse than the best cheap rival (TF-IDF, 100.0%)."
    )
    assert "Beyond that, this one run changed it by +0.0 points" in gain and "+75" not in gain
    assert baselines.never_given(TAUGHT, ASKED, after) == [
        "the student never answers 'money' to 'Team?', though it was taught to."
    ]


def test_a_student_that_learnt_the_task_is_and_a_tie_is_said():
    after = outcomes(lambda problem: problem.label)
    headline, gain = verdict_on(after)[1]
    assert headline.startswith("Improved") and "within noise of the best cheap rival (TF-IDF, 100.0%)" in headline
    assert "100% of its replies malformed" in gain and "+25.0 points" in gain
    assert not baselines.never_given(TAUGHT, ASKED, after)


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        (TEAM | {"criteria": {"money": None, "rare": None}}, "money"),  # The best of those that it offers
        (TEAM | {"instructions": "Another question?"}, "post"),
    ],
)
def test_a_rival_answers_only_what_it_could(question, expected):
    asked = {"usual": problems([101])[0], "other": Problem(state="My parcel is late", question=question)}
    answers = {"usual": "post", "other": expected}
    assert baselines.cheap_answers(TAUGHT, asked) == {"commonest": answers, "tfidf": answers}


def test_a_rival_that_knows_none_of_the_options_is_chance():
    quiz = [
        Problem(state="Hi", question=TEAM | {"criteria": dict.fromkeys([f"a{n}", "b"])}, label=f"a{n}") for n in "12"
    ]
    after = [outcome_of(p, Generated(reply_text(p.question, p.label), False), None, ()) for p in quiz]
    standing = baselines.beside(after, baselines.cheap_answers(TAUGHT, {problem.id: problem for problem in quiz}))
    assert "the best cheap rival (chance, 50.0%)" in verdict(change(after, after), standing)


def test_a_wording_that_differs_only_in_case_or_spacing_is_the_same_question():
    asked = {"row": Problem(state="Invoice 7 was charged twice", question=TEAM | {"instructions": " TEAM? "})}
    assert baselines.cheap_answers(TAUGHT, asked)["tfidf"] == {"row": "money"}


@pytest.mark.parametrize(("rows", "warnings"), [(2, 0), (9, 0), (10, 1)])
def test_an_answer_that_is_missed_on_a_few_rows_is_not_said_to_be_never_given(rows, warnings):
    few = dict(list(ASKED.items())[:rows])
    assert len(baselines.never_given(TAUGHT, few, outcomes(lambda _: "post"))) == warnings
