"""Giving a server the policy's weights, through a folder that both can see.

The server keeps a label of what it holds: "BASE|CHECKSUMS", with a checksum from each process. So nothing is
remembered here, and a resumed run, a restarted server and one that another run has used all need no special care.
"""

import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError
from transformers import logging

from grpo.errors import ServerError
from grpo.model.policy import Policy
from grpo.model.processes import Processes
from grpo.sampling.vllm.checks import checked_model
from grpo.sampling.vllm.client import BRIEF, POLL, Client
from grpo.sampling.vllm.weights import AS_STARTED, TRAINED, base_of, checksum, save_base

ADAPTER = "policy"  # Its name on the server


def label_on(client: Client) -> str:
    return str(client.get("/weight_info")["weight_version"])


def wait_for(client: Client, processes: Processes, seconds: float) -> None:
    """Every process must make the call. They hear of each try, so none waits for another beyond `ddp_timeout`."""
    end = time.monotonic() + seconds

    def is_up() -> bool:
        if not (answers := client.is_up()) and time.monotonic() > end:
            raise client.fault(f"has not answered for {seconds:g} s (vllm_server_timeout)")
        return answers

    if not processes.on_main(is_up):
        processes.say(f"Waiting up to {seconds:g} s for the vLLM server at {client.url}.")
        while not processes.on_main(is_up):
            time.sleep(POLL)


def sync(client: Client, policy: Policy, patience: float) -> None:
    """Every process must make the call."""
    on_main = policy.processes.on_main
    label = f"{base_of(policy)}|{','.join(policy.processes.gather(checksum(policy)))}"
    wait_for(client, policy.processes, patience)
    if on_main(lambda: _holds(client, label)):
        return
    started_on = on_main(lambda: checked_model(client, policy))
    folder = Path(on_main(_writing()(lambda: tempfile.mkdtemp(prefix="grpo-vllm-"))))
    try:
        on_main(_writing()(lambda: policy.save(folder / "policy")))
        on_main(lambda: _load(client, policy, folder, started_on, label))
    finally:
        if policy.processes.is_main:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _writing() -> Iterator[None]:
    """A full disk is an error after which the run is saved."""
    was_on = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()  # transformers would draw one at every step.
    try:
        yield
    except (OSError, SafetensorError) as error:
        advice = "Set TMPDIR to a folder with room for them, and run the same command again to resume."
        raise ServerError(f"cannot write the weights for vLLM: {error}. {advice}") from error
    finally:
        if was_on:
            logging.enable_progress_bar()


def _holds(client: Client, label: str) -> bool:
    with suppress(ServerError):  # `checked_model` says why.
        return label_on(client) == label
    return False


def _load(client: Client, policy: Policy, folder: Path, started_on: str, label: str) -> None:
    base, held = base_of(policy), label_on(client).rsplit("|", 1)[0]
    client.post("/update_weight_version", new_version="loading")  # In case this is cut short
    client.post("/pause?mode=wait&clear_cache=true")
    try:
        if base == TRAINED:
            _reload(client, folder / "policy")
        else:
            if base != held:
                _reload(client, started_on if base == AS_STARTED else _saved_base(policy, folder / "base"))
            _replace_adapter(client, folder / "policy")
    except ServerError:
        with suppress(ServerError):  # If it has died or hangs, the first error says more.
            Client(client.url, min(client.timeout / 10, BRIEF)).post("/resume")
        raise
    client.post("/resume")
    client.post("/update_weight_version", new_version=label)


def _saved_base(policy: Policy, folder: Path) -> Path:
    with _writing():
        save_base(policy, folder)
    return folder


def _reload(client: Client, source: Path | str) -> None:
    client.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": str(source)})


def _replace_adapter(client: Client, folder: Path) -> None:
    """One that was replaced by `load_inplace` would be read from its folder again later, when that is gone."""
    if any(model["id"] == ADAPTER for model in client.get("/v1/models")["data"]):
        client.post("/v1/unload_lora_adapter", lora_name=ADAPTER)
    client.post("/v1/load_lora_adapter", lora_name=ADAPTER, lora_path=str(folder))
