import json

import pytest

from problems import Problem, ProblemError, parse_reply, read_problems, student_prompt, write_problems
from problems.parse import FAILURES
from problems.prepare.split import overlaps, split_problems

CHOICE = {"type": "choice", "instructions": "Which team?", "criteria": {"billing": None, "shipping": "Deliveries"}}
DECISION = {"type": "decision", "instructions": "Is it urgent?"}
SCORE = {"type": "score", "instructions": "How angry?", "criteria": ["calm", "cross", "furious"]}


def problem(question=CHOICE, state="My parcel is late.", **fields):
    return Problem(state=state, question=question, **fields)


def test_the_id_is_fixed_by_content_alone():
    assert problem().id == "67e6c0a8af1d9cbe"  # Stored files depend on this.
    swapped = CHOICE | {"criteria": dict(reversed(CHOICE["criteria"].items()))}
    assert problem(swapped, label="billing", task="t").id == problem().id
    assert problem(state={"a": 1, "b": 2}).id == problem(state={"b": 2, "a": 1}).id
    assert problem(DECISION | {"type": "noul"}).id == problem(DECISION).id
    assert problem(SCORE | {"criteria": SCORE["criteria"][::-1]}).id != problem(SCORE).id
    assert problem(state="Late.").id != problem().id


def test_problems_survive_a_round_trip(tmp_path):
    problems = [
        problem(state="a\u2028b\nc é", label="billing", family="f", meta={"n": 1}),
        problem(DECISION, {"x": [None]}, label=False),
        problem(SCORE, label=0, id="mine-1"),
    ]
    write_problems(tmp_path / "p.jsonl", problems)
    assert read_problems(tmp_path / "p.jsonl") == problems
    assert problems[2].meta == {"id": "mine-1"}
    with pytest.raises(ProblemError, match="exists"):
        write_problems(tmp_path / "p.jsonl", problems[:1])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ({"state": "a", "question": CHOICE, "lable": "x"}, "Did you mean 'label'"),
        ({"state": "a", "question": CHOICE, "label": "sales"}, 'the label "sales" is not one of'),
        ({"state": "a", "question": SCORE, "label": True}, "the label true"),
        ({"state": "a", "question": DECISION, "label": 1}, "the label 1"),
        ({"state": " ", "question": CHOICE}, "state: must be text"),
        ({"state": "a", "question": {"type": "rank"}}, "question.type must be"),
        ({"state": "a", "question": CHOICE | {"criteria": {"one": None}}}, "at least 2"),
        ({"state": "a", "question": CHOICE, "version": 2}, "newer typed-grpo"),
        ('{"state": "a", "state": "b"}', "appears twice"),
        ('{"state": {"a": NaN}}', "NaN"),
        ('{"state": "\\ud800"}', "surrogate"),
        ('{"state": ' + "[" * 100_000, "32 levels"),
        ('{"state": "' + "a" * 1_000_001 + '"}', "1,000,000 characters"),
        ('{"state": "a", "question"', "not valid JSON"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_line_is_named_with_its_cause(tmp_path, line, words):
    good = json.dumps(problem().record())
    (tmp_path / "p.jsonl").write_text(f"{good}\n\n{line if isinstance(line, str) else json.dumps(line)}\n{good}\n")
    with pytest.raises(ProblemError, match="line 3: ") as caught:
        read_problems(tmp_path / "p.jsonl")
    assert words in str(caught.value) and "\n" not in str(caught.value)


def test_options_are_shuffled_by_seed_but_levels_are_not_and_the_label_never_shows():
    assert len({student_prompt(problem(), seed)[0]["content"] for seed in range(20)}) == 2
    assert len({student_prompt(problem(SCORE), seed)[0]["content"] for seed in range(20)}) == 1
    assert student_prompt(problem(label="billing", meta={"a": 1})) == student_prompt(problem())


def test_the_wording_of_prompt_version_1():
    assert student_prompt(problem(SCORE))[0]["content"] == (
        'Reply with JSON only: {"score": <level>}\nHow angry?\n\nMy parcel is late.\n\n'
        "Levels:\n- 0: calm\n- 1: cross\n- 2: furious"
    )


MALFORMED = [
    (CHOICE, " \n", "empty"),
    (CHOICE, '{"choice": "ship', "cut_off"),
    (CHOICE, '{"choice": "shipping"', "cut_off"),
    (DECISION, '{"decision": tr', "cut_off"),
    (CHOICE, "shipping", "not_json"),
    (CHOICE, "{'choice': 'shipping'}", "not_json"),
    (CHOICE, '{"choice": "shipping",}', "not_json"),
    (SCORE, '{"score": NaN}', "not_json"),
    (SCORE, "[" * 10_000, "not_json"),
    (SCORE, '{"score": ' + "9" * 5000 + "}", "not_json"),
    (CHOICE, 'Sure! {"choice": "shipping"}', "extra_text"),
    (CHOICE, '```json\n{"choice": "shipping"}\n```', "extra_text"),
    (CHOICE, '{"choice": "shipping"}{"choice": "billing"}', "extra_text"),
    (CHOICE, '{"choice": "billing", "choice": "shipping"}', "duplicate_key"),
    (CHOICE, '{"answer": "shipping"}', "wrong_field"),
    (CHOICE, '{"choice": "shipping", "why": "late"}', "wrong_field"),
    (CHOICE, "{}", "wrong_field"),
    (CHOICE, '["shipping"]', "wrong_type"),
    (CHOICE, '{"choice": ["shipping"]}', "wrong_type"),
    (DECISION, '{"decision": "true"}', "wrong_type"),
    (DECISION, '{"decision": 1}', "wrong_type"),
    (SCORE, '{"score": true}', "wrong_type"),
    (SCORE, '{"score": 1.0}', "wrong_type"),
    (CHOICE, '{"choice": "Shipping"}', "unknown_option"),
    (SCORE, '{"score": 3}', "out_of_range"),
    (SCORE, '{"score": -1}', "out_of_range"),
]


@pytest.mark.parametrize(("question", "text", "failure"), MALFORMED, ids=lambda value: str(value)[:30])
def test_every_malformed_reply_has_its_category(question, text, failure):
    reply = parse_reply(text, problem(question).question)
    assert (reply.answer, reply.failure) == (None, failure)


def test_valid_replies_parse_unless_they_never_ended():
    assert {failure for _, _, failure in MALFORMED} == set(FAILURES)
    for question, answer in ((CHOICE, "billing"), (DECISION, False), (SCORE, 0)):
        text = f' {{"{question["type"]}" :{json.dumps(answer)}}}\n'
        reply = parse_reply(text, problem(question).question)
        assert reply.failure is None and reply.answer == answer and type(reply.answer) is type(answer)
        assert parse_reply(text, problem(question).question, truncated=True).failure == "cut_off"


def test_a_split_keeps_label_shares_whatever_the_order_of_the_file():
    problems = [problem(state=f"s{n}", label="billing" if n % 4 else "shipping") for n in range(100)]
    train, test = split_problems(problems, 0.2, seed=1)
    assert (len(train), [p.label for p in test].count("shipping")) == (80, 5)
    assert split_problems(problems[::-1], 20, seed=1)[1] == test[::-1] != split_problems(problems, 20, seed=2)[1][::-1]


@pytest.mark.parametrize("seed", range(5))
def test_a_split_parts_no_family_and_no_state(seed):
    problems = [problem(state=f"s{n}", family=f"f{n // 3}") for n in range(30)]
    problems += [problem(DECISION, state=f"S{n} ") for n in range(30)]
    train, test = split_problems(problems, 0.3, seed)
    assert (len(train), len(test)) == (42, 18) and not overlaps(train, test)
    assert not {p.state.lower().strip() for p in train} & {p.state.lower().strip() for p in test}
    with pytest.raises(ProblemError, match="parting a family"):
        split_problems(problems[:3], 1, seed)
