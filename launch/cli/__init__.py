"""The `grpo` command. This folder alone reads flags and prints results.

`flags.py` names each subcommand's function, which is imported only when it runs, so that `--help` is instant.
"""

import os
import sys
from collections.abc import Sequence
from importlib import import_module

from launch.cli.flags import parser


def main(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(argv)
    from grpo.errors import SetupError, TrainingError
    from judge.types import JudgeUnusable
    from problems.record import ProblemError

    module, _, function = args.run.partition(":")
    try:
        return getattr(import_module(f"launch.cli.{module}"), function)(args) or 0
    except (SetupError, ProblemError, JudgeUnusable, TrainingError) as error:
        print(f"grpo: {error}", file=sys.stderr)
        return 1 if isinstance(error, TrainingError) else 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
