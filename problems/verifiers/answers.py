"""Finding the final answer in a reply. Whichever statement of one comes last counts."""
# ruff: noqa: RUF001

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import filterfalse
from typing import NamedTuple

from judge.types import as_text
from problems.io.strict_json import decode_json

MAX_CHARACTERS, MAX_MARKERS = 20_000, 20  # At a reply's end, where its answer is
VERBOSE = re.VERBOSE | re.IGNORECASE


def any_of(phrases: str) -> str:
    """A pattern for any of these comma-separated phrases, as whole words in the scripts that space their words."""
    letter = r"[a-z\u00df-\u052f\u1e00-\u1eff]"  # Latin, Greek and Cyrillic
    alternatives = "|".join(phrase.strip().replace(" ", r"\ ") for phrase in phrases.split(","))
    return f"(?<!{letter})(?:{alternatives})(?!{letter})"


AND = any_of("and, und, et, y, e, и, 和, と")
OR = any_of("or, oder, ou, o, oppure, eller, tai, lub, nebo, veya, atau, hoặc, ή, или, 或者?, または, か, 또는, या, أو")
MAYBE = any_of("maybe, perhaps, possibly, vielleicht, peut-être, quizás?, tal ?vez, forse, возможно, 也许, たぶん")
_ANSWER = any_of("antwort, réponse, respuesta, resposta, risposta, ответ, 答案, 答え")
_IS = any_of("ist, lautet, est, es, é, è, 是, 为, は")
_PRAISE = any_of("""correct, right, helpful, useful, clear, consistent, reasonable, valid, verified, confirmed,
    plausible, unique, based""")

_BOX = r"\\(?:boxed|fbox)\s*\{"
_MARKER = re.compile(
    rf"""(?P<box> {_BOX} ) | <answer> | ^[ \t]*A:
    | (?<!\#) \#{{4}} (?=.*+\s*\Z)                                # GSM8K's. Before the last line, it is a heading.
    | {any_of("answer")} [ \t*_]* (?: (?P<is>is)\b | : | $ )
    | {_ANSWER} (?:\ finale?)? [ *]* (?: [:：] | {_IS} (?=[ *:：]*[-\d$]) )""",
    VERBOSE | re.MULTILINE,
)
_BETWEEN_BOXES = re.compile(
    rf"""(?: (?P<joins> , | {AND} | {OR} | {MAYBE} )
    | [\s;.$*] | \\[()\[\] ] | \\q?quad | \\text\{{ | \}}    # Punctuation and LaTeX
    | \b\w(?:_\w)?\s*=                                       # x_1 =
    )*""",
    VERBOSE,
)
_DISPLAY = re.compile(r"\$\$.+?\$\$ | \\\[.+?\\\] | ```.+?```", VERBOSE | re.DOTALL)
_WRAPPER = re.compile(
    r"""\*\*(.+)\*\* | \*(.+)\* | __(.+)__ | `(.+)`             # Markdown
    | "(.+)" | '(.+)' | “(.+)” | \((\w)\) | <answer>(.+)</answer>
    | \$+([^$]+)\$+ | \\\((.+)\\\) | \\\[(.+)\\\]               # LaTeX
    | \\(?:text|textbf|mathrm|mathbf|boxed)\{(.+)\}""",
    VERBOSE | re.DOTALL,
)


class Statement(NamedTuple):
    answer: str
    boxed: bool = False
    before: str = ""  # The reply up to its box
    after: str = ""  # The reply after its box or marker


def stated(text: str, by_remark: bool = False) -> Statement | None:
    """A typed reply's answer, or what is in \\boxed{} or <answer>, or follows "Answer:", "answer is", "A:" or "####".

    "The answer is correct" is taken for a remark, and counts only `by_remark`, where nothing else is stated.
    """
    with suppress(ValueError, TypeError, StopIteration):
        typed, _ = decode_json(unfenced(text))
        return next(Statement(as_text(typed[key])) for key in ("choice", "decision", "score", "answer") if key in typed)
    text = text[-MAX_CHARACTERS:]
    last_first = list(_MARKER.finditer(text))[::-1][:MAX_MARKERS]
    for marker in [*filterfalse(_is_a_remark, last_first), *(last_first if by_remark else ())]:
        found = _boxes(marker) if marker["box"] else _line_after(marker)
        # After "Answer: invalid", "the answer is valid" is a change of mind.
        is_a_verdict = re.fullmatch(f"{_PRAISE}|wrong", re.sub("^(in|un|not )", "", found.answer.lower()))
        if is_a_verdict and _is_a_remark(last_first[0]):
            return _line_after(last_first[0])
        if found.answer:
            return found
    return None


def unwrapped(answer: str) -> Iterator[str]:
    """The answer, and then what is inside each layer of emphasis, quotes, fences or LaTeX around it."""
    yield answer
    bare = unfenced(answer).removesuffix(".")
    for _ in range(5):
        yield bare
        if not (found := _WRAPPER.fullmatch(bare)):
            return
        bare = found[found.lastindex or 0].strip().removesuffix(".")


def unfenced(text: str) -> str:
    found = re.fullmatch(r"```(?:\w*\n)?(.*?)```", text.strip(), re.DOTALL)
    return (found[1] if found else text).strip()


def _is_a_remark(marker: re.Match[str]) -> bool:
    """As "this answer is in line with it" and "the answer is correct", which speak of one that has been given."""
    before, after = marker.string[: marker.start()][-20:].lower(), marker.string[marker.end() :]
    refers_back = re.search(r"\b(this|that|which|whose|above) (final )?$", before) and re.match(r" [a-z]+ [a-z]", after)
    praises = re.match(rf"\s*((indeed|therefore|also|thus) )?{_PRAISE}", after, re.IGNORECASE)
    return bool(marker["is"] and (refers_back or praises))


def _line_after(marker: re.Match[str]) -> Statement:
    after = marker.string[marker.end() :]
    if re.match(r"\s*\n1\. \w.*\n+2\. ", after):  # The steps of a solution
        return Statement("")
    rest = _DISPLAY.sub(lambda display: " ".join(unfenced(display[0]).split()), after[:5000].partition("</answer>")[0])
    lines = (line.strip(" \t*`").lstrip(":* ") for line in rest.splitlines())
    return Statement(next((line for line in lines if line and not line.endswith(":")), "").rstrip(" *`."), after=after)


def _boxes(last: re.Match[str]) -> Statement:
    """Boxes side by side are one answer, a list, so that a hedge between them is not taken for its second half."""
    text, start = last.string, last.start()
    answer, after = _braced(text[last.end() :])
    if not answer:
        return Statement("")
    answers = [answer]
    if alternative := re.match(r"\$? or \$?([-\d][\d./]*)", after):
        answers, after = [answer, alternative[1]], after[alternative.end() :]
    for box in list(re.finditer(_BOX, text[:start]))[::-1][:MAX_MARKERS]:
        answer, between = _braced(text[box.end() : start])
        if not ((gap := _BETWEEN_BOXES.fullmatch(between[:200])) and gap["joins"]):
            break
        answers, start = [answer, *answers], box.start()
    return Statement(", ".join(dict.fromkeys(answers)).rstrip(" *`."), True, text[:start], after)


def _braced(text: str) -> tuple[str, str]:
    """What comes before the brace that closes an open one, and what comes after."""
    depth = 1
    for brace in re.finditer(r"(?<!\\)[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return text[: brace.start()].strip(), text[brace.end() :]
    return "", ""
