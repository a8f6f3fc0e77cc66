"""Where a thinking model's thought ends and its answer begins. Nothing else in `grpo` knows the tags."""

import re
from typing import NamedTuple, Self

_USUAL = "<think>", "</think>"
# In the last three, what ends the thought is the header of the answer's channel, which also opens a reply without one.
_OTHERS = (
    ("[THINK]", "[/THINK]"),  # Mistral
    ("<|channel>thought", "<channel|>"),  # Gemma 4
    ("<|channel|>analysis<|message|>", "<|channel|>final<|message|>"),  # gpt-oss
    ("<|content_thinking|>", "<|content_text|>"),  # Inkling
    ("to=self<|message|>", "to=user<|message|>"),  # Muse
)


class Thoughts(NamedTuple):
    opener: str
    closer: str

    @classmethod
    def of(cls, template: str) -> Self:
        return cls(*next((tags for tags in _OTHERS if tags[0] in template), _USUAL))

    def left_open(self, before: str) -> bool:
        """Whether what follows this text is a thought already."""
        return before.rstrip().endswith(self.opener)

    def length(self, reply: str, opened: bool = False) -> int:
        """How many of its characters come before the answer: all of them, if a thought never ends.

        An opener counts at the start of a line, so that an answer can speak of one.
        """
        opener, closer = map(re.escape, self)
        rest = rf".*?(?:{closer}\s*|\Z)"
        first = re.match(rest if opened else rf"\s*{closer}\s*", reply, re.DOTALL)
        start = first.end() if first else 0
        later = re.finditer(rf"(?:^|(?<={closer}))[ \t]*{opener}{rest}", reply[start:], re.DOTALL | re.MULTILINE)
        return start + max((thought.end() for thought in later), default=0)
