"""`python -m benchmarks.predict` gives the peak memory of `grpo predict` on 10,000 and 100,000 distinct rows."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import launch
from tests import tiny


def write(path: Path, rows: int) -> Path:
    with path.open("w") as file:
        file.write("text,team,notes\n")
        file.writelines(f"Case {number},{'ab'[number % 2]},{'n' * 500}\n" for number in range(rows))
    return path


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        settings = {"table.state": "text", "table.question": "Team?", "table.label": "team", "train.max_steps": 1}
        launch.train(
            write(folder / "train.csv", 50),
            settings | {"train.model": tiny.save_model(folder / "tiny")},
            folder / "run",
        )
        for rows in (10_000, 100_000):
            table = write(folder / "table.csv", rows)
            command = [sys.executable, "-m", "grpo", "predict", folder / "run", table, f"--out={folder}/{rows}.csv"]
            _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
            assert status == 0
            print(f"{rows:,} rows: {usage.ru_maxrss / 1000:.0f} MB at the peak")


if __name__ == "__main__":
    main()
