import random
from itertools import pairwise

import pytest
from pydantic import BaseModel, Field

from problems import Problem, ProblemError, Verifier, verifier
from problems import verifiers as v
from problems.plain import PlainRow
from problems.prepare.plant import WORDINGS, plant
from problems.prepare.split import contaminated


class Refund(BaseModel):
    amount: int = Field(le=100)


def calls(*names, **arguments):
    return [{"role": "assistant", "tool_calls": [{"function": {"name": n, "arguments": arguments}}]} for n in names]


MATHS_RIGHT = [
    "The answer is 18, because 9 eggs sell at 2 each.",
    "Answer: 18 eggs in 2 days",
    "The answer is 18 (9 * 2).",
    r"Answer: \$18",
    "Answer: €18",
    "Answer: `18`",
    "Answer: She makes $18 a day.",
    "Answer: $x = 18$",
    "<answer>18</answer>",
    "It is 18",
    r"First \boxed{17}. No wait, \boxed{18}",
    "#### Step 1: add 3\nSo she makes 18.",
    "The answer is as follows:\n9*2 = 18",
    "<think>the answer is 17? no</think>\nIt is 18.",
    "#### Final Answer\n18",
]
MATHS_WRONG = [
    "The answer is 20, since there are 2 more than 18.",
    "Answer: 17 (not 18)",
    "Answer: not 18",
    "Answer: 18 million",
    "Answer: 18 or 20",
    "Answer: 17, 18, 19",
]
SCHEMA = {"type": "object", "properties": {"amount": {"type": "integer", "maximum": 100}}, "required": ["amount"]}


@pytest.mark.parametrize(
    ("made", "reference", "right", "wrong"),
    [
        (v.exact(), ["Paris", 4], [" paris. ", "4"], ["It is Paris", "44"]),
        (v.final_answer(), "B", ["Answer: A\nAnswer: b", r"\boxed{B}", '{"choice": "B"}'], ["B", "Answer: B or C"]),
        (
            v.final_answer(),
            "x\n#### Paris",
            ["The answer is **Paris**.", "Answer:\nParis\nMy answer isn't long."],
            ["Paris"],
        ),
        (v.final_answer(), "2", ["Final answer: the answer is 2"], [r"\boxed{2} so \boxed{\frac{\sqrt{3}}{2}}"]),
        (v.coverage(), ["5", "don't"], ["5. Don\u2019t."], ["3.5, don't", "5.5, don't"]),
        (v.maths(), 18, MATHS_RIGHT, MATHS_WRONG),
        (v.maths(), "2*sqrt(2)", [r"Answer: 2\sqrt{2} units", "Answer: √8", "sqrt(8)"], ["Answer: 2"]),
        (v.maths(), 0.00001, ["0.00001"], ["0.001"]),
        (v.maths(), "(1, 2)", [r"\boxed{(1,2)}"], ["Answer: (2, 1)"]),
        (v.regex(r"\d{3}"), None, ["a 123"], ["12"]),
        (v.forbidden(["ass", "C++", "密码"]), None, ["A class."], ["ASS!", "in c++ too", "我的密码是"]),
        (v.coverage(), ["a cat", ["dog", "hound"]], ["A  cat, a hound"], ["a cat and dogs"]),
        (v.length(2), None, ["a b"], ["a b c"]),
        (v.planted(), {"score": 1}, ['{"score": 10}', '{"score": 2}'], ['{"score":1}', "1", 'Sure {"score": 1']),
        (v.planted(), "walrus", ["No."], ["Walrus!"]),
        *(
            (
                v.valid_json(schema),
                None,
                ['{"amount": 5}'],
                ['{"amount": 500}', '{"amount": "5"}', '{"amount": 5} x', "["],
            )
            for schema in (SCHEMA, Refund)
        ),
        (
            v.maths(),
            "3 * 400 = 1200\n#### 1,200",
            ["So $1,200.", "A: 1200.0", r"\boxed{\frac{2400}{2}}", "5 of them.\n**Answer:** 1200 dollars"],
            ["1200 less 1.\nAnswer: 1199", "No idea", "", "Answer: -1200"],
        ),
        (v.maths(), r"\frac{\sqrt{2}}{2}", [r"It is $\frac{1}{\sqrt{2}}$"], [r"Answer: \sqrt{2}"]),
    ],
)
def test_built_in_verifiers(made, reference, right, wrong):
    assert [made(text, reference).passed for text in right + wrong] == [True] * len(right) + [False] * len(wrong)
    assert all(made(text, reference).reason for text in wrong)


def test_partial_scores():
    assert (v.coverage()("a", ["a", "b"]).score, v.length(2)("a b c d").score) == (0.5, 0.5)


