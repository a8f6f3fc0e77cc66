"""Completions that we do not sample: the data's demonstrations, baselines and pairs, and those of a `rollout_func`."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import groupby, islice
from typing import Any

from grpo.errors import SetupError, blaming, located
from grpo.interfaces import OnSampled, Sampler
from grpo.model.policy import Policy
from grpo.model.template import ASKED, calls_of, thought_of, tidy
from grpo.model.tokens import Tokenization
from grpo.records import Group, Message, Prompt, Row, Rows, Sample, is_chat
from grpo.sampling.decoder import Decoder
from grpo_kernels.prefix import common_length

RolloutFunc = Callable[[list[Prompt], Any], Mapping[str, Any]]


class Demonstrations(Sampler):
    offline, draws = True, False

    def __init__(self, decoder_for: Callable[[Row], Decoder]) -> None:
        self._decoder_for = decoder_for

    def read(self, row: Row, where: str) -> list[Sample]:
        return demonstrations(row, "completion", where, self._decoder_for(row))

    def check(self, row: Row, where: str) -> None:
        self.read(row, where)

    def fill(self, policy: Policy, groups: Sequence[Group], on_sampled: OnSampled) -> list[Group]:
        return [replace(group, samples=self.read(group.row, f"row {group.index}"), given=True) for group in groups]


class Pairs(Demonstrations):
    def prepare(self, rows: Rows) -> Rows:
        return list(map(with_prompt, rows))

    def read(self, row: Row, where: str) -> list[Sample]:
        return pair(row, where, self._decoder_for(row).text)


def demonstrations(row: Row, column: str, where: str, decoder: Decoder) -> list[Sample]:
    """The column holds a completion, which is text or messages, or a list of completions that are equally good."""
    given, text, dialect = row.get(column), decoder.text, decoder.dialect
    listed = given if isinstance(given, list) and not is_chat(given) else [given]
    completions = list(map(_as_turns, listed))
    if not completions or not all(is_chat(turns) and turns[0]["role"] == "assistant" for turns in completions):
        raise SetupError(f'{where}: "{column}" must be text, the assistant\'s messages, or a list of either')
    if not dialect and any(len(turns) > 1 or turns[0].get("tool_calls") for turns in completions):
        raise SetupError(f'{where}: "{column}" has several turns or a tool call, but there are no tools')
    with located(where):
        prompt_ids = (dialect or text).encode(row["prompt"])
    with located(f'{where}: in "{column}"'):
        samples = [_demonstration(row["prompt"], prompt_ids, turns, decoder) for turns in completions]
    text.check_fits(len(prompt_ids), max(len(sample.ids) for sample in samples), where)
    return samples


def _as_turns(completion: Any) -> Any:
    return [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion


def _demonstration(prompt: Prompt, prompt_ids: list[int], given: list[Message], decoder: Decoder) -> Sample:
    text, dialect, messages = decoder.text, decoder.dialect, list(map(tidy, given))
    last, kept = messages[-1]["content"], messages if dialect else None
    sample = Sample(prompt_ids, [], [], last, messages=kept, thought_length=text.template.thoughts.length(last))
    for is_assistant, run in groupby(messages, lambda message: message["role"] == "assistant"):
        if dialect and not is_assistant:
            sample = sample.extended(dialect.results(list(run), sample.ids[-1]), None)
        for message in run if is_assistant else ():
            if dialect and calls_of(message):
                sample = sample.extended(dialect.encode_calls(message), [])
            else:
                reply = text.encode_reply(message["content"], [ASKED] if sample.ids else prompt, thought_of(message))
                sample = sample.extended([*reply, text.closing_id(prompt)], [])
    return sample


def pair(row: Row, where: str, text: Tokenization) -> list[Sample]:
    """Chosen, then rejected. As in TRL, each is encoded with the prompt, whose last token may merge into it."""
    prompt, wholes = row["prompt"], []
    for side in ("chosen", "rejected"):
        if not (isinstance(row.get(side), str) or (is_chat(prompt) and is_chat(row.get(side)))):
            raise SetupError(f'{where}: with no reward function, dpo needs "{side}": text, or messages after messages')
        if isinstance(prompt, str):
            closing = text.tokenizer.decode([text.closing_id(prompt)])
            wholes.append(text.encode(prompt + row[side].removesuffix(closing) + closing))
        else:
            with located(where):
                wholes.append(_conversation(prompt, _as_turns(row[side]), text))
    start = common_length([text.encode(prompt), *wholes])
    text.check_fits(start, max(map(len, wholes)) - start, where)
    return [Sample(ids[:start], ids[start:], [True] * (len(ids) - start)) for ids in wholes]


def _conversation(prompt: list[Message], turns: list[Message], text: Tokenization) -> list[int]:
    if text.template.is_prefill(prompt) and [turn["role"] for turn in turns] == ["assistant"]:
        return [*text.encode(prompt), *text.encode_reply(tidy(turns[0])["content"], prompt), text.closing_id(prompt)]
    return text.encode(prompt + turns, as_prompt=False)


def with_prompt(row: Any) -> Any:
    """In TRL's implicit form, a pair's prompt is the opening that its two sides have in common."""
    sides = [row.get("chosen"), row.get("rejected")] if isinstance(row, dict) else [None]
    if not (all(map(is_chat, sides)) or all(isinstance(side, str) for side in sides)):
        return row
    chosen, rejected = row["chosen"], row["rejected"]
    if row.get("prompt") and not (isinstance(row["prompt"], str) and is_chat(chosen)):
        return row
    last = min(len(chosen), len(rejected)) - 1
    end = next((at for at in range(last) if chosen[at] != rejected[at]), last)
    end -= end > 0 and chosen[end - 1] == " "  # A space belongs to the word after it.
    return row | {"prompt": chosen[:end], "chosen": chosen[end:], "rejected": rejected[end:]}


class Rollouts(Sampler):
    """TRL's protocol: each prompt goes out `num_generations` times, unencoded, and one row comes back for each."""

    def __init__(self, func: RolloutFunc, trainer: Any, decoder: Decoder) -> None:
        if decoder.dialect:
            raise SetupError("rollout_func replaces sampling, so it must run the tools itself")
        if decoder.backend.is_colocated:
            raise SetupError('rollout_func cannot reach a colocated vLLM: start a server, and set vllm_mode="server"')
        self._func, self._trainer, self._decoder = func, trainer, decoder

    @blaming("rollout_func")
    def fill(self, policy: Policy, groups: Sequence[Group], on_sampled: OnSampled) -> list[Group]:
        size = self._decoder.options.num_generations
        prompts = [group.prompt for group in groups for _ in range(size)]
        result = self._func([deepcopy(prompt) for prompt in prompts], self._trainer)  # It may add turns to each.
        if not isinstance(result, Mapping) or any(result.get(key) is None for key in ("prompt_ids", "completion_ids")):
            raise SetupError('it must return a dict with "prompt_ids" and "completion_ids"')
        columns = {key: values for key, values in result.items() if values is not None}
        for key, values in columns.items():
            if not hasattr(values, "__len__") or len(values) != len(prompts):
                raise SetupError(f'it must return one "{key}" for each of its {len(prompts)} prompts')
        samples = (
            self._sample(prompt, {key: values[number] for key, values in columns.items()}, f"row {number}")
            for number, prompt in enumerate(prompts)
        )
        return [replace(group, samples=list(islice(samples, size))) for group in groups]

    def _sample(self, prompt: Prompt, row: dict[str, Any], where: str) -> Sample:
        text = self._decoder.text
        prompt_ids, ids = list(map(int, row.pop("prompt_ids"))), list(map(int, row.pop("completion_ids")))
        if not ids:
            raise SetupError(f"{where}: the completion is empty")
        text.embedded(prompt_ids + ids)
        text.check_fits(len(prompt_ids), len(ids), where)
        logprobs, env_mask = row.pop("logprobs", None), row.pop("env_mask", [1] * len(ids))
        if len(env_mask) != len(ids):
            raise SetupError(f"{where}: env_mask has {len(env_mask)} entries for {len(ids)} tokens")
        # As in TRL, a row that was padded has ended.
        sample = self._decoder.sample_of(prompt, prompt_ids, ids, ended=ids[-1] == text.tokenizer.pad_token_id)
        return replace(
            sample,
            mask=[kept and bool(written) for kept, written in zip(sample.mask, env_mask, strict=True)],
            inserted=sum(not written for written in env_mask),
            logprobs=None if logprobs is None else list(logprobs),
            columns=row,
        )
