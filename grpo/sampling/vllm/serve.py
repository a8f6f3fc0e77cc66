"""Starting a vLLM server beside the trainer."""

import os
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from grpo.config import Config
from grpo.errors import ServerError
from grpo.sampling.vllm.client import POLL, Client

ROUTES = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}  # They let it take new weights.
LORA_RANKS = 8, 16, 32, 64, 128, 256, 320, 512  # The limits that vLLM can be given
# The server's process group ends when its input closes. So it frees the card even if the trainer is killed outright.
TETHER = 'exec 3<&0; (read _ <&3; kill 0) & exec "$@"'


def command(program: str, model: str, lora_rank: int, config: Config) -> list[str]:
    words = [program, "serve", model, "--host=127.0.0.1", "--disable-uvicorn-access-log"]
    words += ["--logprobs-mode=processed_logprobs", "--generation-config=vllm"]
    if lora_rank:
        words += ["--enable-lora", f"--max-lora-rank={next((r for r in LORA_RANKS if r >= lora_rank), lora_rank)}"]
    if config.vllm_max_model_length:
        words += [f"--max-model-len={config.vllm_max_model_length}"]
    if config.vllm_mode == "colocate":
        words += [f"--gpu-memory-utilization={config.vllm_gpu_memory_utilization}"]
        words += ["--enable-sleep-mode"] * config.vllm_enable_sleep_mode
    return words + ["--trust-remote-code"] * config.trust_remote_code


@dataclass(frozen=True)
class Child:
    command: Sequence[str]
    process: "subprocess.Popen[bytes]"
    url: str

    def stop(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.communicate(timeout=60)  # This closes its input.


def start(words: Sequence[str], log: Path, seconds: float, environment: Mapping[str, str] = {}) -> Child:
    """Returns once it answers."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with log.open("ab") as output:
        process = subprocess.Popen(
            ["sh", "-c", TETHER, "sh", *words, f"--port={port}"],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env={**os.environ, **ROUTES, **environment},
            start_new_session=True,  # Ctrl-C must not reach it, as the trainer then finishes its step.
        )
    child, end = Child(words, process, f"http://127.0.0.1:{port}"), time.monotonic() + seconds
    while not Client(child.url, seconds).is_up():
        if process.poll() is not None or time.monotonic() > end:
            child.stop()
            last = "\n".join(log.read_text(errors="replace").splitlines()[-5:])
            raise ServerError(
                f"vLLM did not start (exit status {process.returncode}). Its output is in {log}, and ends:\n{last}"
            )
        time.sleep(POLL)
    return child
