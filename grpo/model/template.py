"""Chat messages, and the template that turns them into a model's text.

People and libraries save messages in many forms, and `tidy` brings them to the one that every template reads. Each
template is a program of its own, so what it does is found out by trying it on marked text.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import mark_control_tokens

from grpo.errors import SetupError
from grpo.records import Message

ASKED: Message = {"role": "user", "content": "a question that marks its place"}
ANSWER, _THOUGHT = "a reply that marks its place", "a thought that marks its place"

# The tags around a thinking model's thought. Nothing else in `grpo` knows them.
_USUAL_TAGS = "<think>", "</think>"
# In the last three, what ends the thought is the header of the answer's channel, which also opens a reply without one.
_OTHER_TAGS = (
    ("[THINK]", "[/THINK]"),  # Mistral
    ("<|channel>thought", "<channel|>"),  # Gemma 4
    ("<|channel|>analysis<|message|>", "<|channel|>final<|message|>"),  # gpt-oss
    ("<|content_thinking|>", "<|content_text|>"),  # Inkling
    ("to=self<|message|>", "to=user<|message|>"),  # Muse
)


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


def assistant_message(content: str, calls: Sequence[Call] = ()) -> Message:
    listed = [{"type": "function", "function": call._asdict()} for call in calls]
    return {"role": "assistant", "content": content} | ({"tool_calls": listed} if calls else {})


def calls_of(message: Message) -> list[Call]:
    """Of a tidy message."""
    return [Call(**call["function"]) for call in message.get("tool_calls", ())]


def thought_of(message: Message) -> str:
    return next((str(message[key]) for key in ("reasoning_content", "thinking", "reasoning") if message.get(key)), "")


def tidy(message: Message) -> Message:
    """Content as text, and calls in transformers' form. A key with no value, as Arrow pads rows with, is dropped."""
    kept = {key: value for key, value in message.items() if value is not None and key != "tool_calls"}
    calls = [_tidy_call(call) for call in message.get("tool_calls") or ()]
    return kept | {"content": _content(message)} | ({"tool_calls": calls} if calls else {})


def _content(message: Message) -> str:
    content, role = message.get("content"), message["role"]
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list) or (role == "tool" and not any(map(_is_text_part, content))):
        return json.dumps(content, ensure_ascii=False)
    for part in content:
        if not (isinstance(part, str) or _is_text_part(part)):
            kind = part.get("type") if isinstance(part, dict) else type(part).__name__
            raise SetupError(f"a message from the {role} has a part of the type {kind!r}, and only text can be read")
    return "".join(part if isinstance(part, str) else part["text"] for part in content)


def _is_text_part(part: Any) -> bool:
    kinds = "text", "input_text", "output_text"
    return isinstance(part, dict) and part.get("type") in kinds and isinstance(part.get("text"), str)


def _tidy_call(call: Any) -> dict[str, Any]:
    """It may be bare, or in OpenAI's form, whose arguments are JSON text."""
    try:
        function = call.get("function") or call
        given = function.get("arguments") or {}
        tidied = Call(function["name"], dict(json.loads(given) if isinstance(given, str) else given))
    except (AttributeError, KeyError, TypeError, ValueError):
        raise SetupError(f'a tool call needs a "name" and an object of "arguments": {str(call)[:200]}') from None
    return ({"id": call["id"]} if call.get("id") else {}) | {"type": "function", "function": tidied._asdict()}


class Thoughts(NamedTuple):
    """Where a thought ends and the answer begins."""

    opener: str
    closer: str

    @classmethod
    def of(cls, template: str) -> Self:
        return cls(*next((tags for tags in _OTHER_TAGS if tags[0] in template), _USUAL_TAGS))

    def left_open(self, before: str) -> bool:
        """Whether what follows this text is a thought already."""
        return before.rstrip().endswith(self.opener)

    def length(self, reply: str, opened: bool = False) -> int:
        """How many of its characters come before the answer: all of them, if a thought never ends.

        Only thoughts that open the reply count, or a later one could hide what has been said already.
        """
        opener, closer = map(re.escape, self)
        first = rf".*?(?:{closer}\s*|\Z)" if opened else rf"(?:\s*{closer}\s*)?"
        thoughts = re.match(rf"{first}(?:\s*{opener}.*?{closer}\s*)*", reply, re.DOTALL)
        end = thoughts.end() if thoughts else 0
        return len(reply) if self.never_ends(reply[end:]) else end

    def never_ends(self, text: str) -> bool:
        """Whether a line opens a thought that nothing closes. Elsewhere, an opener is only being spoken of."""
        return bool(re.search(rf"^[ \t]*{re.escape(self.opener)}", text.rpartition(self.closer)[2], re.MULTILINE))


