"""Installs vLLM's own wheel into an environment of its own, so that it serves on a CPU.

That wheel is built for CUDA. So its GPU libraries are left out, and `cpu_operators.py` is added as a plugin.
"""

import re
import shutil
import subprocess
import sys
from importlib.metadata import Distribution
from pathlib import Path

VENV = Path(__file__).resolve().parents[2] / ".venv-vllm"
TORCH = ["torch==2.13.0"]
WITHOUT_DEPENDENCIES = ["vllm==0.28.0", "xgrammar==0.2.9", "compressed-tensors==0.17.0"]  # The plugin fits this vLLM.
LEFT_OUT = "torch|pynv|flashinfer|tilelang|nvidia|nvtx|fastsafe|instant|quack|tokenspeed|humming|xgrammar|compressed-t"


def install() -> Path:
    """The `vllm` command."""
    packages = VENV / "lib" / f"python{sys.version_info.major}.{sys.version_info.minor}" / "site-packages"
    stamp, wanted = VENV / "installed", " ".join(TORCH + WITHOUT_DEPENDENCIES)
    if not stamp.exists() or stamp.read_text() != wanted:
        subprocess.run([sys.executable, "-m", "venv", VENV], check=True)
        pip = [VENV / "bin" / "python", "-m", "pip", "install", "--quiet"]
        subprocess.run([*pip, "--no-deps", *WITHOUT_DEPENDENCIES], check=True)
        (vllm,) = Distribution.discover(name="vllm", path=[str(packages)])
        needs = [need for need in vllm.requires if "extra ==" not in need and not re.match(LEFT_OUT, need.lower())]
        subprocess.run([*pip, "--no-warn-conflicts", *TORCH, *needs, "loguru"], check=True)
        stamp.write_text(wanted)
    add_plugin(packages)
    return VENV / "bin" / "vllm"


def add_plugin(packages: Path) -> None:
    shutil.copy(Path(__file__).with_name("cpu_operators.py"), packages)
    record = packages / "cpu_operators-0.dist-info"
    record.mkdir(exist_ok=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: cpu_operators\nVersion: 0\n")
    (record / "entry_points.txt").write_text("[vllm.general_plugins]\ncpu_operators = cpu_operators:register\n")
