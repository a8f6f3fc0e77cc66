"""`python -m benchmarks.banking77 FOLDER` writes tables of four intents, even and uneven, from banking77's two files.

With --minilm it instead scores all-MiniLM-L6-v2 with logistic regression on all 77.
"""

import argparse
import csv
import random
from pathlib import Path

FOUR = {"card_arrival": "delivery", "exchange_rate": "exchange", "request_refund": "refund", "change_pin": "pin"}
SKEW = 0.7


def read(path: Path, names: dict | None = None) -> list[tuple[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        rows = [(row["text"].strip(), row["category"]) for row in csv.DictReader(file)]
    return [(text, names[intent]) for text, intent in rows if intent in names] if names else rows


def skewed(rows: list, common: object, seed: int = 0) -> list:
    """All the rows that end in `common`, and as many others as leave those 70%."""
    frequent, others = [row for row in rows if row[-1] == common], [row for row in rows if row[-1] != common]
    return frequent + random.Random(seed).sample(others, round(len(frequent) * (1 - SKEW) / SKEW))


def write_tables(folder: Path) -> None:
    for part in ("train", "test"):
        rows = read(folder / f"{part}.csv", FOUR)
        for name, chosen in {"four": rows, **{intent: skewed(rows, intent) for intent in FOUR.values()}}.items():
            with open(f"{name}.{part}.csv", "w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows([("text", "intent"), *chosen])


def minilm(folder: Path) -> float:
    import torch
    import transformers
    from sklearn.linear_model import LogisticRegression

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), transformers.AutoModel.from_pretrained(name)

    @torch.no_grad()
    def embedded(rows):
        rows, parts = sorted(rows, key=lambda row: len(row[0])), []
        for start in range(0, len(rows), 128):
            inputs = tokenizer([text for text, _ in rows[start : start + 128]], padding=True, return_tensors="pt")
            parts.append((model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1))
        return torch.nn.functional.normalize(torch.cat(parts)).numpy(), [intent for _, intent in rows]

    train, test = read(folder / "train.csv"), read(folder / "test.csv")
    held_out = {text.casefold() for text, _ in test}
    fitted = LogisticRegression(C=30, max_iter=200).fit(
        *embedded([r for r in train if r[0].casefold() not in held_out])
    )
    return fitted.score(*embedded(test))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--minilm", action="store_true")
    args = parser.parse_args()
    if args.minilm:
        print(f"MiniLM with logistic regression: {minilm(args.folder):.1%}")
    else:
        write_tables(args.folder)
