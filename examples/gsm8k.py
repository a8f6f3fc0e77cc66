"""GSM8K with verifiers: `python examples/gsm8k.py MODEL train.jsonl test.jsonl [STEPS]`.

The files are those of https://github.com/openai/grade-school-math (Cobbe et al. 2021, MIT). A real run needs a GPU.
"""

import json
import sys
from pathlib import Path

from grpo import Config, Trainer
from problems import verifiers


def rows(file):
    for row in map(json.loads, Path(file).read_text(encoding="utf-8").splitlines()):
        question = f"{row['question']}\nEnd with 'Answer: NUMBER'."
        yield {"prompt": [{"role": "user", "content": question}], "answer": row["answer"]}


model, train, test, *steps = sys.argv[1:]
config = Config(
    model=model,
    output_dir="runs/gsm8k",
    max_steps=int(*steps or [200]),
    max_completion_length=320,
    reward_weights=(1.0, 0.1),
    chat_template_kwargs={"enable_thinking": False},
)
rewards = [verifiers.maths().as_reward("answer"), verifiers.regex(r"Answer: \S+\s*\Z").as_reward()]
trainer = Trainer(config, list(rows(train)), rewards, eval_dataset=list(rows(test))[:200])
before = trainer.evaluate()
after = trainer.train()
print("Greedy accuracy:", *(f"{scores['eval_greedy/rewards/maths/mean']:.1%}" for scores in (before, after)))
