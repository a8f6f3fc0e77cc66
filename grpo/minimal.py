"""GRPO against a judge, whole, in one file. It imports nothing of ours, so copy it out and change it.

    grpo serve local:google/flan-t5-base      # a judge on this machine, which needs no key
    python grpo/minimal.py --judge-url http://127.0.0.1:8000/v1 --out runs/minimal      # or: accelerate launch ...

A language model is a policy: given a prompt, it picks one token after another. We want it to pick replies that a judge
likes. A judge's opinion has no gradient, so the model learns by trial. In each step:

    1. Sample a *group* of replies to each of a few prompts.
    2. Ask the judge a typed question about each reply. The probability of yes is its reward.
    3. A reply's *advantage* is how much better it did than the rest of its group.
    4. Make the tokens of better replies more likely, and those of worse ones less, but not by too much.

Step 3 names the method, Group Relative Policy Optimization (arXiv:2402.03300). PPO trains a second network to predict
the reward that a prompt usually earns. GRPO samples the prompt several times and takes the mean.

A rising reward shows only that the judge is pleased. Read the replies, or see `grpo train` for a held-out verdict.

Shapes:  G replies in a group,  S tokens in the prompt,  T tokens in a reply,  V tokens in the vocabulary.
"""

import argparse
import asyncio
import copy
import json
import math
import os
import random
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import torch
from accelerate import Accelerator
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed
from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available

TOPICS = ["Mondays", "the rain", "a traffic jam", "doing the dishes", "a cold office", "a late train", "tax forms"]
PROMPTS = [f"Say in one short sentence how you feel about {topic}." for topic in TOPICS]
QUESTION = {"type": "noul", "instructions": "Is the reply happy and positive?"}  # "noul" is a yes or no.

PROMPTS_PER_STEP = 2  # On each process
GROUP_SIZE = 8
MAX_TOKENS = 20
UPDATES_PER_STEP = 2  # Sampling is costly, so each group is learnt from twice. The clip acts only the second time.
EPSILON = 0.2  # How far, as a share, a token's probability may move before it stops pulling
BETA = 0.04  # The weight of the penalty for leaving the model that we began with


class Group(NamedTuple):
    prompt: Tensor  # [S]
    replies: Tensor  # [G, T]
    mask: Tensor  # [G, T], true up to and including a reply's stop token


@torch.no_grad()
def sample(policy: Any, prompt: Tensor, stop_ids: Tensor) -> Group:
    """From the policy's own distribution. With top-k or a penalty, the loss would be about another policy."""
    tokens, cache = prompt.expand(GROUP_SIZE, -1), None
    replies: list[Tensor] = []
    mask, running = [], torch.ones(GROUP_SIZE, 1, dtype=torch.bool, device=prompt.device)
    while running.any() and len(replies) < MAX_TOKENS:
        output = policy(input_ids=tokens, cache=cache, use_cache=True, logits_to_keep=1)
        tokens, cache = torch.multinomial(output.logits[:, -1].softmax(-1), 1), output.cache  # [G, 1]
        replies.append(tokens)
        mask.append(running)
        running = running & ~torch.isin(tokens, stop_ids)
    return Group(prompt, torch.cat(replies, dim=1), torch.cat(mask, dim=1))


