"""A trained model as a whole Hugging Face folder, with a model card and an Ollama Modelfile."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM

from evaluation.render.card import model_card
from grpo.errors import SetupError
from grpo.model.adapters import load_adapter
from grpo.model.policy import save_model
from grpo.model.tokens import Text, loading
from grpo.run.files import write_json
from launch.export.folder import check_free, exporting
from launch.export.gguf_file import needs_gguf, write_gguf
from launch.export.modelfile import modelfile
from launch.export.usage import usage_script
from launch.pipeline.report import read_run
from launch.student.card import CARD, read_card
from launch.student.lineage import export_lineage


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
    text = Text(str(source), settings["train"]["chat_template_kwargs"], trust)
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
