"""Sets up .venv with the pinned packages if need be, then runs a command in it. Needs nothing but Python.

python run.py grpo train quickstart
python run.py pytest
"""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")


def set_up(dev: bool) -> None:
    pins = ROOT / "constraints.txt"
    wanted = hashlib.sha256(bytes(ROOT) + pins.read_bytes() + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    stamp = VENV / "installed"
    if stamp.exists() and stamp.read_text() in (f"{wanted} True", f"{wanted} {dev}"):
        return
    print(f"Setting up {VENV}. This takes a few minutes, once.", file=sys.stderr)
    install = [BIN / "python", "-m", "pip", "install", "--quiet", "-c", pins.name, "-e", ".[dev]" if dev else "."]
    for command in ([sys.executable, "-m", "venv", VENV], install):
        if subprocess.run(command, cwd=ROOT, stdout=sys.stderr).returncode:
            sys.exit("The set-up failed; the cause is above. Run the same command to try again.")
    stamp.write_text(f"{wanted} {dev}")


def main(command: list[str]) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 (this file runs before any installer has checked)
        sys.exit("typed-grpo needs Python 3.11 or later.")
    if not command:
        sys.exit(__doc__)
    set_up(dev=command[0] not in ("grpo", "accelerate"))
    os.environ["PATH"] = f"{BIN}{os.pathsep}{os.environ.get('PATH', '')}"
    try:
        if os.name == "nt":
            sys.exit(subprocess.run([BIN / command[0], *command[1:]]).returncode)
        os.execvp(command[0], command)  # Replaces this process, so that Ctrl-C and SIGTERM reach the command.
    except FileNotFoundError:
        sys.exit(f"There is no command {command[0]!r}.")


if __name__ == "__main__":
    main(sys.argv[1:])
