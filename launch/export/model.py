"""A trained model as a whole Hugging Face folder, with a model card and an Ollama Modelfile."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM

from evaluation.outcomes import SHOWN_STATE
from evaluation.render.card import model_card
from grpo.errors import SetupError
from grpo.model.adapters import load_adapter
from grpo.model.policy import save_model
from grpo.model.tokens import Tokenization, loading
from grpo.run.files import write_json
from grpo.run.folder import RunFolder
from judge.types import as_text
from launch.export import check_free, exporting
from launch.export.ollama import MARK, write_for_ollama
from launch.pipeline.report import read_run
from launch.pipeline.start import tell
from launch.student.card import CARD, prompt_format_of, read_card, spec_of, writing_of
from launch.student.lineage import export_lineage
from problems.plain import PlainRow, placeholders
from problems.record import Problem


def export(run: Path, out: Path, every_improving: bool, force: bool, trust_remote_code: bool = False) -> Iterator[Path]:
    """Yields each folder once it is written."""
    files = read_run(run)
    card = _public_card(read_card(str(run)) or read_card(str(run / "best")) or {}, files)
    jobs: list[tuple[Path, Path, dict[str, Any]]]
    if every_improving:
        jobs = [(run / "checkpoints" / name, out / name, {"look": look}) for name, look in improving(run, files)]
        card = card and card | {"temperature": 1.0}  # One holds only for the weights that it was fitted to.
    elif (run / "model").is_dir():
        jobs = [(run / "model", out, {"result": files.get("eval")})]
    else:
        raise SetupError(f"the run in {run} has not finished. Run its command again.")
    for _, folder, _ in jobs:
        check_free(folder, force)
    transformers.logging.disable_progress_bar()
    settings = files["config"]
    if "untrained" in files:  # The card names the model that the warm-up began with, whose licence applies.
        first = RunFolder(run).warm_up_stage.read("config")
        settings["resolved"] |= {"model": first["train"]["model"], "local_model": first["resolved"]["local_model"]}
    usage = usage_script(card, settings["train"]["max_completion_length"])
    for source, folder, evidence in jobs:
        model, text = _whole_model(source, settings["train"], trust_remote_code)
        with exporting(folder, force) as draft:
            save_model(model, text, draft)
            write_for_ollama(model, text, draft)
            if card:
                write_json(draft / CARD, card)
                export_lineage(draft, run)
            readme = model_card(folder.resolve().name, settings, usage, **evidence)
            (draft / "README.md").write_text(readme, encoding="utf-8")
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
        tell(f"Warning: there is no checkpoint of step {', '.join(unsaved)}. {advice}")
    if not found:
        raise SetupError("no checkpoint beats its parent on the development set")
    return found


def _whole_model(source: Path, train: dict[str, Any], trust: bool) -> tuple[Any, Tokenization]:
    """In fp32, with any adapter merged into its base."""
    text = Tokenization(str(source), train["chat_template_kwargs"], trust)
    with loading(text.base_name):
        model = AutoModelForCausalLM.from_pretrained(
            text.base_name, dtype=torch.float32, trust_remote_code=trust, use_kernels=False
        )
    has_code = getattr(model.config, "auto_map", None) or text.tokenizer.init_kwargs.get("auto_map")
    if has_code and train["trust_remote_code"] and not trust:  # transformers' own class may differ.
        raise SetupError(f"{source} was trained with code of its own. To run that code, pass --trust-remote-code.")
    if text.base_name != str(source):
        model = load_adapter(model, str(source)).merge_and_unload()
        if train["load_in_4bit"]:
            tell("Warning: the adapter was trained on 4-bit weights and is merged into whole ones.")
    return model, text


def _public_card(card: dict[str, Any], files: dict[str, Any]) -> dict[str, Any]:
    """Without each question that only a few rows were asked, as that is part of those rows."""
    spec = spec_of(card)
    public = spec.public
    if public is None:  # The card is too old to say, so a question must have been asked of two held-out rows too.
        wordings = {name: as_text(question.instructions)[:SHOWN_STATE] for name, question in spec.questions.items()}
        held_out = Counter(row.get("question") for row in files.get("eval-before", {}).get("rows", ()))
        public = [name for name, words in wordings.items() if held_out[words] >= 2 * [*wordings.values()].count(words)]
    if left_out := len(spec.questions) - len(public):
        tell(f"The export leaves out {left_out} questions, each of which could give away the few rows that it was for.")
    return card and card | {"questions": {name: card["questions"][name] for name in public}, "public": public}


# For the model card: it asks the model with nothing but transformers.
SCRIPT = """from transformers import AutoModelForCausalLM, AutoTokenizer

FOLDER = "."  # This folder, or its name on the Hub
tokenizer, model = AutoTokenizer.from_pretrained(FOLDER), AutoModelForCausalLM.from_pretrained(FOLDER)


def reply_to(messages):
    options = dict(add_generation_prompt=True, return_dict=True, return_tensors="pt", **{options!r})
    inputs = tokenizer.apply_chat_template(messages, sanitize_control_tokens=True, **options)
    output = model.generate(**inputs, max_new_tokens={length!r}, do_sample=False, repetition_penalty=1.0)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


{use}"""

ASKING = """# For each question, what comes before and after the text, exactly as in training
PROMPTS = {{
{prompts}
}}


def ask(text, question={first}):
    before, after = PROMPTS[question]
    return reply_to([{{"role": "user", "content": (before + text.strip() + after).rstrip()}}])


print(ask({example}))"""

WRITING = """# As in training. Put your own text in place of each COLUMN.
messages = {messages!r}
print(reply_to(messages))"""


def usage_script(card: dict[str, Any], max_tokens: int) -> str | None:
    """None for a student that does not know its questions or its template."""

    def script(use: str) -> str:
        whole = SCRIPT.format(use=use, options=card["chat_template_kwargs"], length=max_tokens)
        return whole.replace("`", r"\x60")  # Only the user's text has any, and there it could close the card's fence.

    if (writing := writing_of(card)) and writing.prompt and not writing.uses_tools:
        columns = {name: name.upper() for name in placeholders(writing.prompt)}
        messages = PlainRow.of(columns, writing.prompt, writing.system).prompt
        return script(WRITING.format(messages=messages))
    spec, prompt_format, lines = spec_of(card), prompt_format_of(card), []
    for name, question in spec.questions.items():
        before, _, after = prompt_format.prompt(Problem(state=MARK, question=question))[0]["content"].rpartition(MARK)
        lines.append(f"    {name!r}: ({before!r}, {after!r}),")
    if not lines:
        return None
    several = len(spec.state) > 1
    example = f"json.dumps({dict.fromkeys(spec.state, '...')!r}, ensure_ascii=False)" if several else '"Your text."'
    asking = ASKING.format(prompts="\n".join(lines), first=repr(next(iter(spec.questions))), example=example)
    return ("import json\n\n" if several else "") + script(asking)
