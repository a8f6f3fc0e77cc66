"""From a reply to the LaTeX of its final answer, which math-verify then compares with the reference's.

A sentence is read as runs of mathematics, its values, between words. The mathematics is left whole. A word matters
only if `lexicon.py` lists it, and any other, in any language, just parts one value from the next.
"""
# ruff: noqa: RUF001

import re
from decimal import Decimal
from typing import NamedTuple

from problems.verifiers.answers import AND, MAYBE, OR, VERBOSE, Statement, stated
from problems.verifiers.lexicon import (
    ASIDE,
    BECAUSE,
    BOUND,
    BOUND_AFTER,
    CHECK,
    CORRECTION,
    FUNCTIONS,
    INSTEAD,
    MATCHES,
    NOT,
    NOT_AFTER,
    OPERATION,
    SCALES,
    UNIT,
    UNIT_PATTERNS,
    WRONG,
)
from problems.verifiers.marking import Mark
from problems.verifiers.maths_worker import compare
from problems.verifiers.notation import BOX, IN_TEXT, TEXT, normalised, unfenced

_LETTER = rf"[a-zÀ-ÖØ-öø-\u02af\u0370-\u1fff\u3040-\ud7ff{IN_TEXT}]"  # With the vowel signs that \w lacks
_OPERATOR = r"(?: [+*/^_=<>] | -\  | \\(?:cdot|times|div|pm|[lgn]eq?|in)\b )"
_TOKEN = re.compile(
    rf"""\\(?:begin|end)\{{[\w*]+\}} | \\[a-z]+ | {FUNCTIONS}            # Mathematics, though it is spelt in letters
    | (?P<unit> (?: (?<=[\d}}{BOX}]\ ) | (?<=pi\ ) | (?<=[\d{BOX}])(?![a-z]\b) )  # 3 m and 3km, but 3m is a product
        {UNIT} (?:\ ?\^\{{?[23]\}}?)? (?! \ *(?:{_OPERATOR}|[\\\d]) ) )
    | (?P<letters> {_LETTER}+ (?: '{_LETTER}+ | -{_LETTER}{{3,}} )* )""",
    VERBOSE,
)
_EXCLAMATION = re.compile(
    r"""(?<!\\) [!！]+ (?= [*_"]*                       # After any closing bold or quote,
        (?: \ *(?:\n|\Z|[^ -~×÷]) | \ +[A-Z] ) )       # the line ends, or an emoji or a new sentence follows.""",
    re.VERBOSE,
)
_WORKING = re.compile(
    r"""\A (?: [^a-z]* | (?:[*/+]|x\ [$\d]).* ) (?<![<>!])=\ *    # A calculation with no variable, as "9 * 2 = "
    (?= [^,]* (?:,\d{3})* \Z )                                    # Its result is one value.""",
    VERBOSE,
)
_EXPLANATION = re.compile(
    rf"""(?P<claim> \A\D*\d.*? ) (?: {BECAUSE} | \ [-–—]\ [a-z]{{3}} ) .*                      # 18 - she sells 9
    | (?P<result> \A\D*\d[^()]* ) \ \( (?!.*\d[a-z]) \$?\d [^()]* [*+/=×] [^()]* \) \W*\Z    # 18 (9 * 2)""",
    VERBOSE,
)
_CLAUSE_BREAK = r"""(?<![<>!])= | [:;&≈→⇒] | ,\  | \\\\
    | \\(?: approx | q?quad | implies | therefore | \w*arrow | (?:begin|end)\{.*?\} )"""
_DENIED_OR_CONTINUED = rf"""{NOT_AFTER} | (?:is|ist|est|es|é)?\W* {WRONG} \W*\Z    # 18 is wrong
    | {UNIT} \W* (?:{AND}\ )? \d+\ ?{UNIT}                                       # 5 hours and 30 minutes
"""
_SECOND_THOUGHT = rf"""(?: [.!?\n] \W* {OR}                                 # 18. Or it could be 20.
    | (?:[,;.!?\n]|{OR}) \W* (?:but\ )? (?:{MAYBE}|{CORRECTION}) )         # 18. Wait, it is 20.
    (?P<instead> (?s:.*) )"""


class Value(NamedTuple):
    maths: str
    before: str = ""  # The words since the last value
    after: str = ""  # The rest of the sentence


