"""Any judge, shown the user's guidelines and examples ahead of each state."""

import hashlib
from collections.abc import Sequence

from judge.settings import Example
from judge.types import Judge, Questions, State, Verdict, as_text


class BriefedJudge:
    def __init__(self, judge: Judge, guidelines: str, examples: Sequence[Example]) -> None:
        self._judge, self._brief, self.remote = judge, briefing(guidelines, examples), judge.remote
        self.name = f"{judge.name} brief={hashlib.sha256(self._brief.encode()).hexdigest()[:8]}"

    async def ask(self, state: State, questions: Questions) -> Verdict:
        if isinstance(state, dict) and "brief" not in state:  # Questions may refer to its keys.
            return await self._judge.ask({"brief": self._brief, **state}, questions)
        return await self._judge.ask(f"{self._brief}\n\nNow the text to judge:\n{as_text(state)}", questions)

    async def close(self) -> None:
        await self._judge.close()


def briefing(guidelines: str, examples: Sequence[Example]) -> str:
    return "\n\n".join([f"Guidelines:\n{guidelines}"] * bool(guidelines) + list(map(_shown, examples)))


def _shown(example: Example) -> str:
    answer = ("Yes" if example.answer else "No") if isinstance(example.answer, bool) else example.answer
    asked = [example.question] if example.question else []
    return "\n".join([f"Example: {as_text(example.state)}", *asked, f"Its answer: {answer}"])
