"""Time Tefra beside PyTorch, and write the book's table and chart.

Every figure comes from a fresh process. Start-up is timed from outside, from the process's start to the line that it
prints after its first step. Tefra runs twice: with empty caches, for that figure alone, and again with what it cached.
Where it has PTX kernels, the large workloads also run without them.

    python3 tests/peers/compare.py measure --device gpu --out results.json
    python3 tests/peers/compare.py write results.json
"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

Record = dict[str, Any]

HERE = Path(__file__).resolve().parent
BOOK = HERE.parents[1] / "book" / "src"
SMALL = ["mlp", "cnn", "gpt-tiny"]
LARGE = ["resnet18", "gpt-char", "gpt2"]
PUBLISHED = ["bert", "bert-ragged", "llama", "resnet50", "convnext", "lstm", "decode"]
# On the large workloads, a graph is slower without compiling than with it.
CAPTURED = dict.fromkeys(SMALL, ["graph", "compile-graph"]) | dict.fromkeys(LARGE, ["compile-graph"])
CAPTURED |= {name: ["compile"] for name in PUBLISHED if name != "decode"}
# The steps of `bert-ragged` that are timed from the process's start, with empty caches.
COLD_STEPS = ["--steps", "200"]
KERNELS = ["matmul", "matmul --precision bf16", "copy", "chain", "layer-norm", "softmax", "adamw"]
CACHES = ["TEFRA_CACHE_DIR", "MESA_SHADER_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR"]
OWN = {"tefra": "Tefra", "spirv": "Tefra, TEFRA_NATIVE=0"}
COLOURS = {"tefra": "#c2410c", "spirv": "#fb923c", "eager": "#64748b", "graph": "#0369a1", "compile-graph": "#4d7c0f"}
COLOURS["compile"] = "#65a30d"


class Run:
    """A process that names its workload after its first step, and prints JSON at its end."""

    def __init__(self, command: list[str], cache: Path, **variables: str) -> None:
        self.command, self.said, self.start, self.start_s = command, "", time.perf_counter(), None
        environment, pipe = os.environ | dict.fromkeys(CACHES, str(cache)) | variables, subprocess.PIPE
        self.child = subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, stderr=pipe, text=True)

    def await_first_step(self) -> None:
        assert self.child.stderr
        while self.start_s is None and (line := self.child.stderr.readline()):
            self.said += line
            if line.split()[:1] == ["workload"]:
                self.start_s = time.perf_counter() - self.start

    def await_warmth(self) -> None:
        assert self.child.stderr
        self.await_first_step()
        while (line := self.child.stderr.readline()) and line != "warm\n":
            self.said += line

    def finish(self) -> Record:
        """Closing its input lets a process that waits go on."""
        self.await_first_step()
        output, said = self.child.communicate()
        if self.child.returncode != 0 or self.start_s is None:
            command = " ".join(self.command)
            raise ChildProcessError(f"{command} failed with status {self.child.returncode}:\n{self.said}{said}")
        return json.loads(output) | {"start_s": self.start_s, "process_s": time.perf_counter() - self.start}


def processor() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{name[1] if name else platform.processor()}, {os.cpu_count()} cores"


def measure(args: argparse.Namespace) -> None:
    on_gpu = args.device == "gpu"
    flags = ["--device", "discrete" if on_gpu else "cpu", "--json"]
    listing = json.loads(subprocess.check_output([args.tefra, "devices", *flags], stderr=subprocess.DEVNULL))
    device = next(device for device in listing["devices"] if device["device"] == listing["best"]["device"])
    results: Record = {
        "device": args.device,
        "hardware": f"{device['name']}, {device['driver']}; host: {processor()}" if on_gpu else processor(),
        "tefra": subprocess.check_output([args.tefra, "--version"], text=True).split()[-1],
        "together": args.together,
        "workloads": {name: {} for name in args.workloads or SMALL + LARGE * on_gpu + PUBLISHED},
        "kernels": {},
    }

    failures = []

    def keep(row: Record, key: str, run: Run, **more: float) -> None:
        try:
            row[key] = run.finish() | more
        except ChildProcessError as failure:
            failures.append(str(failure))
            print(failure, file=sys.stderr)
            return
        args.out.write_text(json.dumps(results, indent=1) + "\n")
        print(key, json.dumps(row[key]), flush=True)

    with tempfile.TemporaryDirectory() as caches:

        def size(name: str) -> list[str]:
            return ["--small"] * (name in PUBLISHED and not on_gpu)

        def own(name: str, *more: str, native: str = "1") -> Run:
            cache = Path(caches, name, native)
            cache.mkdir(parents=True, exist_ok=True)
            return Run([args.tefra, "bench", *name.split(), *size(name), *more, *flags], cache, TEFRA_NATIVE=native)

        def peer(name: str, mode: str, *more: str) -> Run:
            script = [sys.executable, str(HERE / "torch_step.py"), name, "--device", "cuda" if on_gpu else "cpu"]
            return Run([*script, "--modes", mode, *size(name), *more], Path(tempfile.mkdtemp(dir=caches)))

        rows = results["workloads"]
        for name, row in rows.items():
            cold = own(name, *COLD_STEPS if name == "bert-ragged" else ["--window", "0.01"]).finish()
            keep(row, "tefra", own(name), cold_start_s=cold["start_s"], cold_process_s=cold["process_s"])
            if name in LARGE and device.get("native") == "hopper":
                keep(row, "spirv", own(name, "--window", "0.3", native="0"))
        for name in KERNELS * (on_gpu and not args.workloads):
            keep(results["kernels"], name, own(name, "--window", "0.3"))

        captured = [(name, mode) for name in rows for mode in CAPTURED.get(name, []) * on_gpu]
        waiting = {pair: peer(*pair, "--wait") for pair in captured * args.together}
        for run in waiting.values():
            run.await_warmth()
        for name, mode in captured:
            keep(rows[name], mode, waiting.get((name, mode)) or peer(name, mode))
        for name, row in reversed(rows.items()):
            cold = (
                {"cold_process_s": peer(name, "eager", *COLD_STEPS).finish()["process_s"]} if "-ragged" in name else {}
            )
            keep(row, "eager", peer(name, "eager"), **cold)
    if failures:
        sys.exit(f"{len(failures)} of the runs failed; {args.out} has the others")


def figure(number: float | None) -> str:
    if number is None:
        return "-"
    return f"{number:,.0f}" if number >= 100 else f"{number:#.3g}"


def markdown(rows: list[list[str]]) -> str:
    header, *body = ["| " + " | ".join(row) + " |" for row in rows]
    return "\n".join([header, "|" + "---|" * len(rows[0]), *body])


def tables(results: Record) -> list[str]:
    workloads = results["workloads"]
    modes = [mode for mode in COLOURS if any(mode in row for row in workloads.values())]
    steps = [["Step, ms", *(OWN.get(mode, f"PyTorch `{mode}`") for mode in modes), "Tefra / PyTorch's fastest"]]
    starts = [["Start to first step, s", "Tefra, cold", "Tefra, cached", "PyTorch `eager`"]]
    peaks = [["Peak memory, MiB", "Tefra", "PyTorch `eager`"]]
    for name, row in workloads.items():
        own, peer, times = row["tefra"], row.get("eager", {}), [row.get(mode, {}).get("step_ms") for mode in modes]
        fastest = min(record["step_ms"] for mode, record in row.items() if mode not in OWN)
        label, ratio = f"`{name}`, `{own['precision']}`", own["step_ms"] / fastest
        steps.append([label, *map(figure, times), f"{ratio:.2f}"])
        starts.append([label, *map(figure, [own["cold_start_s"], own["start_s"], peer.get("start_s")])])
        if peer.get("peak_mib") is not None:
            peaks.append([label, *map(figure, [own["peak_mib"], peer["peak_mib"]])])
    kernels = [["`tefra bench`", "Rate", "Of the copy's"]]
    for name, own in results["kernels"].items():
        if "tflops" in own:
            kernels.append([f"`{name}`", f"{figure(own['tflops'])} TFLOP/s", ""])
        else:
            share = own["gb_per_s"] / results["kernels"]["copy"]["gb_per_s"]
            kernels.append([f"`{name}`", f"{figure(own['gb_per_s'])} GB/s", f"{share:.0%}"])
    colds = [
        [f"The first {COLD_STEPS[1]} steps from the process's start, with empty caches, s", "Tefra", "PyTorch `eager`"]
    ]
    if row := workloads.get("bert-ragged"):
        colds.append(["`bert-ragged`", *(figure(row[mode]["cold_process_s"]) for mode in ("tefra", "eager"))])
    return [markdown(table) for table in (steps, starts, colds, peaks, kernels) if len(table) > 1]


def chart(results: Record) -> str:
    """A bar for each time, to a scale of its workload's own."""
    parts, y = [], 12
    for name, row in results["workloads"].items():
        slowest = max(record["step_ms"] for record in row.values())
        parts.append(f'<text x="10" y="{y + 13}" font-weight="bold">{escape(name)}</text>')
        for mode, record in ((mode, row[mode]) for mode in COLOURS if mode in row):
            width = 330 * record["step_ms"] / slowest
            who = OWN.get(mode, f"PyTorch {mode}")
            parts += [
                f'<text x="225" y="{y + 13}" text-anchor="end">{escape(who)}</text>',
                f'<rect x="232" y="{y}" width="{width:.1f}" height="17" fill="{COLOURS[mode]}"/>',
                f'<text x="{238 + width:.1f}" y="{y + 13}">{figure(record["step_ms"])} ms</text>',
            ]
            y += 21
        y += 12
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="640" height="{y}" font-family="sans-serif" font-size="13">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])


