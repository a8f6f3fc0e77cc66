"""The recipe `mopd` from end to end, small, with a real model behind llama.cpp as its generator and judge.

    python -m benchmarks.mopd runs/local-mopd

It needs `llama-server` and `llama-quantize` on the path, and 8 GB of disk while it converts the model. With `--url` it
uses a server that is already running, such as Ollama. It shows that the parts work together. A judge this small says
nothing of how well the recipe learns.
"""

import argparse
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import urlopen

import torch
from transformers import AutoModelForCausalLM

import launch
from grpo import Config
from grpo.model.load import load_text
from grpo.run.folder import RunFolder
from judge.log import Log
from launch.export.ollama import write_for_ollama
from launch.settings.load import parsed
from problems import read_problems

SLOTS, CONTEXT = 4, 3072  # Requests at once, and the tokens of each
TIMEOUT = 1800  # Seconds. A reply that runs to its limit takes 20 minutes at two tokens a second.
SMALL = {
    "train.model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "exact.max_steps": 20,
    "exact.learning_rate": 1e-4,
    "train.prompts_per_step": 2,
    "train.num_generations": 4,
    "train.max_steps": 3,
    "train.warmup_steps": 0,
    "train.learning_rate": 1e-5,
}


def convert(model, target):
    """To 4 bits, which two cores can run."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=target.parent) as folder:
        weights = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        write_for_ollama(weights, load_text(Config(model=model)), Path(folder))
        del weights
        command = ["llama-quantize", Path(folder, "model.gguf"), Path(folder, "small.gguf"), "Q4_0"]
        subprocess.run(command, check=True, capture_output=True)
        Path(folder, "small.gguf").replace(target)


@contextmanager
def llama_server(weights, model, port):
    """Yields its address, which is a part of the judge's name. So a run resumes only on the same port."""
    socket.create_server(("127.0.0.1", port)).close()  # Raises if another server has it
    command = ["llama-server", "--model", weights, "--alias", model, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--parallel", str(SLOTS), "--ctx-size", str(SLOTS * CONTEXT)]
    command += ["--chat-template", load_text(Config(model=model)).tokenizer.chat_template, "--jinja"]
    with weights.with_suffix(".log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            while not is_up(port):
                if server.poll() is not None:
                    sys.exit(f"llama-server stopped. See {log.name}.")
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.terminate()


def is_up(port):
    with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health"):
        return True
    return False


def counts(run):
    """From the run's own files, so that they hold for a run that was resumed too."""
    replies = [reply for _, reply in Log(run.path / "generated.jsonl.replies").read_new()]
    asked, kept = sum(reply["count"] for reply in replies), len(read_problems(run.generated))
    yield f"The generator was asked for {asked} problems in {len(replies)} requests, and {kept} were valid and new."
    outcomes = Counter(record.get("error") for _, record in Log(run.judge_cache).read_new())
    yield f"The judge had {outcomes.total()} requests, and failed on {outcomes.total() - outcomes[None]}."
    yield from (f"  {count}: {error}" for error, count in outcomes.most_common() if error)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--count", type=int, default=12, help="problems to generate")
    parser.add_argument("--port", type=int, default=8089)
    parser.add_argument("--url", help="of a running server that has the model")
    parser.add_argument("--set", action="append", default=[], metavar="TABLE.KEY=VALUE")
    args = parser.parse_args()
    weights = args.out.parent / f"{Path(args.model).name}.gguf"
    if not (args.url or weights.exists()):
        print(f"Converting {args.model} to {weights}.", file=sys.stderr)
        convert(args.model, weights)
    with nullcontext(args.url) if args.url else llama_server(weights, args.model, args.port) as url:
        service = {"url": url, "concurrency": SLOTS, "timeout": TIMEOUT, "input_price": 0, "output_price": 0}
        settings = {f"{table}.{key}": value for table in ("generate", "judge") for key, value in service.items()}
        settings |= {"generate.model": args.model, "generate.count": args.count, "judge.spec": f"chat:{args.model}"}
        result = launch.train("mopd", SMALL | settings | parsed(args.set), out=args.out)
    print(result["verdict"], *counts(RunFolder(args.out)), sep="\n")