def mark_maths(reply: str, reference: str, question: str, seconds: float) -> Mark:
    truth = stated(reference)
    if not truth and not re.match(r"[A-Z][a-z]+ [a-z]+.*\d", reference, re.DOTALL):  # Unless it is a worked solution
        truth = Statement(reference, boxed=True)
    if "!" not in (truth.answer if truth else reference):  # With no factorial in sight, it ends a sentence.
        reply = _EXCLAMATION.sub(". ", reply)
    said = stated(reply)
    if truth and (words := _wording(truth.answer)):
        is_right = _wording(said.answer if said else reply) == words and not (said and _ends_in(NOT, said.before))
        return Mark(1) if is_right else Mark(0, f"its answer is not {words!r}")
    if said and not said.boxed and _wording(said.answer):  # As "the answer is an integer", after a box
        earlier = stated(reply[: reply.rfind(said.answer)])
        said = earlier if earlier and earlier.boxed else said

    if not (expected := _final_value(reference, truth)):
        return Mark(None, f"the reference {reference[:80]!r} has no answer that can be read")
    if not (found := _final_value(reply, said)):
        return Mark(0, "it gives no single answer")
    if unit := _unit(expected):
        if glued := re.fullmatch(r"([-\d.,]+)([a-zA-Z])", found.maths):  # Here 5m is no product.
            found = Value(glued[1], after=glued[2] + found.after)
        if _unit(found) not in ("", unit) and {unit, _unit(found)} not in ({"°", "°C"}, {"°", "°F"}):
            return Mark(0, "its answer is in another unit")
    gold = _latex(expected, is_one_number=False)
    answer = _latex(found, is_one_number=_is_number(gold))
    may_be_a_time = re.fullmatch(r"\d\d?:[0-5]\d", gold) and ":" in answer
    if may_be_a_time and answer.replace(" ", "").lstrip("0") != gold.lstrip("0"):
        return Mark(0, f"its answer is not {gold}")  # It may be a time, and as a ratio, 4:30 would equal 2:15.
    if _is_unworked(answer, gold, question):
        return Mark(0, f"{answer[:80]} is not worked out")
    return Mark(*compare(gold, answer, seconds))


def _final_value(text: str, statement: Statement | None) -> Value | None:
    """The value that is boxed or stated, or else that of the last sentence with any. None if it is hedged."""
    if statement and statement.boxed:
        value = _boxed_value(statement)
    else:
        sentences = _sentences(statement.answer) if statement else _sentences(text[-4000:])[::-1]
        claims = (_EXPLANATION.sub(r"\g<claim>\g<result>", sentence) for sentence in sentences)
        value = _single_value(next(filter(None, map(_values, claims)), []), is_stated=bool(statement))
    if not value or _ends_in(NOT, value.before) or _starts_with(_DENIED_OR_CONTINUED, value.after):
        return None
    return None if statement and _is_taken_back(value, normalised(statement.after[:4000])) else value


def _single_value(values: list[Value], is_stated: bool) -> Value | None:
    """The first value after a marker, or else the last result or value, if the others are only asides."""
    if not values or any(_has(f"{OR}|{MAYBE}|{INSTEAD}", value.before) for value in values[1:]):
        return None
    results = [place for place, value in enumerate(values) if _WORKING.match(value.maths)]
    if results and not is_stated:
        values = values[results[-1] :]  # What precedes a result is its working.
    leads = is_stated or bool(results)
    chosen = values[0 if leads else -1]
    rivals = [value for value in values if value.maths.strip("$") != chosen.maths.strip("$")]
    # An aside that follows the answer runs to the sentence's end.
    if not all(_has(ASIDE, rival.before) for rival in (rivals[:1] if leads else rivals)):
        return None
    is_bound = _ends_in(BOUND, chosen.before) or _has(BOUND_AFTER, chosen.after)
    return None if is_bound or _starts_with(OPERATION, chosen.after) else chosen


def _boxed_value(box: Statement) -> Value | None:
    """A box is the model's own delimiter, so only the mathematics that touches it is read with it."""
    inside = _values(normalised(box.answer).strip())
    inner = _single_value(inside, is_stated=True) if len(inside) == 1 else Value(unfenced(box.answer))
    if not inner:
        return None
    text = box.before[-1000:].replace(BOX, "") + BOX + box.after[:1000]
    outer = next(value for sentence in _sentences(text) for value in _values(sentence) if BOX in value.maths)
    left, _, right = outer.maths.replace("$", "").partition(BOX)
    left = re.split(_CLAUSE_BREAK, left, flags=VERBOSE)[-1].lstrip("# ").rstrip("\\")
    if re.fullmatch(r"[^\\]*[\w)] +\(?", left):  # As in "On day 3 □ remain"
        left = ""
    # A number after a space does not touch it either, as in "□ 3-digit primes".
    right, *later = re.split(rf"{_CLAUSE_BREAK} | \ +(?=[\d(])", right, maxsplit=1, flags=VERBOSE)
    maths = inner.maths
    if left.strip(" (") or right.strip(" )"):
        maths = left + (maths if re.fullmatch(r"[\w.]+", maths) else f"({maths})") + right
    currency = "$" * (f"${BOX}" in outer.maths and f"{BOX}$" not in outer.maths)
    return Value(currency + maths, outer.before + inner.before, inner.after + ("" if later else outer.after))


