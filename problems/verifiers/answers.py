"""Finding the final answer in a reply. Whichever statement of one comes last counts."""

import re
from collections.abc import Iterator
from itertools import filterfalse

MAX_CHARACTERS = 20_000  # Of a reply's end, where its answer is

_BOX = r"\\(?:boxed|fbox)\s*\{"
_THE_WORD = r"(?<![a-z])answer(?![a-z])(?:__|[ \t*])*(?:is\b|:|$)"
_MARKER = re.compile(rf"{_BOX}|<answer>|^[ \t]*A:|####(?=.*\s*\Z)|{_THE_WORD}", re.I | re.M)
# "This answer is consistent with it" and "the answer is correct" speak of an answer that has been given.
_SPEAKS_OF = re.compile(r"\b(?:this|that|which|whose|above) (?:final )?$", re.I)
_VERDICTS = "correct|right|helpful|useful|clear|consistent|reasonable|valid|verified|confirmed|plausible|unique|based"
_VERDICT = re.compile(rf"\s*(?:(?:indeed|therefore|also|thus) )?(?:{_VERDICTS})\b", re.I)
# All that may stand between two boxes of one answer
_JOINER = re.compile(r"(?:[\s,;$*]|\\[()\[\] ,]|\\q?quad|\\text\{|\}|\b(?:and|or|maybe|perhaps)\b|\b\w(?:_\w)?\s*=)*")
_DISPLAY = re.compile(r"\$\$.+?\$\$|\\\[.+?\\\]|```.+?```", re.DOTALL)
_WRAPPER = re.compile(
    r"\*\*(.+)\*\*|\*(.+)\*|__(.+)__|`(.+)`|\"(.+)\"|'(.+)'|\u201c(.+)\u201d|\$+([^$]+)\$+|\\\((.+)\\\)|\\\[(.+)\\\]"
    r"|\\(?:text|textbf|mathrm|mathbf|boxed)\{(.+)\}|\((\w)\)|<answer>(.+)</answer>",
    re.DOTALL,
)


def stated(text: str, by_remark: bool = False) -> str | None:
    """What is in \\boxed{} or <answer>, or follows "Answer:", "answer is", "A:" or a closing "####".

    "The answer is correct" is taken for a remark, and counts only `by_remark`, where nothing else is stated.
    """
    text = text[-MAX_CHARACTERS:]
    last_first = list(_MARKER.finditer(text))[::-1]
    for marker in [*filterfalse(_is_a_remark, last_first), *(last_first if by_remark else ())]:
        found = _boxes(text, marker) if marker[0].endswith("{") else _line_after(text[marker.end() :])
        if found := found.strip().rstrip(" *`."):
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
    before, after = marker.string[max(0, marker.start() - 20) : marker.start()], marker.string[marker.end() :]
    return marker[0].lower().endswith("is") and bool(_SPEAKS_OF.search(before) or _VERDICT.match(after))


def _line_after(rest: str) -> str:
    rest = _DISPLAY.sub(lambda display: " ".join(unfenced(display[0]).split()), rest.partition("</answer>")[0])
    lines = (line.strip(" \t*`").lstrip(":* ") for line in rest.splitlines())
    return next((line for line in lines if line and not line.endswith(":")), "")


def _boxes(text: str, last: re.Match[str]) -> str:
    """Boxes side by side are one answer, a list, so that a hedge between them is not taken for its second half."""
    found, start = [_braced(text[last.end() :])], last.start()
    for box in list(re.finditer(_BOX, text[:start]))[::-1]:
        inside = _braced(text[box.end() :])
        if not _JOINER.fullmatch(text, box.end() + len(inside) + 1, start):
            break
        found, start = [inside, *found], box.start()
    return ", ".join(dict.fromkeys(own.strip() for own in found)) if found[-1] else ""


def _braced(text: str) -> str:
    depth = 1
    for brace in re.finditer(r"(?<!\\)[{}]", text):
        if not (depth := depth + (1 if brace[0] == "{" else -1)):
            return text[: brace.start()]
    return ""