class Judge:
    """A server that answers typed questions. Each answer is appended to a file, so none is ever paid for twice."""

    def __init__(self, session: aiohttp.ClientSession, url: str, model: str, cache: Path) -> None:
        self.session, self.url, self.model, self.cache = session, f"{url.rstrip('/')}/systemone", model, cache
        self.answers: dict[str, float] = {}
        for line in cache.read_bytes().splitlines():
            with suppress(ValueError):  # A kill may have cut a line short.
                entry = json.loads(line)
                self.answers[json.dumps([entry["url"], entry["request"]])] = entry["yes"]

    async def rewards(self, replies: list[str]) -> Tensor:
        """[G], asked all at once. NaN where the judge failed."""
        distinct = list(dict.fromkeys(replies))
        answers = dict(zip(distinct, await asyncio.gather(*map(self.ask, distinct)), strict=True))
        return torch.tensor([answers[reply] for reply in replies], dtype=torch.float64)

    async def ask(self, reply: str) -> float:
        request = {"model": self.model, "state": {"reply": reply}, "questions": {"reward": QUESTION}}
        key = json.dumps([self.url, request])
        for pause in (0, 1, 4):
            if key in self.answers:
                break
            await asyncio.sleep(pause)
            try:
                async with self.session.post(self.url, json=request, raise_for_status=True) as response:
                    self.answers[key] = float((await response.json())["answers"]["reward"]["noul"])
            except (aiohttp.ClientError, TimeoutError, KeyError, TypeError, ValueError) as error:
                print(f"The judge failed: {type(error).__name__}: {error}")
            else:
                entry = {"version": 1, "url": self.url, "request": request, "yes": self.answers[key]}
                with self.cache.open("a", encoding="utf-8") as file:
                    file.write(json.dumps(entry) + "\n")
        return self.answers.get(key, math.nan)


def group_advantages(rewards: Tensor) -> Tensor:
    """A = (r - mean(r)) / std(r), for `rewards` [G]. Taking out the mean takes out how easy the prompt was."""
    scored = rewards[~rewards.isnan()]
    if len(scored) < 2:
        return torch.zeros_like(rewards)
    return ((rewards - scored.mean()) / (scored.std() + 1e-4)).nan_to_num(0.0)  # No score, no push either way


def token_logprobs(model: Any, group: Group) -> Tensor:
    """[G, T]: how likely the model finds each token of each reply."""
    count, length = group.replies.shape
    tokens = torch.cat([group.prompt.expand(count, -1), group.replies], dim=1)  # [G, S + T]
    # The logits at one place predict the next token. No token sees what follows it, so padding needs no mask here.
    logits = model(input_ids=tokens, use_cache=False, logits_to_keep=length + 1).logits[:, :-1]  # [G, T, V]
    return logits.log_softmax(-1).gather(-1, group.replies[..., None])[..., 0].where(group.mask, 0)


def grpo_loss(logprobs: Tensor, old_logprobs: Tensor, ref_logprobs: Tensor, advantages: Tensor) -> Tensor:
    """Each token's loss [G, T]. `old` is the policy that sampled, and `ref` the policy as training began.

    loss = -min(ratio * A, clip(ratio, 1 - eps, 1 + eps) * A) + beta * KL(p || p_ref),      ratio = p / p_old
    """
    # In the first update the ratio is 1, but it has the gradient of log p. That gives the classic policy gradient.
    ratio, advantages = (logprobs - old_logprobs).exp(), advantages[:, None].to(logprobs)
    # Once a token has moved far enough its way, the clipped term is the smaller. That is a constant, and pulls no more.
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - EPSILON, 1 + EPSILON) * advantages)
    # This estimate of the KL is never negative. The ratio makes up for the token having been drawn from p_old.
    gap = ref_logprobs - logprobs
    kl = (gap.exp() - gap - 1) * ratio
    return -gain + BETA * kl


def update(
    accelerator: Accelerator, policy: Any, reference: Any, optimizer: Any, groups: list[Group], rewards: list[Tensor]
) -> None:
    with torch.no_grad():
        fixed = [(token_logprobs(policy, group), token_logprobs(reference, group)) for group in groups]
    # The loss is a mean over all processes' tokens. Accelerate averages their gradients, so each divides by its share.
    tokens = accelerator.reduce(torch.stack([group.mask.sum() for group in groups]).sum().float(), "mean")
    for _ in range(UPDATES_PER_STEP):
        optimizer.zero_grad()
        for group, reward, (old_logprobs, ref_logprobs) in zip(groups, rewards, fixed, strict=True):
            losses = grpo_loss(token_logprobs(policy, group), old_logprobs, ref_logprobs, group_advantages(reward))
            accelerator.backward((losses * group.mask).sum() / tokens)
        accelerator.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()


