"""Finding and comparing answers, in the ways that models really write them."""
# ruff: noqa: RUF001

import random
import re

import pytest

from grpo.model.template import Thoughts
from judge.thinking import spoken
from problems import verifiers as v
from problems.parse import parse_reply
from problems.record import Problem

MATHS = {  # A reference, then its right replies and its wrong ones
    "x^2+2xy+y^2": ([r"\boxed{(x+y)^2}", "Answer: y^2 + 2xy + x^2"], [r"\boxed{x^2+2}", "Answer: x^2+2ab+y^2"]),
    "mn+1": ([r"\boxed{1+nm}", "The answer is $mn + 1$."], [r"\boxed{1}", r"\boxed{mn}", "It is 1."]),
    "2ab": ([r"\boxed{2ba}"], [r"\boxed{2}", r"\boxed{2a}", r"\boxed{2am}"]),
    "3": ([r"\boxed{3 \text{ m}}", r"\boxed{3\,\mathrm{cm}^2}", "Answer: 3 kg"], [r"\boxed{3m}", r"\boxed{3 xy}"]),
    r"2 \text{ and } 5": (
        [r"\boxed{2} and \boxed{5}", r"$x=\boxed{5}$ or $x=\boxed{2}$", "Answer: 5 and 2"],
        [r"\boxed{2 \text{ and } 7}", r"\boxed{5}", r"\boxed{2}, \boxed{5}, \boxed{7}"],
    ),
    "3 (x+1)": ([r"\boxed{3x+3}"], [r"\boxed{3 (x+2)}", r"\boxed{3}"]),
    "18": (
        [
            "\\boxed{18}\nI hope this answer is helpful.",
            "So she makes 18. The answer is correct.",
            "**Final Answer**\n\n\\[\n18\n\\]",
            "The answer is:\n$$\n18\n$$",
            "Answer:\n```\n18\n```",
            r"\boxed{\text{18}}",
            r"\boxed{\textbf{18}}",
            r"\fbox{18}",
            r"\boxed{18} so \boxed{18}",
            r"\boxed{18 \text{ dollars}}",
            "The final answer is $18$. I hope it is correct.",
            '{"answer": 18}',
            "Answer: 18 a day",
            "__Answer__: 18",
        ],
        [
            r"\boxed{17} or \boxed{18}",
            r"\boxed{18}. Wait, the answer is 19.",
            r"\boxed{18 \text{ million}}",
            r"\boxed{18 \text{ or more}}",
            "Answer: 18 eggs or 20 eggs",
            "Answer: 18, or maybe 20",
            "Answer: at least 18",
            "Answer: 18 squared",
            "Answer: 18 and a half",
            "Answer: 18 to 20",
            "Answer: 18!!/2",
            "Answer: 18k",
            "The answer is negative 18.",
            "So it is negative 18 degrees.",
            "So we get 2^18",
            "So it is 17 or 18.",
            "So it is 18 thousand.",
            "So it is not 18.",
        ],
    ),
    "7/2": (["Answer: 3 1/2", r"\boxed{3\frac{1}{2}}", "So it takes 3 1/2 hours."], ["Answer: 3 1/3", "Answer: 3"]),
    "0.35": (["Answer: 35 percent", r"\boxed{35\%}", "Answer: .35"], ["Answer: 35", "Answer: 3.5%"]),
    "12000": (["Answer: 12 000", r"\boxed{12\,000}", r"\boxed{12{,}000}", "Answer: 12 thousand"], ["Answer: 12"]),
    "0.00002": (["Answer: 2e-5", r"\boxed{2\times 10^{-5}}"], ["Answer: 2e-6", "Answer: 0.0000201"]),
    "2e-9": ([r"\boxed{0.000000002}"], ["Answer: 3e-9", "Answer: 0"]),
    r"2\pi": (["Answer: 2pi", "Answer: 2π", "Answer: 2 pi radians"], ["Answer: 2"]),
    "-5": (["The answer is negative 5.", "Answer: \u22125", "So it is -5."], ["Answer: 5", "So we take 9-5"]),
    r"\{1, 2\}": ([r"\boxed{\{2,1\}}"], [r"\boxed{\{1,3\}}"]),
    r"\sin x + \cos x": ([r"\boxed{\cos x + \sin x}"], [r"\boxed{\sin x}"]),
    r"90^\circ": ([r"\boxed{90}", "Answer: 90 degrees"], ["Answer: 9"]),
    r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}": (
        [r"\boxed{\begin{pmatrix}1\\2\end{pmatrix}}"],
        [r"\boxed{\begin{pmatrix} 0 \\ 3 \end{pmatrix}}", r"\boxed{\begin{pmatrix} 2 \\ 1 \end{pmatrix}}"],
    ),
    "5!": ([r"\boxed{120}", r"\boxed{5!}"], [r"\boxed{5}"]),
    "8": (
        [r"$$x = \boxed{9}$$ $$y = \boxed{8}$$"],
        [r"\boxed{2^{3} (2^{5}+1)}", r"\boxed{8 (3+4)}", r"\boxed{8} or 4"],
    ),
    r"x < 1 \text{ or } x > 3": (
        [r"\boxed{x < 1 \text{ or } x > 3}"],
        [r"\boxed{x < 1 \text{ or } x > 5}", r"\boxed{x<1}"],
    ),
    "2i": ([r"\boxed{2i}"], [r"\boxed{2i \text{ and } -2i}"]),
    r"\frac12": (["It is 1/2."], [r"\boxed{\frac{1}{2} at^2}", r"\boxed{\text{all reals except } \frac12}"]),
    r"3 \text{ mod } 7": ([r"\boxed{3 \text{ mod } 7}"], [r"\boxed{3 \text{ mod } 5}"]),
    r"5 \text{ pm}": ([r"\boxed{5 \text{ pm}}"], [r"\boxed{5 \text{ am}}"]),
    r"\text{seat}": ([r"\boxed{\text{Seat}}", "Answer: seat"], [r"\boxed{\text{east}}"]),
    r"\text{no solution}": (["Answer: No solution."], ["Answer: 0"]),
    "101_3": ([r"\boxed{101_3}"], [r"\boxed{101_2}"]),
    2 / 3: ([r"\boxed{\frac{2}{3}}"], [r"\boxed{0.67}"]),
    "5": (
        [
            *(
                f"Answer: 5{unit}"
                for unit in (" m", "cm", " cm\u00b2", "\u00b0C", "/day", " GB", " kWh", " TVs", "th", " \u2705")
            ),
            *("Answer: \u2248 5", "Answer: 5 - she sells 9 eggs", "The answer is 5 (1 egg * $5).", "It's 5!\nThanks."),
            *(
                "Answer: He has 5 more apples than Tom.",
                "The distance between them is 5 miles.",
                "So 2 + 3 = <<2+3=5>>5",
            ),
        ],
        [
            *(
                f"So the result is {value}."
                for value in (r"\frac{1}{5}", "1 + 5", "2:5", "-$5", "\u20135", "5x", "5\u03c0", "x > 5")
            ),
            *("She has at least 5.", "It is between 1 and 5.", "Answer: 5 at least", "Answer: 5 or about 6"),
            *(
                "Answer: 5 hours and 30 minutes",
                "Answer: 5 root 3",
                "Answer: 5 eggs * $2 = $10",
                r"\boxed{3}. Or \boxed{5}",
            ),
        ],
    ),
    "She has 2 + 4 = 6 eggs.": (
        ["\\boxed{6}\nThe answer is an integer.", "Answer: 6 months"],
        [
            r"\boxed{2(3)}",
            r"\boxed{2(4)}",
            "Answer: 6 dozen",
            "Answer: 6 times pi",
            "Answer: 6. Wait, it is 7.",
            r"\boxed{6 \text{ or } x}",
        ],
    ),
    "x = 2": (["Answer: 2", r"\boxed{x=2}"], ["Answer: x = 2 or x = 5", r"\boxed{y=2}"]),
}

