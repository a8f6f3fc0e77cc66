"""`chat:MODEL`: any OpenAI-compatible endpoint, by its letters' log-probabilities or else a strict JSON schema."""

import asyncio
import json
import logging
import math
from collections import Counter
from contextlib import suppress
from typing import Any

from judge.letters import LETTERS, PROMPT_VERSION, average, lettered_prompt, option_text, rotations, state_text
from judge.meter import Meter
from judge.remote import completions
from judge.remote.systemone import MAX_QUESTIONS
from judge.remote.transport import NotFound, Refused, Service
from judge.settings import JudgeSettings
from judge.thinking import spoken
from judge.types import Decision, JudgeError, JudgeUnusable, Question, Questions, State, Verdict, all_of, as_text

# If the letters hold less than this of the first token's probability, the model was about to write something else.
MIN_LETTER_MASS = 0.5

logger = logging.getLogger(__name__)


class _NoLogprobs(Refused):
    """The reply had no log-probabilities."""


class _NoLetter(Refused):
    """It had, but they were not an answer."""


class ChatJudge:
    remote = True

    def __init__(self, model: str, url: str, settings: JudgeSettings, meter: Meter) -> None:
        self._service = Service(url, settings, meter)
        self._chat = completions.Chat(self._service, model)
        self._model, self._orders, self._mode = model, settings.orders or 2, settings.mode
        self._offers_logprobs = {"auto": None, "logprobs": True, "schema": False}[settings.mode]
        self._probing = asyncio.Lock()
        how = f"prompt={PROMPT_VERSION} orders={self._orders} mode={self._mode}"
        self.name = self._service.identify(f"chat:{model} {how}")

    async def ask(self, state: State, questions: Questions) -> Verdict:
        fits = all(len(question.options()) <= len(LETTERS) for question in questions.values())
        if self._mode == "logprobs" or (fits and await self._logprobs_offered()):
            try:
                return await self._by_logprobs(state, questions)
            except (_NoLogprobs, _NoLetter) as error:
                if self._mode == "logprobs" and isinstance(error, _NoLogprobs):
                    advice = 'Set mode to "auto".'
                    raise JudgeUnusable(f"{self._service.url} gives no log-probabilities. {advice}") from error
                if self._mode == "logprobs":
                    raise
        return await self._by_schema(state, questions)

    async def write(self, prompt: str, max_tokens: int) -> Verdict:
        def read(completion: completions.Completion) -> Verdict:
            text = "" if completion.cut_off else spoken(completion.text).strip()
            return Verdict({}, completion.model or self._model, text=text)

        return await self._chat.complete(prompt, max_tokens, read, temperature=0)

    async def close(self) -> None:
        await self._service.close()

    async def _logprobs_offered(self) -> bool:
        """Found out once, with a question of our own, so that a refusal cannot be about the user's text."""
        async with self._probing:
            if self._offers_logprobs is None:
                self._offers_logprobs = await self._probe()
                if not self._offers_logprobs:
                    logger.warning("%s gives no log-probabilities, so its answers are read as JSON.", self._service.url)
        return self._offers_logprobs

    async def _probe(self) -> bool:
        state, question, order = "The sea is wet.", Decision(instructions="Is that so?"), ["true", "false"]
        try:
            with suppress(_NoLetter):
                await self._read_letters(state, question, order)
            return True
        except (JudgeError, NotFound) as error:
            refused = isinstance(error, Refused | NotFound)
            try:
                if not isinstance(error, Refused):  # Was it the log-probabilities, or would anything have failed?
                    await self._vote(state, {"q": question}, {"q": order})
            except JudgeError:
                return not refused
            return False

    async def _by_logprobs(self, state: State, questions: Questions) -> Verdict:
        orders = {name: rotations(state, question, self._orders) for name, question in questions.items()}
        replies = await all_of(self._read_letters(state, questions[n], order) for n in orders for order in orders[n])
        readings = (reading for reading, _ in replies)
        answers = {name: average(orders[name], [next(readings) for _ in orders[name]]) for name in orders}
        return Verdict(answers, replies[0][1])

    async def _read_letters(self, state: State, question: Question, order: list[str]) -> tuple[list[float], str]:
        def read(completion: completions.Completion) -> tuple[list[float], str]:
            mass = dict.fromkeys(LETTERS[: len(order)], 0.0)
            try:
                candidates = completion.logprobs["content"][0]["top_logprobs"]
                for candidate in [candidates[0], *candidates[1:]]:
                    if (letter := candidate["token"].strip(" \n.:()*")) in mass and candidate["logprob"] is not None:
                        mass[letter] += math.exp(min(0, candidate["logprob"]))
            except (LookupError, TypeError, AttributeError):
                raise _NoLogprobs("the reply has no log-probabilities") from None
            if (total := sum(mass.values())) < MIN_LETTER_MASS:
                raise _NoLetter("the model did not answer with the letter of an option")
            return [share / total for share in mass.values()], completion.model or self._model

        # Temperature 1, as some servers report probabilities after applying it; 16 tokens, as some refuse fewer.
        options = {"temperature": 1, "logprobs": True, "top_logprobs": 20}
        return await self._chat.complete(lettered_prompt(state, question, order), 16, read, **options)

    async def _by_schema(self, state: State, questions: Questions) -> Verdict:
        """Each rotation is one vote, on all the questions at once."""
        orders = {name: rotations(state, asked, self._orders, letters=None) for name, asked in questions.items()}
        ballots = []
        for turn in range(self._orders):
            asked = [(name, orders[name][turn]) for name in orders if turn < len(orders[name])]
            ballots += [dict(asked[at : at + MAX_QUESTIONS]) for at in range(0, len(asked), MAX_QUESTIONS)]
        replies = await all_of(self._vote(state, questions, ballot) for ballot in ballots)
        votes = Counter(vote for chosen, _ in replies for vote in chosen.items())
        answers = {}
        for name, question in questions.items():
            answers[name] = {key: votes[name, key] / len(orders[name]) for key in question.options()}
        return Verdict(answers, replies[0][1])

    async def _vote(
        self, state: State, questions: Questions, orders: dict[str, list[str]]
    ) -> tuple[dict[str, str], str]:
        ids = {f"q{number + 1}": name for number, name in enumerate(orders)}

        def read(completion: completions.Completion) -> tuple[dict[str, str], str]:
            if completion.cut_off:
                raise Refused(completions.CUT_OFF)
            given = completions.whole_json(completion.text)
            given = given if isinstance(given, dict) else {}
            chosen = {name: _option(given.get(id_), questions[name]) for id_, name in ids.items()}
            return chosen, completion.model or self._model

        schema = {id_: {"type": "string", "enum": orders[name]} for id_, name in ids.items()}
        limit = 64 + sum(12 + max(len(key.encode()) for key in order) for order in orders.values())
        options = {"temperature": 0, "response_format": completions.response_format("answers", schema)}
        return await self._chat.complete(ballot(state, questions, orders), limit, read, **options)


def _option(given: Any, question: Question) -> str:
    """The key that is meant, where there is no doubt: true, "True" and "Yes" are all "true"."""
    keys, said = list(question.options()), given if isinstance(given, str) else json.dumps(given)
    if said in keys and given is not None:
        return said
    said = said.strip().casefold()
    said = {"yes": "true", "no": "false"}.get(said, said) if question.type == "decision" else said
    alike = [key for key in keys if key.casefold() == said]
    if given is None or len(alike) != 1:
        raise JudgeError("the answer is not JSON with one offered option for each question")
    return alike[0]


def ballot(state: State, questions: Questions, orders: dict[str, list[str]]) -> str:
    lines, ids = [state_text(state)], [f"q{number + 1}" for number in range(len(orders))]
    for id_, (name, order) in zip(ids, orders.items(), strict=True):
        lines += ["", f"{id_}: {as_text(questions[name].instructions)}"]
        lines += [f"- {json.dumps(key)} means {option_text(state, questions[name], key)}" for key in order]
    form = json.dumps(dict.fromkeys(ids, "..."))
    return "\n".join([*lines, "", f"Reply with JSON only, giving one quoted option for each: {form}"])
