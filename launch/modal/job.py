"""A run as a job for Modal: what travels, where it lands and what is run there. Modal checks little, so we do."""

import ipaddress
import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from grpo.config import Config
from grpo.errors import SetupError
from grpo.sampling.vllm import serve
from launch.prepare import costs
from launch.settings import RECIPES, settings_file
from launch.settings.load import CODE, JUDGES, PATHS, leaves
from launch.settings.schema import Settings
from problems.io import code
from problems.io.formats import HUB
from problems.record import suggestion

# Those with bf16, on which the fast paths depend, and how many of each one machine can have.
GPUS = dict.fromkeys(("H100", "H100!", "H200", "B200", "A100", "A100-40GB", "A100-80GB"), 8)
GPUS |= {"L40S": 8, "L4": 8, "RTX-PRO-6000": 8, "A10": 4}
MIN_HOURS, MAX_HOURS = 0.1, 24
CACHE_KEYS = {"judge.cache", "free_text.second_judge.cache"}
INPUTS, MODELS, CACHES, RUNS = map(PurePosixPath, ("/inputs", "/models", "/caches", "/runs"))
VOLUMES = {MODELS: "typed-grpo-models", CACHES: "typed-grpo-caches", RUNS: "typed-grpo-runs"}
PYTHON, REQUIREMENTS, VLLM = "3.12", RECIPES / "modal-requirements.txt", "vllm==0.28.0"
SHOWN_PINS = ("torch", "transformers", "accelerate", "triton", "kernels", "flash-linear-attention")


@dataclass(frozen=True)
class Job:
    name: str
    gpu: str
    gpus: int
    seconds: int
    secrets: list[str]  # Names of environment variables
    files: dict[str, Path]  # By where each file or folder lands
    seeds: dict[str, str]  # Files to copy to a volume, unless it has them already
    folder: str
    command: list[str]
    uses_vllm: bool
    server: list[str]  # The command for a vLLM server that has the last GPU to itself, if there is to be one

    def description(self) -> list[str]:
        pins = [line for line in REQUIREMENTS.read_text().splitlines() if "==" in line and not line.startswith("#")]
        shown = ", ".join(pin for pin in pins if pin.partition("==")[0] in SHOWN_PINS)
        server = f"on the last GPU: {shlex.join(self.server)}" if self.server else "on the trainer's GPU"
        return [
            f"Run: {self.name}",
            f"Image: Debian slim, Python {PYTHON}, {len(pins)} pinned packages ({shown})",
            f"GPU: {self.gpu}, billed by Modal, for at most {self.seconds / 3600:g} hours from each start",
            f"Volumes: {', '.join(f'{name} at {path}' for path, name in VOLUMES.items())}",
            f"Secrets: {', '.join(self.secrets) or 'none'}",
            *(f"File: {local} at {remote}" for remote, local in self.files.items()),
            *[f"vLLM: {VLLM}, {server}"] * self.uses_vllm,
            f"Command: {shlex.join(self.command)}",
        ]


def make_job(
    source: str, overrides: Sequence[str], settings: Settings, name: str, gpu: str, hours: float, root: str = ""
) -> Job:
    """`root` goes before every remote path, so that a job can be tried on this machine."""
    folder, gpus = f"{root}{RUNS}/{check_name(name)}", _count(gpu)
    if not MIN_HOURS <= hours <= MAX_HOURS:
        raise SetupError(f"--hours must be from {MIN_HOURS} to {MAX_HOURS}. A run that reaches its limit can resume.")
    toml, (files, moved) = f"{root}{INPUTS}/settings.toml", _travelling(settings, f"{root}{INPUTS}")
    files = {toml: settings_file(source)} | files
    seeds: dict[str, str] = {}
    for key in CACHE_KEYS & moved.keys():  # They grow, so they must be on a volume.
        sent, moved[key] = moved[key], f"{root}{CACHES}/{Path(moved[key]).name}"
        seeds |= {sent: moved[key]} if sent in files else {}

    server = _server(settings.train, moved.get("train.model"), gpus)
    trainers = gpus - bool(server)
    launcher = ["accelerate", "launch", *["--multi_gpu"] * (trainers > 1), f"--num_processes={trainers}"]
    sets = [*(item for item in overrides if item.partition("=")[0].strip() not in moved), *map("=".join, moved.items())]
    command = [*launcher, "--num_machines=1", "--quiet", "-m", "grpo", "train", toml, f"--out={folder}"]
    command += [f"--set={item}" for item in sets]

    secrets = [*costs.keys(settings), *filter(costs.is_set, ["HF_TOKEN"])]
    if "wandb" in settings.train.report_to:
        secrets += ["WANDB_API_KEY", *filter(costs.is_set, ("WANDB_ENTITY", "WANDB_BASE_URL"))]
    seconds, uses_vllm = round(hours * 3600), settings.train.use_vllm
    return Job(name, gpu.upper(), gpus, seconds, secrets, files, seeds, folder, command, uses_vllm, server)


