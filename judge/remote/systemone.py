"""`systemone:MODEL`: a server that takes typed questions as they are."""

import re
from typing import Any

from judge.meter import Meter
from judge.remote.transport import Service
from judge.remote.wire import MAX_QUESTIONS, read_answer, write_question
from judge.settings import JudgeSettings
from judge.types import JudgeError, Question, Questions, State, Verdict, all_of, validated


class SystemOneJudge:
    remote = True

    def __init__(self, model: str, url: str, settings: JudgeSettings, meter: Meter) -> None:
        self._service = Service(url, settings, meter)
        self._model = model
        self.name = self._service.identify(f"systemone:{model}")

    async def ask(self, state: State, questions: Questions) -> Verdict:
        plain = all(re.fullmatch(r"\w{1,64}", name, re.ASCII) for name in questions)
        ids = {name: name if plain else f"q{number}" for number, name in enumerate(questions)}
        asked = [(ids[name], question) for name, question in questions.items()]
        starts = range(0, len(asked), MAX_QUESTIONS)
        parts = await all_of(self._request(state, dict(asked[start : start + MAX_QUESTIONS])) for start in starts)
        answers = {id_: answer for part in parts for id_, answer in part.answers.items()}
        return Verdict({name: answers[id_] for name, id_ in ids.items()}, parts[0].model)

    async def close(self) -> None:
        await self._service.close()

    async def _request(self, state: State, questions: dict[str, Question]) -> Verdict:
        def read(reply: dict[str, Any]) -> Verdict:
            given = reply.get("answers")
            if not isinstance(given, dict):
                raise JudgeError("the reply has no answers")
            answers = {id_: read_answer(question, given.get(id_)) for id_, question in questions.items()}
            return Verdict(validated(questions, answers), str(reply.get("model") or self._model))

        written = {id_: write_question(question) for id_, question in questions.items()}
        return await self._service.post("systemone", {"model": self._model, "state": state, "questions": written}, read)
