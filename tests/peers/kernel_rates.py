"""Time bf16 GEMMs in cuBLAS, and other layers in PyTorch's default kernels, as `examples/kernel_rates.rs` does.

Each case is captured ten times in a CUDA graph. The figure is the median over five windows of replays.
With `--tefra BINARY`, that example is run too, and the two are printed side by side.
"""

import argparse
import json
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

GEMMS = [(4096, 4096, 4096), (8192, 3072, 768), (8192, 768, 3072), (16384, 1536, 384), (8192, 8192, 8192)]
ATTENTIONS = [(64, 6, 256, 64), (8, 12, 1024, 64), (2, 12, 4096, 64), (32, 16, 256, 128), (8, 16, 1024, 128)]
ATTENTIONS += [(2, 16, 4096, 128)]
IMAGES = [(128, 64, 28, 28), (16, 320, 64, 64), (64, 256, 14, 14)]
REPEATS = 10
WINDOW_SECONDS = 0.03

Work = Callable[[], object]


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def gemm(m: int, n: int, k: int, layout: str) -> Work:
    a = noise(k, m).T if layout[0] == "t" else noise(m, k)
    b = noise(n, k).T if layout[1] == "t" else noise(k, n)
    return lambda: a @ b


def attention(batch: int, heads: int, length: int, width: int) -> Work:
    inputs = [noise(batch, length, heads, width).transpose(1, 2).requires_grad_() for _ in range(3)]
    gradient = noise(batch, length, heads, width).transpose(1, 2)
    return lambda: torch.autograd.grad(F.scaled_dot_product_attention(*inputs, is_causal=True), inputs, gradient)


IMAGE_LAYERS: dict[str, Callable[..., torch.Tensor]] = {
    "group_norm": lambda x, weight, bias: F.group_norm(x, 32, weight, bias),
    "avg_pool 2": lambda x, weight, bias: F.avg_pool2d(x, 2),
    "avg_pool 3": lambda x, weight, bias: F.avg_pool2d(x, 3, 1, 1),
    "max_pool 3": lambda x, weight, bias: F.max_pool2d(x, 3, 2, 1),
}


def image_layer(layer: Callable[..., torch.Tensor], batch: int, channels: int, height: int, width: int) -> Work:
    images = noise(batch, height, width, channels).movedim(-1, 1)
    inputs = [x.requires_grad_() for x in (images, noise(channels), noise(channels))]
    gradient = torch.randn_like(layer(*inputs), memory_format=torch.channels_last)
    return lambda: torch.autograd.grad(layer(*inputs), inputs, gradient, allow_unused=True)


def cases() -> Iterator[tuple[str, Work]]:
    for m, n, k in GEMMS:
        for layout in ("nt", "nn", "tn"):
            yield f"gemm {m}x{n}x{k} {layout}", gemm(m, n, k, layout)
    for sizes in ATTENTIONS:
        yield "attention " + "x".join(map(str, sizes)), attention(*sizes)
    for sizes in IMAGES:
        for name, layer in IMAGE_LAYERS.items():
            yield f"{name} " + "x".join(map(str, sizes)), image_layer(layer, *sizes)


def microseconds(work: Work) -> float:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        work()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(REPEATS):
            work()

    def window(replays: int) -> float:
        start = time.perf_counter()
        for _ in range(replays):
            graph.replay()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / replays

    window(2)
    replays = max(2, int(WINDOW_SECONDS / window(2)))
    return 1e6 * statistics.median(window(replays) for _ in range(5)) / REPEATS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tefra", metavar="BINARY", help="the built example")
    args = parser.parse_args()
    ours: dict[str, float] = {}
    if args.tefra:
        lines = subprocess.run([args.tefra], check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
        ours = {row["case"]: row["microseconds"] for row in map(json.loads, lines)}
    print(f"{'case':32} {'PyTorch, us':>12} {'Tefra, us':>12} {'ratio':>6}")
    for name, work in cases():
        theirs = microseconds(work)
        beside = f" {ours[name]:12.1f} {ours[name] / theirs:6.2f}" if ours else ""
        print(f"{name:32} {theirs:12.1f}{beside}", flush=True)


if __name__ == "__main__":
    main()
