"""`python -m benchmarks.verifiers FILE` measures `maths` on GSM8K's marked solutions, and decontamination."""

import json
import random
import sys
import tempfile
import time
from pathlib import Path

from launch.cli import main
from problems import verifiers


def maths(path: Path) -> None:
    check, rows = verifiers.maths(), [json.loads(line) for line in path.read_text().splitlines()]
    marked = [(attempt, row["ground_truth"]) for row in rows for attempt in row.values() if isinstance(attempt, dict)]
    agreed = sum(check(attempt["solution"], truth).passed == attempt["is_correct"] for attempt, truth in marked)
    print(f"maths: agrees with {agreed} of {len(marked)} marks")
    start = time.perf_counter()
    print(f"9^9^9^9: {check('9^9^9^9', '18')} after {time.perf_counter() - start:.1f} s")


def decontamination(folder: Path) -> None:
    """Words are drawn by Zipf's law, so that common phrases recur, and all rows have one opening."""
    rng, vocabulary = random.Random(0), [f"w{number}" for number in range(5000)]
    weights = [1 / rank for rank in range(1, 5001)]
    words = iter(rng.choices(vocabulary, weights, k=110_000 * 50))
    test, train = ([[next(words) for _ in range(50)] for _ in range(count)] for count in (10_000, 99_000))
    train += test[:500] + [[*text[:20], "changed", *text[21:40], *text[41:]] for text in test[500:1000]]
    for name, texts in (("train", train), ("test", test)):
        rows = (json.dumps({"prompt": f"Please solve the following problem. {' '.join(text)}"}) for text in texts)
        (folder / name).write_text("\n".join(rows))
    start = time.perf_counter()
    main(["problems", "decontaminate", f"{folder}/train", f"--against={folder}/test", f"--out={folder}/clean"])
    print(f"100,000 rows against 10,000, with 500 copies and 500 near copies: {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    maths(Path(sys.argv[1]))
    with tempfile.TemporaryDirectory() as name:
        decontamination(Path(name))