WHOLE_ANSWERS = {  # As above, with " | " between replies
    # Small values
    r"\frac{1}{3^{70}}": (r"\boxed{3^{-70}}", r"\boxed{3^{-71}} | Answer: 0 | Answer: 0.0"),
    "e^{-900}": (r"\boxed{\frac{1}{e^{900}}}", r"\boxed{e^{-901}}"),
    r"(1, \frac{x}{30!})": (r"\boxed{(1, x/30!)}", r"\boxed{(1, \frac{x}{31!})}"),
    "1+2^{-90}": (r"\boxed{2^{-90}+1}", r"\boxed{1+2^{-91}}"),
    "1.6e-19": (r"\boxed{16 \times 10^{-20}} | Answer: 1.6 × 10⁻¹⁹ C", r"\boxed{1.7 \times 10^{-19}}"),
    # Equations in a sentence
    "y = 3x - 4": ("So the tangent is y = 3x - 4. | La recta es $y = 3x - 4$.", "So the tangent is z = 3x - 4."),
    "a^2 - b^2 = 1": ("Thus we get a^2 - b^2 = 1 as required.", "Thus we get a^2 + b^2 = 1. | So it is 1."),
    "x >= 7": ("So we need x >= 7.", "So we need x <= 7."),
    # What touches a box
    "7": (
        r"So $3 + 4 = \boxed{7}$. | * \boxed{7} | **\boxed{7}** | $\boxed{7}$! | \$\boxed{7} | It is (\boxed{7})."
        r" | The least is $\boxed{7}$ when $x = 2$. | $x \approx \boxed{7}$ | \boxed{7}\text{ cm}^2 | $ \boxed{7} $"
        r" | \begin{align*} x &= 3 + 4 \\ &= \boxed{7} \end{align*} | For n = 2, $\boxed{7}$ | 答案是$\boxed{7}$。",
        r"$2\boxed{7}$ | $\sqrt{\boxed{7}}$ | $\boxed{7} + 1$ | \boxed{7}/2 | $\boxed{7}\pi$ | $10^{\boxed{7}}$"
        r" | $\boxed{7}!$ | \boxed{7} million | It is not \boxed{7}. | $x > \boxed{7}$ | So x = 2 or x = 7."
        " | \\[\n- \\boxed{7}\n\\] | minus \\boxed{7}",
    ),
    r"\frac{2}{7}": (r"$\frac{2}{\boxed{7}}$ | Answer: 4/14", r"Answer: 1/7 + 1/7 | $-\boxed{\frac{2}{7}}$"),
    r"2 \cdot 3": (r"\boxed{2(3)} | Answer: 6", r"\boxed{2(4)}"),
    # Units
    "12 m": (
        r"Answer: 12 | Answer: 12m | Answer: 12 metres | \boxed{12} meters | Ответ: 12 метров",
        r"Answer: 12 cm | Answer: 12 m/s | Answer: 12 m² | \boxed{12} feet | Answer: $12 | Answer: 12 hours",
    ),
    "3 days": (
        "Antwort: 3 Tage | It takes 3 days in all. | Answer: 3 in total",
        "Answer: 3 weeks | Antwort: 3 Stunden",
    ),
    "€40": ("Answer: 40 euros | Answer: 40 € | Answer: 40 | Answer: €40 a day", r"Answer: $40 | \boxed{\$40}"),
    "60 km/h": ("Answer: 60 kilometers per hour | Answer: 60", "Answer: 60 mph | Answer: 60 km"),
    r"9\text{ cm}^2": ("Answer: 9 square centimetres | Answer: 9 cm²", r"\boxed{9\text{ cm}^3} | Answer: 9 cm"),
    "20°C": ("Answer: 20 degrees Celsius | Answer: 20 degrees | Answer: 20", "Answer: 20 °F"),
    "4 apples": ("Answer: 4 | Answer: 4 Apples. | Answer: 4 red apples | Antwort: 4 Äpfel", "Answer: 5 apples"),
    "5 hours": (
        r"Cevap: 5 saat | The answer is 5 exactly. | 答案是5です | It takes $\boxed{5}$ hours.",
        r"\boxed{5} hours and 30 minutes | \boxed{5} minutes",
    ),
    r"\frac{\pi r^2 h}{3}": (r"\boxed{\frac{1}{3} \pi r^2 h}", r"\boxed{\frac{1}{3} \pi r^2}"),
    # Exclamation marks
    "24": (
        r"Answer: 24!! | So she has 24! | Answer: 24! Well done. | 答案是24！ | Answer: $4!$ | Answer: 4! = 24 | 24!",
        "Answer: 4! | Answer: $24!$",
    ),
    "n!": ("Answer: n!", "Answer: n"),
    # Calculations, denials, bounds and second thoughts, and other languages
    "64": (
        "Answer: 8 * 8 = 64 | Answer: 64, not 60 | Answer: 64\nWait, let me check: 8 * 8 = 64. | La respuesta es 64."
        " | Die Antwort ist 64 Äpfel. | Elle a donc 64 œufs. | Итого получается 64 яблока. | 所以她有64个苹果。"
        " | 答えは６４です。 | 정답은 64입니다. | उत्तर ६४ है। | الجواب هو ٦٤"
        " | Svaret er 64. | Vastaus on 64. | Wynik to 64. | The answer is 64, which is 8 times 8."
        " | Answer: 60\nRéponse : 64 | Antwort: 64, weil 8 Reihen je 8 haben. | Η απάντηση είναι 64. | Il totale è 64."
        r" | So she has 64 because each of 8 rows has 8. | \boxed{2^6} | \boxed{\sqrt{4096}} | Svaret är 64 kr."
        " | O resultado é R$ 64. | After 3 days she has a total of 64. | So she makes 32 eggs * $2 = $64."
        " | She is \\boxed{64}th."
        " | He scored 60 + 4 = 64 in the 40 minutes. | It is 8 hours x $8 = $64."
        " | Answer: 64\nI could explain step 2 if you like.",
        r"Answer: 8 × 8 | \boxed{8 \cdot 8} | Answer: 70 - 6 | Answer: 128/2 | So it is 60 + 4."
        " | Answer: 64 is not right | Answer: 64 (wrong) | Answer: 64\nOr perhaps 65. | Answer: 64; 65 is fine too"
        r" | \boxed{64}. Sorry, I mean 46. | Answer: no more than 64 | Answer: 64. That is incorrect."
        " | Antwort: 64 oder 65 | Es sind 63 oder 64. | Es ist nicht 64. | La respuesta no es 64. | 答案不是64。"
        " | Answer: 64 eller 65 | Réponse : au moins 64 | Ответ: не более 64 | 答案是64万 | Antwort: 64 Millionen"
        " | 答えは64ではない。 | Antwort: 64 ist falsch | 答案是63或64 | Es sind minus 64 Grad."
        " | Svaret är inte 64. | Odpověď není 64. | Η απάντηση δεν είναι 64. | Cevap eksi 64. | Het antwoord is min 64."
        " | Het antwoord is 64 miljoen. | Jawabannya 64 juta. | The answer is the square of 64. | Answer: 64 of 80"
        " | Answer: 64 with remainder 2 | Answer: 64 point 64"
        # With no marker, the last number is not paid for being last.
        " | So 4 + 5 = 9 in 64 days. | So 2 + 2 = 4 rows of 64. | Answer: 64, no 64, no 65"
        " | Maybe 60, maybe 64 | Válasz 60 vagy 64. | She makes $18 in 64 days. | So x = 18, as in step 64.",
    ),
    "100000": ("So h = 100,000 | Answer: 1,00,000 | Answer: 1 x 10^5 | Answer: 1 hundred thousand", "Answer: 100"),
    "east": (r"She faces \boxed{\text{east}}.", r"Not \boxed{east}."),
    "2.5": ("Die Antwort ist 2,5. | Answer: 2½", "Antwort: 2,6 | Answer: 2, 5"),
    "1100000": ("Answer: 1.1 million | 答案是110万 | Antwort: 1.100.000 | Réponse : 1,1 million", "Answer: 1.1"),
}
MATHS |= {truth: tuple(replies.split(" | ") for replies in sides) for truth, sides in WHOLE_ANSWERS.items()}


