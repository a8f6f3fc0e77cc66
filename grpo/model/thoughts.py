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

        Only thoughts that open the reply count, or a later one could hide what has been said already.
        """
        opener, closer = map(re.escape, self)
        first = rf".*?(?:{closer}\s*|\Z)" if opened else rf"(?:\s*{closer}\s*)?"
        thoughts = re.match(rf"{first}(?:\s*{opener}.*?{closer}\s*)*", reply, re.DOTALL)
        end = thoughts.end() if thoughts else 0
        return len(reply) if self.never_ends(reply[end:]) else end

    def never_ends(self, text: str) -> bool:
        """Whether a line opens a thought that nothing closes. Elsewhere, an opener is only being spoken of."""
        return bool(re.search(rf"^[ \t]*{re.escape(self.opener)}", text.rpartition(self.closer)[2], re.MULTILINE))
