"""A trained student as a judge: it is asked with the prompt that it was trained on."""

from collections.abc import Sequence
from pathlib import Path

import torch

from grpo.batch import pack_groups
from grpo.config import Config
from grpo.errors import SetupError
from grpo.files import read_json, write_json
from grpo.group import Group, Sample
from grpo.policy import Policy
from grpo.processes import Processes
from grpo.text import Text
from judge.batcher import Batcher
from judge.types import JudgeError, Question, Questions, State, Verdict, all_of, validated
from problems.prompt import PROMPT_VERSION, reply_text, student_prompt
from problems.record import Problem, answers_to

CARD, VERSION = "student.json", 1


def write_card(model: Path, config: Config, fields: Sequence[str]) -> None:
    """What serving needs to know about how the model was prompted. It travels with the weights."""
    card = {
        "prompt_version": PROMPT_VERSION,
        "fields": list(fields),
        "chat_template_kwargs": config.chat_template_kwargs,
    }
    write_json(model / CARD, {"version": VERSION, **card, "load_in_4bit": config.load_in_4bit})


class StudentJudge:
    remote = False

    def __init__(self, model: Path) -> None:
        card = read_json(model / CARD, VERSION)
        if card["prompt_version"] != PROMPT_VERSION:
            raise SetupError(f"{model} was trained on a prompt from a newer typed-grpo. Upgrade to serve it.")
        self.name = model.resolve().parent.name if model.resolve().name == "model" else model.resolve().name
        self._fields = card["fields"]
        self._config = Config(
            model=str(model), chat_template_kwargs=card["chat_template_kwargs"], load_in_4bit=card["load_in_4bit"]
        )
        self._policy = Policy.load(self._config, Text(self._config), Processes(self._config))
        self._batcher = Batcher(self._probabilities, lambda group: len(group.samples[0].prompt_ids))

    async def ask(self, state: State, questions: Questions) -> Verdict:
        groups = [self._every_reply(state, question) for question in questions.values()]
        rows = zip(questions.items(), await all_of(map(self._batcher.submit, groups)), strict=True)
        answers = {name: dict(zip(question.options(), row, strict=True)) for (name, question), row in rows}
        return Verdict(validated(questions, answers), self.name, sum(len(g.samples[0].prompt_ids) for g in groups))

    async def close(self) -> None:
        pass

    def _every_reply(self, state: State, question: Question) -> Group:
        """Each valid reply, as far as the answer's end. Unlike sampling, scoring these never gives junk."""
        text = self._policy.text
        prompt = student_prompt(Problem.model_construct(state=state, question=question), fields=self._fields)
        prompt_ids, samples = text.encode(prompt), []
        for answer in answers_to(question):
            reply = reply_text(question, answer)
            ids = text.encode_bare(f"{reply[:-1]}," if self._fields else reply)
            if text.context and len(prompt_ids) + len(ids) > text.context:
                raise JudgeError(
                    f"the request has {len(prompt_ids)} tokens and this model reads at most {text.context}"
                )
            samples.append(Sample(prompt_ids, ids, [True] * len(ids)))
        return Group(0, prompt, samples)

    @torch.no_grad()
    def _probabilities(self, groups: list[Group]) -> list[list[float]]:
        found: dict[int, list[float]] = {}
        for packed in pack_groups(groups, self._policy.token_budget):
            logprobs, _ = self._policy.logprobs([sample for group in packed for sample in group.samples], 1.0)  # [B, T]
            totals = logprobs.sum(dim=1).split([len(group.samples) for group in packed])
            found |= {id(group): total.softmax(0).tolist() for group, total in zip(packed, totals, strict=True)}
        return [found[id(group)] for group in groups]
