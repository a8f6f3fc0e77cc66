"""From a stated answer to LaTeX for math-verify. Mathematics is left whole: these rules are for the words around it.

Where those words might change the value, there is no answer, as paying a wrong one does more harm than missing one.
"""

import re
from typing import NamedTuple

_FENCED = re.compile(r"\$\$(.+?)\$\$|(?<!\\)\$([^$\s][^$]*?)(?<![\s\\])\$(?!\d)|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.S)
_TEXT = re.compile(r"\\(?:text|textbf|textrm|mbox|mathrm)\s*\{([^{}]*)\}(\^\{?[23]\}?)?")
_FUNCTIONS = "sqrt|sinh?|cosh?|tanh?|sec|csc|cot|arcsin|arccos|arctan|log|ln|exp|pi"
_SHORT_WORDS = "is|in|of|to|so|as|at|it|on|by|if|no|or|we|he|an|be|do|up|my|me|us|i(?= [a-z]{2})|a(?= [a-z]{3}| \\d)"
# Letters that no sign or digit touches, and that are not a product such as xy or abc
_WORD = re.compile(
    rf"(?<![^\s(,*])(?!(?:{_FUNCTIONS}|abcd?)\b)(?:{_SHORT_WORDS}|(?=[a-z]*[aeiou])[a-z]{{3,}})(?:'\w+)?\b"
    r"(?![_^{}]|\s*\+)",
    re.IGNORECASE,
)
_UNITS = r"[ckm]m|[km]g|m[lL]|ft|in|yds?|lbs?|oz|hrs?|mph|kmh|sq|st|nd|rd|th|[ap]\.?m|[A-Z]{2,}s?|k[A-Z]h?"
# What may follow a number, if the reference is only a number
_UNIT = re.compile(
    rf"(?<=[\d}}])(?: *(?:{_UNITS})\b| +[mgshlL]\b| +[a-z]-[a-z]+|/[a-z]{{2,}}| +- +[a-z]{{2}}"
    r"| *\u00b0[CF]?| *[\u2600-\U0001ffff])"
)
_ASIDE = re.compile(r"(?<=\d) +\((?=\$?\d)(?=[^()]*[*+/=\u00d7][^()]*\)\W*$)|\. ")  # As in "18 (9 * 2)"
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_BOUND = re.compile(
    r"(?:\b(?:not|never|than|least|most|over|under|above|below|between|except|half of|twice|double|root of)|n't"
    r"|\d\D{0,20}\bor(?: \w+)?)(?: be| equal to)?\W*$",
    re.IGNORECASE,
)
_CHANGES_IT = re.compile(
    r"\W*(?:squared|cubed|factorial|dozen|halves|thirds?|quarters|\w+ths\b(?<!months)(?<!lengths)|below zero|is wrong"
    r"|and an? (?:half|third|quarter)|(?:times|plus|minus|over|or) (?:\\|[a-z]\b(?! )|the )|in \d+\W*$"
    r"|(?:times|plus|minus|over|root|mod|to|to the(?: power of)?|out of|divided by|multiplied by)\W+\d"
    r"|(?!(?:because|since|as|for|in|after|with|from|of|at|per|when|if|by|on)\b)[a-z]+ (?:and |[*+/] *)?\d)"
    r"|.*\b(?:or (?:more|less|fewer|so)\b|at (?:least|most)\b|(?:or|or about|maybe|perhaps|possibly)\b\W*\d"
    r"|(?:wait|actually)\b.*\d)",
    re.IGNORECASE,
)


class _Value(NamedTuple):
    before: str
    maths: str
    after: str


def expression(answer: str, is_latex: bool = False, for_a_number: bool = False) -> str | None:
    """The mathematics in a stated answer. None if it has none, or hedges. A box or a reference `is_latex`."""
    whole = _unfenced(answer)
    answer = _as_latex(whole)
    if for_a_number:
        answer = re.sub(r"\A(?:\u2248|\\approx|Rs\.?)\s*", "", answer)
    rules = [_WORD, *([_UNIT] if for_a_number else []), *([] if is_latex else [_ASIDE])]
    cut = min((prose.start() for rule in rules if (prose := rule.search(answer))), default=len(answer))
    found, rest = answer[:cut].rstrip(" (,;.:"), answer[cut:]
    if is_latex and re.search(r"[\d\\<>=]| [b-z]$", re.sub(r"\^\{?[23]\}?", "", rest)):
        return whole  # The words stand between two pieces of mathematics.
    if not found or (rest and found.isalpha()):
        values = {own.maths: own for own in _values(answer)}
        found, rest = _unless_bounded(*values.values()) if len(values) == 1 else ("", "")
    if not found or _CHANGES_IT.match(rest):
        return None
    while scale := re.match(rf"\W*({'|'.join(_SCALES)})s?\b", rest, re.IGNORECASE):
        found, rest = f"({found}) \\cdot 10^{{{_SCALES[scale[1].lower()]}}}", rest[scale.end() :]
    found = re.sub(r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([+-]?\d+)\b", r"(\1 \\cdot 10^{\2})", found)
    found = re.sub(r"(?<![\d./^])(\d+) +(\d+)/(\d+)", r"\1\\frac{\2}{\3}", found)
    # The library would add these up, as it does a mixed number.
    return re.sub(r"(?<![\w^])(\d+)(?= *\(\d| +\d)", r"\1 \\cdot ", found)


def closing_maths(text: str) -> str | None:
    """In a reply that states no answer: all of it, if it has no words, or else its last value and what follows that."""
    text = re.sub(r"<<[^<>]*>>", "", text.strip()[-4000:])  # GSM8K's notes for a calculator
    if "\n" not in text and not _WORD.search(_TEXT.sub("", text)):
        return text
    sentences = re.split(r"\n|(?<=[.?])\s", _FENCED.sub(lambda fenced: " ".join(fenced[0].split()), text))
    values = next(filter(None, (_values(_as_latex(_unfenced(own))) for own in reversed(sentences))), None)
    return " ".join(_unless_bounded(values[-1])) if values and _unless_bounded(values[-1])[0] else None


def wording(answer: str) -> str | None:
    """An answer that is only words, such as "east", which math-verify would take for a product, equal to "seat"."""
    bare = _TEXT.sub(r"\1", _unfenced(answer)).strip(" .*")
    is_words = re.fullmatch(r"[^\W\d_]+(?:[ -][^\W\d_]+)*", bare) and not re.fullmatch(_FUNCTIONS, bare)
    is_product = re.fullmatch(r"[a-z]{1,2}|(?:[a-z] )+[a-z]", answer.strip("$ ")) or len(bare) == 1
    return bare.casefold() if is_words and not is_product else None


def _unfenced(text: str) -> str:
    return _FENCED.sub(lambda fenced: fenced[fenced.lastindex or 0].strip(), text)


def _as_latex(answer: str) -> str:
    answer = re.sub(r"\\?[$€£¥₹]|[*`]{2}(?!\w)|(?<![\w)}])\*\*|`", "", answer)
    answer = re.sub(r"(?<!\\)\\[,;! ]|~|\\q?quad", " ", re.sub(r"(?<=\d)(?:\{,\}|,\\!)(?=\d)", ",", answer))
    answer = _TEXT.sub(_from_text, answer)
    answer = re.sub(r"(?:(?<!\\)sqrt|√)\s*(\([^()]*\)|\w+)", r"\\sqrt{\1}", _in_digits(answer)).replace("**", "^")
    answer = re.sub(r"(?<![\\a-z])pi\b|π", r"\\pi ", answer).replace("\u00b2", "^2").replace("\u00b3", "^3")
    # "2 and 5" and "x = 2 or x = 5" are lists.
    return re.sub(r"(?<=[\d})\]]),?\s+(?:and|or)\s+(?=[-\d\\(]|[a-z](?:_\w)?\s*=)", ", ", answer).strip()


def _from_text(found: re.Match[str]) -> str:
    """Words come out of \\text{}, to be read as words. After a number, a few letters there are a unit."""
    inside, power, before = found[1].strip(), found[2] or "", found.string[: found.start()].rstrip()
    if re.search(r"[_^{]$", before):
        return found[0]
    is_unit = re.fullmatch(r"[a-zA-Z]{1,2}(?:/\w+)?", inside) and inside not in ("e", "i", "or", "to", "am", "pm")
    if before[-1:] in set("0123456789}") and is_unit:
        return " units"
    return f" {inside} {power}" if before else inside + power


def _in_digits(text: str) -> str:
    minus = r"\bnegative +(?=\d)|(?<=is |to )minus +(?=\d)|\Aminus +|\u2212|(?<!\S)\u2013(?=\d)"
    text = re.sub(r"(?<=\d) *per ?cent\b", "%", re.sub(minus, "-", text, flags=re.IGNORECASE), flags=re.IGNORECASE)
    spaced = r"(?<![\d.,^_])\d{1,3}(?:[ \u00a0\u2009\u202f]+\d{3})+(?![\d/])"
    return re.sub(spaced, lambda number: "".join(number[0].split()), text)


def _values(sentence: str) -> list[_Value]:
    """The runs of mathematics between its words, from any equation's right side on."""
    values, start = [], sentence.rfind("=") + 1
    for word in [*_WORD.finditer(sentence, start), None]:
        end = word.start() if word else len(sentence)
        if re.search(r"[\d\\]", run := sentence[start:end].strip(" ,;.:!*").removesuffix("(").strip()):
            values.append(_Value(sentence[:start], run, sentence[end:]))
        start = word.end() if word else end
    return values


def _unless_bounded(value: _Value) -> tuple[str, str]:
    """The value and what follows it, or nothing after such words as "at least"."""
    return ("", "") if _BOUND.search(value.before[-60:]) else (value.maths, value.after)
