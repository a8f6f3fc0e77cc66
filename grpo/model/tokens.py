"""Between text and token ids: the chat template, stop tokens and the context limit."""

import contextlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils import find_adapter_config_file

from grpo.errors import SetupError
from grpo.records import Message, Prompt


class Text:
    def __init__(self, model: str, template_options: Mapping[str, Any] = {}, trust_remote_code: bool = False) -> None:
        self._model, self._template_options = model, template_options
        trust = {"trust_remote_code": trust_remote_code}
        with loading(model):
            self.base_name = base_model_of(model) or model
        with loading(self.base_name):
            model_config = AutoConfig.from_pretrained(self.base_name, **trust).get_text_config()
            has_own = (Path(model) / "tokenizer_config.json").exists()
            self.tokenizer = AutoTokenizer.from_pretrained(model if has_own else self.base_name, **trust)
        self.context: int | None = getattr(model_config, "max_position_embeddings", None)
        self.end_of_turn = self._find_end_of_turn()
        # The same few replies come with row after row.
        self.encode_reply = lru_cache(4096)(lambda reply: tuple(self.encode_bare(reply)))
        declared = [self.tokenizer.eos_token_id, getattr(model_config, "eos_token_id", None)]
        with contextlib.suppress(OSError):  # Not every checkpoint has a generation config.
            declared.append(GenerationConfig.from_pretrained(self.base_name).eos_token_id)
        listed = (ids if isinstance(ids, list) else [ids] for ids in declared)
        self._eos_ids = frozenset(id_ for ids in listed for id_ in ids if id_ is not None)

    def encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            ids: list[int] = self.tokenizer(prompt)["input_ids"]
            # A prompt that was templated by hand brings its own BOS.
            return ids[1:] if ids[:2] == [self.tokenizer.bos_token_id] * 2 else ids
        if not self.tokenizer.chat_template:
            raise SetupError(f"{self._model} has no chat template: use an instruct model, or text prompts")
        return self.encode_bare(self.render(prompt, add_generation_prompt=True))

    def encode_bare(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False)["input_ids"])

    def decode(self, ids: list[int], prompt: Prompt) -> str:
        """A completion as its reader sees it: no stop token, and no special tokens."""
        kept = ids[:-1] if ids[-1] in self.stop_ids(prompt) else ids
        return str(self.tokenizer.decode(kept, skip_special_tokens=True))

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
        if isinstance(prompt, str) or [turn["role"] for turn in prompt] != ["user"]:
            return False
        content = prompt[0].get("content")
        room = (self.context or math.inf) - self._template_length - completion
        return isinstance(content, str) and len(content.encode()) < room

    @cached_property
    def _template_length(self) -> int:
        return len(self.encode([{"role": "user", "content": "Hello."}]))

    def check_fits(self, prompt: int, completion: int, where: str) -> None:
        """Prompts are never cut, as that would silently change the task."""
        if not prompt:
            raise SetupError(f"{where}: the prompt has no tokens")
        if self.context and prompt + completion > self.context:
            raise SetupError(
                f"{where}: a prompt of {prompt} tokens and a completion of up to {completion} do not fit the model's "
                f"context of {self.context}. Shorten the prompt or the completion, or remove the row."
            )

    def render(self, messages: list[Message], **options: Any) -> str:
        options = {**self._template_options, **options}
        return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **options))

    def _find_end_of_turn(self) -> int | None:
        """The special token that the template puts after an assistant's message. It is often not the EOS token."""
        if not self.tokenizer.chat_template:
            return None
        marker = "a reply that marks its place"
        turns = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": marker}]
        _, _, after = self.render(turns).rpartition(marker)
        special = {id_ for id_, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        return next((id_ for id_ in self.encode_bare(after) if id_ in special), None)


def base_model_of(name: str) -> str | None:
    """The model that `name` adapts, or None if it is a whole model."""
    found = find_adapter_config_file(name)
    return str(json.loads(Path(found).read_text("utf-8"))["base_model_name_or_path"]) if found else None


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
        if Path(name).parent.name == "checkpoints" and os.path.isdir(name):
            advice += " Delete that checkpoint to go on from the one before it, or else from the start."
        raise SetupError(f"cannot load the model {name!r}: {cause.rstrip('.')}. {advice}") from error
