"""Finding the final answer in a reply. Whichever statement of one comes last counts."""

import re
from collections.abc import Iterator
from itertools import filterfalse
from typing import NamedTuple

from problems.verifiers import words

MAX_CHARACTERS, MAX_MARKERS = 20_000, 20  # At a reply's end, where its answer is

_BOX = r"\\(?:boxed|fbox)\s*\{"
_THE_WORD = r"(?<![a-z])answer(?![a-z])(?:__|[ \t*])*(?:is\b|:|$)"
_TRANSLATED = rf"(?:{words.ANSWER})(?: finale?)?[ *]*(?:[:\uff1a]|(?:{words.IS})(?=[ *:\uff1a]*[-\d$]))"
_MARKER = re.compile(rf"{_BOX}|<answer>|^[ \t]*A:|(?<!#)####(?=.*+\s*\Z)|{_THE_WORD}|{_TRANSLATED}", re.I | re.M)
# "This answer is consistent with it" and "the answer is correct" speak of an answer that has been given.
_SPEAKS_OF = re.compile(r"\b(?:this|that|which|whose|above) (?:final )?$", re.I)
_VERDICTS = "correct|right|helpful|useful|clear|consistent|reasonable|valid|verified|confirmed|plausible|unique|based"
_VERDICT = re.compile(rf"\s*(?:(?:indeed|therefore|also|thus) )?(?:{_VERDICTS})\b", re.I)
_LABEL = re.compile(rf"(?:in|un|not )?(?:{_VERDICTS}|wrong)", re.I)
# All that may stand between two boxes of one answer, if it has a comma or one of those words
_JOINING = rf",|\b(?:{words.AND}|{words.OR}|maybe|perhaps|possibly)\b"
_JOINER = re.compile(rf"(?:[\s;.$*]|\\[()\[\] ]|\\q?quad|\\text\{{|\}}|\\?{_JOINING}|\b\w(?:_\w)?\s*=)*+", re.I)
_DISPLAY = re.compile(r"\$\$.+?\$\$|\\\[.+?\\\]|```.+?```", re.DOTALL)
_WRAPPER = re.compile(
    r"\*\*(.+)\*\*|\*(.+)\*|__(.+)__|`(.+)`|\"(.+)\"|'(.+)'|\u201c(.+)\u201d|\$+([^$]+)\$+|\\\((.+)\\\)|\\\[(.+)\\\]"
    r"|\\(?:text|textbf|mathrm|mathbf|boxed)\{(.+)\}|\((\w)\)|<answer>(.+)</answer>",
    re.DOTALL,
)


class Statement(NamedTuple):
    answer: str
    boxed: bool = False
    before: str = ""  # The reply up to its box
    after: str = ""  # The reply after its box or marker


def stated(text: str, by_remark: bool = False) -> Statement | None:
    """What is in \\boxed{} or <answer>, or follows "Answer:", "answer is", "A:" or a closing "####".

    "The answer is correct" is taken for a remark, and counts only `by_remark`, where nothing else is stated.
    """
    text = text[-MAX_CHARACTERS:]
    last_first = list(_MARKER.finditer(text))[::-1][:MAX_MARKERS]
    for marker in [*filterfalse(_is_a_remark, last_first), *(last_first if by_remark else ())]:
        after = text[marker.end() :]
        found = _boxes(text, marker) if marker[0].endswith("{") else Statement(_line_after(after), after=after)
        if answer := found.answer.strip().rstrip(" *`."):
            if _LABEL.fullmatch(answer) and _is_a_remark(last_first[0]):  # Then that was no remark.
                return Statement(_line_after(text[last_first[0].end() :]).rstrip(" *`."))
            return found._replace(answer=answer)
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
    before, after = marker.string[max(0, marker.start() - 20) : marker.start()], marker.string[marker.end() :]
    speaks_of = _SPEAKS_OF.search(before) and re.match(r" [a-z]+ [a-z]", after)
    return marker[0].lower().endswith("is") and bool(speaks_of or _VERDICT.match(after))


def _line_after(rest: str) -> str:
    if re.match(r"\s*\n1\. \w.*\n+2\. ", rest):  # The steps of a solution
        return ""
    rest = _DISPLAY.sub(lambda display: " ".join(unfenced(display[0]).split()), rest[:5000].partition("</answer>")[0])
    lines = (line.strip(" \t*`").lstrip(":* ") for line in rest.splitlines())
    return next((line for line in lines if line and not line.endswith(":")), "")


def _boxes(text: str, last: re.Match[str]) -> Statement:
    """Boxes side by side are one answer, a list, so that a hedge between them is not taken for its second half."""
    found, start = [_braced(text[last.end() :])], last.start()
    after = text[last.end() + len(found[0]) + 1 :]
    rival = re.match(r"\$? or \$?([-\d][\d./]*)", after)
    for box in list(re.finditer(_BOX, text[:start]))[::-1][: MAX_MARKERS * bool(found[0])]:
        inside = _braced(text[box.end() :])
        between = text[box.end() + len(inside) + 1 : start]
        if not (_JOINER.fullmatch(between) and re.search(_JOINING, between, re.I)):
            break
        found, start = [inside, *found], box.start()
    listed = dict.fromkeys(own.strip() for own in [*found, *(rival.groups() if rival else ())])
    return Statement(", ".join(listed) if found[-1] else "", True, text[:start], after[rival.end() if rival else 0 :])


def _braced(text: str) -> str:
    depth = 1
    for brace in re.finditer(r"(?<!\\)[{}]", text):
        if not (depth := depth + (1 if brace[0] == "{" else -1)):
            return text[: brace.start()]
    return ""
