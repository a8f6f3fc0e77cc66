"""The routes of vLLM 0.28 that the trainer uses, answered by transformers. `real_vllm/` has the real server."""

import copy
import os
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
from aiohttp import web
from peft import PeftConfig, PeftModel
from safetensors.torch import load_file

from tests import tiny
from tests.services import serving

PROGRAM = """
import http.server, os, sys

class PassOn(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response_only(307)
        self.send_header("Location", TARGET + self.path)
        self.end_headers()

    do_POST = do_GET

print(*sys.argv[1:], "on GPU", os.environ.get("CUDA_VISIBLE_DEVICES"), flush=True)
http.server.HTTPServer.request_queue_size = 64
http.server.HTTPServer(("127.0.0.1", int(sys.argv[-1].removeprefix("--port="))), PassOn).serve_forever()
"""


class StandIn:
    def __init__(self, folder):
        self.base, self.adapter, self.label, self.paused, self.asleep = tiny.load(folder), None, "default", False, False
        self.model_config = {"model": folder, "served_model_name": folder, "logprobs_mode": "processed_logprobs"}
        self.lora_config = {"max_lora_rank": 8}
        self.skew = 1.0  # On its logits, as if its arithmetic were not the trainer's
        self.spoil = lambda choices: choices
        self.is_down = False
        self.calls = []  # Routes
        self._cached = {}  # As with a prefix cache, a prompt stays with the weights that first read it under a salt.

    async def handle(self, request):
        if self.is_down:
            request.transport.close()
            return web.Response()
        route, body = request.path.rpartition("/")[2], await request.json() if request.can_read_body else {}
        self.calls.append(route)
        if not getattr(self, route, None):
            raise web.HTTPNotFound
        return web.json_response(getattr(self, route)(**body))

    def health(self): ...

    def server_info(self):
        return {"vllm_config": {"model_config": self.model_config, "lora_config": self.lora_config}}

    def weight_info(self):
        return {"weight_version": self.label}

    def update_weight_version(self, new_version):
        self.label = new_version

    def pause(self):
        self.paused = True

    def resume(self):
        self.paused = False

    def sleep(self):
        self.asleep = True

    def wake_up(self):
        self.asleep = False

    def is_sleeping(self):
        return {"is_sleeping": self.asleep}

    def collective_rpc(self, method, kwargs):
        assert method == "reload_weights" and self.paused and not self.asleep
        files, self.base = Path(kwargs["weights_path"]).glob("*.safetensors"), copy.deepcopy(self.base)
        weights = {name: weight.clone() for file in files for name, weight in load_file(file).items()}
        assert weights.keys() == dict(self.base.named_parameters()).keys()
        self.base.load_state_dict(weights, strict=False)

    def models(self):
        return {"data": [{"id": self.model_config["served_model_name"]}, *[{"id": "policy"}] * bool(self.adapter)]}

    def load_lora_adapter(self, lora_name, lora_path):
        assert not self.adapter
        config = PeftConfig.from_pretrained(lora_path)
        config.init_lora_weights = True  # vLLM never changes the base, as peft would for PiSSA.
        self.adapter = PeftModel.from_pretrained(copy.deepcopy(self.base), lora_path, config=config)

    def unload_lora_adapter(self, lora_name):
        assert self.adapter
        self.adapter = None

    @torch.no_grad()
    def completions(self, model, prompt, max_tokens, seed, temperature, stop_token_ids, cache_salt=None, **_):
        assert not self.paused and not self.asleep
        model = self._cached.setdefault((cache_salt, *prompt), self.adapter if model == "policy" else self.base)
        generator, ids, logprobs = torch.Generator().manual_seed(seed), [], []
        while len(ids) < max_tokens and not set(ids) & set(stop_token_ids):
            logits = self.skew * model(input_ids=torch.tensor([prompt + ids])).logits[0, -1]
            scores = (logits / (temperature or 1)).log_softmax(0)
            ids.append(int(scores.exp().multinomial(1, generator=generator) if temperature else scores.argmax()))
            logprobs.append(scores[ids[-1]].item())
        return {"choices": self.spoil([{"token_ids": ids, "logprobs": {"token_logprobs": logprobs}}])}


@contextmanager
def standing_in(folder):
    """Yields the server, whose `settings` make a run use it."""
    server, app = StandIn(folder), web.Application()
    app.add_routes([web.route("*", "/{route:.*}", server.handle)])
    with serving(app) as server.url:
        server.settings = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": server.url}
        yield server


def put_on_path(server, folder, monkeypatch):
    """A `vllm` command that prints how it was started, and passes every request on to `server`."""
    (folder / "vllm").write_text(f"#!{sys.executable}\nTARGET = {server.url.removesuffix('/v1')!r}\n{PROGRAM}")
    (folder / "vllm").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


def worst_gap(trainer, samples, temperature=1.0):
    """Between the log-probabilities that came with the samples and the trainer's own, over the model's tokens."""
    with torch.no_grad():
        ours, _ = trainer.policy.logprobs(samples, temperature)
    rows = (
        zip(sample.logprobs, row, sample.mask, strict=False) for sample, row in zip(samples, ours.tolist(), strict=True)
    )
    return max(abs(theirs - value) for row in rows for theirs, value, kept in row if kept)


def watching_gaps(make_trainer, **settings):
    """A trainer, and a list that gains each step's `worst_gap`."""
    gaps = []

    def watch(rewards, groups):
        samples = [sample for group in groups for sample in group.samples]
        gaps.append(worst_gap(trainer, samples, trainer.config.temperature))
        return rewards - rewards.mean(dim=1, keepdim=True)

    trainer = make_trainer(advantage_func=watch, **settings)
    return trainer, gaps
