"""What a reply says once its thinking is left out, for all that reads replies as text."""

import re

_OPENED_BY_THE_PROMPT = re.compile(r"\A(?:(?!<think>).)*?</think>\s*", re.DOTALL)
_THOUGHTS = re.compile(r"\A(?:\s*<think>.*?</think>\s*)*", re.DOTALL)
_NEVER_ENDS = re.compile(r"^[ \t]*<think>", re.MULTILINE)


class _Separated(str):
    answer: str


def separated(text: str, answer: str | None) -> str:
    """`text`, for which `spoken` gives this answer. The trainer knows what a prompt left open, and a family's tags."""
    if answer is None:
        return text
    whole = _Separated(text)
    whole.answer = answer
    return whole


def spoken(text: str) -> str:
    """All that follows the thoughts with which it begins. Nothing does if a thought never ends."""
    if isinstance(text, _Separated):
        return text.answer
    if text.lstrip().startswith('{"'):  # JSON can only be quoting the tags.
        return text
    answer = _THOUGHTS.sub("", _OPENED_BY_THE_PROMPT.sub("", text))
    return "" if _NEVER_ENDS.search(answer.rpartition("</think>")[2]) else answer


def only_thinks(text: str) -> bool:
    return bool(text.strip()) and not spoken(text).strip()
