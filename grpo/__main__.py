"""`python -m grpo` and `accelerate launch -m grpo`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # `-m` puts the working folder first on the path, where a user's judge.py would hide our package of that name.
    home = Path(__file__).resolve().parent.parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path.cwd() or Path.cwd() == home]

    from launch.cli import main

    sys.exit(main())
