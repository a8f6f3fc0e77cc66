"""How a model is told of its tools, writes a call and reads a result: by its chat template, or else in plain JSON."""

import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

from grpo.errors import SetupError
from grpo.model.template import ANSWER, ASKED, Call, assistant_message, calls_of, thought_of, tidy
from grpo.model.tokens import Tokenization
from grpo.records import Message, Prompt
from grpo.sampling.call_forms import Reader, read_plain, readers
from grpo.sampling.tools import Tools
from grpo_kernels.prefix import common_length

INSTRUCTION = 'To use a tool, reply with only {"tool": NAME, "arguments": {...}}. Tools:'
_VALUE, _RESULTS = "a value that marks its place", ["a result that marks its place", "a second such result"]
_PROBE = Call("a_probing_tool", {"count": 12, "text": _VALUE})
_PROBE_PARAMETERS = {"count": {"type": "integer", "description": "?"}, "text": {"type": "string", "description": "?"}}
_PROBE_SCHEMA = {
    "type": "function",
    "function": {
        "name": _PROBE.name,
        "description": "Does nothing.",
        "parameters": {"type": "object", "properties": _PROBE_PARAMETERS, "required": ["count", "text"]},
    },
}


class _Ending(NamedTuple):
    """What the template writes after a call's last value."""

    written: str  # The model's part, up to its stop token
    token: str  # The special token that comes next, if there is one
    is_stop: bool  # Whether that only ends a turn, so that any stop token will do in its place
    unanswered: str  # All that follows `written` if no result does


