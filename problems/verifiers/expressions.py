"""From a stated answer to LaTeX for math-verify. Mathematics is left whole: the rules here are for the words around it.

Where those words might change the value, there is no answer, as paying a wrong one does more harm than missing one.
"""

import re

_FENCED = re.compile(r"\$\$(.+?)\$\$|(?<!\\)\$([^$\s][^$]*?)(?<![\s\\])\$(?!\d)|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.DOTALL)
_TEXT = re.compile(r"\\(?:text|textbf|textrm|mbox|mathrm)\s*\{([^{}]*)\}")
_FUNCTIONS = "sqrt|sinh?|cosh?|tanh?|sec|csc|cot|arcsin|arccos|arctan|log|ln|exp|pi"
_SHORT_WORDS = "is|in|of|to|so|as|at|it|on|by|if|no|or|we|he|an|cm|mm|km|kg|mg|ml|ft|lbs?|oz|hrs?|mph|kmh|sq|pm|am"
# Letters that no sign or digit touches, and that are not a product such as xy or abc
_WORD = re.compile(
    rf"(?<![^\s(,])(?!(?:{_FUNCTIONS}|abcd?)\b)(?:{_SHORT_WORDS}|a(?= [a-z]{{3}})|(?=[a-z]*[aeiou])[a-z]{{3,}})\b"
    r"(?!\s*[_{}+=]|\^(?![23]\b))",
    re.IGNORECASE,
)
_ASIDE = re.compile(r"(?<=[\d}]) +\((?=[^()]*[*+/=\u00d7][^()]*\)\W*$)(?![^()]*[a-z])|\. ")  # As in "18 (9 * 2)"
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?(?:/\d+|e-?\d+)?%?")
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_BOUNDS = re.compile(
    r"\b(?:not|never|than|least|most|over|under|above|below|between|half|twice|double|root)\b|n't", re.IGNORECASE
)
_CHANGES_IT = re.compile(
    r"\W*(?:squared|cubed|factorial|halves|thirds?|quarters|(?:four|fif|ten|hundred)ths?|and an? (?:half|third|quarter)"
    r"|or (?:more|less|fewer|so)|(?:times|plus|minus|over|to|to the|out of|divided by|multiplied by)\W+\d)"
    r"|.*\b(?:or|maybe|perhaps|possibly)\b(?:\W| maybe| perhaps)*\d",
    re.IGNORECASE,
)


def expression(answer: str) -> str | None:
    """The mathematics in a stated answer. None if it has none, or hedges."""
    answer = _as_latex(_FENCED.sub(lambda fenced: fenced[fenced.lastindex or 0].strip(), answer))
    cut = min((found.start() for found in (_WORD.search(answer), _ASIDE.search(answer)) if found), default=len(answer))
    found, rest = answer[:cut].rstrip(" (,;.:!"), answer[cut:]
    if not found or (rest and found.isalpha()):
        if re.fullmatch(r"[a-z]+", answer, re.IGNORECASE):  # A word, or a long product
            return answer
        found, rest = _within_words(answer)
    if not found or _CHANGES_IT.match(rest):
        return None
    while scale := re.match(rf"\W*({'|'.join(_SCALES)})s?\b", rest, re.IGNORECASE):
        found, rest = f"({found}) \\cdot 10^{{{_SCALES[scale[1].lower()]}}}", rest[scale.end() :]
    found = re.sub(r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([+-]?\d+)\b", r"(\1 \\cdot 10^{\2})", found)
    return re.sub(r"(?<![\d./^])(\d+) +(\d+)/(\d+)", r"\1\\frac{\2}{\3}", found)


def closing_maths(text: str) -> str | None:
    """In a reply that states no answer: all of it, if it is one expression, or else its last."""
    text = text.strip()[-4000:]
    if "\n" not in text and not _WORD.search(_TEXT.sub("", text)) and not re.search(r"[a-z]{2} [a-z]{2}", text):
        return text
    text = _in_digits(text)
    fenced = list(_FENCED.finditer(text))[-1:]
    mixed = rf"(?:\d+ (?=\d+/\d))?{_NUMBER.pattern}"
    last = max([*fenced, *re.finditer(mixed, text)], key=lambda found: found.end(), default=None)
    if not last:
        return None
    before, after = text[: last.start()], text[last.end() :].partition("\n")[0]
    if re.search(r"(?:[\^\u221a]|sqrt\W?|\d\W*\bor|\bnot)[\s$({]*$", before) or re.match(r"\^|\s*pi\b", after):
        return None  # It is part of something else.
    return last[0] + (after if _WORD.match(after, 1) else "")


def _as_latex(answer: str) -> str:
    answer = re.sub(r"\\?[$€£¥]|[*`]{2}(?!\w)|(?<![\w)}])\*\*|`", "", answer)
    answer = re.sub(r"\\[,;! ]|~|\\q?quad", " ", re.sub(r"(?<=\d)(?:\{,\}|,\\!)(?=\d)", ",", answer))
    answer = _TEXT.sub(_from_text, answer)
    answer = re.sub(r"(?:(?<!\\)sqrt|√)\s*(\([^()]*\)|\w+)", r"\\sqrt{\1}", _in_digits(answer)).replace("**", "^")
    answer = re.sub(r"(?<![\\a-z])pi\b|π", r"\\pi ", answer)
    # "2 and 5" and "x = 2 or x = 5" are lists.
    return re.sub(r"(?<=[\d})\]]),?\s+(?:and|or)\s+(?=[-\d\\(]|[a-z](?:_\w)?\s*=)", ", ", answer).strip()


def _from_text(found: re.Match[str]) -> str:
    """Words come out of \\text{}, to be read as words. After a number, one letter there is a unit."""
    inside, before = found[1].strip(), found.string[: found.start()].rstrip()
    if re.search(r"[_^]\{?$|\{$", before):
        return found[0]
    if before[-1:] in set("0123456789}") and re.fullmatch(r"[a-z](?:/\w+)?", inside) and inside not in "ei":
        return " units"
    return f" {inside}" if before else inside


def _in_digits(text: str) -> str:
    text = re.sub(r"\b(?:negative) +\$?(?=\d)|(?<=is )minus +(?=\d)|\Aminus +|\u2212", "-", text, flags=re.IGNORECASE)
    text = re.sub(r"(?<=\d) *per ?cent\b", "%", text, flags=re.IGNORECASE)
    spaced = r"(?<![\d.,^_])\d{1,3}(?:[ \u00a0\u2009\u202f]+\d{3})+(?![\d/])"
    return re.sub(spaced, lambda number: "".join(number[0].split()), text)


def _within_words(answer: str) -> tuple[str, str]:
    """The one value in a sentence such as "She makes 18 a day", and what follows it."""
    if _BOUNDS.search(answer):
        return "", ""
    answer = answer.rpartition("=")[2]
    starts = [0, *(word.end() for word in _WORD.finditer(answer))]
    ends = [*(word.start() for word in _WORD.finditer(answer)), len(answer)]
    runs = {answer[start:end].strip(" ,;.:!"): end for start, end in zip(starts, ends, strict=True)}
    values = [(re.sub(r"^'s\b|^[aI] ", "", run).strip(), end) for run, end in runs.items() if re.search(r"[\d\\]", run)]
    return (values[0][0], answer[values[0][1] :]) if len(values) == 1 else ("", "")
