"""`vllm_mode="colocate"`: the trainer starts a server on its own card, and keeps it until Python exits."""

import os
import shutil
import sys
from pathlib import Path

import torch

from grpo.config import Config
from grpo.errors import SetupError
from grpo.model.policy import Policy
from grpo.sampling.vllm import serve
from grpo.sampling.vllm.weights import base_name, lora_rank

_child: serve.Child | None = None  # A card has room for one, so every task, stage and trainer shares it.


def obstacle(processes: int) -> str | None:
    """Why there can be no such server."""
    if processes > 1:
        return 'vllm_mode="colocate" is for one process. With several, start a server and set vllm_mode="server"'
    return None if _program() else 'vLLM is not installed: add the "vllm" extra, or put `vllm` on PATH'


def url_for(policy: Policy, config: Config) -> str:
    global _child
    if cause := obstacle(policy.processes.count):
        raise SetupError(cause)
    words = serve.command(_program(), base_name(policy), lora_rank(policy), config)
    if _child and (_child.command != words or _child.process.poll() is not None):
        stop()
    if not _child:
        log = Path(config.output_dir, "vllm.log")
        log.parent.mkdir(parents=True, exist_ok=True)
        policy.processes.say(f"Starting vLLM. Its output goes to {log}.")
        torch.cuda.empty_cache()
        _child = serve.start(words, log, config.ddp_timeout)
    return _child.url


def stop() -> None:
    global _child
    if _child:
        _child.stop()
    _child = None


def _program() -> str:
    return shutil.which("vllm", path=os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])) or ""