class ToolFormat:
    def __init__(self, text: Tokenization, tools: Tools) -> None:
        if not text.tokenizer.chat_template:
            raise SetupError("tools need a model with a chat template")
        self._text, self._template, self._tools = text, text.template, tools
        self.is_native = True
        self._reader = self._templates_reader() or read_plain
        self.is_native = self._reader is not read_plain
        self._ending = self._find_ending()
        has_closing_token = self.is_native and self._ending.token and not self._ending.is_stop
        self._closing: int = text.encode_bare(self._ending.token)[-1] if has_closing_token else text.closing_id([])
        self.stop_ids = text.stop_ids([]) | {self._closing}

    def encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            raise SetupError("with tools, a prompt must be a list of messages")
        messages = [self._without_padding(tidy(message)) for message in prompt]
        if self.is_native or not self._tools.schemas:  # An environment may have none.
            return self._text.encode(messages, tools=self._tools.schemas or None)
        first, *rest = _plain(messages)
        listing = "\n".join([INSTRUCTION, *map(_signature, self._tools.schemas)])
        if first["role"] == "system":
            return self._text.encode([first | {"content": f"{first['content']}\n{listing}"}, *rest])
        if self._template.has_system_role:
            return self._text.encode([{"role": "system", "content": listing}, first, *rest])
        return self._text.encode([first | {"content": f"{listing}\n\n{first['content']}"}, *rest])

    def read(self, answer: str) -> tuple[str, list[Call]]:
        try:
            return self._reader(answer, self._tools.schemas) if self._tools.schemas else (answer, [])
        except RecursionError:
            raise ValueError("it is nested too deeply") from None

    def encode_calls(self, message: Message) -> list[int]:
        """A tidy message that has calls, as the model would have to write it, with its stop token."""
        message = self._without_padding(message)
        for call in calls_of(message):
            self._tools.check(call)
        template, marked = self._template, self._template.marked(message)
        written = self._written(marked["content"], calls_of(marked), self._ending)
        return [*self._text.encode_after(template.opening, template.reply(written, thought_of(marked))), self._closing]

    def results(self, messages: Sequence[Message], stopped_by: int) -> list[int]:
        """What stands between the model's stop token and its next turn.

        It is rendered after a stand-in conversation. The real one is never rendered again, for a template may rewrite
        earlier turns, and text does not always encode back to the ids that were sampled.
        """
        written, token, is_stop, _ = self._ending
        after = self._after_the_value([self._template.marked(message, "tool") for message in messages])[len(written) :]
        if is_stop or self._text.spell([stopped_by]) == token:
            return self._text.encode_after(token, after.removeprefix(token))
        return self._text.encode_after("", after)

    def _after_the_value(self, results: Sequence[Message]) -> str:
        turns = [ASKED, assistant_message("", [_PROBE]), *results]
        if not self.is_native:
            turns = _plain(turns)
        options = {"add_generation_prompt": bool(results)} | ({"tools": [_PROBE_SCHEMA]} if self.is_native else {})
        if any(message["role"] != "tool" for message in results):  # A demonstration's, which may be anything
            return self._template.render_safely(turns, tools=options.get("tools")).partition(_VALUE)[2]
        return self._template.render(turns, **options).partition(_VALUE)[2]

    def _find_ending(self) -> _Ending:
        results = [{"role": "tool", "name": _PROBE.name, "content": result} for result in _RESULTS]
        unanswered, answered = self._after_the_value([]), self._after_the_value(results)
        if not all(result in answered for result in _RESULTS):
            raise SetupError("this model cannot use tools, as its chat template leaves out their results")
        stops = {self._text.spell([id_]) for id_ in self._text.all_stop_ids}
        shared = common_length([unanswered, answered])
        tokens = list(self._template.special.finditer(answered.partition(_RESULTS[0])[0]))
        # With no stop token there, the turn ends where the two renderings part.
        found = next((token for token in tokens if token[0] in stops), None)
        found = found or next((token for token in reversed(tokens) if token.start() <= shared <= token.end()), None)
        at = found.start() if found else shared
        is_stop = bool(found) and any(stop in unanswered[at:] for stop in stops)
        return _Ending(answered[:at], found[0] if found else "", is_stop, unanswered[at:])

    def _written(self, content: str, calls: Sequence[Call], ending: _Ending) -> str:
        if not self.is_native:
            return str(_plain([assistant_message(content, calls)])[0]["content"])
        whole = self._template.render([ASKED, assistant_message(content and ANSWER, calls)], tools=[_PROBE_SCHEMA])
        whole = whole.removesuffix(ending.unanswered)
        if not content:
            with_text = self._template.render([ASKED, assistant_message(ANSWER)], tools=[_PROBE_SCHEMA])
            return whole[common_length([whole, with_text]) :]
        if ANSWER not in whole:
            raise SetupError("the chat template leaves out the text of a message that has a tool call")
        return content + whole.partition(ANSWER)[2]

    def _templates_reader(self) -> Reader | None:
        """The one that reads back a call as the template writes it."""
        with suppress(SetupError):  # A template that knows no tools may refuse them.
            if _PROBE.name in self._template.render([ASKED], tools=[_PROBE_SCHEMA]):
                written = self._written("", [_PROBE], self._find_ending())
                for reader in readers(getattr(self._text.tokenizer, "response_template", None)):
                    with suppress(ValueError):
                        if reader(written, [_PROBE_SCHEMA]) == ("", [_PROBE]):
                            return reader
        return None

    def _without_padding(self, message: Message) -> Message:
        listed = zip(message.get("tool_calls", ()), calls_of(message), strict=True)
        calls = [whole | {"function": self._tools.without_padding(call)._asdict()} for whole, call in listed]
        return message | ({"tool_calls": calls} if calls else {})


def _plain(messages: Sequence[Message]) -> list[Message]:
    """Calls and results as ordinary messages. Many templates take only one from the user at a time."""
    turns = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            turns.append({"role": "user", "content": "\n".join(f"Result: {result['content']}" for result in run)})
        for message in () if are_results else run:
            calls = [{"tool": name, "arguments": arguments} for name, arguments in calls_of(message)]
            lines = [message["content"], *(json.dumps(call, ensure_ascii=False) for call in calls)]
            turns.append({"role": message["role"], "content": "\n".join(filter(None, lines))})
    return turns


def _signature(schema: dict[str, Any]) -> str:
    def kind(described: dict[str, Any]) -> str:
        return str(described["type"]) if described.keys() == {"type"} else json.dumps(described)

    tool, parameters = schema["function"], schema["function"]["parameters"]
    listed = ", ".join(f"{name}: {kind(described)}" for name, described in parameters["properties"].items())
    definitions = f" $defs: {json.dumps(parameters['$defs'])}" if "$defs" in parameters else ""
    return f"{tool['name']}({listed}) {tool['description']}{definitions}".rstrip()
