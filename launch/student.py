"""A trained student as a judge: it is asked with the prompt that it was trained on."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from grpo.batch import pack_groups
from grpo.config import Config
from grpo.errors import SetupError
from grpo.files import read_json
from grpo.group import Group, Sample
from grpo.policy import Policy
from grpo.processes import Processes
from grpo.text import Text
from judge.batcher import Batcher
from judge.types import JudgeError, Question, Questions, State, Verdict, all_of, validated
from launch.trained import CARD, VERSION, trained_folder
from problems.prompt import PROMPT_VERSION, reply_text, student_prompt
from problems.record import Problem, answers_to


class StudentJudge:
    remote = False

    def __init__(self, model: str, fields: Sequence[str] | None = None) -> None:
        """`model` may be a run's folder, or any model. One with no card gets the plain prompt, or these `fields`."""
        folder = trained_folder(model)
        plain: dict[str, Any] = {"chat_template_kwargs": {"enable_thinking": False}}
        card = read_json(folder / CARD, VERSION) if folder else plain
        if card.get("prompt_version", PROMPT_VERSION) != PROMPT_VERSION:
            raise SetupError(f"{model} was trained on a prompt from a newer typed-grpo. Upgrade to use it.")
        if not card.get("typed", True):
            raise SetupError(f"{model} was trained on plain prompts, not typed problems. `grpo export` writes it out.")
        self.name = next(part for part in reversed(Path(model).resolve().parts) if part != "model")
        self.fields: Sequence[str] = card.get("fields", ()) if fields is None else fields
        options = {key: card[key] for key in ("chat_template_kwargs", "load_in_4bit") if key in card}
        self.config = Config(model=str(folder or model), **options)
        transformers.logging.disable_progress_bar()
        self.policy = Policy.load(self.config, Text(self.config), Processes(self.config))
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
        text = self.policy.text
        prompt = student_prompt(Problem.model_construct(state=state, question=question), fields=self.fields)
        prompt_ids, samples = text.encode(prompt), []
        for answer in answers_to(question):
            reply = reply_text(question, answer)
            ids = text.encode_bare(f"{reply[:-1]}," if self.fields else reply)
            if text.context and len(prompt_ids) + len(ids) > text.context:
                raise JudgeError(
                    f"the request has {len(prompt_ids)} tokens and this model reads at most {text.context}"
                )
            samples.append(Sample(prompt_ids, ids, [True] * len(ids)))
        return Group(0, prompt, samples)

    @torch.no_grad()
    def _probabilities(self, groups: list[Group]) -> list[list[float]]:
        found: dict[int, list[float]] = {}
        for packed in pack_groups(groups, self.policy.token_budget):
            logprobs, _ = self.policy.logprobs([sample for group in packed for sample in group.samples], 1.0)  # [B, T]
            totals = logprobs.sum(dim=1).split([len(group.samples) for group in packed])
            found |= {id(group): total.softmax(0).tolist() for group, total in zip(packed, totals, strict=True)}
        return [found[id(group)] for group in groups]