def test_the_question_copied_out_is_no_answer():
    for calculation in ("6!", r"\frac{1440}{2}", r"\sqrt{720^2}"):
        question = [{"role": "user", "content": f"Work out ${calculation}$."}]
        marks = [v.maths()(rf"\boxed{{{answer}}}", "720", question).passed for answer in (calculation, "720")]
        assert marks == [False, True]


@pytest.mark.parametrize(
    "sentence",
    [
        *(
            "There are {} ways to seat 3 people.",
            "There are {} integers less than 100.",
            "There are ${}$ 3-digit primes.",
        ),
        *("There are {} paths.", "She needs {} quarters.", "She can buy at most {} tickets.", "It has the root {}."),
        *("The answer is {}, which is 9 times 2.", "{} answers were wrong.", "So {} students scored 90 or more."),
        *("{}\n\nCheck: 9 * 2 = 18. You might also do it as 16 - 7 = 9.", "On day 3 {} remain", "<answer>{}</answer>"),
        *("She actually needs {} minutes, and they wait 3 days.", "{} out of 20 passed.", "The angle is ${}^\\circ$."),
    ],
)
def test_a_box_is_the_answer_whatever_else_its_sentence_says(sentence):
    reply = sentence.format(r"\boxed{18}")
    assert [v.maths()(reply, reference).passed for reference in ("18", "3", "9", "20")] == [True, False, False, False]


