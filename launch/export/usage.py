"""A script for the model card, which asks a student its question with nothing but transformers."""

from collections.abc import Mapping
from typing import Any

from launch.student.card import duty_of, wording_of
from problems.record import Problem

_MARK = "a state that marks its place"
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
