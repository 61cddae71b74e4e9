"""Time operators on one CPU thread in PyTorch and in Tefra, at a realistic size and at four times it.

    cargo build --release -p tefra-tests --example operator_times
    python tests/peers/operator_times.py target/release/examples/operator_times [WORD...]

The two take turns three times, and each figure is the least of all its runs, without gradients and then with them.
The words choose cases by name. It needs PyTorch and safetensors.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import rand, randint, randn

ROUNDS = 3
LEAST_RUNS = 6
LEAST_SECONDS = 0.1
GROWTH = 4

Arguments = dict[str, Any]
Case = tuple[str, Arguments]

# Tefra's results are views, and would cost nothing, so they are written out.
COPIED = {"pixel_shuffle", "pixel_unshuffle", "im2col", "repeat_interleave"}
# The arguments that get gradients, where they are floats.
DIFFERENTIATED = set(
    "input other weight bias src source values grid theta a b A B x1 x2 input1 input2 log_probs anchor positive "
    "negative".split()
)
WITHOUT_GRADIENT = {"isclose", "searchsorted", "count_nonzero"}

# The operators whose arguments cannot simply be passed by name.
CALLS: dict[str, Callable[..., Any]] = {
    "rfft": lambda **a: torch.view_as_real(torch.fft.rfft(**a)),
    "irfft": lambda input, **a: torch.fft.irfft(torch.view_as_complex(input.contiguous()), **a),
    "stft": lambda **a: torch.view_as_real(torch.stft(**a, return_complex=True)),
    "im2col": F.unfold,
    "meshgrid": lambda tensors, indexing: torch.meshgrid(*tensors, indexing=indexing),
    "searchsorted": lambda sorted_sequence, input, **a: torch.searchsorted(sorted_sequence, input, **a),
    "cross": torch.linalg.cross,
    "cholesky": lambda input, upper: torch.linalg.cholesky(input, upper=upper),
}


def call(op: str, arguments: Arguments) -> list[torch.Tensor]:
    """The outputs of an operator, given the arguments of a conformance case."""
    function = CALLS.get(op) or next(getattr(module, op) for module in (F, torch.linalg, torch) if hasattr(module, op))
    result = function(**arguments)
    return list(result) if isinstance(result, tuple) else [result]


def elementwise(scale: int) -> Iterator[Case]:
    shape = (1024 * scale, 1024)
    x, y, unit, bits = randn(shape), randn(shape), rand(shape), randint(1 << 40, shape)
    for op in "atan sinh cosh asinh exp2 erfc selu relu6 hardsigmoid logsigmoid".split():
        yield op, dict(input=x)
    for op in "asin acos atanh erfinv log10".split():
        yield op, dict(input=unit)
    yield "acosh", dict(input=1 + 9 * unit)
    yield "lgamma", dict(input=20 * unit)
    yield "logit", dict(input=unit, eps=1e-6)
    for op in "logaddexp hypot copysign fmod".split():
        yield op, dict(input=x, other=y)
    yield "xlogy", dict(input=x, other=unit)
    for op in "bitwise_and bitwise_or bitwise_xor".split():
        yield op, dict(input=bits, other=bits.flip(0))
    yield "bitwise_not", dict(input=bits)
    yield "nan_to_num", dict(input=x, nan=0.0, posinf=None, neginf=None)
    yield "isclose", dict(input=x, other=y, rtol=1e-5, atol=1e-8, equal_nan=False)
    yield "prelu", dict(input=x.view(-1, 64, 32, 32), weight=rand(64))


def along_rows(scale: int) -> Iterator[Case]:
    x = randn(256, 4096 * scale)
    yield "cumprod", dict(input=1 + x / 100, dim=1, dtype=None)
    for op in "cummax cummin logcumsumexp".split():
        yield op, dict(input=x, dim=1)
    yield "median", dict(input=x, dim=1, keepdim=False)
    yield "kthvalue", dict(input=x, k=1000, dim=1, keepdim=False)
    yield "quantile", dict(input=x, q=0.3, dim=1, keepdim=False, interpolation="linear")
    yield "count_nonzero", dict(input=x.relu(), dim=[1])
    for op in "nansum nanmean".split():
        yield op, dict(input=x, dim=[1], keepdim=False, dtype=None)
    yield "diff", dict(input=x, n=1, dim=1, prepend=None, append=None)
    edges = randn(10_000 * scale).sort().values
    yield "searchsorted", dict(sorted_sequence=edges, input=randn(100_000 * scale), right=False, sorter=None)


def indexing(scale: int) -> Iterator[Case]:
    rows = 4096 * scale
    x, some = randn(rows, 256), torch.randperm(rows)[: rows // 2]
    yield "bincount", dict(input=randint(1000, (rows * 256,)), weights=None, minlength=0)
    edges = randint(rows, (8 * rows, 1)).repeat(1, 32)
    for reduce in "sum mean amax prod".split():
        arguments = dict(input=randn(rows, 32), dim=0, index=edges, src=randn(8 * rows, 32))
        yield f"scatter_reduce {reduce}", dict(**arguments, reduce=reduce, include_self=False)
    yield "index_put rows", dict(input=x, indices=[some], values=randn(rows // 2, 256), accumulate=False)
    places = [randint(size, (64 * rows,)) for size in x.shape]
    yield "index_put sums", dict(input=x, indices=places, values=randn(64 * rows), accumulate=True)
    yield "index_copy", dict(input=x, dim=0, index=some, source=randn(rows // 2, 256))
    yield "index_fill", dict(input=x, dim=0, index=some, value=1.0)
    yield "masked_scatter", dict(input=x, mask=x > 0, source=randn(rows, 256))
    yield "take_along_dim", dict(input=x, indices=x.argsort(1), dim=1)
    yield "repeat_interleave", dict(input=x, repeats=randint(4, (rows,)), dim=0)
    for mode in "sum mean max".split():
        bags = dict(
            input=randint(50_000, (16 * rows,)), weight=randn(50_000, 64), offsets=torch.arange(0, 16 * rows, 32)
        )
        yield (
            f"embedding_bag {mode}",
            dict(**bags, mode=mode, per_sample_weights=None, include_last_offset=False, padding_idx=None),
        )
    side = 1024 * round(scale**0.5)
    yield "meshgrid", dict(tensors=[randn(side), randn(side)], indexing="ij")
    yield "diag", dict(input=randn(side), diagonal=0)
    yield "diag_embed", dict(input=randn(256 * scale, 64), offset=0, dim1=-2, dim2=-1)
    yield "trace", dict(input=randn(side, side))


def images(scale: int) -> Iterator[Case]:
    batch = 2 * scale
    sequences, pictures, volumes = (
        randn(8 * batch, 64, 1024),
        randn(4 * batch, 32, 64, 64),
        randn(batch, 32, 16, 32, 32),
    )
    plain = dict(groups=1, dilation=[1] * 3, padding=[1] * 3)
    yield "conv3d", dict(input=volumes, weight=randn(32, 32, 3, 3, 3), bias=randn(32), stride=[1] * 3, **plain)
    depthwise = dict(weight=randn(32, 1, 3, 3, 3), bias=None, stride=[1] * 3)
    yield "conv3d depthwise", dict(input=volumes, **depthwise, **{**plain, "groups": 32})
    doubling = dict(weight=randn(32, 16, 4, 4, 4), bias=randn(16), stride=[2] * 3, output_padding=[0] * 3)
    yield "conv_transpose3d", dict(input=randn(batch, 32, 8, 16, 16), **doubling, **plain)
    doubling = dict(weight=randn(64, 32, 4), bias=randn(32), stride=[2], output_padding=[0])
    yield "conv_transpose1d", dict(input=sequences, **doubling, groups=1, dilation=[1], padding=[1])
    for axes, x in ((1, sequences), (3, volumes)):
        windows = dict(input=x, kernel_size=[2] * axes, stride=[2] * axes, padding=[0] * axes, ceil_mode=False)
        yield f"max_pool{axes}d", dict(**windows, dilation=[1] * axes)
        yield (
            f"avg_pool{axes}d",
            dict(**windows, count_include_pad=True, **({"divisor_override": None} if axes == 3 else {})),
        )
        yield f"adaptive_avg_pool{axes}d", dict(input=x, output_size=[100] if axes == 1 else [4, 7, 7])
    yield "adaptive_max_pool2d", dict(input=pictures, output_size=[7, 7])
    photos = rand(batch, 3, 512, 512)
    for mode, x, factor in (("bicubic", pictures, 2.0), ("trilinear", volumes, 2.0), ("bilinear", photos, 0.4)):
        sizes = dict(size=None, scale_factor=[factor] * (x.dim() - 2))
        yield f"interpolate {mode}", dict(input=x, **sizes, mode=mode, align_corners=False, antialias=factor < 1)
    for name, x in (("features", pictures), ("photos", photos)):
        maps = torch.eye(2, 3) + randn(len(x), 2, 3) / 10
        grid = F.affine_grid(maps, x.shape, align_corners=False)
        yield (
            f"grid_sample {name}",
            dict(input=x, grid=grid, mode="bilinear", padding_mode="zeros", align_corners=False),
        )
    yield "affine_grid", dict(theta=maps, size=list(photos.shape), align_corners=False)
    yield "pad", dict(input=pictures, pad=[2] * 4, mode="circular", value=None)
    yield "pixel_shuffle", dict(input=pictures, upscale_factor=2)
    yield "pixel_unshuffle", dict(input=pictures, downscale_factor=2)
    patches = dict(kernel_size=[3, 3], dilation=[1, 1], padding=[1, 1], stride=[1, 1])
    yield "im2col", dict(input=pictures[:batch], **patches)
    yield "fold", dict(input=randn(batch, 32 * 9, 64 * 64), output_size=[64, 64], **patches)
    statistics = dict(running_mean=None, running_var=None, use_input_stats=True, momentum=0.1, eps=1e-5)
    yield "instance_norm", dict(input=pictures, weight=randn(32), bias=randn(32), **statistics)


def losses(scale: int) -> Iterator[Case]:
    times = 250 * scale
    lengths = dict(input_lengths=torch.full((16,), times), target_lengths=torch.full((16,), 50))
    logs, targets = randn(times, 16, 32).log_softmax(2), randint(1, 32, (16, 50))
    yield "ctc_loss", dict(log_probs=logs, targets=targets, **lengths, blank=0, reduction="mean", zero_infinity=False)
    a, b, c = (randn(2048 * scale, 256) for _ in range(3))
    yield "cosine_embedding_loss", dict(input1=a, input2=b, target=c[:, 0].sign(), margin=0.1, reduction="mean")
    yield "margin_ranking_loss", dict(input1=a, input2=b, target=c.sign(), margin=0.1, reduction="mean")
    yield (
        "triplet_margin_loss",
        dict(anchor=a, positive=b, negative=c, margin=1.0, p=2.0, eps=1e-6, swap=False, reduction="mean"),
    )


def signals(scale: int) -> Iterator[Case]:
    shapes = {"rows": (1024, 1024 * scale), "long": (1, 262_144 * scale), "prime": (256, 1009 if scale == 1 else 4093)}
    for name, shape in shapes.items():
        yield f"rfft {name}", dict(input=randn(shape), n=None, dim=-1, norm="backward")
    yield "irfft", dict(input=randn(1024, 512 * scale + 1, 2), n=None, dim=-1, norm="backward")
    frames = dict(n_fft=400, hop_length=160, win_length=400, window=torch.hann_window(400), center=True)
    yield "stft", dict(input=randn(4, 160_000 * scale), **frames, pad_mode="reflect", normalized=False, onesided=True)


def matrices(scale: int) -> Iterator[Case]:
    yield "tensordot", dict(a=randn(256 * scale, 16, 32), b=randn(32, 16, 256), dims=[[1, 2], [1, 0]])
    for p in (2.0, 1.0):
        yield f"cdist {p:g}", dict(x1=randn(512 * scale, 64), x2=randn(512, 64), p=p)
    yield "cross", dict(input=randn(100_000 * scale, 3), other=randn(100_000 * scale, 3), dim=-1)
    size = 512 * round(scale**0.5)
    for name, batch, n in (("large", 1, size), ("batch", 64 * scale, 64), ("tiny", 4096 * scale, 4)):
        a, b = randn(batch, n, n), randn(batch, n, min(n, 32))
        positive = a @ a.mT / n + torch.eye(n)
        yield f"cholesky {name}", dict(input=positive, upper=False)
        yield f"solve {name}", dict(A=a, B=b, left=True)
        yield f"solve_triangular {name}", dict(input=positive, B=b, upper=False, left=True, unitriangular=False)
        yield f"inv {name}", dict(A=a)
        yield f"slogdet {name}", dict(A=a)


def least_seconds(work: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < LEAST_RUNS or sum(times) < LEAST_SECONDS:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def time_pytorch(op: str, arguments: Arguments, leaves: list[str]) -> list[float]:
    seconds = [least_seconds(lambda: call(op, arguments))]
    if leaves:
        tracked = {name: arguments[name].detach().requires_grad_() for name in leaves}

        def output() -> torch.Tensor:
            return [result for result in call(op, arguments | tracked) if result.requires_grad][-1]

        cotangent = torch.randn_like(output())
        seconds.append(least_seconds(lambda: torch.autograd.grad(output(), list(tracked.values()), cotangent)))
    return seconds


def time_tefra(binary: str, op: str, arguments: Arguments, leaves: list[str]) -> list[float]:
    tensors: dict[str, torch.Tensor] = {}

    def encoded(value: object) -> object:
        if isinstance(value, torch.Tensor):
            key = str(len(tensors))
            tensors[key] = value.clone(memory_format=torch.contiguous_format)
            return {"tensor": key}
        return [encoded(item) for item in value] if isinstance(value, list) else value

    case = {"op": op, "args": {name: encoded(value) for name, value in arguments.items()}, "copy": op in COPIED}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "cases.json")
        file.write_text(json.dumps([case | {"grads": {name: name for name in leaves}}]))
        save_file(tensors, file.with_suffix(".safetensors"))
        printed = subprocess.check_output([binary, file, "--device", "cpu"], env=os.environ | {"TEFRA_THREADS": "1"})
    return [float(seconds) for seconds in json.loads(printed)["seconds"]]


def compare(binary: str, op: str, arguments: Arguments) -> str:
    floats = [name for name, value in arguments.items() if torch.is_tensor(value) and value.is_floating_point()]
    leaves = [name for name in floats if name in DIFFERENTIATED and op not in WITHOUT_GRADIENT]
    rounds = [(time_tefra(binary, op, arguments, leaves), time_pytorch(op, arguments, leaves)) for _ in range(ROUNDS)]
    least = [[min(times) for times in zip(*side, strict=True)] for side in zip(*rounds, strict=True)]
    pairs = zip(*least, strict=True)
    return "".join(f"{ours * 1e3:9.2f} {ours / theirs:5.2f}x" for ours, theirs in pairs).ljust(32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", help="Tefra's example `operator_times`")
    parser.add_argument("words", nargs="*", help="only the cases with one of these in their names")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    titles = ("forward", "with backward", f"at {GROWTH}x the size", "with backward")
    print("Tefra ms, and x PyTorch".ljust(24) + "".join(title.rjust(16) for title in titles))
    for group in (elementwise, along_rows, indexing, images, losses, signals, matrices):
        for sizes in zip(group(1), group(GROWTH), strict=True):
            name = sizes[0][0]
            if not options.words or any(word in name for word in options.words):
                columns = [compare(options.binary, name.split()[0], arguments) for _, arguments in sizes]
                print(f"{name:24}{''.join(columns)}".rstrip(), flush=True)


if __name__ == "__main__":
    main()
