import itertools
import re
from collections import Counter

import pytest

from problems import read_problems
from tests.services import completion, service, writer


@pytest.fixture
def generate(grpo, tmp_path):
    def run(url, count, *more):
        flags = ["--task=Sort messages.", f"--count={count}", f"--out={tmp_path / 'store.jsonl'}", f"--url={url}"]
        return grpo("problems", "generate", *flags, *more)

    return run


def test_a_store_is_balanced_and_is_topped_up_without_paying_twice(generate, tmp_path):
    store = tmp_path / "store.jsonl"
    with service(writer()) as (url, bodies):
        assert generate(url, 18)[0] == 0
        problems, first = read_problems(store), store.read_bytes()
        assert Counter(problem.question.type for problem in problems) == {"choice": 6, "decision": 6, "score": 6}
        assert all(problem.label is None and problem.meta["generated"]["model"] == "chat-1" for problem in problems)
        assert len(bodies) == 3 and "Sort messages." in bodies[0]["messages"][0]["content"]

        store.write_bytes(first[: len(first) // 2])  # As if killed while appending
        assert generate(url, 18)[0] == 0 and len(bodies) == 3
        assert {problem.id for problem in read_problems(store)} == {problem.id for problem in problems}

        before = store.read_bytes()
        assert "30 problems" in generate(url, 30)[1] and len(bodies) == 6
    assert store.read_bytes().startswith(before) and len({problem.id for problem in read_problems(store)}) == 30


def test_rejections_are_counted_by_cause_and_a_barren_model_is_given_up_on(generate):
    good = {"state": "It broke.", "question": "Bad?", "answer": True}
    replies = [
        completion({"problems": [good, good | {"state": "it  BROKE"}, good | {"state": "New", "answer": "yes"}, 7]}),
        completion('{"problems": [', finish_reason="length"),
        completion("Sure! Here they are."),
        completion({"items": []}),
    ]

    async def answer(*_):
        return replies.pop(0)

    with service(answer) as (url, _):
        status, out, err = generate(url, 4, "--kinds=decision")
    assert status == 1 and "3 problems short" in err
    assert "cut_off 3, not_json 3, wrong_shape 3, invalid 2, duplicate 1" in out


def test_a_choices_answer_is_asked_for_by_number_and_kept_by_name(generate, tmp_path):
    async def answer(*_):
        options = [{"name": name, "description": ""} for name in ("billing", "shipping")]
        answers = [2, -1, True, "Shipping, I think", 1, "billing"]  # Stored replies may have a name.
        items = [{"state": f"Case {each}", "question": "Team?", "options": options, "answer": each} for each in answers]
        return completion({"problems": items})

    with service(answer) as (url, bodies):
        status, out, _ = generate(url, 2, "--kinds=choice")
    schema = bodies[0]["response_format"]["json_schema"]["schema"]["properties"]["problems"]["items"]
    assert status == 0 and "invalid 4" in out and schema["properties"]["answer"] == {"type": "integer"}
    kept = [problem.meta["generated"]["intended_answer"] for problem in read_problems(tmp_path / "store.jsonl")]
    assert kept == ["shipping", "billing"]


def test_states_that_differ_in_a_sign_are_not_duplicates(generate, tmp_path):
    async def answer(*_):
        states = ["1 + 2", "1 - 2", "1.5", "15"]
        return completion({"problems": [{"state": state, "question": "Odd?", "answer": True} for state in states]})

    with service(answer) as (url, _):
        assert generate(url, 4, "--kinds=decision")[0] == 0
    assert [problem.state for problem in read_problems(tmp_path / "store.jsonl")] == ["1 + 2", "1 - 2", "1.5", "15"]


def test_a_file_of_the_users_own_is_left_alone(generate, tmp_path):
    mine = '{"state": "a", "question": {"type": "decision", "instructions": "b"}}\n'
    (tmp_path / "store.jsonl").write_text(mine)
    with service(writer()) as (url, bodies):
        assert generate(url, 3)[0] == 2 and not bodies
    assert (tmp_path / "store.jsonl").read_text() == mine


def test_the_users_own_question_is_kept_and_its_answers_go_round(grpo, tmp_path):
    async def write_states(body, _):
        wanted = re.findall(r'right answer is "(\w+)"', body["messages"][0]["content"])
        items = [{"state": f"Case {next(numbers)}", "answer": answer} for answer in wanted]
        return completion({"problems": [*items, {"state": "Stray", "answer": "other"}]})

    numbers, store = itertools.count(), tmp_path / "own.jsonl"
    (tmp_path / "teams.txt").write_text("billing: Money\nshipping\nrepairs\n")
    with service(write_states) as (url, bodies):
        flags = "--question=Team?", f"--options-file={tmp_path}/teams.txt", "--count=9", f"--url={url}"
        assert grpo("problems", "generate", *flags, f"--out={store}")[0] == 0
    problems = read_problems(store)
    assert all(
        problem.question.criteria == {"billing": "Money", "shipping": None, "repairs": None} for problem in problems
    )
    assert sorted(problem.meta["generated"]["intended_answer"] for problem in problems) == sorted(
        [*problems[0].question.criteria] * 3
    )
    assert '"billing": Money' in bodies[0]["messages"][0]["content"]
