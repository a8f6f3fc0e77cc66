"""A trained model as a whole Hugging Face folder, with a model card and an Ollama Modelfile."""

import json
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM

from evaluation.render.card import model_card
from grpo.errors import SetupError
from grpo.model.adapters import load_adapter
from grpo.model.policy import save_model
from grpo.model.tokens import Tokenization, loading
from grpo.run.files import write_json
from launch.export import check_free, exporting
from launch.export.gguf_file import needs_gguf, write_gguf
from launch.pipeline.report import read_run
from launch.student.card import CARD, duty_of, read_card, wording_of
from launch.student.lineage import export_lineage
from problems.record import Problem


def export(run: Path, out: Path, every_improving: bool, force: bool, trust_remote_code: bool = False) -> Iterator[Path]:
    """Yields each folder once it is written."""
    files = read_run(run)
    jobs: list[tuple[Path, Path, dict[str, Any]]]
    if every_improving:
        jobs = [(run / "checkpoints" / name, out / name, {"look": look}) for name, look in improving(run, files)]
    elif (run / "model").is_dir():
        jobs = [(run / "model", out, {"result": files.get("eval")})]
    else:
        raise SetupError(f"the run in {run} has not finished. Run its command again.")
    for _, folder, _ in jobs:
        check_free(folder, force)
    transformers.logging.disable_progress_bar()
    for source, folder, evidence in jobs:
        _export(run, source, folder, files["config"], evidence, force, trust_remote_code)
        yield folder


def improving(run: Path, files: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """Each checkpoint that beats its parent on the development set: the last that did, or else the run's start."""
    if "anchor" not in files:
        raise SetupError(f"{run} had no development set. --improving needs a run with the table [anchor].")
    parent, *looks = files["anchor"]["looks"]
    found, unsaved = [], []
    for look in looks:
        if look["anchor"] <= parent["anchor"]:
            continue
        if (run / "checkpoints" / (name := f"step-{look['step']:06d}")).is_dir():
            found.append((name, look | {"parent": parent}))
            parent = look
        else:
            unsaved.append(str(look["step"]))
    if unsaved:
        advice = "To keep them all, set train.save_steps to anchor.every, and raise train.save_total_limit."
        print(f"Warning: there is no checkpoint of step {', '.join(unsaved)}. {advice}", file=sys.stderr)
    if not found:
        raise SetupError("no checkpoint beats its parent on the development set")
    return found


def _export(
    run: Path, source: Path, out: Path, settings: dict[str, Any], evidence: dict[str, Any], force: bool, trust: bool
) -> None:
    text = Tokenization(str(source), settings["train"]["chat_template_kwargs"], trust)
    with loading(text.base_name):
        model = AutoModelForCausalLM.from_pretrained(
            text.base_name, dtype=torch.float32, trust_remote_code=trust, use_kernels=False
        )
    has_code = getattr(model.config, "auto_map", None) or text.tokenizer.init_kwargs.get("auto_map")
    if has_code and settings["train"]["trust_remote_code"] and not trust:  # transformers' own class may differ.
        raise SetupError(f"{source} was trained with code of its own. To run that code, pass --trust-remote-code.")
    if text.base_name != str(source):
        model = load_adapter(model, str(source)).merge_and_unload()
        if settings["train"]["load_in_4bit"]:
            print("Warning: the adapter was trained on 4-bit weights and is merged into whole ones.", file=sys.stderr)
    with exporting(out, force) as folder:
        save_model(model, text, folder)
        usage, model_folder = None, run / "model" if (run / "model" / CARD).is_file() else run / "best"
        if card := read_card(str(model_folder)):
            # A question that only one row had is part of that row.
            shared = card.get("questions", {}).keys() - set(settings.get("asked_once", ()))
            card["questions"] = {name: asked for name, asked in card.get("questions", {}).items() if name in shared}
            # A temperature holds only for the weights that it was fitted to.
            write_json(folder / CARD, card if source == model_folder else card | {"temperature": 1.0})
            usage = usage_script(card, settings["train"]["max_completion_length"])
            export_lineage(folder, run)
        readme = model_card(out.resolve().name, settings, usage, **evidence)
        (folder / "README.md").write_text(readme, encoding="utf-8")
        if as_gguf := needs_gguf(model, text):
            write_gguf(model, text, folder / "model.gguf")
        (folder / "Modelfile").write_text(modelfile(text, "./model.gguf" if as_gguf else "."), encoding="utf-8")


# A Modelfile for Ollama. Its templates are Go's, so ours is pieced together from what the chat template renders.

_MARK = "a text that marks its place"


def modelfile(text: Tokenization, weights: str) -> str:
    tokens = [text.tokenizer.decode([id_]) for id_ in text.all_stop_ids]
    stops = [f"PARAMETER stop {json.dumps(token, ensure_ascii=False)}" for token in tokens]
    # Greedy, as in evaluation. Ollama's own default would also penalise the repeats that JSON is made of.
    sampling = ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]
    # Ollama's default is a few thousand tokens, and it cuts a longer prompt without a word.
    context = [f"PARAMETER num_ctx {text.context}"] if text.context else []
    template = _template(text) if text.tokenizer.chat_template else "{{ .Prompt }}"
    return "\n".join([f"FROM {weights}", f'TEMPLATE """{template}"""', *stops, *sampling, *context, ""])


