"""`local:MODEL`: a causal or encoder-decoder Hugging Face model, read by the logits of its options' letters."""

import hashlib
import json
import re
import unicodedata
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer
from transformers.utils import cached_file, logging

from judge import JudgeError, JudgeUnusable, Question, Verdict, letters
from judge.batcher import Batcher, without_stalling
from judge.inference import CPU, load_for_inference, next_logits, padded
from judge.letters import LETTERS, PROMPT_VERSION, lettered_prompt
from judge.thinking import spoken
from judge.types import Crowded, Questions, State, all_of, as_text, validated

# With less of the next token's probability than this, the letters' order says nothing of what the model would answer.
MIN_LETTER_MASS = 1e-3
MAX_LOST_LETTERS = 0.05  # The share of a text's letters. A name with a rare accent leaves it readable.


class LocalJudge:
    remote = False

    def __init__(self, model: str, orders: int | None = None, cpu_bf16: bool = False) -> None:
        """Reads the tokenizer now, so that a wrong name fails early, and the weights at the first question."""
        _refuse_student(model)
        logging.disable_progress_bar()
        try:
            self._config = AutoConfig.from_pretrained(model, trust_remote_code=False)
            self._tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise JudgeUnusable(f"cannot load the judge {model!r}: {str(error).strip().splitlines()[0]}") from error
        self._source, self._orders, self._cpu_bf16 = model, orders or 4, cpu_bf16
        self._version = f"{model}@{revision(model)}"
        self.name = f"local:{self._version} prompt={PROMPT_VERSION} orders={self._orders}"
        self._context = _context(self._config.get_text_config()) or self._tokenizer.model_max_length
        self._is_chat = bool(self._tokenizer.chat_template) and not self._config.is_encoder_decoder
        self._thought_closer = self._find_thought_closer() if self._is_chat else []
        self.name += " after-thought" * bool(self._thought_closer) + " bf16" * cpu_bf16
        special = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        self._markup = re.compile("|".join(map(re.escape, special)) or "(?!)")
        self._letter_ids = list(takewhile(bool, map(self._spellings, LETTERS)))  # T5 has no token for a lone X.
        if len(self._letter_ids) < 2:
            raise JudgeUnusable(f"the judge {model!r} has no single tokens for the letters A and B")
        # Chosen here, as the batcher's thread would start on GPU 0 whichever this process has.
        self._device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else CPU
        self._batcher = Batcher(self._letter_logits, len)
        self._writer = Batcher(self._replies, lambda request: len(request[0]))

    async def ask(self, state: State, questions: Questions) -> Verdict:
        lengths: list[int] = []

        def check() -> None:
            for question in questions.values():  # A text that is too long is refused before every pool encodes it.
                self._encode(lettered_prompt(state, question, []))
            self.check_readable(state, questions)

        async def by_letters(question: Question) -> dict[str, float]:
            orders = letters.rotations(state, question, self._orders)
            encoded = (self._encode_lettered(state, question, order) for order in orders)
            rows = await without_stalling(lambda: list(encoded), state, {"asked": question})
            lengths.extend(map(len, rows))
            logprobs = torch.stack(await all_of(map(self._batcher.submit, rows)))[:, : len(orders[0])]  # [B, K]
            if (mass := logprobs.exp().sum(1).max().item()) < MIN_LETTER_MASS:
                raise JudgeError(f"the model would not answer with a letter: they have a probability of {mass:.1g}")
            return letters.average(orders, logprobs.softmax(1).tolist())

        await without_stalling(check, state, questions)
        most = len(self._letter_ids)
        found = await all_of(letters.ask_in_rounds(question, most, by_letters) for question in questions.values())
        return Verdict(validated(questions, dict(zip(questions, found, strict=True))), self._version, sum(lengths))

    async def write(self, prompt: str, max_tokens: int) -> Verdict:
        ids = self._encode(prompt)
        return Verdict({}, self._version, len(ids), text=await self._writer.submit((ids, max_tokens)))

    async def close(self) -> None:
        vars(self).pop("_model", None)

    def check_readable(self, state: State, questions: Questions) -> None:
        """Raises JudgeError if the tokenizer would lose what the state, a question or an option says."""
        texts = [letters.state_text(state)]
        for question in questions.values():
            options = (letters.option_text(state, question, key) for key in question.options())
            texts += [as_text(question.instructions), *options]
        if letters.is_review(state):  # One reply of junk is no reason to leave the others unranked.
            texts = ["\n".join(texts)]
        encoded = self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        for text, ids in zip(texts, encoded, strict=True):
            if lost := _unreadable(text, self._tokenizer.decode(ids)):
                advice = "Use a judge that knows this script"
                raise JudgeError(f"this judge cannot read {lost[:20]!r}, for which it has no tokens. {advice}")

    def _spellings(self, letter: str) -> list[int]:
        """The single tokens that spell a letter, with or without a space before it."""
        spelt = (self._tokenizer(text, add_special_tokens=False)["input_ids"] for text in (letter, f" {letter}"))
        return sorted({ids[0] for ids in spelt if len(ids) == 1} - {self._tokenizer.unk_token_id})

    def _encode_lettered(self, state: State, question: Question, order: list[str]) -> list[int]:
        try:
            return self._encode(lettered_prompt(state, question, order))
        except JudgeError as error:
            if len(order) < 4 or not letters.is_comparison(state):
                raise
            by_length = sorted(order, key=lambda key: len(letters.option_text(state, question, key)))
            self._encode(lettered_prompt(state, question, by_length[-3:]))  # Halving a pool can leave three.
            raise Crowded(str(error)) from error

    def _encode(self, prompt: str) -> list[int]:
        """Whatever the prompt spells, it holds none of the model's own control tokens."""
        if self._is_chat:
            ids = self._encode_chat(prompt) + self._thought_closer
        else:
            # T5 would find its </s> in the text even if it were told to look for no special tokens.
            prompt = self._markup.sub(lambda found: f"{found[0][0]} {found[0][1:]}", prompt)
            prompt += "" if self._config.is_encoder_decoder else "\nAnswer:"
            ids = self._tokenizer(prompt, verbose=False)["input_ids"]
        if len(ids) > self._context:
            raise JudgeError(f"the request has {len(ids)} tokens and this judge reads at most {self._context}")
        return ids

    def _encode_chat(self, prompt: str) -> list[int]:
        options = {"add_generation_prompt": True, "enable_thinking": False, "sanitize_control_tokens": True}
        turn, quietly = [{"role": "user", "content": prompt}], {"verbose": False}
        return list(self._tokenizer.apply_chat_template(turn, tokenizer_kwargs=quietly, **options)["input_ids"])

    def _find_thought_closer(self) -> list[int]:
        """Some templates open a thought whatever they are told, and an answer can only come after it."""
        try:
            opening = self._tokenizer.decode(self._encode_chat("Marker"))
        except (TemplateError, TypeError) as error:
            raise JudgeUnusable(f"the chat template of {self._source} refuses a question: {error}") from error
        if "Marker" not in opening and self._tokenizer.unk_token_id not in self._encode_chat("Marker"):
            raise JudgeUnusable(f"the chat template of {self._source} leaves out a question that is given as text")
        closer = "</think>\n\n" if opening.rstrip().endswith("<think>") else ""
        return list(self._tokenizer(closer, add_special_tokens=False)["input_ids"])

    @cached_property
    def _model(self) -> Any:
        kind = AutoModelForSeq2SeqLM if self._config.is_encoder_decoder else AutoModelForCausalLM
        return load_for_inference(kind, self._source, self._device, self._cpu_bf16)

    @torch.inference_mode()
    def _replies(self, requests: list[tuple[list[int], int]]) -> list[str]:
        """Each is greedy. It is empty if it does not end within its tokens, or has one that the model cannot spell."""
        prompts, limits = zip(*requests, strict=True)
        ids, mask = padded(prompts, self._model.device, "right" if self._config.is_encoder_decoder else "left")
        given = self._model.generation_config.eos_token_id
        stops = {self._tokenizer.eos_token_id, *(given if isinstance(given, list) else [given])} - {None}
        options = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "max_new_tokens": max(limits)}
        options |= {"eos_token_id": sorted(stops), "pad_token_id": min(stops)}
        written = self._model.generate(input_ids=ids, attention_mask=mask, **options)  # [B, T + new], or [B, 1 + new]
        texts, start = [], 1 if self._config.is_encoder_decoder else ids.shape[1]
        for row, limit in zip(written[:, start:].tolist(), limits, strict=True):
            reply = list(takewhile(lambda token: token not in stops, row))
            is_whole = len(reply) < limit and self._tokenizer.unk_token_id not in reply
            texts.append(spoken(self._tokenizer.decode(reply, skip_special_tokens=True)).strip() if is_whole else "")
        return texts

    @torch.inference_mode()
    def _letter_logits(self, rows: list[list[int]]) -> list[torch.Tensor]:
        logits = next_logits(self._model, rows).float()  # [B, V]
        spelt = logits.log_softmax(1)[:, [id_ for spellings in self._letter_ids for id_ in spellings]].cpu()
        by_letter = [letter.logsumexp(1) for letter in spelt.split([*map(len, self._letter_ids)], dim=1)]  # Each [B]
        return list(torch.stack(by_letter, dim=1))