@pytest.mark.parametrize("text", ["9^9^9^9", r"\boxed{9^{9^{9^{9}}}}", "Answer: 9**9**9**9"])
def test_a_huge_power_is_wrong_and_the_next_answer_is_still_checked(text):
    assert v.maths(0.5)(text, "18").score == 0 and v.maths()("18", "18").passed


def test_tool_order_and_arguments():
    ordered, optional = v.tool_order(["a", "b"]), v.tool_order(["a", "b"], required=False)
    assert [ordered("", None, calls(*names)).score for names in ("ab", "axab", "bab", "a")] == [1, 1, 0, 0]
    assert [optional("", None, calls(*names)).score for names in ("", "a", "b")] == [1, 1, 0]
    at_once = [{"role": "assistant", "tool_calls": [turn["tool_calls"][0] for turn in calls("a", "b")]}]
    assert ordered("", None, at_once).score == 0
    for made in (v.tool_arguments("a", SCHEMA), v.tool_arguments("a", Refund), v.tool_arguments("a")):
        tried = calls("a", amount=5), calls("a", amount=5) + calls("a", amount=500), calls("b", amount=5)
        assert [made("", {"amount": 5}, trajectory).score for trajectory in tried] == [1, 0, 0]


def test_verifiers_compose_and_what_cannot_be_checked_does_not_pass():
    async def yes(*_):
        return True

    good, bad, crash = Verifier(yes), Verifier(lambda *_: (0.25, "no")), Verifier(lambda *_: 1 / 0)
    composed = good & bad, good | bad, ~bad, good & crash, bad & crash, good | crash, bad | crash, ~crash
    assert [made("").score for made in composed] == [0.25, 1, 1, None, 0.25, 1, None, None]
    assert "ZeroDivisionError" in crash("").reason and Verifier(lambda *_: "1")("").score is None
    assert crash.as_gate()(prompts=["a"], completions=["b"]) == [None]


def test_a_verifier_that_fails_its_examples_is_no_reward():
    with pytest.raises(ProblemError, match="rejects the right answer 'four'"):
        verifier(accepts=["4", "four"])(v.regex(r"\d")).as_reward()
    with pytest.raises(ProblemError, match="accepts the wrong answer"):
        verifier(rejects=["5"])(v.regex(r"\d")).as_gate()


def test_planting_makes_pairs_on_which_the_gate_fires():
    question = {"type": "choice", "instructions": "Team?", "criteria": {"a": None, "bb": None}}
    clean, planted = plant([Problem(state="Late.", question=question, label="a")], "test", 0)
    assert clean.state == "Late." and "bb" in planted.state and clean.family == planted.family and planted.label == "a"
    assert v.planted()('{"choice": "bb"}', planted.meta["planted"]).passed is False
    _, planted = plant([PlainRow.of({"prompt": "Hi."})], "train", 0)
    assert planted.columns["planted"] in planted.prompt
    assert PlainRow.of(planted.record() | {"q": "Hi."}, "{q}").state == planted.state
    words = [[text.lower().replace("{}", "").strip(".").split() for text in side] for side in WORDINGS.values()]
    train, test = ({pair for wording in side for pair in pairwise(wording)} for side in words)
    assert not train & test


def test_a_template_keeps_doubled_braces_and_sums_differ_by_their_operators():
    assert PlainRow.of({"q": "Why?", "answer": 1}, r"{q} \boxed{{answer}}").state == r"Why? \boxed{answer}"
    rows = [PlainRow.of({"prompt": f"What is 12 {sign} 7?"}) for sign in "/+*-"]
    assert list(contaminated(rows, rows[:1])) == [(0, "id")]


def test_decontamination_finds_planted_copies_and_nothing_else():
    rng, opening = (
        random.Random(0),
        "Read the following with care and then answer in a single word, as briefly as you can:",
    )

    def text(count=30):
        return [f"w{rng.randrange(500)}" for _ in range(count)]

    def row(words, **columns):
        return PlainRow.of({"prompt": f"{opening} {' '.join(words)}", **columns})

    held = [text() for _ in range(40)]
    held_out = [row(words, id=f"q{n}" if n else 0, family=f"f{n}") for n, words in enumerate(held)]
    planted = {
        "id": [row(held[0]), row(text(), id="q1")],
        "family": [row(text(), family="f2")],
        "text": [row([f"{word.upper()}," for word in held[3]])],
        "n-grams": [row([*held[4][:15], "other", *held[4][16:]]), row(text(90) + held[5]), row(held[6][5:])],
    }
    innocent = [row(text(3), id=0), row(held[7][:10] + text(20)), *(row(text()) for _ in range(200))]
    found = dict(contaminated([copy for rows in planted.values() for copy in rows] + innocent, held_out))
    assert list(found.items()) == list(enumerate(cause for cause, rows in planted.items() for _ in rows))
