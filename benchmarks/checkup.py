"""`python -m benchmarks.checkup` is for a GPU's first ten minutes: doctor, GPU tests, step benchmark and profile.

It needs no network. Whatever fails or runs out of time, the other parts run, and one file holds all that they printed.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import tomllib
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
ADVICE = """In {root}, either take the pinned versions, torch 2.13 among them:
  python -m pip install -c constraints.txt -e ".[dev,gpu]"
or keep the torch that you have, if it is 2.11 or later:
  python -m pip install -e ".[peft]" "transformers[kernels]" flash-linear-attention tilelang pytest-xdist trl==1.20.0
"""


class Part(NamedTuple):
    name: str
    arguments: list[str]  # Python's
    seconds: float  # Its limit


def parts(model: str, scale: int, folder: str) -> list[Part]:
    workload = ["typed", "--model", model, "--scale", str(scale), "--models", folder]
    timing = ["--untimed", "8", "--steps", "8", "--micro-batch", str(32 * scale), "--also"]
    return [
        Part("doctor", ["-m", "grpo", "doctor"], 240),  # Kernels are compiled here, and cached for the other parts.
        Part("tests", ["-m", "pytest", "-m", "gpu", "-q", "-n", "4", "tests/gpu"], 240),
        Part("step", ["-m", "benchmarks.step", *workload, *timing], 300),
        Part("profile", ["-m", "benchmarks.profile", *workload], 120),
    ]


def missing_packages() -> list[str]:
    """Those that the parts need and this Python lacks, or has in a version that the project does not run on."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = project["optional-dependencies"]
    for_parts = extras["peft"] + [line for line in extras["dev"] if line.startswith(("pytest", "trl"))]
    try:
        from packaging.requirements import Requirement
    except ImportError:
        return ["packaging is missing"]
    faults = []
    for needed in map(Requirement, project["dependencies"] + for_parts):
        if needed.marker and not needed.marker.evaluate():
            continue
        try:
            if not needed.specifier.contains(found := metadata.version(needed.name), prereleases=True):
                faults.append(f"{needed.name} is {found}, and must be {needed.specifier}")
        except metadata.PackageNotFoundError:
            faults.append(f"{needed.name}{needed.specifier} is missing")
    return faults


def run(part: Part, lines: list[str]) -> dict:
    """Its output is shown, and added to `lines`, as it comes."""
    start = time.perf_counter()
    folders = os.pathsep.join(filter(None, [str(ROOT / "kernels"), os.environ.get("PYTHONPATH")]))  # If not installed
    environment = os.environ | {"PYTHONPATH": folders}
    environment |= {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "TQDM_DISABLE": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    command = [sys.executable, *part.arguments]
    with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **pipes) as process:
        limit = threading.Timer(part.seconds, end, [process])
        limit.start()
        try:
            for line in process.stdout:
                print(line, end="", flush=True)
                lines.append(line.rstrip())
            process.wait()
        finally:
            limit.cancel()
            end(process)
    seconds = time.perf_counter() - start
    status = "passed" if process.returncode == 0 else "out of time" if seconds >= part.seconds else "failed"
    return {"status": status, "seconds": round(seconds)}


def end(process: subprocess.Popen) -> None:
    """With all that it started, which would otherwise keep the GPU's memory from the next part."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def check_up(todo: list[Part], out: Path) -> list[dict]:
    results = [{"name": part.name, "command": part.arguments, "status": "not run"} for part in todo]

    def save() -> None:
        out.write_text(json.dumps({"version": 1, "parts": results}, indent=1), encoding="utf-8")

    with suppress(KeyboardInterrupt):
        for part, result in zip(todo, results, strict=True):
            result |= {"status": "interrupted", "output": []}  # Until it has ended
            save()
            print(f"\n== {part.name}, for at most {part.seconds:.0f} s", flush=True)
            result |= run(part, result["output"])
    save()
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("checkup.json"), metavar="FILE", help="default: checkup.json")
    add("--model", default="random:qwen3.5-0.8b", help="to rehearse on a CPU, random:qwen3.5-tiny")
    add("--scale", type=int, default=4, help="a step has this many times 4 prompts, of 8 completions each")
    args = parser.parse_args()
    if not args.out.parent.is_dir() or args.out.is_dir():
        parser.error(f"--out must name a file in a folder that exists, not {args.out}")
    if faults := missing_packages():
        parser.exit(2, "\n".join([*faults, ADVICE.format(root=ROOT)]))
    with tempfile.TemporaryDirectory() as folder:
        results = check_up(parts(args.model, args.scale, folder), args.out)
    print("", *(f"{result['name']}: {result['status']}" for result in results), f"See {args.out}.", sep="\n")
    return int(any(result["status"] != "passed" for result in results))


if __name__ == "__main__":
    sys.exit(main())
