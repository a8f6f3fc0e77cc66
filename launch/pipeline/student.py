"""A trained student, as a judge and as an examinee. It is asked with the prompt that it was trained on."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
import transformers

from evaluation.exam import Examinee, options_probabilities
from evaluation.outcomes import Generated
from grpo.config import Config
from grpo.errors import SetupError
from grpo.model.batching import pack_groups
from grpo.model.load import load_policy, load_text
from grpo.model.processes import Processes
from grpo.records import Group, Sample, samples_of
from grpo.sampling.decoder import Decoder, SamplingOptions
from judge.batcher import Batcher
from judge.types import JudgeError, Probabilities, Question, Questions, State, Verdict, all_of, validated
from launch.pipeline.tasks import generated
from launch.settings.student_card import read_card, trained_folder, wording_of
from problems.prompt import reply_text
from problems.record import Problem, answers_to


class Student(Examinee):
    remote = False

    def __init__(self, model: str, fields: Sequence[str] | None = None, max_tokens: int = 512) -> None:
        """`model` may be a run's folder, or any model. One with no card gets the plain prompt, or these `fields`."""
        folder = trained_folder(model)
        card = read_card(model) or {"chat_template_kwargs": {"enable_thinking": False}}
        if not card.get("typed", True):
            raise SetupError(f"{model} was trained on plain prompts, not typed problems. `grpo export` writes it out.")
        self.name = next(part for part in reversed(Path(model).resolve().parts) if part != "model")
        self.wording = wording_of(card) if fields is None else replace(wording_of(card), fields=fields)
        options = {key: card[key] for key in ("chat_template_kwargs", "load_in_4bit") if key in card}
        config = Config(model=str(folder or model), max_completion_length=max_tokens, **options)
        transformers.logging.disable_progress_bar()
        self.policy = load_policy(config, load_text(config), Processes())
        self._options = SamplingOptions.of(config)
        self._batcher = Batcher(self._probabilities, lambda group: len(group.samples[0].prompt_ids))

    async def ask(self, state: State, questions: Questions) -> Verdict:
        groups = [self._every_reply(state, question) for question in questions.values()]
        rows = zip(questions.items(), await all_of(map(self._batcher.submit, groups)), strict=True)
        answers = {name: dict(zip(question.options(), row, strict=True)) for (name, question), row in rows}
        return Verdict(validated(questions, answers), self.name, sum(len(g.samples[0].prompt_ids) for g in groups))

    async def replies(self, problems: Sequence[Problem], reverse: bool = False) -> list[Generated | None]:
        prompts = [self.wording.prompt(problem, reverse=reverse) for problem in problems]
        return list(map(generated, Decoder(self.policy.text, self._options).greedy(self.policy, prompts)))

    async def samples(self, problems: Sequence[Problem], count: int) -> list[list[Generated]]:
        groups = [Group(n, self.wording.prompt(own), [], position=n) for n, own in enumerate(problems)]
        Decoder(self.policy.text, replace(self._options, num_generations=count)).fill(self.policy, groups)
        return [list(map(generated, group.samples)) for group in groups]

    async def probabilities(self, problem: Problem) -> Probabilities | None:
        return await options_probabilities(self, problem)

    async def close(self) -> None:
        pass

    def _every_reply(self, state: State, question: Question) -> Group:
        """Each valid reply, as far as the answer's end. Unlike sampling, scoring these never gives junk."""
        text = self.policy.text
        prompt = self.wording.prompt(Problem.model_construct(state=state, question=question))
        prompt_ids, samples = text.encode(prompt), []
        for answer in answers_to(question):
            reply = reply_text(question, answer)
            ids = list(text.encode_reply(f"{reply[:-1]}," if self.wording.fields else reply))
            if text.context and len(prompt_ids) + len(ids) > text.context:
                raise JudgeError(f"the request has {len(prompt_ids)} tokens; this model reads at most {text.context}")
            samples.append(Sample(prompt_ids, ids, [True] * len(ids)))
        return Group(0, prompt, samples)

    @torch.no_grad()
    def _probabilities(self, groups: list[Group]) -> list[list[float]]:
        found: dict[int, list[float]] = {}
        for packed in pack_groups(groups, self.policy.token_budget, whole=True):
            logprobs, _ = self.policy.logprobs(samples_of(packed), 1.0)  # [B, T]
            totals = logprobs.sum(dim=1).split([len(group.samples) for group in packed])
            found |= {id(group): total.softmax(0).tolist() for group, total in zip(packed, totals, strict=True)}
        return [found[id(group)] for group in groups]
