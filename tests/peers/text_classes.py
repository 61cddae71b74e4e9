"""Fine-tune an encoder on a table of texts with `transformers`, as `tefra train --from` does by default, and time it.

    python3 text_classes.py MODEL train.csv test.csv --target category --device cuda

It is a plain loop, which is faster than `Trainer`: fused AdamW, batches of similar length, and no read within an epoch.
"""

import argparse
import csv
import json
import random
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers as hf

POOL_BATCHES = 50


def read(path: Path, target: str) -> tuple[list[str], list[str]]:
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return [row["text"] for row in rows], [row[target] for row in rows]


def batches(lengths: list[int], size: int) -> Iterator[list[int]]:
    """A random order, in which each pool of batches is sorted by length."""
    order = random.sample(range(len(lengths)), len(lengths))
    pools = (order[at : at + size * POOL_BATCHES] for at in range(0, len(order), size * POOL_BATCHES))
    order = [row for pool in pools for row in sorted(pool, key=lambda row: -lengths[row])]
    starts = range(0, len(order), size)
    return (order[at : at + size] for at in random.sample(starts, len(starts)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--target", required=True)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    hf.set_seed(options.seed)

    (texts, labels), (test_texts, test_labels) = read(options.train, options.target), read(options.test, options.target)
    classes = {label: place for place, label in enumerate(sorted(set(labels)))}
    tokenizer = hf.AutoTokenizer.from_pretrained(options.model)
    model = hf.AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=len(classes))
    model.to(options.device).train()
    ids, test_ids = (tokenizer(part, truncation=True).input_ids for part in (texts, test_texts))

    def logits(rows: list[list[int]]) -> torch.Tensor:
        batch = tokenizer.pad({"input_ids": rows}, return_tensors="pt")
        return model(**{name: tensor.to(options.device, non_blocking=True) for name, tensor in batch.items()}).logits

    steps = options.epochs * -(-len(ids) // options.batch_size)
    groups = [
        {
            "params": [param for param in model.parameters() if (param.ndim >= 2) == decays],
            "weight_decay": 0.01 * decays,
        }
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, lr=options.learning_rate, fused=True)
    schedule = hf.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    start = time.perf_counter()
    for _ in range(options.epochs):
        for rows in batches([len(row) for row in ids], options.batch_size):
            targets = torch.tensor([classes[labels[row]] for row in rows]).to(options.device, non_blocking=True)
            loss = torch.nn.functional.cross_entropy(logits([ids[row] for row in rows]), targets)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    last_loss, train_s = loss.item(), time.perf_counter() - start

    model.eval()
    order, correct = sorted(range(len(test_ids)), key=lambda row: len(test_ids[row])), 0
    with torch.inference_mode():
        for rows in (order[at : at + 128] for at in range(0, len(order), 128)):
            guesses = logits([test_ids[row] for row in rows]).argmax(1).tolist()
            correct += sum(guess == classes[test_labels[row]] for guess, row in zip(guesses, rows, strict=True))
    versions = {"torch": torch.__version__, "transformers": hf.__version__}
    print(
        json.dumps({"accuracy": correct / len(order), "loss": last_loss, "steps": steps, "train_s": train_s} | versions)
    )


if __name__ == "__main__":
    main()
