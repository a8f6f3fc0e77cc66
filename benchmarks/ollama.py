"""`python -m benchmarks.ollama EXPORT PROBLEMS` compares an exported student under Ollama and under transformers."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress

import transformers

from launch.student.card import prompt_format_of, read_card
from problems import read_problems

TOKENS = 24


def under_ollama(folder: str, prompts: list) -> list[tuple[str, int]]:
    """Each reply and its prompt's length, from a server of our own on a free port."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{probe.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as home:
        variables = {"HOME": home, "OLLAMA_MODELS": home, "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}
        options = {"env": os.environ | variables, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        server = subprocess.Popen(["ollama", "serve"], **options)
        try:
            for _ in range(100):
                with suppress(OSError), urllib.request.urlopen(f"http://{host}"):
                    break
                time.sleep(0.2)
            subprocess.run(["ollama", "create", "student"], cwd=folder, check=True, **options)
            replies = []
            for messages in prompts:
                body = {"model": "student", "messages": messages, "stream": False, "options": {"num_predict": TOKENS}}
                with urllib.request.urlopen(f"http://{host}/api/chat", json.dumps(body).encode()) as response:
                    reply = json.load(response)
                replies.append((reply["message"]["content"], reply["prompt_eval_count"]))
            return replies
        finally:
            server.terminate()
            server.wait()


def under_transformers(folder: str, prompts: list) -> list[tuple[str, int]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model, replies = transformers.AutoModelForCausalLM.from_pretrained(folder), []
    options = read_card(folder)["chat_template_kwargs"]
    for messages in prompts:
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", **options)
        length = inputs["input_ids"].shape[1]
        ids = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[0, length:]
        replies.append((tokenizer.decode(ids, skip_special_tokens=True), length))
    return replies


if __name__ == "__main__":
    prompt_format = prompt_format_of(read_card(sys.argv[1]))
    asked = [prompt_format.prompt(problem) for problem in read_problems(sys.argv[2])]
    pairs = list(zip(under_ollama(sys.argv[1], asked), under_transformers(sys.argv[1], asked), strict=True))
    for number, (theirs, ours) in enumerate(pairs, 1):
        if theirs != ours:
            print(f"problem {number}: {theirs} under Ollama, and {ours} under transformers")
    for part, name in enumerate(("reply", "prompt length")):
        print(f"The same {name} on {sum(theirs[part] == ours[part] for theirs, ours in pairs)} of {len(pairs)}")
