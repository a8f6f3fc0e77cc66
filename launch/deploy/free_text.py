"""A student of free text at work: its reply to each row of a table, and to a chat request."""

import json
import random
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aiohttp import web

from grpo.errors import SetupError
from grpo.records import Prompt, Sample
from judge.remote.handler import Rejected, RequestHandler, read_body
from judge.remote.server import ChatRequest, chat_response, text_of
from launch.deploy import every_row, header_of
from launch.deploy.output import Output
from launch.student.card import Writing
from problems.io.rows import Row
from problems.io.strict_json import decode_json
from problems.plain import PlainRow, placeholders, tidied

if TYPE_CHECKING:
    from launch.student.writer import Writer

MAX_TOKENS = 4096  # That a chat request may ask for
UNSUPPORTED = "logprobs", "frequency_penalty", "presence_penalty", "repetition_penalty", "response_format"


def check_usable(model: str, writing: Writing, typed_flags: Any) -> None:
    if writing.uses_tools:
        raise SetupError(f"{model} calls tools, which this command cannot run. `grpo export` writes it out.")
    if typed_flags:
        raise SetupError(f"{model} writes free text, so the flags for questions and a fallback judge do not apply")


def write_replies(model: str, writing: Writing, table: Path, output: Output, encoding: str | None) -> dict[str, Any]:
    notes, counts = list[str](), Counter[str]()
    output.survey((row for row, _ in _prompts(table, writing, notes, encoding)), {"reply": "string"}, notes)

    from launch.student.writer import Writer  # Only now torch, so that a mistake is reported at once.

    writer = Writer(model, writing)

    def compute(prompts: list[Any]) -> list[bytes]:
        fits = [not writer.fault_in((prompt, writer.greedy)) for prompt in prompts]
        samples = iter(writer.replies([(prompt, writer.greedy) for prompt in compress(prompts, fits)]))
        return [_packed(next(samples) if fit else None) for fit in fits]

    def replies(prompts: list[Any]) -> Iterator[list[str | None]]:
        for reply, fault in map(json.loads, output.progress.kept("reply", prompts, compute)):
            counts[fault] += 1
            yield [reply]

    with output.resuming([writer.revision, writing.max_tokens]):
        result = output.write(_prompts(table, writing, [], encoding), replies, writer.policy.processes)
    return result | {"too_long": counts["too_long"], "cut_off": counts["cut_off"]}


def _packed(sample: Sample | None) -> bytes:
    """A reply, and what was wrong with it."""
    if sample is None:
        return json.dumps([None, "too_long"]).encode()
    return json.dumps([sample.answer.strip(), "cut_off" if sample.truncated else None]).encode()


def _prompts(table: Path, writing: Writing, notes: list[str], encoding: str | None) -> Iterator[tuple[Row, Any]]:
    """Every row, with None as the prompt of one that lacks a value for it."""
    if writing.prompt:
        columns = placeholders(writing.prompt)
    else:
        header = header_of(table, encoding)
        columns = ["messages" if "messages" in header and "prompt" not in header else "prompt"]
    for row in every_row(table, columns, notes, encoding):
        try:
            plain = _filled(row.cells, writing)
        except ValueError:
            yield row, None
        else:  # Only outside [free_text] does text go to a model bare.
            yield row, (plain.as_chat() if writing.marking else plain).prompt


def _filled(columns: dict[str, Any], writing: Writing) -> PlainRow:
    """As in the student's training."""
    return PlainRow.of(tidied(columns, writing.prompt) if writing.marking else columns, writing.prompt, writing.system)


async def chat(writer: "Writer", writing: Writing, handler: RequestHandler, request: web.Request) -> web.Response:
    asked, plain = await read_body(request, ChatRequest), ChatRequest(messages=[])
    if unsupported := [name for name in UNSUPPORTED if getattr(asked, name) != getattr(plain, name)]:
        raise Rejected(400, f"{unsupported[0]} is not supported for a model that writes free text.")
    limit = asked.max_completion_tokens or asked.max_tokens or writing.max_tokens
    if limit > max(MAX_TOKENS, writing.max_tokens):
        raise Rejected(400, f"A reply may have at most {MAX_TOKENS} tokens.")
    options = replace(writer.greedy, max_completion_length=limit)
    if asked.temperature and asked.top_p:
        seed = random.getrandbits(32) if asked.seed is None else asked.seed % 2**32
        options = replace(options, seed=seed, temperature=asked.temperature)
        options = replace(options, top_k=max(0, asked.top_k), top_p=asked.top_p, min_p=asked.min_p)
    prompt = _chat_prompt(asked, writing)
    with handler.admitted():
        if fault := writer.fault_in((prompt, options)):
            raise Rejected(400, fault)
        sample = await writer.batcher.submit((prompt, options))

    content = sample.answer.strip()
    stops = [content.index(stop) for stop in asked.stops if stop in content]
    reason = "length" if sample.truncated and not stops else "stop"
    usage = len(sample.prompt_ids), sample.length
    return chat_response(asked, writer.name, content[: min(stops, default=None)], reason, usage)


def _chat_prompt(asked: ChatRequest, writing: Writing) -> Prompt:
    """A last message that is a JSON object of the template's columns fills it in. Any other is the prompt itself."""
    messages = [{"role": turn.role.replace("developer", "system"), "content": text_of(turn)} for turn in asked.messages]
    if not messages or messages[-1]["role"] != "user" or not messages[-1]["content"].strip():
        raise Rejected(400, "The last message must be from the user, and not be empty.")
    columns = None
    with suppress(ValueError):
        columns, _ = decode_json(messages[-1]["content"].strip())
    if writing.prompt and isinstance(columns, dict) and columns.keys() >= set(placeholders(writing.prompt)):
        with suppress(ValueError):
            messages[-1] = _filled(columns, writing).prompt[-1]
    return PlainRow.of({"prompt": messages}, system=writing.system).prompt