def _unreadable(text: str, decoded: str) -> str:
    """The characters that tokenizing lost, unless the text can do without them, as without a brace, an emoji or a π."""
    text, decoded = (unicodedata.normalize("NFKC", form).lower() for form in (text, decoded))
    missing = set(text) - set(decoded)
    lost = [character for character in text if character in missing and not character.isspace()]
    lost_letters, total = list(filter(str.isalnum, lost)), sum(map(str.isalnum, text))
    if len(lost_letters) == total:
        return "".join(lost)
    other_script = [letter for letter in lost_letters if "LATIN" not in unicodedata.name(letter, "")]
    too_many = len(other_script) > 1 or len(lost_letters) > max(2, MAX_LOST_LETTERS * total)
    return "".join(lost_letters) if too_many else ""


def _context(config: Any) -> int | None:
    """Past its original length, LongRoPE would make one question's answer depend on the others in its batch."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    return getattr(config, "max_position_embeddings", None)


def _refuse_student(model: str) -> None:
    """It was taught to write JSON, so the logits of letters would be noise."""
    for card in (Path(model, "student.json"), Path(model, "model", "student.json")):
        with suppress(OSError, ValueError):
            if json.loads(card.read_bytes()).get("typed", True):
                raise JudgeUnusable(f"{model} is a trained student, which answers no letters. Write student:{model}")


def revision(model: str) -> str:
    """Tells apart the models that have had one name: a hub commit, or for a folder, samples from its files."""
    if not Path(model).is_dir():
        return Path(cached_file(model, "config.json")).parent.name[:12]
    digest = hashlib.sha256()
    for path in sorted(path for path in Path(model).iterdir() if path.is_file()):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(4096, size // 256)):
                file.seek(offset)
                digest.update(file.read(4096))
    return digest.hexdigest()[:12]
