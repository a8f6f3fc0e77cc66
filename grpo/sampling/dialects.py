"""How a model is told of its tools, writes a call and reads a result: by its chat template, or else in plain JSON."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from grpo.errors import SetupError
from grpo.model.tokens import Text
from grpo.records import Message, Prompt
from grpo.sampling.tools import Call
from grpo_kernels.prefix import common_length

Schemas = Sequence[dict[str, Any]]
# From a turn's text to what it says and what it calls. Raises ValueError for a call that cannot be read.
Reader = Callable[[str, Schemas], tuple[str, list[Call]]]

INSTRUCTION = 'To use a tool, reply with only {"tool": NAME, "arguments": {...}}. Tools:'
_ASKED: Message = {"role": "user", "content": "Hello."}
_PROBE = Call("a_probing_tool", {"text": "a value"})
_PROBE_SCHEMA = {
    "type": "function",
    "function": {
        "name": _PROBE.name,
        "description": "Does nothing.",
        "parameters": {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]},
    },
}


class Dialect:
    def __init__(self, text: Text, schemas: Schemas) -> None:
        if not text.tokenizer.chat_template:
            raise SetupError("tools need a model with a chat template")
        self._text, self._schemas = text, schemas
        self._closing = str(text.tokenizer.decode([text.closing_id([])]))
        self._native = self._template_reader()
        added = {token.content for token in text.tokenizer.added_tokens_decoder.values()}
        markup = [token for token in added if len(token) > 1 and token.strip()]
        self._markup = re.compile("|".join(map(re.escape, markup)) or "(?!)")

    def encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            raise SetupError("with tools, a prompt must be a list of messages")
        if self._native:
            return self._text.encode_bare(self._text.render(prompt, add_generation_prompt=True, tools=self._schemas))
        own = [prompt[0]["content"]] if prompt[0]["role"] == "system" else []
        system = "\n".join([*own, INSTRUCTION, *map(_signature, self._schemas)])
        return self._text.encode([{"role": "system", "content": system}, *map(_plain, prompt[len(own) :])])

    def read(self, turn: str) -> tuple[str, list[Call]]:
        try:
            return (self._native or _read_plain)(turn, self._schemas)
        except RecursionError:
            raise ValueError("it is nested too deeply") from None

    def write(self, message: Message) -> str:
        """An assistant's message as the model would have to write it."""
        calls = _calls_of(message)
        known = {schema["function"]["name"]: schema["function"]["parameters"]["properties"] for schema in self._schemas}
        for call in calls:
            if call.name not in known or call.arguments.keys() - known[call.name].keys():
                raise ValueError(f"there is no tool {call.name}({', '.join(call.arguments)})")
        message = assistant_message(message.get("content") or "", calls)
        return self._written(message) if self._native else str(_plain(message)["content"])

    def results(self, messages: Sequence[Message]) -> list[int]:
        """What stands between the model's stop token and its next turn.

        It is rendered after a stand-in conversation. The real one is never rendered again, for a template may rewrite
        earlier turns, and text does not always encode back to the ids that were sampled.
        """
        quoted = []
        for message in messages:
            text = message["content"] if isinstance(message["content"], str) else json.dumps(message["content"])
            # A space inside the template's own markup keeps a result from spelling it.
            quoted.append(message | {"content": self._markup.sub(lambda found: f"{found[0][0]} {found[0][1:]}", text)})
        turns = [_ASKED, assistant_message("", [_PROBE]), *quoted]
        if not self._native:
            joined = "\n".join(_plain(own)["content"] for own in quoted)
            turns = [_ASKED, _plain(turns[1]), {"role": "user", "content": joined}]
        after = self._text.render(turns, add_generation_prompt=True).partition(_PROBE.name)[2]
        return self._text.encode_bare(after.partition(self._closing)[2])

    def _written(self, message: Message) -> str:
        whole = self._text.render([_ASKED, message])
        start = common_length([whole, self._text.render([_ASKED], add_generation_prompt=True)])
        return whole[start:].rpartition(self._closing)[0]

    def _template_reader(self) -> Reader | None:
        """The one that reads back a call as the template writes it."""
        for reader in (_read_tagged_json, _read_tagged_xml, _read_bare_json):
            with suppress(Exception):  # A template that knows no tools may fail in any way.
                listed = _PROBE.name in self._text.render([_ASKED], tools=[_PROBE_SCHEMA])
                if listed and reader(self._written(assistant_message("", [_PROBE])), [_PROBE_SCHEMA])[1] == [_PROBE]:
                    return reader
        return None


