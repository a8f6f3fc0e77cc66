"""Examinees elsewhere: a chat endpoint, or anything that answers typed questions."""

from collections.abc import Sequence
from contextlib import suppress

from evaluation.exam import Examinee, options_probabilities, reversed_options
from evaluation.outcomes import Generated
from judge.meter import Meter
from judge.remote import completions
from judge.remote.transport import Service
from judge.settings import OPENROUTER, JudgeSettings
from judge.specs import open_judge
from judge.types import JudgeError, Probabilities, all_of
from problems.label import answers_to_all
from problems.prompt import Wording, reply_text
from problems.record import Problem


class ChatEndpoint(Examinee):
    """It gets the student's prompt and writes freely. It gives no probabilities."""

    def __init__(self, settings: JudgeSettings, meter: Meter, fields: Sequence[str], max_tokens: int) -> None:
        self._service = Service(settings.url or OPENROUTER, settings, meter)
        self._chat = completions.Chat(
            self._service, settings.spec.partition(":")[2], room=0
        )  # Its limit is the user's.
        self.wording, self._max_tokens = Wording(1, fields), max_tokens

    async def replies(self, problems: Sequence[Problem], reverse: bool = False) -> list[Generated | None]:
        return await all_of(self._write(problem, 0, reverse) for problem in problems)

    async def samples(self, problems: Sequence[Problem], count: int) -> list[list[Generated]]:
        groups = await all_of(all_of(self._write(problem, 1, False) for _ in range(count)) for problem in problems)
        return [[reply or Generated("", False) for reply in group] for group in groups]

    async def close(self) -> None:
        await self._service.close()

    async def _write(self, problem: Problem, temperature: float, reverse: bool) -> Generated | None:
        prompt = self.wording.prompt(problem, reverse=reverse)[0]["content"]
        with suppress(JudgeError):
            reply = await self._chat.complete(prompt, self._max_tokens, lambda reply: reply, temperature=temperature)
            return Generated(reply.text, reply.cut_off)
        return None


class TypedEndpoint(Examinee):
    """Its reply is its likeliest option, so it is never malformed, and it cannot be sampled."""

    def __init__(self, settings: JudgeSettings, meter: Meter) -> None:
        self._judge = open_judge(settings, meter)

    async def replies(self, problems: Sequence[Problem], reverse: bool = False) -> list[Generated | None]:
        asked = [reversed_options(problem) if reverse else problem for problem in problems]
        answers = zip(asked, await answers_to_all(self._judge, asked), strict=True)
        return [None if answer is None else Generated(reply_text(p.question, answer), False) for p, answer in answers]

    async def probabilities(self, problem: Problem) -> Probabilities | None:
        return await options_probabilities(self._judge, problem)

    async def close(self) -> None:
        await self._judge.close()
