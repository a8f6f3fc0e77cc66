"""The `grpo` command. This folder alone reads flags and prints results.

`flags.py` names each subcommand's function, which is imported only when it runs, so that `--help` is instant.
"""

import os
import sys
from collections.abc import Sequence
from pkgutil import resolve_name

from grpo.errors import SetupError, TrainingError
from launch.cli.flags import parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 2 for a user's mistake, and 1 for work that began and could not go on."""
    explained: tuple[type[Exception], ...] = (SetupError, TrainingError)  # Errors whose message says it all
    try:
        args = parser().parse_args(argv)
        from judge.types import JudgeUnusable  # Only now, for the sake of --help
        from problems.record import ProblemError

        explained += (ProblemError, JudgeUnusable)
        return resolve_name(args.run)(args) or 0
    except explained as error:
        print(f"grpo: {error}", file=sys.stderr)
        return 1 if isinstance(error, TrainingError) else 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