def _is_taken_back(value: Value, later: str) -> bool:
    """By "that is wrong", or by a second thought that ends at another number and is no mere check."""
    if _has(rf"[.,!\n]\W* (?:this|that)(?:\ answer)?(?:\ is|'s|\ was)\ {WRONG}", later):
        return True
    thought = found["instead"] if (found := re.search(_SECOND_THOUGHT, later, VERBOSE)) else ""
    given, numbers = (re.findall(r"\d+(?:[.,]\d+)*", text) for text in (value.maths, thought))
    is_check = _has(MATCHES, thought) or (_has(CHECK, thought) and set(given) <= set(numbers))
    finds_fault = _has(f"{NOT}|{WRONG}|{CORRECTION}|{INSTEAD}|should", thought)
    return not set(numbers[-1:]) <= set(given) and (finds_fault or not is_check)


def _sentences(text: str) -> list[str]:
    text = re.sub(r"(?m)^[ \t]*[-*+>] +(?!.*\n[ \t]*(?:\\\]|\$\$))", "", text)  # A list's bullets, outside a display
    return re.split(r"\n|[.?](?:\s|\Z)", normalised(text))


def _values(sentence: str) -> list[Value]:
    words = [token.span() for token in _TOKEN.finditer(sentence) if _is_word(token)]
    values, start, last_end = [], 0, 0
    for end, next_start in [*words, (len(sentence), 0)]:
        run = sentence[start:end].lstrip(" ,;:*—–").rstrip(" ,;:.*(/-—–")
        has_maths = re.search(rf"[\d\\{BOX}]|\w *[-+=<>/^] *\w", run) or (run and not words)
        is_power_of_a_word = start and re.fullmatch(r"\^\{?-?\d\}?\)?", run)
        if has_maths and not is_power_of_a_word:
            offset = sentence.index(run, start)
            values.append(Value(run, sentence[last_end:offset], sentence[offset + len(run) :]))
            last_end = offset + len(run)
        start = next_start
    return values


def _is_word(token: re.Match[str]) -> bool:
    """Rather than a variable, or a product such as xy."""
    before, after = token.string[: token.start()][-12:], token.string[token.end() :][:12]
    if not (name := token["letters"]):
        return bool(token["unit"] and not re.search(r"[a-z][_^]\{?\d\}? \Z", before))  # In r^2 h, h is no hour.
    if not name.isascii():
        return not re.fullmatch("[a-zA-Z]*[\u0370-\u03ff][a-zA-Z]*", name)  # One Greek letter is a variable.
    could_be_said = re.search("[aeiouA-Z]|^[bm]?y$|..y.|...y", name) and name not in ("abc", "abcd")
    if len(name) > 2:
        is_factor = len(name) == 3 and (re.search(r"[\d+^_{})]\Z", before) or re.match(r"[_^{}]| *\+", after))
        return bool(could_be_said and not is_factor)
    if _has(rf"(?:{_OPERATOR}|\\[a-z]+)\ *\Z | [^\s(,:*]\Z", before) or re.match(rf"\ *{_OPERATOR}", after, VERBOSE):
        return False
    if len(name) == 2 and not name.islower() and re.search(r"\d \Z", before):  # A unit's symbol, as in 5 GB
        return True
    # "is", "a" and "y" are words only where the sentence goes on.
    following = r"[,:.]? +\S|\$" if len(name) == 2 else rf" +(?:[$\d{BOX}]|{_LETTER}{{2}})|\$"
    return bool(could_be_said and re.match(following, after, re.IGNORECASE))


