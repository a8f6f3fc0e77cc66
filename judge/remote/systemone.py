"""`systemone:MODEL`: a server that takes typed questions as they are, and its wire format in both directions."""

import math
import re
from typing import Any

from judge.meter import Meter
from judge.remote.transport import Service
from judge.settings import JudgeSettings
from judge.types import JudgeError, Question, Questions, State, Verdict, all_of, as_text, likeliest, validated

MAX_QUESTIONS = 64  # In one request: the lowest limit among the servers that speak this format
ROUNDING = 0.02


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


def write_question(question: Question) -> dict[str, Any]:
    """In the subset that every server takes: instructions always, a decision's two criteria or none, text levels."""
    instructions = _content(question.instructions) or "Answer."
    written: dict[str, Any] = {"type": wire_type(question), "instructions": instructions}
    options = question.options()
    if question.type == "choice":
        written["criteria"] = {key: _content(description) for key, description in options.items()}
    elif question.type == "score":
        written["criteria"] = [as_text(description) or key for key, description in options.items()]
    elif any(options.values()):
        written["criteria"] = {"true": _content(options["true"]) or "Yes", "false": _content(options["false"]) or "No"}
    return written


def read_answer(question: Question, answer: Any) -> Any:
    """The answer's probabilities by key, still to be validated."""
    kind = wire_type(question)
    if not isinstance(answer, dict):
        raise JudgeError("a question was not answered")
    if answer.get("type") != kind:
        raise JudgeError(f"a {kind} question got an answer of another type")
    value, given = answer.get(kind), answer.get("probabilities")
    if kind == "choice":
        if not isinstance(value, str) or value not in question.options():
            raise JudgeError("the choice is not one of the options offered")
        if given is None:  # OpenRouter may leave the probabilities out.
            return {value: 1.0}
        shares = validated({"choice": question}, {"choice": given})["choice"]
        if shares[value] < max(shares.values()) - ROUNDING:
            raise JudgeError("the choice is not the likeliest option by its own probabilities")
        return given
    top = 1 if kind == "noul" else len(question.options()) - 1
    if not isinstance(value, int | float) or isinstance(value, bool) or not 0 <= value <= top:
        raise JudgeError(f"the {kind} is not a number from 0 to {top}")
    if kind == "noul":
        return {"true": value, "false": 1 - value}
    # A bare score is a mean level, which the two levels around it reproduce.
    below = min(math.floor(value), top - 1)
    if given is None:
        return {str(below): below + 1 - value, str(below + 1): value - below}
    shares = validated({"score": question}, {"score": given})["score"]
    mean, mode = sum(p * int(level) for level, p in shares.items()), int(likeliest(shares))
    if not min(mean, mode) - 0.5 <= value <= max(mean, mode) + 0.5:
        raise JudgeError("the score does not follow from its own probabilities")
    return given


def write_answer(question: Question, probabilities: dict[str, float]) -> dict[str, Any]:
    if question.type == "decision":
        return {"type": "noul", "noul": probabilities["true"]}
    best, count = likeliest(probabilities), len(probabilities)
    answer: dict[str, Any] = {"type": question.type, "probabilities": probabilities}
    if question.type == "choice":
        return answer | {"choice": best, "confidence": max(0.0, (probabilities[best] * count - 1) / (count - 1))}
    spread = sum(p * abs(int(level) - int(best)) for level, p in probabilities.items())
    uniform_spread = sum(abs(level - (count - 1) / 2) for level in range(count)) / count
    return answer | {
        "score": min(count - 1.0, sum(p * int(level) for level, p in probabilities.items())),
        "confidence": max(0.0, 1 - spread / uniform_spread),
        "legend": {key: _content(description) or key for key, description in question.options().items()},
    }


def wire_type(question: Question) -> str:
    return "noul" if question.type == "decision" else question.type


def _content(value: Any) -> Any:
    return value if isinstance(value, str | dict | list | None) else as_text(value)
