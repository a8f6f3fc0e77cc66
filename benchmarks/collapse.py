"""How often sampled GRPO learns a task in which one token of a reply decides, with a trust region and without.

It is the recipe `refunds` in miniature. A random model of two layers is taught the form of a reply, with both actions
for every total, and only the reward says which is right. A seed draws the weights, the prompts' order and the samples.
"""

import argparse
import contextlib
import io
import tempfile
from itertools import pairwise, product
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from tqdm import tqdm

from grpo import Config, Trainer
from launch.pipeline.start import GUARDS

TOTALS, LIMIT, ACTIONS = range(10, 90, 10), 50, ("refund", "escalate")
OPENING, ENDING = "I have looked the order up and it cost {}", "{} it is then as our rule says"
REPLY = f"{OPENING} {ENDING}"
ROWS = [{"prompt": f"order {total}", "right": REPLY.format(total, ACTIONS[total >= LIMIT])} for total in TOTALS]
SIZES: dict[str, Any] = {"prompts_per_step": 6, "num_generations": 16, "max_completion_length": 20}
RATES, STEPS = (2.5e-3, 5e-3, 1e-2), 30
LEARNT = 0.85  # Seven of the eight totals


class Result(NamedTuple):
    accuracy: float  # Of greedy replies. There are only eight prompts, so none is held out.
    largest_move: float  # By one update, in the probability of "escalate", as a mean over the totals
    steps: int  # Fewer than STEPS if the run was stopped as collapsed


def handled(completions: list[str], right: list[str], **_: Any) -> list[float]:
    return [float(text.strip() == wanted) for text, wanted in zip(completions, right, strict=True)]


def save_warmed_up(folder: Path, seed: int) -> None:
    words = ["<pad>", "<end>", *sorted({*map(str, TOTALS), *ACTIONS, *REPLY.format("", "").split()})]
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<end>").save_pretrained(folder)
    torch.manual_seed(seed)
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    ids = {"vocab_size": len(words), "pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1}
    hf.LlamaForCausalLM(hf.LlamaConfig(**shape, **ids)).save_pretrained(folder)

    shown = [
        {"prompt": row["prompt"], "completion": [REPLY.format(total, action) for action in ACTIONS]}
        for row, total in zip(ROWS, TOTALS, strict=True)
    ]
    config = Config(model=folder, output_dir=f"{folder}-run", seed=seed, sft_steps=100, sft_learning_rate=3e-3, **SIZES)
    trainer = Trainer(config, ROWS, handled, sft_dataset=shown)
    trainer.warm_up()
    trainer.save_model(folder)


@torch.no_grad()
def escalation(trainer: Trainer) -> Tensor:  # [8]
    """For each total, the probability of "escalate" at the place where the action is chosen."""
    tokenizer = trainer.processing_class
    texts = [f"order {total} {OPENING.format(total)}" for total in TOTALS]
    logits = trainer.model(tokenizer(texts, return_tensors="pt").input_ids).logits[:, -1]  # [8, V]
    return logits.softmax(dim=-1)[:, tokenizer.convert_tokens_to_ids("escalate")]


def train(model: Path, seed: int, **settings: Any) -> Result:
    with tempfile.TemporaryDirectory() as out:
        config = Config(model=model, output_dir=out, seed=seed, max_steps=STEPS, warmup_steps=4, **SIZES, **settings)
        trainer = Trainer(config, ROWS, handled, on_step=lambda trainer, _: chances.append(escalation(trainer)))
        chances = [escalation(trainer)]
        trainer.train()
    replies = [reply.text for reply in trainer.generate([row["prompt"] for row in ROWS])]
    accuracy = sum(handled(replies, [row["right"] for row in ROWS])) / len(ROWS)
    moves = [(after - before).abs().mean().item() for before, after in pairwise(chances)]
    return Result(accuracy, max(moves), trainer.state.global_step)


def table_row(rate: float, bound: float, results: list[Result]) -> str:
    learnt, failed = ([each for each in results if (each.accuracy >= LEARNT) == kind] for kind in (True, False))
    moves = [f"{median(each.largest_move for each in part):.2f}" if part else "" for part in (learnt, failed)]
    stopped = [f"{sum(each.steps < STEPS for each in part)} of {len(part)}" for part in (learnt, failed)]
    return "| " + " | ".join([f"{rate:g}", f"{bound:g}", f"{len(learnt)} of {len(results)}", *moves, *stopped]) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=(1, 20), metavar=("FIRST", "LAST"))
    first, last = parser.parse_args().seeds
    torch.set_num_threads(1)  # The model is too small to gain from more.
    results: dict[tuple[float, float], list[Result]] = {way: [] for way in product(RATES, (0, GUARDS["trust_region"]))}
    for seed in tqdm(range(first, last + 1), unit="seed"):
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
            save_warmed_up(model := Path(folder, "model"), seed)
            for (rate, bound), found in results.items():
                found.append(train(model, seed, learning_rate=rate, trust_region=bound, stop_on_collapse=True))
    print("| Rate | Trust region | Learnt | Largest move, if it learnt | If not | Stopped, if it learnt | If not |")
    print("|---" * 7 + "|")
    for (rate, bound), found in results.items():
        print(table_row(rate, bound, found))


if __name__ == "__main__":
    main()
