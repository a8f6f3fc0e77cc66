"""What a reply says once its thinking is left out, for all that reads replies as text."""

import re

_OPENED_BY_THE_PROMPT = re.compile(r"\A(?:(?!<think>).)*?</think>\s*", re.DOTALL)
_THOUGHT = re.compile(r"(?:^|(?<=</think>))[ \t]*<think>.*?(?:</think>\s*|\Z)", re.DOTALL | re.MULTILINE)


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
    """All that follows the last thought. Nothing does if that never ends."""
    if isinstance(text, _Separated):
        return text.answer
    if text.lstrip().startswith('{"'):  # JSON can only be quoting the tags.
        return text
    rest = _OPENED_BY_THE_PROMPT.sub("", text)
    return rest[max((thought.end() for thought in _THOUGHT.finditer(rest)), default=0) :]


def only_thinks(text: str) -> bool:
    return bool(text.strip()) and not spoken(text).strip()
