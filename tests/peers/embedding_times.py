"""Time the embedding of a CSV file's texts on the CPU, in Tefra, in sentence-transformers and in ONNX Runtime.

    python3 embedding_times.py test.csv

Each time is the least of three, from the texts to their vectors. Tefra's is that of a whole process, less that of
one with a single text. The peers sort by length too, and get the best of several batch sizes.
"""

import argparse
import csv
import json
import subprocess
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZES = (16, 32, 64, 128)


def seconds(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, number=1, repeat=3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", help="a CSV file with a column `text`")
    parser.add_argument("--tefra", default="target/release/tefra", help="the command")
    options = parser.parse_args()
    with open(options.table, newline="", encoding="utf-8") as file:
        texts = [row["text"] for row in csv.DictReader(file)]
    model = SentenceTransformer(MODEL, device="cpu")
    session = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))

    def tefra(*inputs: str) -> bytes:
        command = [options.tefra, "embed", f"hf:{MODEL}", *inputs, "--device", "cpu", "--json"]
        return subprocess.run(command, capture_output=True, check=True).stdout

    def onnx(batch_size: int) -> np.ndarray:
        order = np.argsort([len(ids) for ids in model.tokenizer(texts).input_ids])
        sums = []
        for at in range(0, len(order), batch_size):
            batch = model.tokenizer(
                [texts[row] for row in order[at : at + batch_size]], padding=True, return_tensors="np"
            )
            sums.append((session.run(None, dict(batch))[0] * batch["attention_mask"][..., None]).sum(1))
        vectors = np.concatenate(sums)[np.argsort(order)]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    ours, start = json.loads(tefra(options.table))["embeddings"], seconds(partial(tefra, "--text", "a"))
    results = {
        "tefra_start_s": start,
        "tefra_s": seconds(partial(tefra, options.table)) - start,
        "torch_s": min(seconds(partial(model.encode, texts, batch_size=size)) for size in BATCH_SIZES),
        "onnx_runtime_s": min(seconds(partial(onnx, size)) for size in BATCH_SIZES),
        "largest_difference": max(float(np.abs(theirs - ours).max()) for theirs in (model.encode(texts), onnx(32))),
    }
    print(json.dumps(results))


if __name__ == "__main__":
    main()
