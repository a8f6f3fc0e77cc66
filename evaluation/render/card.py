"""A model card, in Markdown, from a run's settings and evaluation."""

import json
import re
from collections.abc import Mapping
from typing import Any

from evaluation.render.summary import figures_table, length_change, rivals_table

SHOWN = ("objective", "max_steps", "prompts_per_step", "num_generations", "learning_rate", "beta", "lora_r", "seed")


def model_card(
    name: str,
    settings: Mapping[str, Any],
    usage: str | None,
    result: Mapping[str, Any] | None = None,
    look: Mapping[str, Any] | None = None,
) -> str:
    """`result` is the run's eval.json. A checkpoint has only the anchor's `look` at it."""
    train = settings["train"] | settings["resolved"]
    base, local = train["model"], train.get("local_model", True)
    origin = "a local model" if local else _text(base)  # A path means nothing elsewhere, and may be private.
    lines = ["---", "library_name: transformers", "pipeline_tag: text-generation", "tags: [typed-grpo]"]
    lines += [*[f"base_model: {json.dumps(base)}"] * (not local), "---", "", f"# {_text(name)}", ""]
    lines += [f"Trained with typed-grpo from {origin}, whose licence applies.", ""]
    lines += ["## Use", "", "It replies in JSON.", "", "```python", usage, "```", ""] if usage else []
    lines += ["## Evaluation", ""]
    if result:
        header, *rows = (f"| {' | '.join(map(_text, row))} |" for row in figures_table(result))
        notes = ["Brackets hold 95% intervals. Before is the model after any warm-up.", length_change(result)]
        notes += [f"Warning: {warning}" for warning in result["warnings"]]
        lines += [_text(result["verdict"]), "", header, "|---|---|---|---|", *rows, "", _text(" ".join(notes))]
        if rivals := [f"| {' | '.join(map(_text, row))} |" for row in rivals_table(result)]:
            lines += ["", rivals[0], "|---|---|---|", *rivals[1:]]
    elif look:
        parent = look["parent"]
        lines.append(
            f"The checkpoint of step {look['step']} scored {look['anchor']:.1%} on the development set, and that of "
            f"step {parent['step']} {parent['anchor']:.1%}. That set chose it, so expect less on new problems."
        )
    else:
        lines.append("The run had no evaluation.")
    lines += ["", "## Training", "", "| Setting | Value |", "|---|---|"]
    lines += [f"| {key} | {train[key]} |" for key in SHOWN]
    return "\n".join([*lines, ""])


def _text(text: str) -> str:
    return re.sub(r"([\\`*<>|#]|\](?=\())", r"\\\1", " ".join(text.split()))
