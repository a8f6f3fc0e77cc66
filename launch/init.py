"""`grpo init`: a settings file to start from."""

from argparse import Namespace
from pathlib import Path

from grpo.errors import SetupError

TEMPLATES = Path(__file__).parent / "recipes" / "init"


def run_init(args: Namespace) -> None:
    try:
        with args.file.open("x", encoding="utf-8") as file:
            file.write((TEMPLATES / f"{'plain' if args.plain else 'typed'}.toml").read_text(encoding="utf-8"))
    except OSError as error:
        raise SetupError(f"cannot write {args.file}: {error.strerror}. Choose another name.") from error
    print(f"Wrote {args.file}. Point it at your problems, then run: grpo train {args.file}")
