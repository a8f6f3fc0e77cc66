"""What runs in Modal's container: the training command, watched, with its output and state kept beside the run."""

import json
import os
import shutil
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent import futures
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen

import modal
import psutil

from grpo import background
from grpo.errors import ServerError
from grpo.run.files import replacing
from grpo.sampling.vllm import serve

LOG, STATUS, VERSION = "log.txt", "status.json", 1
HEARTBEAT, SERVER_START = 30.0, 900.0  # Seconds


def run(
    command: Sequence[str],
    folder: str,
    seeds: Mapping[str, str],
    volumes: Sequence[str],
    server: Sequence[str] = (),
    server_gpu: int = 0,
) -> int:
    """After a pre-emption, Modal calls this again with the same arguments, and the same command resumes."""
    (home := Path(folder)).mkdir(parents=True, exist_ok=True)
    for source, target in seeds.items():
        if not Path(target).exists():
            with replacing(Path(target)) as partial:
                shutil.copyfile(source, partial)
    if not server:
        return _train(command, home, volumes)
    try:
        vllm = serve.start(server, home / "vllm.log", SERVER_START, {"CUDA_VISIBLE_DEVICES": str(server_gpu)})
    except ServerError as error:
        _relay([f"grpo: {error}\n".encode()], home)
        _publish(home, "failed", volumes)
        return 1
    try:
        return _train([*command, f"--set=train.vllm_server_base_url={vllm.url}"], home, volumes)
    finally:
        vllm.stop()


def _train(command: Sequence[str], folder: Path, volumes: Sequence[str]) -> int:
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"}
    process = Popen(command, stdout=PIPE, stderr=STDOUT, env=env, start_new_session=True)
    relaying, state = background.call(lambda: _relay(process.stdout or (), folder), on_a_thread=True), "interrupted"
    try:
        while not relaying.done():
            _publish(folder, "running", ())  # A commit of ours could reload the volume under the trainer.
            futures.wait([relaying], HEARTBEAT)
        state = "failed" if process.wait() else "finished"
        return process.returncode
    finally:
        if state == "interrupted":  # Pre-empted, cancelled or out of time: the trainer saves on SIGTERM.
            _stop_trainers(process.pid)
            futures.wait([relaying])
            process.wait()
        _publish(folder, state, volumes)


def _publish(folder: Path, state: str, volumes: Sequence[str]) -> None:
    try:
        with replacing(folder / STATUS) as partial:
            partial.write_bytes(status(state))
        for name in () if modal.is_local() else volumes:
            modal.Volume.from_name(name).commit()
    except Exception as error:  # Modal commits in the background too, so this is no reason to end a paid run.
        print(f"Warning: the run's state was not published: {error}", file=sys.stderr)


def status(state: str) -> bytes:
    return json.dumps({"version": VERSION, "state": state, "time": time.time()}).encode()


def _stop_trainers(launcher: int) -> None:
    """If the launcher itself were signalled, it would kill them within seconds, in the middle of saving."""
    with suppress(psutil.NoSuchProcess):
        for trainer in psutil.Process(launcher).children() or [psutil.Process(launcher)]:
            with suppress(psutil.NoSuchProcess):
                trainer.terminate()


def _relay(output: Iterable[bytes], folder: Path) -> None:
    for line in output:
        print(line.decode(errors="replace"), end="", flush=True)
        with suppress(OSError), (folder / LOG).open("ab") as file:  # The trainer must never block on a full pipe.
            file.write(line)
