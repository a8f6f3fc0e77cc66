"""A student that was trained on plain prompts, and so writes free text."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from grpo.errors import SetupError
from grpo.records import Group, Prompt, Sample, samples_of
from grpo.sampling.decoder import Decoder, SamplingOptions
from judge.batcher import Batcher
from judge.local import revision
from judge.types import Judge, JudgeError, Questions, State, Verdict
from launch.student.card import Writing, name_of, trained_folder
from launch.student.model import load_student

Request = tuple[Prompt, SamplingOptions]


class Writer(Judge):
    remote = False

    def __init__(self, model: str, writing: Writing) -> None:
        self.name, self.revision = name_of(model), revision(str(trained_folder(model) or Path(model)))
        self.policy, options = load_student(model, writing.max_tokens)
        self.greedy = replace(options, num_generations=1, top_k=1)
        self.batcher = Batcher(self.replies, lambda request: len(str(request[0])))

    def fault_in(self, request: Request) -> str | None:
        """Why it cannot be answered, as when the prompt is too long."""
        try:
            Decoder(self.policy.text, request[1]).encode(request[0], "the prompt")
        except SetupError as error:
            return str(error)
        return None

    def replies(self, requests: Sequence[Request]) -> list[Sample]:
        """Those with the same options are decoded together."""
        found: dict[int, Sample] = {}
        for options in dict.fromkeys(options for _, options in requests):
            groups = [Group(number, prompt, []) for number, (prompt, asked) in enumerate(requests) if asked == options]
            filled = Decoder(self.policy.text, options).fill(self.policy, groups)
            found |= zip((group.index for group in groups), samples_of(filled), strict=True)
        return [found[number] for number in range(len(requests))]

    async def ask(self, state: State, questions: Questions) -> Verdict:
        raise JudgeError("This model writes free text, and answers no typed questions. Use POST /v1/chat/completions.")