def assistant_message(content: str, calls: Sequence[Call]) -> Message:
    listed = [{"type": "function", "function": call._asdict()} for call in calls]
    return {"role": "assistant", "content": content} | ({"tool_calls": listed} if calls else {})


def _calls_of(message: Message) -> list[Call]:
    """In transformers' form, or OpenAI's, whose arguments are JSON text."""
    listed = (call.get("function", call) for call in message.get("tool_calls") or ())
    calls = ((call["name"], call["arguments"]) for call in listed)
    return [Call(name, dict(json.loads(own) if isinstance(own, str) else own)) for name, own in calls]


def _plain(message: Message) -> Message:
    """A call or a result as an ordinary message."""
    if message["role"] == "tool":
        return {"role": "user", "content": f"Result: {message['content']}"}
    lines = [json.dumps({"tool": name, "arguments": own}, ensure_ascii=False) for name, own in _calls_of(message)]
    return {"role": message["role"], "content": "\n".join(lines) or message["content"]}


def _signature(schema: dict[str, Any]) -> str:
    def kind(described: dict[str, Any]) -> str:
        return str(described["type"]) if described.keys() == {"type"} else json.dumps(described)

    tool, parameters = schema["function"], schema["function"]["parameters"]
    listed = ", ".join(f"{name}: {kind(described)}" for name, described in parameters["properties"].items())
    definitions = f" $defs: {json.dumps(parameters['$defs'])}" if "$defs" in parameters else ""
    return f"{tool['name']}({listed}) {tool['description']}{definitions}".rstrip()


def _read_plain(turn: str, _: Schemas) -> tuple[str, list[Call]]:
    """Ours: {"tool": NAME, "arguments": {...}}, and nothing else but more calls."""
    if not re.search(r'\{\s*"tool"\s*:|\A\s*\{\s*"arguments"\s*:', turn):
        return turn, []
    return "", [_call(value, "tool", "arguments") for value in _json_values(turn)]


def _read_bare_json(turn: str, _: Schemas) -> tuple[str, list[Call]]:
    """Llama 3's: {"name": NAME, "parameters": {...}}"""
    if not re.match(r'\s*\{\s*"name"\s*:.*"parameters"', turn, re.DOTALL):
        return turn, []
    return "", [_call(value, "name", "parameters") for value in _json_values(turn)]


def _read_tagged_json(turn: str, _: Schemas) -> tuple[str, list[Call]]:
    """Qwen2.5's, Qwen3's and Hermes': <tool_call>{"name": NAME, "arguments": {...}}</tool_call>"""
    said, bodies = _tagged(turn)
    return said, [_call(json.loads(body), "name", "arguments") for body in bodies]


def _read_tagged_xml(turn: str, schemas: Schemas) -> tuple[str, list[Call]]:
    """Qwen3.5's: <tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>"""
    (said, bodies), calls = _tagged(turn), []
    known = {schema["function"]["name"]: schema["function"]["parameters"]["properties"] for schema in schemas}
    for body in bodies:
        if not (found := re.fullmatch(r"\s*<function=([^>]+)>(.*)</function>\s*", body, re.DOTALL)):
            raise ValueError("it has no <function=NAME>...</function>")
        arguments = dict(re.findall(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", found[2], re.DOTALL))
        for key, value in arguments.items():
            # Nothing is quoted here, so only the declared type tells 12 from "12".
            described = known.get(found[1], {}).get(key, {})
            if all(own.get("type") != "string" for own in described.get("anyOf", [described])):
                with suppress(ValueError):
                    arguments[key] = json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
        calls.append(Call(found[1], arguments))
    return said, calls


def _tagged(turn: str) -> tuple[str, list[str]]:
    said, *parts = turn.split("<tool_call>")
    if not all("</tool_call>" in part for part in parts):
        raise ValueError("it has no </tool_call>")
    return said.strip() if parts else said, [part.partition("</tool_call>")[0] for part in parts]


def _json_values(turn: str) -> Iterator[Any]:
    while turn := turn.strip():
        value, end = json.JSONDecoder().raw_decode(turn)
        yield value
        turn = turn[end:]


def _call(value: Any, name: str, arguments: str) -> Call:
    if not (isinstance(value, dict) and isinstance(value.get(name), str) and isinstance(value.get(arguments), dict)):
        raise ValueError(f'it must be an object with "{name}" and "{arguments}"')
    return Call(value[name], value[arguments])