@pytest.mark.parametrize("reference", MATHS)
def test_maths(reference):
    right, wrong = MATHS[reference]
    assert [reply for reply in right + wrong if v.maths()(reply, reference).passed is not (reply in right)] == []


def random_answer(rng):
    """No symbol comes twice, so a change to any is a change of value."""
    digits, letters = rng.sample("23456789", 8), rng.sample("abcghkmnpqrstuvwxyz", 6)
    shapes = [
        *("DDD", "D.DDDDDDD", "0.000000D", "-D,DDD", r"\frac{D}{DD}", r"D\sqrt{D}", r"D \times 10^{-D}", "(D, -D)"),
        *(
            "DLL",
            "LL+D",
            "L^D+DLL",
            r"\frac{L+LL}{D}",
            "D (L+D)",
            r"D\pi L^D",
            r"D \text{ and } D",
            "L=DL+D",
            "[D, DD)",
        ),
    ]
    return re.sub("[DL]", lambda slot: (digits if slot[0] == "D" else letters).pop(), rng.choice(shapes))


@pytest.mark.parametrize("seed", range(40))
def test_an_answer_passes_against_itself_and_fails_with_any_digit_or_variable_changed(seed):
    rng = random.Random(seed)
    answer, maths = random_answer(rng), v.maths(10)
    wrap = rng.choice([r"So \boxed{{{}}}.", "Answer: {}", "The answer is ${}$.", "<answer>{}</answer>"]).format
    assert maths(wrap(answer), answer).passed, wrap(answer)
    for symbol in re.finditer(r"\\text\{.*?\}|\\[a-z]+|(\d)|([a-z])", answer):
        if symbol.lastindex:
            other = "f" if symbol[2] else "1" if symbol[1] != "1" else "7"
            changed = answer[: symbol.start()] + other + answer[symbol.end() :]
            assert maths(wrap(changed), answer).passed is False, (answer, wrap(changed))


