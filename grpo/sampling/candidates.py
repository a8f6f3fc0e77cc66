"""No sampling at all: each row lists the replies that could be given, and they are its group."""

from collections.abc import Sequence

from grpo.errors import SetupError, located
from grpo.interfaces import OnSampled, Sampler
from grpo.model.policy import Policy
from grpo.model.tokens import Text
from grpo.records import Group, Row, Sample


class Candidates(Sampler):
    draws = False

    def __init__(self, text: Text) -> None:
        self._text = text

    def check(self, row: Row, where: str) -> None:
        replies = row.get("candidates")
        if not isinstance(replies, list | tuple) or set(map(type, replies)) != {str}:
            raise SetupError(f'{where}: the objective exact needs "candidates", a list of the replies to choose among')
        if len(set(replies)) < len(replies):
            raise SetupError(f'{where}: "candidates" lists a reply twice')
        if not self._text.surely_fits(row["prompt"], max(map(len, map(str.encode, replies))) + 1):
            self._samples(row, where)

    def fill(self, policy: Policy, groups: Sequence[Group], on_sampled: OnSampled) -> None:
        for group in groups:
            group.samples = self._samples(group.row, f"row {group.index}")
            on_sampled(group)

    def _samples(self, row: Row, where: str) -> list[Sample]:
        """Each ends with the stop token, so that no reply is the opening of another and their probabilities add up."""
        text, prompt, samples = self._text, row["prompt"], []
        with located(where):
            prompt_ids, closing = text.encode(prompt), text.closing_id(prompt)
            for reply in row["candidates"]:
                ids = [*text.encode_reply(reply, prompt), closing]
                samples.append(Sample(prompt_ids, ids, [True] * len(ids), reply))
                samples[-1].thought_length = text.template.thoughts.length(reply)
        text.check_fits(len(prompt_ids), max(len(sample.ids) for sample in samples), where)
        return samples