def write(args: argparse.Namespace) -> None:
    results = json.loads(args.results.read_text())
    device, page = results["device"], args.book / "reference" / "measurements.md"
    begin, end = f"<!-- begin {device} -->", f"<!-- end {device} -->"
    before, found, rest = page.read_text().partition(begin)
    _, closed, after = rest.partition(end)
    if not (found and closed):
        sys.exit(f"{page} lacks the marks {begin} and {end}")
    torch = next(run["torch"] for row in results["workloads"].values() for run in row.values() if "torch" in run)
    setting = f"{results['hardware']}. Tefra {results['tefra']} beside PyTorch {torch}, in one run."
    if results["together"]:
        setting += "\nPyTorch's graphs were prepared side by side (`--together`), and then each was timed alone."
    picture = f"![The time of a step in Tefra and in PyTorch](../images/steps-{device}.svg)"
    (args.book / "images" / f"steps-{device}.svg").write_text(chart(results))
    page.write_text(before + "\n\n".join([begin, setting, picture, *tables(results), end]) + after)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    measuring = commands.add_parser("measure", help="run both, and keep the results as they come")
    measuring.add_argument("workloads", nargs="*", help="by default all that suit the device, and a GPU's kernels")
    measuring.add_argument("--device", choices=("gpu", "cpu"), default="gpu")
    measuring.add_argument("--together", action="store_true", help="prepare PyTorch's graphs at once, to save minutes")
    measuring.add_argument("--tefra", default="target/release/tefra", help="the command")
    measuring.add_argument("--out", type=Path, required=True)
    measuring.set_defaults(run=measure)
    writing = commands.add_parser("write", help="put results into the book")
    writing.add_argument("results", type=Path)
    writing.add_argument("--book", type=Path, default=BOOK)
    writing.set_defaults(run=write)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
