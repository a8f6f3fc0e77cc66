"""From a reply to LaTeX for math-verify. A sentence is runs of mathematics, which are left whole, between words.

Where those words might change the value, there is no answer, as paying a wrong one does more harm than missing one.
"""

import re
import unicodedata
from decimal import Decimal
from typing import NamedTuple

from problems.verifiers import words
from problems.verifiers.answers import Statement

_BOX, _IN_TEXT = "\u25a1", "\u200b"  # They stand for a box in its sentence, and before a word that was in \text{}.
_LETTER = r"[a-zA-Z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u02af\u0370-\u1fff\u200b\u3040-\ud7ff]"
_TOKEN = re.compile(rf"\\(?:begin|end)\{{\w+\}}|\\[a-zA-Z]+|\u00b0[CF]\b|{_LETTER}+(?:'{_LETTER}+|-{_LETTER}{{3,}})*")
_FENCED = re.compile(r"\$\$(.+?)\$\$|(?<!\\)\$([^$\s][^$]*?)(?<![\s\\])\$(?!\d)|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.S)
_TEXT = re.compile(r"(?<![_^{])\\(?:text|textbf|textrm|mbox|mathrm)\s*\{([^{}]*)\}")
_FUNCTIONS = "sqrt|sinh?|cosh?|tanh?|sec|csc|cot|arcsin|arccos|arctan|log|ln|exp|pi"
_OPERATOR = r"[+*/^_=<>{}]|- |\\(?:cdot|times|div|pm|[lgn]eq?|in)\b"
_UNITS = *words.MONEY, *words.TIMES, *words.MEASURES
_NUMBER = r"\d+(?:[.,]\d+)*"


class Value(NamedTuple):
    maths: str
    before: str = ""
    after: str = ""


def final_value(text: str, statement: Statement | None, keeps_factorial: bool = True) -> Value | None:
    """The value in a reply's box, or the first that it states, or else its last. None if it hedges or has none."""
    if not statement:
        sentences = _sentences(re.sub(r"<<[^<>]*>>", "", text[-4000:]), keeps_factorial)  # GSM8K's calculator notes
        values = next(filter(None, map(_values, reversed(sentences))), [])
        claims = [value for value in values if not _says(words.BECAUSE, value.before)] or values
        return _asserted(claims[-1], "") if claims else None
    if statement.boxed:
        return (value := _in_its_sentence(statement)) and _asserted(value, statement.after)
    values = next(filter(None, map(_values, _sentences(statement.answer, keeps_factorial))), [])
    if not values or (len(values) > 1 and values[0].before.strip()):
        return None
    return _asserted(values[0], statement.after)


def latex(value: Value, for_a_number: bool) -> str:
    """The value as math-verify reads it. A comma may be a decimal one only where one number is expected."""
    maths = re.sub(r"\\?[$€£¥₹¢]|\A(?:\u2248|\\approx|=)", "", value.maths).strip()
    maths = re.sub(r"\A(?:[^a-zA-Z]*|[*/+].*)[^<>!]= *(?=[^,]*(?:,\d{3})*\Z)", "", maths)  # The working before a result
    if for_a_number and re.fullmatch(
        r"-?(?:0,\d+|[\d.]+,(?!\d{3}\b)\d+|\d+(?:\.\d{3})+,\d+|\d+(?:\.\d{3}){2,})%?", maths
    ):
        maths = maths.replace(".", "").replace(",", ".")
    rest = value.after
    while powers := [(word, power) for names, power in words.SCALES.items() if (word := _opens(names, rest))]:
        maths, rest = rf"{maths} \cdot 10^{{{powers[0][1]}}}", rest[powers[0][0].end() :]
    scientific = r"(?<![\w.,/^])(\d+(?:\.\d+)?)(?:[eE]([+-]?\d{1,3})\b| *(?:\\cdot|\\times|[*\u00d7]) *10\^\{?(-?\d{1,3})\b(?(3)\}?))"
    maths = re.sub(scientific, lambda found: format(Decimal(f"{found[1]}e{found[2] or found[3]}"), "f"), maths)
    maths = re.sub(r"(?<![\d./^])(\d+) +(\d+)/(\d+)", r"\1\\frac{\2}{\3}", maths)
    # The library would add these up, as it does a mixed number.
    return re.sub(r"(?<![\w^])(\d+)(?= *\(\d| +\d)", r"\1 \\cdot ", maths)


def is_unworked(gold: str, answer: str, question: str) -> bool:
    """The reference is plain numbers, and the answer is a calculation, such as the one that the question asks for."""
    gold, answer = (
        re.sub(r"\^\{?\\circ\}?|\A10\^|\\left|\\right|\s", "", side.split("=")[-1]) for side in (gold, answer)
    )
    notation = r"\\(?:[dt]?frac|overline|pm|in|mathbf|displaystyle)"
    working = rf"[\d}})!%][-+*^(\u00d7\u00b7\u00f7]|(?!{notation})\\[a-z]|/.*/|frac.*\{{\\[dt]?frac|\|"
    if re.search(working, gold) or re.search("[a-z]", re.sub(notation, "", gold)):
        return False
    is_copied = not re.fullmatch(r"[-\d.,%\\]+", answer) and answer in "".join(question.split())
    return bool(re.search(working, answer) or (gold.lstrip("-").isdigit() and ("/" in answer or is_copied)))


def units(value: Value) -> list[str]:
    """Those that follow the value, by their symbols, with any power. Failing that, the first word does for one."""
    signs = re.findall(r"[€£¥₹¢°]|\$(?=[\d.])", value.maths.split("=")[-1].replace(r"\circ", "°"))[:1]
    rest = re.sub(r"\b([mk])p?m?/?h\b", lambda speed: {"m": "mi", "k": "km"}[speed[1]] + "/h", value.after.casefold())
    rest = re.sub(
        r"(square|sq|cubic) (\w+)", lambda area: f"{area[2]}^{2 + (area[1] == 'cubic')}", rest.replace(_IN_TEXT, "")
    )
    found: list[str] = []
    for name, power in re.findall(r"(°[cf]|[^\W\d]+|[\d,;(])(?: *\^\{?(-?\d))?", rest):
        if symbol := _symbol(name):
            found += ["°"] * (symbol in ("°c", "°f") and not found) + [symbol + power]
        elif name not in ("per", "a", "an") and not any(_opens(names, name) for names in words.SCALES):
            if not (signs or found or re.fullmatch(rf"{words.ASIDE}|{words.IS}|each|total|are|[\d,;(]", name)):
                found = [name.removesuffix("s")]
            break
    found = [*map(_symbol, signs), *found]
    return (
        found[:1] if found and _symbol(found[0].strip("\\"), words.MONEY + words.TIMES) else list(dict.fromkeys(found))
    )


def wording(answer: str) -> str | None:
    """An answer that is only words, such as "east", which math-verify would take for a product, equal to "seat"."""
    bare = _TEXT.sub(r"\1", _unfenced(answer)).strip(" .*!")
    is_words = re.fullmatch(r"[^\W\d_]+(?:[ -][^\W\d_]+)*", bare) and not re.fullmatch(_FUNCTIONS, bare)
    is_product = re.fullmatch(r"[a-z]{1,2}|(?:[a-z] )+[a-z]", answer.strip("$ !")) or len(bare) == 1
    return bare.casefold() if is_words and not is_product else None


def _symbol(name: str, among: tuple[str, ...] = _UNITS) -> str:
    return next((names.split("|")[0] for names in among if re.fullmatch(f"(?:{names})s?", name.lower())), "")


def _whole(pattern: str) -> str:
    """The pattern as whole words, in the scripts that put spaces between words."""
    return rf"(?:(?<![a-z\u00df-\u052f])|(?=[^\0-\u08ff]))(?:{pattern})(?:(?![a-z\u00df-\u052f])|(?<=[^\0-\u08ff]))"


def _says(pattern: str, text: str, then: str = "") -> re.Match[str] | None:
    return re.search(_whole(pattern) + then, text, re.IGNORECASE)


def _opens(pattern: str, text: str) -> re.Match[str] | None:
    return re.match(rf"\W*{_whole(pattern)}", text, re.IGNORECASE)


def _unfenced(text: str) -> str:
    return _FENCED.sub(lambda fenced: " ".join(fenced[fenced.lastindex or 0].split()), text)


def _sentences(text: str, keeps_factorial: bool) -> list[str]:
    text = re.sub(r"(?m)^[ \t]*[-*+>] +(?!.*\n[ \t]*(?:\\\]|\$\$))", "", text)  # The bullets of a list
    if not keeps_factorial:  # Outside LaTeX, an exclamation mark ends the sentence.
        ending = rf"{_FENCED.pattern}|[!\uff01]+(?=[*_\"]*(?: *(?:\n|\Z|[^ -~\u00d7\u00f7])| +[A-Z]))"
        text = re.sub(ending, lambda found: found[0] if found.lastindex else ". ", text, flags=re.S)
    return re.split(r"\n|[.?](?:\s|\Z)", _as_latex(text))


def _as_latex(text: str) -> str:
    text = re.sub("[\u207b\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+", r"^{\g<0>}", _unfenced(text))
    text = re.sub("[\u00bc-\u00be\u2150-\u215e]", r" \g<0>", re.sub("[\uff0c\u3001\u060c]", ", ", text))
    text = re.sub("[\u3002\u0964]", ". ", unicodedata.normalize("NFKC", text))
    text = text.translate(str.maketrans("\u2212\u2044\u2019\u066b", "-/'."))
    text = re.sub(r"\d", lambda digit: str(int(digit[0])), text)
    text = re.sub(
        r"\*\*(?!\w)|(?<![\w)}])\*\*|(?<=[\u3040-\ud7ff])\*\*|__|[`\"\u201c\u201d\u2600-\u27bf\U0001f000-\U0001ffff\ufe0f]",
        "",
        text,
    )
    text = re.sub(r"(?<!\\)\\[,;! ]|~|\\displaystyle", " ", re.sub(r"(?<=\d)(?:\{,\}|,\\!)(?=\d)", ",", text))
    text = re.sub(r"(?:\^\{?\\circ\}?|°) *([CF])\b", r" °\1", _TEXT.sub(_from_text, text))
    text = re.sub(rf"{_whole(words.MINUS)} *(?=[\d{_BOX}])|(?<!\S)\u2013(?=\d)", "-", text, flags=re.I)
    text = re.sub(rf"(?<=[\d{_BOX}]) *{_whole(words.PERCENT)}", "%", text, flags=re.I)
    text = re.sub(r"(?<![\d.,^_])\d{1,3}(?: +\d{3})+(?![\d/])", lambda number: number[0].replace(" ", ""), text)
    text = re.sub(r"(?:(?<!\\)sqrt|√)\s*(\([^()]*\)|\w+)", r"\\sqrt{\1}", text).replace("**", "^")
    text = re.sub(r"(?<![\\a-z])pi\b|(?<![\u0370-\u03ff])π(?![\u0370-\u03ff])", r"\\pi ", text)
    # "2 and 5" and "x = 2 or x = 5" are lists.
    joined = (
        rf"(?<=[\d}})\]]),? *(?![ey]\S)(?:{words.AND}|{words.OR}) *(?=(?<![ey])-|[\d(]|(?<![ey])\\|[a-z](?:_\w)? *=)"
    )
    return re.sub(joined, ", ", text)


def _from_text(found: re.Match[str]) -> str:
    """Words come out of \\text{}. After a number, even a single letter there is a word."""
    inside, before = found[1].strip(), found.string[: found.start()].rstrip()
    is_unit = re.search(r"(?:[\d})]|\\pi)\Z", before[-3:]) and re.fullmatch(
        r"(?![eid]\Z|or)[a-zA-Z]{1,2}(?:/\w+)?", inside
    )
    return f" {_IN_TEXT * bool(is_unit)}{inside} "


def _is_word(token: re.Match[str]) -> bool:
    name = token[0]
    before, after = token.string[max(0, token.start() - 12) : token.start()], token.string[token.end() :][:12]
    if not name.isascii():
        return not re.fullmatch("[a-zA-Z]*[\u0370-\u03ff][a-zA-Z]*", name)  # One Greek letter is a variable.
    if name[0] == "\\" or (
        re.fullmatch(f"{_FUNCTIONS}|abcd?", name) and re.match(r"\Z|\W*[\w\\]", after) and name != "sec"
    ):
        return False
    is_unit = _symbol(name) or (len(name) > 1 and not name.islower() and before.endswith(" "))
    if is_unit and re.search(r"(?:[\d})]|\\pi) +\Z" if len(name) == 1 or name == "mg" else r"[\d/] *\Z|\} \Z", before):
        return not re.match(r" *(?:[+*=<>_(\\]|- |\^(?!\{?[23]\}? *(?:\Z|[a-z]{2})))", after)
    if len(name) > 2:
        is_product = re.search(r"[\d+^_{})]\Z", before) or re.match(r"[_^{}]| *\+", after)
        return bool(re.search("[aeiou'A-Z]", name)) and not (is_product and len(name) < 4)
    if re.search(rf"(?:{_OPERATOR}|\\[a-z]+) *\Z|[^\s(,:*]\Z", before) or re.match(rf" *(?:{_OPERATOR})", after):
        return False
    if len(name) == 2:
        return bool(re.match(r"[,:]? +\S", after) and re.search("[aeiouy]", name, re.I))
    return name in "aAIeiouy" and bool(re.match(rf" +(?:[$\d{_BOX}]|{_LETTER}{{2}})", after))


def _values(sentence: str) -> list[Value]:
    """The runs of mathematics between its words."""
    cuts = [token.span() for token in _TOKEN.finditer(sentence) if _is_word(token)]
    # As in "18 (9 * 2)" and "18 - she sells 9"
    cuts += [
        aside.span() for aside in re.finditer(rf"(?<=[\d{_BOX}]) +\((?=\$?\d[^()]*[*+/=\u00d7][^()]*\)\W*$)", sentence)
    ]
    values, start = [], 0
    for end, next_start in [*sorted(cuts), (len(sentence), 0)]:
        run = sentence[start:end].lstrip(" ,;:*\u2014\u2013").rstrip(" ,;:.*(/-\u2014\u2013")
        is_power_of_unit = start and re.match(r"\^\{?-?\d\}?\)?\Z", run)
        if (re.search(rf"[\d\\{_BOX}]|\w *[-+=<>/^] *\w", run) and not is_power_of_unit) or (run and not cuts):
            offset = sentence.index(run, start)
            values.append(Value(run, sentence[:offset], sentence[offset + len(run) :]))
        start = next_start
    return values


def _in_its_sentence(box: Statement) -> Value | None:
    """What is in the box, with the mathematics that touches it."""
    inside = _values(_as_latex(box.answer).strip())
    inner = inside[0] if len(inside) == 1 else Value(_unfenced(box.answer))  # Words may join two pieces of mathematics.
    text = box.before[-1000:].replace(_BOX, "") + _BOX + box.after[:1000]
    sentence = next(sentence for sentence in _sentences(text, keeps_factorial=False) if _BOX in sentence)
    outer = next(value for value in _values(sentence) if _BOX in value.maths)
    left, _, right = outer.maths.partition(_BOX)
    clause = r"(?<![<>!])=|[:;&\u2248\u2192\u21d2]|, |\\\\|\\(?:approx|q?quad|implies|therefore|\w*arrow|(?:begin|end)\{.*?\})"
    left = re.sub(r"\A(?!.*\\).*[\w)] +\Z|\A[#\s]+", "", re.split(clause, left)[-1].replace("$", ""))
    right, *later = re.split(f"(?={clause})", right.replace("$", ""), maxsplit=1)
    is_touched = left.strip(" \\(") or right.strip(" )")
    is_one_term = re.fullmatch(r"[\w.]+", inner.maths)
    maths = left + (inner.maths if is_one_term else f"({inner.maths})") + right if is_touched else inner.maths
    rest = "" if later and later[0][0] != "," else "".join(later)
    return Value(
        maths.lstrip("\\ ") if left.strip() == "\\" else maths,
        outer.before + inner.before,
        inner.after + rest + outer.after,
    )


def _asserted(value: Value, later: str) -> Value | None:
    """The value, unless the words around it deny it, bound it or offer another, or `later` ones take it back."""
    link = r"(?: (?:be|have|equals?|to|of|als|de|que|di|es|é|è|чем|равно))*\W*\Z"
    if _says(rf"{words.BOUND}|{words.OR}|(?<!from )\b\d+ to", value.before[-60:], link):
        return None
    clause = re.split(_whole(words.BECAUSE), value.after)[0]
    is_changed = _opens(rf"{words.CHANGE}|(?:times|plus|minus|over|or) (?:\\\w+|[b-z]|the)|in \d+\W*$", clause)
    is_open = _says(
        rf"(?:{words.OR}) (?:more|less|fewer|so|mehr|weniger|plus|moins|más|menos)|at (?:least|most)", clause
    )
    if (
        is_changed
        or is_open
        or _says(words.WRONG, clause, r"\W*\Z")
        or _says("(?:divided|multiplied) by|(?:power|out) of", clause, r" \d")
    ):
        return None
    numbers = re.findall(_NUMBER, value.maths)
    rival = next((other for other in _values("then " + value.after) if other.maths.strip("$)") not in numbers), None)
    if rival and not (
        _says(words.ASIDE, rival.before) or re.match(r"then +(?:[-\u2014\u2013] +[a-z]|\(\Z)", rival.before)
    ):
        return None
    tail = value.after + "\n" + _as_latex(later)
    doubt = _says(rf"{words.DOUBT}|(?:{words.OR})(?=\W*\d)|(?:(?<=[.,] )|(?<=\n))(?:{words.OR})", tail, r"(?s:.*)")
    last = re.findall(_NUMBER, doubt[0])[-1:] if doubt else []
    is_withdrawn = _says(rf"(?:this|that)(?: answer)?(?: is|'s| was) (?:{words.WRONG})", tail)
    return None if is_withdrawn or not set(last) <= set(numbers) else value