def _template(text: Tokenization) -> str:
    def pieces(*roles: str) -> list[str]:
        """What the template puts before, between and after such messages, as Go's literals."""
        rendered = text.template.render(
            [{"role": role, "content": _MARK} for role in roles], add_generation_prompt=True
        )
        if text.encode("a")[0] == text.tokenizer.bos_token_id:  # Ollama then adds it too.
            rendered = rendered.removeprefix(text.tokenizer.bos_token)
        return [f"{{{{ {json.dumps(piece, ensure_ascii=False)} }}}}" for piece in re.split(_MARK, rendered)]

    opening, after_user, after_assistant, before_reply = pieces("user", "assistant", "user")
    with suppress(ValueError):  # Some templates have no system message.
        before_system, after_system, _ = pieces("system", "user")
        system = before_system + "{{ .System }}" + after_system
        opening = "{{ if .System }}" + system + "{{ else }}" + opening + "{{ end }}"
    is_last = "{{ if eq (len (slice $.Messages $i)) 1 }}"
    user = "{{ .Content }}" + is_last + before_reply + "{{ else }}" + after_user + "{{ end }}"
    assistant = "{{ .Content }}" + after_assistant
    turn = '{{ if eq .Role "user" }}' + user + '{{ else if eq .Role "assistant" }}' + assistant + "{{ end }}"
    return opening + "{{ range $i, $_ := .Messages }}" + turn + "{{ end }}"


# A script for the model card, which asks a student its question with nothing but transformers.

SCRIPT = """import json

from transformers import AutoModelForCausalLM, AutoTokenizer

FOLDER = "."  # This folder, or its name on the Hub
tokenizer, model = AutoTokenizer.from_pretrained(FOLDER), AutoModelForCausalLM.from_pretrained(FOLDER)

# For each question, what comes before and after the text, exactly as in training
PROMPTS = {{
{prompts}
}}


def ask(text, question={first}):
    before, after = PROMPTS[question]
    messages = [{{"role": "user", "content": (before + text.strip() + after).rstrip()}}]
    options = dict(add_generation_prompt=True, return_dict=True, return_tensors="pt", **{options!r})
    inputs = tokenizer.apply_chat_template(messages, sanitize_control_tokens=True, **options)
    output = model.generate(**inputs, max_new_tokens={length!r}, do_sample=False, repetition_penalty=1.0)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


print(ask({example}))"""


def usage_script(card: Mapping[str, Any], max_tokens: int) -> str | None:
    """None for a student that does not know its questions."""
    duty, wording, lines = duty_of(dict(card)), wording_of(dict(card)), []
    for name, question in duty.questions.items():
        before, _, after = wording.prompt(Problem(state=_MARK, question=question))[0]["content"].rpartition(_MARK)
        lines.append(f"    {name!r}: ({before!r}, {after!r}),")
    if not lines:
        return None
    several = len(duty.state) > 1
    example = f"json.dumps({dict.fromkeys(duty.state, '...')!r}, ensure_ascii=False)" if several else '"Your text."'
    values = {"prompts": "\n".join(lines), "first": repr(next(iter(duty.questions))), "example": example}
    script = SCRIPT.format(**values, options=card["chat_template_kwargs"], length=max_tokens)
    script = script.replace("`", r"\x60")  # Only the user's text has any, and there it could close the card's fence.
    return script if several else script.removeprefix("import json\n\n")
