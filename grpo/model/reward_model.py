"""A sequence classifier with one output, as a reward function."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from accelerate import PartialState
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification

from grpo.errors import SetupError
from grpo.model.batching import pack
from grpo.model.tokens import Tokenization, load_config, loading
from grpo.records import Prompt
from grpo_kernels.gpu import to_device
from grpo_kernels.paths import without_hub_layers

TOKENS_AT_ONCE = 4096


class RewardModel:
    def __init__(self, model: Any, template_options: Mapping[str, Any], trust: bool, tokenizer: Any = None) -> None:
        """`model` is a name, whose weights are read when they are first needed, or a loaded model."""
        self._given, self._trust, loaded = model, trust, None if isinstance(model, str) else model
        name = model if loaded is None else model.config.name_or_path
        self.__name__ = name.rstrip("/").rpartition("/")[2] or type(model).__name__
        config = load_config(name, trust_remote_code=trust) if loaded is None else model.config
        if config.num_labels != 1:
            raise SetupError(f"{name} is no reward model, which is a sequence classifier with one output")
        self._text = Tokenization(name, template_options, trust, tokenizer, loaded)

    @torch.inference_mode()
    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **_: Any) -> list[float]:
        rows = [self._encode(prompt + completion) for prompt, completion in zip(prompts, completions, strict=True)]
        scores, model = dict[int, float](), self._model
        for numbers in pack(range(len(rows)), lambda number: (len(rows[number]), 0, 0), TOKENS_AT_ONCE):
            tensors = [to_device(rows[number], model.device) for number in numbers]
            ids = pad_sequence(tensors, batch_first=True, padding_value=self._padding)  # [B, T]
            mask = pad_sequence(list(map(torch.ones_like, tensors)), batch_first=True)  # [B, T]
            scores |= zip(numbers, model(input_ids=ids, attention_mask=mask).logits[:, 0].tolist(), strict=True)
        return [scores[number] for number in range(len(rows))]

    def _encode(self, whole: Prompt) -> list[int]:
        return self._text.encode_bare(whole) if isinstance(whole, str) else self._text.encode(whole, as_prompt=False)

    @property
    def _padding(self) -> int:
        tokenizer = self._text.tokenizer
        return int(tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id)

    @cached_property
    def _model(self) -> Any:
        model = self._given
        if isinstance(model, str):
            options = {"num_labels": 1, "trust_remote_code": self._trust, "output_loading_info": True}
            with loading(model), torch.inference_mode(False):
                model, report = AutoModelForSequenceClassification.from_pretrained(
                    model, dtype=torch.float32, use_kernels=False, **options
                )
            if report["missing_keys"]:
                raise SetupError(f"{self._given} is no reward model: it has no {min(report['missing_keys'])}")
        without_hub_layers(model)
        model.config.get_text_config().pad_token_id = self._padding  # By which it finds each row's last token
        # Not the current device, which on a reward's thread is GPU 0 whichever this process has.
        return model.to(PartialState().device if torch.cuda.is_available() else "cpu").eval()


def as_functions(funcs: Any, template_options: Mapping[str, Any], trust: bool, tokenizers: Any = None) -> list[Any]:
    """Reward functions, with each name or loaded model among them made one too."""
    listed = list(funcs) if isinstance(funcs, list | tuple) else [funcs]
    tokenizers = tokenizers if isinstance(tokenizers, list) else [tokenizers] * len(listed)
    if len(tokenizers) != len(listed):
        raise SetupError(f"there are {len(tokenizers)} reward_processing_classes for {len(listed)} reward functions")
    return [
        RewardModel(func, template_options, trust, tokenizer) if _is_model(func) else func
        for func, tokenizer in zip(listed, tokenizers, strict=True)
    ]


def _is_model(func: Any) -> bool:
    return isinstance(func, str) or (isinstance(func, torch.nn.Module) and hasattr(func, "config"))
