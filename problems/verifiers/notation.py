"""The many ways to write mathematics in a sentence, brought to the one that `expressions.py` reads."""
# ruff: noqa: RUF001

import re
import unicodedata
from collections.abc import Callable

from problems.verifiers.answers import AND, OR, VERBOSE, any_of
from problems.verifiers.lexicon import MINUS, PERCENT

BOX = "□"  # It stands for the box in its sentence.
IN_TEXT = "\u200b"  # An invisible letter, which marks a word that came out of \text{}
_FENCED = re.compile(
    r"""\$\$(.+?)\$\$ | \\\((.+?)\\\) | \\\[(.+?)\\\]
    | (?<!\\)\$ ([^$\s][^$]*?) (?<![\s\\])\$(?!\d)    # But not the text between two prices""",
    VERBOSE | re.DOTALL,
)
TEXT = re.compile(r"(?<![_^{]) \\(?:text|textbf|textrm|mbox|mathrm) \s* \{ ([^{}]*) \}", VERBOSE)


def _from_text(found: re.Match[str]) -> str:
    """After a number, even a single letter in \\text{} is a word, unless it is one of the upright constants."""
    inside, before = found[1].strip(), found.string[: found.start()].rstrip()[-3:]
    is_unit = re.search(rf"([\d}}){BOX}]|\\pi)\Z", before) and re.fullmatch(
        r"(?![eid]\Z|or)[a-zA-Z]{1,2}(/\w+)?", inside
    )
    return f" {IN_TEXT * bool(is_unit)}{inside} "


# Each way of writing something, and the one way in which it is then read. They apply in order.
_SPELLINGS: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"<<[^<>]*>> | </?answer>", ""),  # The first are GSM8K's notes for a calculator.
    (r"[⁻⁰¹²³⁴-⁹]+", r"^{\g<0>}"),
    (r"[¼-¾⅐-⅞]", r" \g<0>"),
    (r"[，、،]", ", "),
    (r"[。।]", ". "),
    (r"[^\0-\x7f]+", lambda found: unicodedata.normalize("NFKC", found[0]).translate(str.maketrans("−⁄’٫", "-/'."))),
    (r"\d", lambda digit: str(int(digit[0]))),  # Of any script
    (r"\*\*(?![a-z\d(]) | (?<![a-z\d)}])\*\* | __ | [`\"“”☀-➿🀀-🫿\ufe0f]", ""),  # Bold, quotes and emoji
    (r"\*\*", "^"),
    (r"(?<=\d) (?:\{,\}|,\\!) (?=\d)", ","),
    (r"(?<!\\)\\[,;! ] | ~ | \\displaystyle", " "),
    (TEXT.pattern, _from_text),
    (r"\ +", " "),
    (r"\^\{?\\circ\}? \ * (?=\u200b?[CF]\b) | °\ *", " °"),
    (rf"{MINUS}\ *(?=[\d{BOX}]) | (?<!\S)–(?=\d)", "-"),
    (rf"(?<=[\d{BOX}])\ *{PERCENT}", "%"),
    (r"(?<![\d.,^_]) \d{1,3} (?:\ +\d{3})+ (?![\d/])", lambda number: number[0].replace(" ", "")),  # 12 000
    (r"(?<=\d)\ *x\ *(?=10\^)", r" \\times "),
    (r"(?:(?<!\\)sqrt|√) \s* (\([^()]*\)|\w+)", r"\\sqrt{\1}"),
    (rf"(?<!\\){any_of('pi, π')}\ ?", r"\\pi "),
    # "2 and 5" and "x = 2 or x = 5" are lists. Spanish's "y" and Italian's "e" could be variables before a sign.
    (rf"(?<=[\d}})\]]),?\ * (?![ey]\ *[-\\]|[ey]\S) (?:{AND}|{OR})\ * (?=[-\d(\\]|[a-z](?:_\w)?\ *=)", ", "),
]


def normalised(text: str) -> str:
    text = unfenced(text)
    for spelling, usual in _SPELLINGS:
        text = re.sub(spelling, usual, text, flags=VERBOSE)
    return text


def unfenced(text: str) -> str:
    return _FENCED.sub(lambda fenced: " ".join(fenced[fenced.lastindex or 0].split()), text)