def load(name: str) -> tuple[Accelerator, Any, Any]:
    """The policy and the reference. Weights are fp32, as bf16 would round a small update away."""
    has_bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    accelerator = Accelerator(cpu=not torch.cuda.is_available(), mixed_precision="bf16" if has_bf16 else "no")
    installed = {"flash_attention_3": is_flash_attn_3_available(), "flash_attention_2": is_flash_attn_2_available()}
    attention = next((flash for flash in installed if installed[flash] and has_bf16), None)
    options = {"attn_implementation": attention, "use_kernels": False}  # Some of the Hub's kernels have no gradient.
    policy = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, trust_remote_code=False, **options)
    policy.eval()  # No dropout
    reference = accelerator.prepare_model(copy.deepcopy(policy).requires_grad_(False), evaluation_mode=True)
    return accelerator, policy, reference


async def train(args: argparse.Namespace, session: aiohttp.ClientSession) -> None:
    accelerator, model, reference = load(args.model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate, weight_decay=0.0)
    policy, optimizer = accelerator.prepare(model, optimizer)  # On several processes, it sums their gradients.
    tokenizer = AutoTokenizer.from_pretrained(args.model, trust_remote_code=False)
    stops = model.generation_config.eos_token_id or tokenizer.eos_token_id
    stop_ids = torch.tensor(stops, device=accelerator.device)
    judge = Judge(session, args.judge_url, args.judge_model, args.out / "judge.jsonl")
    set_seed(args.seed + accelerator.process_index)

    for step in range(1, args.steps + 1):
        groups, verdicts = [], []
        for text in random.sample(PROMPTS, PROMPTS_PER_STEP):
            chat = [{"role": "user", "content": text}]
            ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, enable_thinking=False)["input_ids"]
            # Sampling is on a thread, so the judge reads one group while the next is being written.
            group = await asyncio.to_thread(sample, model, torch.tensor(ids, device=accelerator.device), stop_ids)
            kept = [reply[mask] for reply, mask in zip(group.replies, group.mask, strict=True)]
            replies = tokenizer.batch_decode(kept, skip_special_tokens=True)
            groups.append(group)
            verdicts.append(asyncio.create_task(judge.rewards(replies)))
        rewards = await asyncio.gather(*verdicts)
        mean_reward = accelerator.gather(torch.cat(rewards).to(accelerator.device)).nanmean()
        if mean_reward.isnan():
            raise SystemExit(f"The judge at {args.judge_url} gave no answer in step {step}.")
        update(accelerator, policy, reference, optimizer, groups, rewards)
        accelerator.print(f"step {step}  reward {mean_reward:.3f}  {replies[0]!r}")

    if accelerator.is_main_process:
        model.save_pretrained(args.out / "model")
        tokenizer.save_pretrained(args.out / "model")
    accelerator.end_training()


async def main() -> None:
    parser = argparse.ArgumentParser(description="GRPO against a judge, in one file.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--judge-url", required=True, help="ends in /v1; a key is read from JUDGE_API_KEY")
    parser.add_argument("--judge-model", default="jev-latest", help="`grpo serve` takes any name")
    parser.add_argument("--out", type=Path, required=True, help="gets judge.jsonl, and model/ afresh each time")
    args = parser.parse_args()

    cache = args.out / "judge.jsonl"
    if (args.out / "model").exists() and (not cache.exists() or (args.out / "config.json").exists()):
        parser.error(f"{args.out} has a model that this script did not write. Choose another folder.")
    args.out.mkdir(parents=True, exist_ok=True)
    with cache.open("ab") as file:  # After a line that was cut short, the next must start afresh.
        file.write(b"\n" if cache.read_bytes()[-1:] not in (b"", b"\n") else b"")
    key = os.environ.get("JUDGE_API_KEY")
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {key}"} if key else None) as session:
        await train(args, session)


if __name__ == "__main__":
    asyncio.run(main())
