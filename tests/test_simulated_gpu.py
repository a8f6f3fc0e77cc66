"""The tests of `gpu/`, on the simulated GPU. That cannot be taken out of a process again, so they get their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

FILES = sorted((Path(__file__).parent / "gpu").glob("test_*.py"))
USUAL = "not llama or test_commands or test_waits"  # Llama's other cases would take CI past its time.


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="needs Linux without a GPU")
@pytest.mark.parametrize("files", [FILES[::2], FILES[1::2]], ids=["first", "second"])
@pytest.mark.parametrize("which", [USUAL, pytest.param("llama", marks=pytest.mark.slow)], ids=["usual", "llama"])
def test_the_gpus_tests_pass(which, files, tmp_path):
    options = ["-n0", "-q", "-m", "gpu", "--simulate-gpu", f"--basetemp={tmp_path}", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", *options, "-k", which, *map(str, files)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-6000:] + done.stderr[-2000:]
