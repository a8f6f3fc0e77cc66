"""Between text and token ids: prompts, replies, stop tokens and the context limit.

That needs only a model's config and tokenizer, which are loaded here too, so input is checked before any weights load.
"""

import contextlib
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils import find_adapter_config_file
from transformers.utils.chat_template_utils import encode_marked_chat

from grpo.errors import SetupError
from grpo.model.template import ASKED, Template, tidy
from grpo.records import Prompt

TAIL = 40  # Tokens at the end of a prompt that are enough to hold a thought's opener


class Tokenization:
    frames_replies = True  # False for a student that was taught its replies as texts of their own

    def __init__(
        self,
        model: str,
        template_options: Mapping[str, Any] = {},
        trust_remote_code: bool = False,
        tokenizer: Any = None,
        loaded: Any = None,
    ) -> None:
        """With a `loaded` model and its `tokenizer`, `model` is only a name for messages."""
        self._model = self.base_name = model
        if loaded is not None:
            whole_config, generation = loaded.config, getattr(loaded, "generation_config", None)
        else:
            self.base_name = base_model_of(model) or model
            whole_config, generation = load_config(self.base_name, trust_remote_code=trust_remote_code), None
            with contextlib.suppress(OSError):  # Not every checkpoint has one.
                generation = GenerationConfig.from_pretrained(self.base_name)
        if tokenizer is None:
            tokenizer = load_tokenizer(model, self.base_name, trust_remote_code=trust_remote_code)
        self.tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # A processor holds one.
        model_config = whole_config.get_text_config()
        # Whether it is published inside a model that also sees, as Qwen3.5 is even if it was loaded without
        self.is_part_of_a_model = model_config is not whole_config or model_config.model_type.startswith("qwen3_5")
        self.template = Template(self.tokenizer, template_options, model)
        self._rope_limit = _rope_limit(model_config)
        self.context: int | None = self._rope_limit or getattr(model_config, "max_position_embeddings", None)
        self._embedded: int = getattr(model_config, "vocab_size", None) or len(self.tokenizer)
        self._all_embedded = len(self.tokenizer) <= self._embedded
        closing = self.tokenizer.chat_template and self.template.end_of_turn
        self.end_of_turn: int | None = self.tokenizer.convert_tokens_to_ids(closing) if closing else None
        declared = [getattr(source, "eos_token_id", None) for source in (self.tokenizer, model_config, generation)]
        listed = (ids if isinstance(ids, list) else [ids] for ids in declared)
        self._eos_ids = frozenset(id_ for ids in listed for id_ in ids if id_ is not None)
        self._anchor = self.encode_bare("a")
        self._remembered_reply = lru_cache(4096)(self._encode_reply)  # The same few come with row after row.

    def encode(self, prompt: Prompt, **options: Any) -> list[int]:
        if not isinstance(prompt, str):
            return self.encode_marked(self.template.render_safely(prompt, **options))
        ids = self.embedded(self.tokenizer(prompt)["input_ids"])
        # A prompt that was templated by hand brings its own BOS.
        return ids[1:] if ids[:2] == [self.tokenizer.bos_token_id] * 2 else ids

    def encode_bare(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False)["input_ids"])

    def encode_marked(self, text: str) -> list[int]:
        """What `Template.marked` has marked is spelt out."""
        return self.embedded(self.encode_bare(text) if text.isascii() else encode_marked_chat(self.tokenizer, text))

    def encode_after(self, before: str, text: str) -> list[int]:
        """Marked text as a continuation. By itself, SentencePiece would begin it with a space."""
        for context in (before, "\n"):
            head, whole = self.encode_bare(context), self.encode_marked(context + text)
            if context and whole[: len(head)] == head:
                return whole[len(head) :]
        return self.encode_marked(text)

    def encode_reply(self, reply: str, prompt: Prompt = [ASKED], thought: str = "") -> list[int]:  # noqa: B006
        """What the model must write after the prompt to say `reply`, less its stop token."""
        is_text = isinstance(prompt, str)
        opens_a_turn = not isinstance(prompt, str) and not self.template.is_prefill(prompt)
        return list(self._remembered_reply(reply, thought, is_text, opens_a_turn))

    def _encode_reply(self, reply: str, thought: str, is_text: bool, opens_a_turn: bool) -> list[int]:
        template = self.template
        if not self.frames_replies:
            return self.encode_bare(reply)
        if not opens_a_turn:
            return self.encode_after("", reply if is_text else template.marked(reply))
        return self.encode_after(template.opening, template.reply(template.marked(reply), template.marked(thought)))

    def embedded(self, ids: Sequence[int]) -> list[int]:
        if ids and max(ids) >= self._embedded:
            token = self.tokenizer.convert_ids_to_tokens(max(ids))
            raise SetupError(
                f"the token {token!r} is number {max(ids)}, and {self._model} embeds only {self._embedded}. "
                "Call resize_token_embeddings on the model and save it, or leave that token out."
            )
        return list(ids)

    def decode(self, ids: list[int], prompt: Prompt) -> str:
        """A completion as its reader sees it: no stop token, and no special tokens."""
        return self.spell(ids[:-1] if ids[-1] in self.stop_ids(prompt) else ids, skip_special_tokens=True)

    def spell(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        """Exactly the text that these add to what came before. By themselves, they might lose a first space."""
        options = {"skip_special_tokens": skip_special_tokens, "clean_up_tokenization_spaces": False}
        before, whole = (self.tokenizer.decode(tokens, **options) for tokens in (self._anchor, [*self._anchor, *ids]))
        return str(whole[len(before) :])

    def answer(self, ids: Sequence[int], context: Sequence[int], prompt: Prompt) -> str | None:
        """What a reply says once it has thought, special tokens and all. None if it does not think."""
        thoughts, reply = self.template.thoughts, self.spell(ids)
        opened = self.frames_replies and thoughts.left_open(self.spell(context[-TAIL:]))
        if isinstance(prompt, str):
            opened = opened or thoughts.never_ends(prompt)
        elif prompt and self.template.is_prefill(prompt):
            opened = opened or thoughts.never_ends(tidy(prompt[-1])["content"])
        length = thoughts.length(reply, opened)
        return reply[length:] if length else None

    def thought_length(self, decoded: str, answer: str | None) -> int:
        """In a reply's `decode`d text, which lacks any special tokens that its `answer` has."""
        return 0 if answer is None else max(0, len(decoded) - len(self.template.special.sub("", answer)))

    def stop_ids(self, prompt: Prompt) -> frozenset[int]:
        if isinstance(prompt, str) or self.end_of_turn is None:
            return self._eos_ids
        return self._eos_ids | {self.end_of_turn}

    @property
    def all_stop_ids(self) -> list[int]:
        return sorted(self.stop_ids([]))

    def closing_id(self, prompt: Prompt) -> int:
        """The token with which a demonstrated completion ends."""
        closing = self.end_of_turn
        if isinstance(prompt, str) or closing is None:
            closing = self.tokenizer.eos_token_id
        if closing is None:
            raise SetupError(f"{self._model} has no end-of-text token with which to close a completion")
        return int(closing)

    def surely_fits(self, prompt: Prompt, completion: int) -> bool:
        """A quick test for one message from a user, which needs no tokenising: no token is shorter than a byte."""
        if isinstance(prompt, str) or [turn["role"] for turn in prompt] != ["user"] or not self._all_embedded:
            return False
        content = prompt[0].get("content")
        room = (self.context or math.inf) - self._template_length - completion
        return isinstance(content, str) and len(content.encode()) < room

    @cached_property
    def _template_length(self) -> int:
        return len(self.encode([{"role": "user", "content": "Hello."}])) + len(self.encode_reply(""))

    def check_fits(self, prompt: int, completion: int, where: str) -> None:
        """Prompts are never cut, as that would silently change the task."""
        if not prompt:
            raise SetupError(f"{where}: the prompt has no tokens")
        if self.context and prompt + completion > self.context:
            why = ", past which its LongRoPE would change every row of a batch" if self._rope_limit else ""
            raise SetupError(
                f"{where}: a prompt of {prompt} tokens and a completion of up to {completion} do not fit the model's "
                f"context of {self.context}{why}. Shorten the prompt or the completion, or remove the row."
            )


def _rope_limit(config: Any) -> int | None:
    """LongRoPE turns to other frequencies for a whole batch once any position in it is past this."""
    rope = getattr(config, "rope_parameters", None) or {}
    return int(rope["original_max_position_embeddings"]) if rope.get("rope_type") == "longrope" else None


def base_model_of(name: str) -> str | None:
    """The model that `name` adapts, or None if it is a whole model."""
    with loading(name):
        found = find_adapter_config_file(name)
        return str(json.loads(Path(found).read_text("utf-8"))["base_model_name_or_path"]) if found else None


def load_config(name: str, **options: Any) -> Any:
    with loading(name):
        return AutoConfig.from_pretrained(name, **_for_any_file(options))


def load_tokenizer(name: str, base: str, **options: Any) -> Any:
    """An adapter's folder may lack one, and then its `base` model's serves."""
    source = name if (Path(name) / "tokenizer_config.json").exists() else base
    with loading(source):
        return AutoTokenizer.from_pretrained(source, **_for_any_file(options))


def _for_any_file(options: Mapping[str, Any]) -> dict[str, Any]:
    """Of the options for loading a model. Left unset, `trust_remote_code` would make transformers offer to run it."""
    shared = {key: options[key] for key in ("revision", "token", "cache_dir") if key in options}
    return shared | {"trust_remote_code": bool(options.get("trust_remote_code"))}


@contextlib.contextmanager
def loading(name: str) -> Iterator[None]:
    if name.startswith((".", "/", "~")) and not os.path.isdir(name):
        raise SetupError(f"cannot load the model {name!r}: there is no such folder")
    try:
        yield
    except SetupError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).strip().splitlines()[0]
        advice = (
            "A file there is missing or damaged." if os.path.isdir(name) else "Give a Hugging Face name or a folder."
        )
        if "trust_remote_code" in str(error):
            advice = "Only training, with train.trust_remote_code, and `grpo export --trust-remote-code` run that code."
        elif Path(name).parent.name == "checkpoints" and os.path.isdir(name):
            advice += " Delete that checkpoint to go on from the one before it, or else from the start."
        raise SetupError(f"cannot load the model {name!r}: {cause.rstrip('.')}. {advice}") from error