def _latex(value: Value, is_one_number: bool) -> str:
    """The value as math-verify reads it. Only where one number is expected can a comma be a decimal one."""
    maths = re.sub(r"\\?[$€£¥₹¢]|\A(?:≈|\\approx|=)", "", value.maths).strip()
    maths = _WORKING.sub("", maths)
    with_thousands = r"(\w ?= ?)?-?[1-9]\d{0,2}(,\d\d)*(,\d{3})+(\.\d+)?%?"  # 1,200 or 1,00,000
    if is_one_number and re.fullmatch(with_thousands, maths):
        maths = maths.replace(",", "")
    elif is_one_number and re.fullmatch(r"-?(\d+(\.\d{3})*,\d+|\d+(\.\d{3}){2,})%?", maths):  # 1.200,5 or 1.100.000
        maths = maths.replace(".", "").replace(",", ".")
    power, _ = _scale(value.after)
    maths += rf" \cdot 10^{{{power}}}" * bool(power)
    # Written out in full, 1.6 * 10^-19 and 1.6e-19 keep every digit.
    maths = re.sub(r"(?<=\d) *(?:\\cdot|\\times|[*×]) *10\^(?:\{(-?\d{1,3})\}|(-?\d{1,3})\b)", r"e\1\2", maths)
    scientific = r"(?<![\w.,/^])\d+(\.\d+)?[eE][+-]?\d{1,3}\b"
    maths = re.sub(scientific, lambda number: format(Decimal(number[0]), "f"), maths)
    maths = re.sub(r"(?<![\d./^])(\d+) +(\d+)/(\d+)", r"\1\\frac{\2}{\3}", maths)  # A mixed number
    return re.sub(r"(?<![\w^])(\d+)(?= *\(\d| +\d)", r"\1 \\cdot ", maths)  # The library would take 2(3) for one too.


def _scale(words: str) -> tuple[int, str]:
    """The power of ten with which they begin, as 5 for "hundred thousand", and the words that are left."""
    for power, names in SCALES.items():
        if found := _starts_with(names, words):
            more, rest = _scale(words[found.end() :][:100])
            return power + more, rest
    return 0, words


def _unit(value: Value) -> str:
    """The symbol of the unit that stands next to the value, with any power; or "" if it is not one that we know."""
    signs = re.findall(r"[€£¥₹¢°]|\$(?=[\d.])", value.maths.split("=")[-1].replace(r"\circ", "°"))
    words = "".join(signs[:1]) or _scale(value.after)[1].replace(IN_TEXT, "").strip()
    words = re.sub(r"\A(?:square|sq\.?) (\w+)", r"\1^2", re.sub(r"\Acubic (\w+)", r"\1^3", words))
    for symbol, names in UNIT_PATTERNS.items():
        if found := re.match(rf"{names} (?:\ *\^\{{?(?P<power>\d))?", words, VERBOSE):
            return symbol + (found["power"] or "")
    return ""


def _is_number(latex: str) -> bool:
    return bool(re.fullmatch(r"-?([\d.,]+(/\d+)?\\?%?|\d*\\[dt]?frac[{}\d]+)", latex))


def _is_unworked(answer: str, gold: str, question: str) -> bool:
    """A number is asked for, and the answer is a sum that is still to be done, or is copied from the question."""
    answer, gold = (re.sub(r"\s", "", side.split("=")[-1]) for side in (answer, gold))
    is_a_fraction = "/" in answer or "frac" in answer
    if not _is_number(gold) or (_is_number(answer) and not (is_a_fraction and gold.lstrip("-").isdigit())):
        return False
    arithmetic = r"-? [\d.,(]+ (?: \)* (?:[-+*/×÷·]|\\times|\\cdot|\\div) [\d.,(]+ )+ \)*"
    return bool(re.fullmatch(arithmetic, answer, VERBOSE)) or answer in "".join(question.split())


def _wording(answer: str) -> str | None:
    """An answer that is only words, such as "east", which math-verify would take for a product, equal to "seat"."""
    bare = TEXT.sub(r"\1", unfenced(answer)).strip(" .*!")
    is_words = re.fullmatch(r"[^\W\d_]+([ -][^\W\d_]+)*", bare) and not re.fullmatch(FUNCTIONS, bare)
    is_product = re.fullmatch(r"[a-z]{1,2}|([a-z] )+[a-z]", answer.strip("$ !")) or len(bare) == 1
    return bare.casefold() if is_words and not is_product else None


def _has(pattern: str, text: str) -> bool:
    return bool(re.search(pattern, text, VERBOSE))


def _starts_with(pattern: str, text: str) -> re.Match[str] | None:
    return re.match(rf"\W*(?:{pattern})", text, VERBOSE)


def _ends_in(pattern: str, text: str) -> bool:
    return _has(rf"{pattern} (?:\ (?:be|equals?|to))* [\s$*(\\]*\Z", text[-60:])