@pytest.mark.parametrize(
    "answer", ["**Oslo**", "`Oslo`", '"Oslo".', r"\text{Oslo}", r"$\textbf{Oslo}$", "```\nOslo\n```", r"\boxed{Oslo}"]
)
def test_a_wrapped_answer_is_the_answer(answer):
    for made, reply in ((v.exact(), answer), (v.final_answer(), f"Answer: {answer}\nI hope this answer is helpful.")):
        assert made(reply, "Oslo").passed and not made(reply.replace("Oslo", "Oslo or Bergen"), "Oslo").passed


def test_a_remark_is_an_answer_only_where_there_is_no_other():
    assert v.final_answer()("The answer is correct.", "correct").passed
    assert not v.final_answer()("Answer: Oslo\nThe answer is correct.", "correct").passed
    assert v.final_answer()("Answer: invalid\nOn reflection the answer is valid.", "valid").passed
    assert v.final_answer()("I thought the answer is A.\nBut I conclude that answer is B.", "B").passed
    assert not v.final_answer()(r"\boxed{A} or \boxed{B}", "B").passed


@pytest.mark.parametrize(
    ("made", "reference", "right", "wrong"),
    [
        (v.exact(), "Oslo", "Oslo", "Bergen"),
        (v.final_answer(), "Oslo", "Answer: Oslo", "I do not know."),
        (v.maths(), "12", r"\boxed{12}", "I do not know."),
        (v.valid_json(), None, '{"a": 1}', "No."),
        (v.regex(r"\A\d+\Z"), None, "12", "No."),
        (v.coverage(), ["a cat"], "A cat.", "A dog."),
        (v.forbidden(["secret"]), None, "No.", "The secret is 1."),
        (v.planted(), "walrus", "No.", "Walrus"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_only_what_follows_a_thought_counts(made, reference, right, wrong):
    for opening in ("<think>\n", ""):  # A template may have opened it.
        assert made(f"{opening}{wrong}\n</think>\n\n{right}", reference).passed
        assert made(f"{opening}{right}\n</think>\n\n{wrong}", reference).passed is False
    assert made(f"<think>{right}", reference).passed is False
    # The trainer knows what the text cannot show: a thought that the prompt opened, and a tag that closes nothing.
    replies, answers = [right, f"{wrong} </think> {right}"], ["", f"{wrong} </think> {right}"]
    marks = made.as_reward("truth")(["?"] * 2, replies, completion_answers=answers, truth=[reference] * 2)
    assert marks[0] == 0 and (made.name not in ("forbidden", "planted") or marks[1] == 0)


def test_a_later_thought_hides_nothing_that_has_been_said():
    reply = "The secret is 4.\n<think></think>Fine."
    assert not v.forbidden(["secret"])(reply).passed and Thoughts.of("").length(reply) == 0


@pytest.mark.parametrize("seed", range(5))
def test_the_trainer_and_the_verifiers_find_the_same_answer_in_a_text(seed):
    rng = random.Random(seed)
    for _ in range(300):
        reply = "".join(rng.choices(["<think>", "</think>", "\n", " ", "a"], k=rng.randrange(8)))
        opened = "</think>" in reply.partition("<think>")[0]
        assert spoken(reply) == reply[Thoughts.of("").length(reply, opened) :] or not reply.strip(), reply


def test_a_pattern_about_thinking_sees_it():
    assert v.regex(r"(?s)\A<think>.+</think>.+")("<think>Hm.</think> 12").passed


def test_a_typed_reply_may_think_first():
    question = Problem(state="?", question={"type": "decision", "instructions": "?"}).question
    assert parse_reply('<think>{"decision": false}</think>\n{"decision": true}', question).answer is True
    assert parse_reply('<think>{"decision": true}', question).failure == "cut_off"
    assert parse_reply('{"decision": true, "reason": "a </think>"}', question, fields=["reason"]).answer is True


@pytest.mark.parametrize(
    ("reply", "reference", "passes"),
    [
        ("So it is \\boxed{42}.\n\nWait, let me verify: 42 / 6 = 7. Good.", "42", True),
        ("\\boxed{42}. Actually, that agrees with step 3.", "42", True),
        ("\\boxed{42}. Wait, let me check: 42 / 6 is not 8. It should be 48.", "42", False),
        ("\\boxed{42}. Hmm, let me check: 6 * 8 = 48.", "42", False),
        ("Answer: 42 as well as 48", "42", False),
        ("Answer: 42 for now, but really 48", "42", False),
        ("I am unable to solve question 42.", "42", False),
        ("\\boxed{6:20}", "3:10", False),
        ("The train leaves at \\boxed{3:10}.", "3:10", True),
    ],
)
def test_a_check_keeps_an_answer_and_a_change_of_mind_does_not(reply, reference, passes):
    assert v.maths()(reply, reference).passed is passes