def _travelling(settings: Settings, inputs: str) -> tuple[dict[str, Path], dict[str, str]]:
    """The user's files and folders, by where they land; and the new value of each setting that names one."""
    files, moved, homes = dict[str, Path](), dict[str, str](), dict[Path, str]()
    for key, holder, place in leaves(settings.model_dump(mode="json")):
        value = holder[place]
        if PATHS.fullmatch(key) and value and not value.startswith(HUB):
            moved[key] = f"{inputs}/{key}/{Path(value).name}"
            files |= {moved[key]: Path(value)} if Path(value).exists() else {}
        elif CODE.fullmatch(key) and (file := code.file_of(value)):
            # One place for each folder, as tools and verifiers may share a file's state.
            home = homes.setdefault(file.parent.resolve(), f"{inputs}/{key}")
            files |= {f"{home}/{path.relative_to(file.parent).as_posix()}": path for path in code.with_imports(file)}
            moved[key] = code.moved(value, f"{home}/{file.name}")
        elif key == "train.model" or (JUDGES.fullmatch(key) and value and value.startswith(("local:", "student:"))):
            model = value if key == "train.model" else value.partition(":")[2]
            if Path(model).is_dir():
                files[f"{inputs}/{key}"], moved[key] = Path(model), f"{value.removesuffix(model)}{inputs}/{key}"
            elif model.startswith((".", "/", "~")):
                raise SetupError(f"{key}: there is no folder {model}")
    # The settings file may give one name here, and not a list, so the list is set as a whole.
    if options_files := [moved.pop(key) for key in list(moved) if key.startswith("table.options_file")]:
        moved["table.options_file"] = json.dumps(options_files)
    return files, moved


def check_reach(job: Job, settings: Settings) -> None:
    """What works on this machine and would not on Modal's."""
    for url in costs.addresses(settings):
        if not _is_public(urlsplit(url).hostname or ""):
            raise SetupError(f"Modal cannot reach {url}, which is on your own network. Give a public address.")
    for path in job.files.values():
        if path.is_dir() and not (path / "config.json").is_file():
            raise SetupError(f"{path} is not a whole model. Merge an adapter into its base with `grpo export`.")
    if extra := set(settings.train.report_to) - {"tensorboard", "wandb"}:
        raise SetupError(f"train.report_to: the image has tensorboard and wandb, and not {extra.pop()}")
    cache = settings.judge.cache if settings.judge else None
    if settings.judge and settings.judge.spec.startswith("replay") and not (cache and cache.is_file()):
        raise SetupError("replay needs judge.cache to name the cache of a live run")


def check_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,49}", name):
        raise SetupError(f"{name!r} cannot name a run: give --name up to 50 letters, digits, dots, - or _")
    return name


def _server(config: Config, moved_model: str | None, gpus: int) -> list[str]:
    if not config.use_vllm:
        return []
    if config.vllm_mode == "colocate":
        if gpus > 1:
            raise SetupError('with several GPUs, set train.vllm_mode="server", which gives the last to vLLM')
        return []
    if gpus == 1:
        raise SetupError('a vLLM server takes a GPU of its own: ask for two, or set train.vllm_mode="colocate"')
    if config.vllm_url != Config(model="").vllm_url:
        raise SetupError("the vLLM server must see the trainer's disk, so it is started there: leave its address out")
    return serve.command("vllm", moved_model or config.model, config.lora_r, config)


def _is_public(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_global
    except ValueError:
        return "." in host and not host.endswith((".local", ".localhost", ".internal"))


def _count(gpu: str) -> int:
    kind, colon, count = gpu.upper().partition(":")
    if kind not in GPUS:
        raise SetupError(f"--gpu {gpu}: not one of {', '.join(GPUS)}.{suggestion(kind, GPUS)}")
    if colon and count not in map(str, range(1, GPUS[kind] + 1)):
        raise SetupError(f"--gpu {gpu}: write {kind}:N, with N from 1 to {GPUS[kind]}")
    return int(count or 1)