class Template:
    def __init__(self, tokenizer: Any, options: Mapping[str, Any], model: str) -> None:
        self._tokenizer, self._model, self._options = tokenizer, model, dict(options)
        self.continues = self._options.pop("continue_final_message", True)  # A prompt that ends with the assistant
        self._options.pop("add_generation_prompt", None)
        source = str(tokenizer.chat_template or "")
        self.thoughts = Thoughts.of(source)

        added = [token for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        special = {token.content for token in added if token.special}
        self.special = _any_of(special)
        # What stays text, by role. The author of a system message or a reply means the tags that are written there.
        self._authors_markup = _any_of(token for token in special if token not in "".join(self.thoughts))
        users_markup = _any_of(special | {token.content for token in added if token.content in source})
        self._markup = {"user": users_markup, "tool": _any_of(token.content for token in added)}
        self._checked_shapes: set[Any] = set()

    def render(self, messages: Sequence[Message], **options: Any) -> str:
        """Tidy messages, as they are."""
        return self._apply(list(map(_in_parts, messages)) if self._wants_parts else messages, **options)

    def render_safely(self, messages: Sequence[Message], as_prompt: bool = True, **options: Any) -> str:
        """For `Tokenization.encode_marked`. Every message is there, and none can spell the template's own tokens."""
        messages = list(map(tidy, messages))
        if as_prompt and self.is_prefill(messages) and messages[:-1]:
            begun, before = self.marked(messages[-1]), self.render_safely(messages[:-1], **options)
            return before + (begun["content"] and self.reply(begun["content"], thought_of(begun)))
        options["add_generation_prompt"] = as_prompt
        self._check_nothing_is_lost(messages, options)
        return self.render([self.marked(message, message["role"]) for message in messages], **options)

    def marked(self, value: Any, role: str = "assistant") -> Any:
        """Text or a message, with transformers' marks around whatever would be taken for a control token."""
        return mark_control_tokens(value, self._markup.get(role, self._authors_markup))

    def is_prefill(self, messages: Sequence[Message]) -> bool:
        return bool(self.continues) and messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")

    def reply(self, content: str, thought: str = "") -> str:
        """What the model must write after a prompt to say `content`, up to its stop token."""
        (opener, closer), (lead, between) = self.thoughts, self._around_a_thought
        if thought:
            return lead + thought + between + content
        if not self.thoughts.left_open(self.opening):
            return content if content.lstrip().startswith(opener) else self._before_an_answer + content
        if closer in content or content.lstrip().startswith(opener):
            return re.sub(rf"\A\s*{re.escape(opener)}\n?", "", content)
        return (self._before_an_answer if closer in self._before_an_answer else between) + content

    @cached_property
    def opening(self) -> str:
        """All that stands between a question and its reply."""
        return self._after_the_question(add_generation_prompt=True)

    @cached_property
    def end_of_turn(self) -> str | None:
        """The special token that ends a reply, and no thought. It is often not the EOS token."""
        after = self.special.findall(self._after_the_question(assistant_message(ANSWER)).partition(ANSWER)[2])
        return next((token for token in after if token not in self._around_a_thought[1]), None)

    @cached_property
    def has_system_role(self) -> bool:
        try:
            return ANSWER in self.render([{"role": "system", "content": ANSWER}, ASKED])
        except SetupError:
            return False

    @cached_property
    def _before_an_answer(self) -> str:
        before = self._after_the_question(assistant_message(ANSWER)).partition(ANSWER)[0]
        return before.removeprefix(self.opening) if before.startswith(self.opening) else ""

    @cached_property
    def _around_a_thought(self) -> tuple[str, str]:
        whole = self._after_the_question(assistant_message(ANSWER) | {"reasoning_content": _THOUGHT})
        if found := re.match(f"{re.escape(self.opening)}(.*){_THOUGHT}(.*){ANSWER}", whole, re.DOTALL):
            return found[1], found[2]
        opener, closer = self.thoughts
        return "" if self.thoughts.left_open(self.opening) else f"{opener}\n", f"\n{closer}\n\n"

    @cached_property
    def _wants_parts(self) -> bool:
        """Some templates of models that also see read nothing else."""
        try:
            return ASKED["content"] not in self._apply([ASKED])
        except SetupError:
            return True

    def _after_the_question(self, *messages: Message, **options: Any) -> str:
        return self.render([ASKED, *messages], **options).partition(ASKED["content"])[2]

    def _apply(self, messages: Sequence[Message], **options: Any) -> str:
        if not self._tokenizer.chat_template:
            raise SetupError(f"{self._model} has no chat template: use an instruct model, or text prompts")
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **self._options | options))
        except (TemplateError, TypeError, ValueError) as error:
            roles, cause = ", ".join(str(turn["role"]) for turn in messages[:8]), str(error).partition("\n")[0]
            raise SetupError(f"the chat template of {self._model} refuses these messages ({roles}): {cause}") from error

    def _check_nothing_is_lost(self, messages: list[Message], options: Mapping[str, Any]) -> None:
        """Once for each shape of conversation, as many templates pass over what they do not know without a word."""
        shape = (
            *options,
            options["add_generation_prompt"],
            *((message["role"], bool(message["content"]), len(calls_of(message))) for message in messages),
        )
        if shape in self._checked_shapes:
            return
        marks: dict[str, str] = {}

        def mark(what: str) -> str:
            marks[text := f"mark_{len(marks)}_here"] = what
            return text

        stand_ins: list[Message] = []  # Copies, with marks for their text and their calls' arguments
        for number, message in enumerate(messages, 1):
            what = f'message {number}, whose role is "{message["role"]}"'
            stand_ins.append(tidy(message) | {"content": message["content"] and mark(f"the text of {what}")})
            for call in stand_ins[-1].get("tool_calls", ()):
                call["function"]["arguments"] = {"key": mark(f"a tool call in {what}")}
        rendered = self.render(stand_ins, **options)
        if lost := next((what for text, what in marks.items() if text not in rendered), None):
            raise SetupError(f"the chat template of {self._model} leaves out {lost}. Put it in another message.")
        self._checked_shapes.add(shape)


def _in_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
