"""Finding the final answer in a reply. Whichever statement of one comes last counts."""

import re

_MARKER = re.compile(r"\\boxed\{|<answer>|^[ \t]*A:|####(?=.*\s*\Z)|\banswer\b[ \t*]*(?:is\b|:|$)", re.I | re.M)
_FUNCTIONS = "sqrt|sin|cos|tan|log|ln|pi"
# Where mathematics ends and prose begins: a word, a comma or full stop before one, or an aside in brackets.
_PROSE = re.compile(rf"[,;.]?\s*(?<![\\a-z{{])(?!(?:{_FUNCTIONS})\b)[a-z]{{2}}|(?<=\d) +\(|\. ", re.I)
_NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9}


def stated(text: str) -> str | None:
    """What is in \\boxed{} or <answer>, or follows "Answer:", "answer is", "A:" or a closing "####"."""
    text = spoken(text)
    for marker in reversed(list(_MARKER.finditer(text))):
        rest = text[marker.end() :]
        if marker[0].endswith("{"):
            found = _braced(rest)
        else:
            lines = (line.strip(" \t*`").lstrip(":* ") for line in rest.partition("</answer>")[0].splitlines())
            found = next((line for line in lines if line and not line.endswith(":")), "")
        if found := found.strip().rstrip(" *`."):
            return found
    return None


def spoken(text: str) -> str:
    return text.rpartition("</think>")[2]


def expression(answer: str) -> str | None:
    """The mathematics in a stated answer, as LaTeX. None if it has none, or is a choice between several."""
    if fenced := re.search(r"(?<!\\)\$+([^$\s][^$]*?)(?<![\s\\])\$|\\[(\[](.+?)\\[)\]]", answer):
        answer = (fenced[1] or fenced[2]) + answer[fenced.end() :]
    answer = re.sub(r"\\?[$€£¥]|[*`]{2}(?!\w)|`", "", answer)
    if re.search(r"\d\W*\bor\b\W*\d", answer):
        return None
    prose = _PROSE.search(answer)
    found, rest = (answer[: prose.start()], answer[prose.start() :]) if prose else (answer, "")
    if not found.strip() or (rest and found.strip().isalpha()):  # It opens with words, as in "She makes 18".
        numbers = set(_NUMBER.findall(answer.rpartition("=")[2]))
        if len(numbers) != 1 or re.search(r"\bnot\b|n't", answer, re.I):
            return None
        _, found, rest = answer.rpartition(numbers.pop())
    if scale := _SCALES.get("".join(rest.lower().split()[:1]).strip(".,")):
        found = f"({found}) \\cdot 10^{{{scale}}}"
    found = re.sub(r"(?:(?<!\\)sqrt|√)\s*(\([^()]*\)|\w+)", r"\\sqrt{\1}", found).replace("**", "^")
    return re.sub(r"(?<!\\)\bpi\b", r"\\pi", found).strip(" ,")


def _braced(text: str) -> str:
    depth = 1
    for brace in re.finditer(r"[{}]", text):
        if not (depth := depth + (1 if brace[0] == "{" else -1)):
            return text[: brace.start()]
    return ""
