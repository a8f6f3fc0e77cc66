"""Drawing completions from a vLLM server. Token ids go out and token ids come back, so no text is encoded twice."""

import hashlib
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from grpo.config import Config
from grpo.errors import SetupError
from grpo.model.policy import Policy
from grpo.sampling.backend import Backend, Noise, OnDraw, rows_of
from grpo.sampling.vllm import serve
from grpo.sampling.vllm.client import Client
from grpo.sampling.vllm.sync import ADAPTER, base_name, checked_model, checksum, label_on, lora_rank, sync, wait_for
from grpo_kernels.decode import Draw, Sampling


class Vllm(Backend):
    def __init__(self, config: Config) -> None:
        self.config, self.is_colocated = config, config.vllm_mode == "colocate"
        self._sleeps = self.is_colocated and config.vllm_enable_sleep_mode

    def check(self, processes: int) -> None:
        if self.is_colocated and (cause := obstacle(processes)):
            raise SetupError(f"use_vllm: {cause}")

    def check_server(self, policy: Policy) -> None:
        """Sends nothing, and starts no server."""
        lora_rank(policy)
        if not self.is_colocated:
            client = self._client(policy)
            wait_for(client, policy.processes, self.config.vllm_server_timeout)
            policy.processes.on_main(lambda: checked_model(client, policy))

    def sync(self, policy: Policy) -> None:
        client = self._client(policy)
        if self._sleeps and client.get("/is_sleeping")["is_sleeping"]:
            torch.cuda.empty_cache()  # The update's memory is free, but only PyTorch knows it.
            client.post("/wake_up")
        sync(client, policy, self.config.vllm_server_timeout)

    def rest(self, policy: Policy) -> None:
        """In sleep mode, the server leaves the card to the update."""
        if self._sleeps and policy.weights():
            self._client(policy).post("/sleep?level=1")

    def draw(
        self, policy: Policy, prompts: Sequence[list[int]], noise: Noise, sampling: Sampling, on_draw: OnDraw
    ) -> None:
        """Each row is a request of its own, seeded by its noise, whichever others go with it."""
        if not (label := self._label_for(policy)):
            return super().draw(policy, prompts, noise, sampling, on_draw)
        client, shared = self._client(policy), _request(sampling)
        # Keys and values that other weights computed are filed under another salt, so they can never be found.
        shared["cache_salt"] = hashlib.sha256(label.encode()).hexdigest()
        shared["model"] = ADAPTER if lora_rank(policy) else None
        rows = rows_of(range(len(prompts)), noise)
        bodies = [shared | _row_request(prompts[number], noise[number][row]) for number, row in rows]
        for place, answer in client.post_all("/v1/completions", bodies):
            on_draw(*rows[place], _whole_draw(client, answer, bodies[place]["max_tokens"], sampling.stop_ids))
        if label_on(client) != label:
            raise client.fault("was given other weights while it sampled. Each run needs a server of its own")

    def _label_for(self, policy: Policy) -> str | None:
        """The server's label, if it holds these weights. If not, our decoder samples. One process may ask alone."""
        if not policy.weights():  # The reference, which would push the policy out of the server
            return None
        if policy.processes.count == 1:
            self.sync(policy)
        label = label_on(self._client(policy))
        return label if checksum(policy) in label else None

    def _client(self, policy: Policy) -> Client:
        config = self.config
        # A request must fail while the other processes still wait for this one, or the run could not be saved.
        timeout = config.ddp_timeout * (0.8 if policy.processes.count > 1 else 1)
        return Client(url_for(policy, config) if self.is_colocated else config.vllm_url, timeout)


def _request(sampling: Sampling) -> dict[str, Any]:
    """Everything is spelt out, so that nothing comes from the checkpoint's generation config."""
    shape = {"temperature": sampling.temperature, "top_k": sampling.top_k, "top_p": sampling.top_p}
    shape |= {"min_p": sampling.min_p, "repetition_penalty": 1.0}
    if sampling.top_k == 1:  # Asked in this way, it gives the probability over the whole vocabulary, and not 1.
        shape |= {"temperature": 0.0, "top_k": 0}
    stops = {"stop_token_ids": sorted(sampling.stop_ids), "ignore_eos": True}
    return shape | stops | {"logprobs": 0, "return_token_ids": True}


def _row_request(prompt: list[int], noise: Tensor) -> dict[str, Any]:
    return {"prompt": prompt, "max_tokens": len(noise), "seed": int(noise[0] * 2**53)}


def _whole_draw(client: Client, answer: Any, length: int, stop_ids: frozenset[int]) -> Draw:
    """A completion that the server had dropped or cut short would be scored as if the policy had meant it."""
    try:
        (choice,) = answer["choices"]
        ids, logprobs = list(choice["token_ids"]), list(map(float, choice["logprobs"]["token_logprobs"]))
    except (KeyError, TypeError, ValueError):
        raise client.fault("did not return one completion, with its token ids and log-probabilities") from None
    if len(ids) != len(logprobs):
        raise client.fault(f"returned {len(logprobs)} log-probabilities for {len(ids)} tokens")
    end = next((count for count, id_ in enumerate(ids[:length], 1) if id_ in stop_ids), length)
    if len(ids) != end:
        raise client.fault(f"ended a completion after {len(ids)} tokens, and not at a stop token or after {length}")
    return Draw(ids, logprobs)


# `vllm_mode="colocate"`: the trainer starts a server on its own card, and keeps it until Python exits.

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
