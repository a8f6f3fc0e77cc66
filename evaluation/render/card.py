"""A model card, in Markdown, from a run's settings and evaluation."""

import json
import re

from evaluation.render import Block, Result, laid_out
from evaluation.render.verdict import before_and_after, standing_table

SHOWN = ("objective", "max_steps", "prompts_per_step", "num_generations", "learning_rate", "beta", "lora_r", "seed")


def model_card(
    name: str, settings: Result, usage: str | None, result: Result | None = None, look: Result | None = None
) -> str:
    """`result` is the run's eval.json. A checkpoint has only the anchor's `look` at it."""
    train = settings["train"] | settings["resolved"]
    base, local = train["model"], train.get("local_model", True)
    origin = "a local model" if local else base  # A path means nothing elsewhere, and may be private.
    metadata = ["library_name: transformers", "pipeline_tag: text-generation", "tags: [typed-grpo]"]
    metadata += [] if local else [f"base_model: {json.dumps(base)}"]
    blocks = ["\n".join(["---", *metadata, "---"]), f"# {_text(name)}"]
    blocks.append(f"Trained with typed-grpo from {_text(origin)}, whose licence applies.")
    blocks += ["## Use", "It replies in JSON." * ("PROMPTS" in usage), f"```python\n{usage}\n```"] if usage else []
    evaluation: list[Block] = [
        _text(block) if isinstance(block, str) else [list(map(_text, row)) for row in block]
        for block in _evaluation(result, look)
    ]
    training: Block = [["Setting", "Value"], *([key, str(train[key])] for key in SHOWN)]
    return laid_out([*blocks, "## Evaluation", *evaluation, "## Training", training], "github") + "\n"


def _evaluation(result: Result | None, look: Result | None) -> list[Block]:
    if result:
        # A card is published, and a warning may quote a row.
        warned = "The run ended with warnings, which are in its report." if result["warnings"] else ""
        return [*result["verdict"].splitlines(), warned, standing_table(result), *before_and_after(result)]
    if look:
        return [
            f"The checkpoint of step {look['step']} scored {look['anchor']:.1%} on the development set, and that of "
            f"step {look['parent']['step']} {look['parent']['anchor']:.1%}. "
            "That set chose it, so expect less on new problems."
        ]
    return ["The run had no evaluation."]


def _text(text: str) -> str:
    return re.sub(r"([\\`*<>|#]|\](?=\())", r"\\\1", " ".join(text.split()))
