"""What runs in Modal's container: the training command, watched, with its output and state kept beside the run."""

import io
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import modal
import psutil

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
    Path(folder).mkdir(parents=True, exist_ok=True)
    for source, target in seeds.items():
        if not Path(target).exists():
            with replacing(Path(target)) as partial:
                shutil.copyfile(source, partial)

    def publish(state: str) -> None:
        try:
            with replacing(Path(folder, STATUS)) as partial:
                partial.write_bytes(status(state))
            # A commit may reload the volume, under the trainer's feet. While that runs, Modal commits by itself.
            for name in () if modal.is_local() or state == "running" else volumes:
                modal.Volume.from_name(name).commit()
        except Exception as error:  # Modal commits in the background too, so this is no reason to end a paid run.
            print(f"Warning: the run's state was not published: {error}", file=sys.stderr)

    if not server:
        return _train(command, folder, publish)
    try:
        vllm = serve.start(server, Path(folder, "vllm.log"), SERVER_START, {"CUDA_VISIBLE_DEVICES": str(server_gpu)})
    except ServerError as error:
        _copy(io.BytesIO(f"grpo: {error}\n".encode()), Path(folder, LOG), threading.Event())
        publish("failed")
        return 1
    try:
        return _train([*command, f"--set=train.vllm_server_base_url={vllm.url}"], folder, publish)
    finally:
        vllm.stop()


def _train(command: Sequence[str], folder: str, publish: Callable[[str], None]) -> int:
    search = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "env": os.environ | {"PATH": search}}
    process = subprocess.Popen(command, start_new_session=True, **options)  # type: ignore[call-overload]
    silent, state = threading.Event(), "interrupted"
    threading.Thread(target=_copy, args=(process.stdout, Path(folder, LOG), silent), daemon=True).start()
    try:
        publish("running")
        while not silent.wait(HEARTBEAT):
            publish("running")
        state = "failed" if process.wait() else "finished"
        return int(process.returncode)
    finally:
        if state == "interrupted":  # Pre-empted, cancelled or out of time: the trainer saves on SIGTERM.
            _stop_trainers(process.pid)
            silent.wait()
            process.wait()
        publish(state)


def status(state: str) -> bytes:
    return json.dumps({"version": VERSION, "state": state, "time": time.time()}).encode()


def _stop_trainers(launcher: int) -> None:
    """If the launcher itself were signalled, it would kill them within seconds, in the middle of saving."""
    with suppress(psutil.NoSuchProcess):
        for trainer in psutil.Process(launcher).children() or [psutil.Process(launcher)]:
            with suppress(psutil.NoSuchProcess):
                trainer.terminate()


def _copy(output: IO[bytes], log: Path, silent: threading.Event) -> None:
    try:
        for line in output:
            print(line.decode(errors="replace"), end="", flush=True)
            with suppress(OSError), log.open("ab") as file:  # The trainer must never block on a full pipe.
                file.write(line)
    finally:
        silent.set()
