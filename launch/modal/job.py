"""A run as a job for Modal: what travels, where it lands and what is run there. Modal checks little, so we do."""

import ipaddress
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from grpo.config import Config
from grpo.errors import SetupError
from grpo.sampling.vllm import serve
from launch.prepare import costs
from launch.settings.load import CODE, PATHS, leaves
from launch.settings.recipes import settings_file
from launch.settings.schema import Settings
from problems.io import code
from problems.io.formats import HUB
from problems.record import suggestion

# Those with bf16, on which the fast paths depend, and how many of each one machine can have.
GPUS = dict.fromkeys(("H100", "H100!", "H200", "B200", "A100", "A100-40GB", "A100-80GB"), 8)
GPUS |= {"L40S": 8, "L4": 8, "RTX-PRO-6000": 8, "A10": 4}
MIN_HOURS, MAX_HOURS = 0.1, 24
INPUTS, MODELS, CACHES, RUNS = map(PurePosixPath, ("/inputs", "/models", "/caches", "/runs"))
VOLUMES = {MODELS: "typed-grpo-models", CACHES: "typed-grpo-caches", RUNS: "typed-grpo-runs"}


@dataclass(frozen=True)
class Job:
    name: str
    gpu: str
    seconds: int
    secrets: list[str]  # Names of environment variables
    files: dict[str, Path]  # By where each file or folder lands
    command: list[str]
    folder: str
    seeds: dict[str, str]  # Files to copy to a volume, unless it has them already
    uses_vllm: bool
    server: list[str]  # The command for a vLLM server that has the last GPU to itself, if there is to be one

    @property
    def gpus(self) -> int:
        return _gpu(self.gpu)[1]


def make_job(
    source: str, overrides: Sequence[str], settings: Settings, name: str, gpu: str, hours: float, root: str = ""
) -> Job:
    """`root` goes before every remote path, so that a job can be tried on this machine."""
    check_name(name)
    gpu, count = _gpu(gpu)
    if not MIN_HOURS <= hours <= MAX_HOURS:
        raise SetupError(f"--hours must be from {MIN_HOURS} to {MAX_HOURS}. A run that reaches its limit can resume.")
    toml, seeds = f"{root}{INPUTS}/settings.toml", {}
    files, moved, homes = {toml: settings_file(settings.recipe or source)}, {}, dict[Path, str]()
    for key, holder, place in leaves(settings.model_dump(mode="json")):
        value = holder[place]
        if PATHS.fullmatch(key) and value and not value.startswith(HUB):
            local = Path(value)
            moved[key] = remote = f"{root}{INPUTS}/{key}/{local.name}"
            if local.exists():
                files[remote] = local
            if key.startswith("table.options_file"):  # The file may give one name, and not a list.
                moved["table.options_file"] = json.dumps(
                    [*json.loads(moved.get("table.options_file", "[]")), moved.pop(key)]
                )
            if key == "judge.cache":
                moved[key] = f"{root}{CACHES}/{local.name}"
                seeds = {remote: moved[key]} if local.exists() else {}
        elif CODE.fullmatch(key) and (file := code.file_of(value)):
            # One place for each folder, as tools and verifiers may share a file's state.
            home = homes.setdefault(file.parent.resolve(), f"{root}{INPUTS}/{key}")
            files |= {f"{home}/{own.relative_to(file.parent).as_posix()}": own for own in code.with_imports(file)}
            moved[key] = code.moved(value, f"{home}/{file.name}")
    kind, _, judge = (settings.judge.spec if settings.judge else "").partition(":")
    judge = judge if kind in ("local", "student") else ""
    for key, prefix, model in (("train.model", "", settings.train.model), ("judge.spec", f"{kind}:", judge)):
        if model and Path(model).is_dir():
            remote = f"{root}{INPUTS}/{key}"
            files[remote], moved[key] = Path(model), prefix + remote
        elif model.startswith((".", "/", "~")):
            raise SetupError(f"{key}: there is no folder {model}")
    folder, server = f"{root}{RUNS}/{name}", _server(settings.train, moved.get("train.model"), count)
    count -= bool(server)
    launcher = ["accelerate", "launch", "--multi_gpu"] if count > 1 else ["accelerate", "launch"]
    launcher += [f"--num_processes={count}", "--num_machines=1", "--quiet"]
    sets = [*(item for item in overrides if item.partition("=")[0].strip() not in moved), *map("=".join, moved.items())]
    command = [*launcher, "-m", "grpo", "train", toml, f"--out={folder}", *(f"--set={item}" for item in sets)]
    secrets = [*costs.keys(settings), *["HF_TOKEN"] * costs.is_set("HF_TOKEN")]
    if "wandb" in settings.train.report_to:
        secrets += ["WANDB_API_KEY", *filter(costs.is_set, ("WANDB_ENTITY", "WANDB_BASE_URL"))]
    return Job(name, gpu, round(hours * 3600), secrets, files, command, folder, seeds, settings.train.use_vllm, server)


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
    if settings.judge and settings.judge.spec.startswith("replay") and not job.seeds:
        raise SetupError("replay needs judge.cache to name the cache of a live run")


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,49}", name):
        raise SetupError(f"{name!r} cannot name a run: give --name up to 50 letters, digits, dots, - or _")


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


def _gpu(given: str) -> tuple[str, int]:
    kind, colon, count = given.upper().partition(":")
    if kind not in GPUS:
        raise SetupError(f"--gpu {given}: not one of {', '.join(GPUS)}.{suggestion(kind, GPUS)}")
    if colon and count not in map(str, range(1, GPUS[kind] + 1)):
        raise SetupError(f"--gpu {given}: write {kind}:N, with N from 1 to {GPUS[kind]}")
    return given.upper(), int(count or 1)
