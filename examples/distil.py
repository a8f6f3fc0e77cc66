"""On-policy distillation: a teacher marks each token that the student samples. Run it with STUDENT TEACHER.

A token's advantage is log p_teacher - log p_student, which lowers the reverse KL on the student's own replies.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from grpo import Config, Trainer

FORMS = "What is {} for?", "Describe {} in a sentence.", "Where would I find {}?", "Tell me a fact about {}."
THINGS = "a kettle, a lighthouse, a violin, a passport, a glacier, a beehive, a compass, a dam, a harbour, a telescope"
HELD_OUT = "a windmill, an anchor, a volcano, a loom"


def rows(things):
    return [{"prompt": [{"role": "user", "content": f.format(thing)}]} for thing in things.split(", ") for f in FORMS]


def marked_by(teacher_name, student_name):
    tokenizer, teachers = AutoTokenizer.from_pretrained(student_name), AutoTokenizer.from_pretrained(teacher_name)
    if tokenizer.get_vocab() != teachers.get_vocab() or tokenizer.eos_token_id != teachers.eos_token_id:
        sys.exit("The teacher marks the student's very tokens, so the two must share a vocabulary and an end token.")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    teacher = AutoModelForCausalLM.from_pretrained(teacher_name, dtype=torch.float32).to(device)

    @torch.no_grad()
    def gaps(prompt, ids, logprobs):
        opening = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
        logits = teacher(torch.tensor([opening + ids[:-1]], device=device), logits_to_keep=len(ids)).logits[0]  # [T, V]
        return (logits.log_softmax(1)[range(len(ids)), ids].cpu() - torch.tensor(logprobs)).tolist()

    def minus_kl(prompts, completion_ids, completion_logprobs, log_extra, **_):
        log_extra("gaps", by_reply := list(map(gaps, prompts, completion_ids, completion_logprobs)))
        return [sum(reply) / len(reply) for reply in by_reply]

    return minus_kl


def each_tokens_gap(rewards, groups):
    return [[sample.columns["gaps"] for sample in group.samples] for group in groups]


if __name__ == "__main__":
    student, teacher = sys.argv[1:]
    small = {"max_steps": 20, "num_generations": 2, "max_completion_length": 24, "learning_rate": 5e-5}
    config = Config(model=student, output_dir="runs/distilled", **small)
    trainer = Trainer(config, rows(THINGS), marked_by(teacher, student), advantage_func=each_tokens_gap)
    before = trainer.evaluate(rows(HELD_OUT))["eval_reward"]
    trainer.train()
    after = trainer.evaluate(rows(HELD_OUT))["eval_reward"]
    print(f"Reverse KL on held-out prompts, in nats a token: {-before:.3f} before and {-after:.3f} after.")
