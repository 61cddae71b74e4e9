"""Holds a probe's predictions against the steps that compare.py measured on the same machine, in a table for the book.

    tefra machine probe --out probe.vx
    python3 tests/peers/machine_accuracy.py probe.vx results.json --vendor h200

The probe sees no workload. The exit status is 1 if a peak is off by over 2%, or a step by over 25%.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

PEAK_TOLERANCE = 0.02
STEP_TOLERANCE = 0.25


def predict(binary: str, workload: str, machine: str) -> dict[str, Any]:
    command = [binary, "bench", workload, "--device", "dry", "--machine", machine, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if "predicted" not in done.stdout:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return json.loads(done.stdout)["predicted"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("probe", help="the file of `tefra machine probe`")
    parser.add_argument("results", type=Path, help="the file of `compare.py measure`")
    parser.add_argument("--tefra", default="target/release/tefra", help="the command")
    parser.add_argument("--vendor", help="a machine of the fleet, whose prediction is shown too")
    options = parser.parse_args()

    print("| Workload | Peak, MiB | From the probe | Step, ms | From the probe | From the vendor's figures |")
    print("|---|---|---|---|---|---|")
    missed = []
    for workload, row in json.loads(options.results.read_text())["workloads"].items():
        measured, predicted = row["tefra"], predict(options.tefra, workload, options.probe)
        peak, step = predicted["peak_bytes"] / 2**20, predicted["step_ms"]
        peak_error, step_error = peak / measured["peak_mib"] - 1, step / measured["step_ms"] - 1
        claimed = "-"
        if options.vendor:
            claim = predict(options.tefra, workload, options.vendor)["step_ms"]
            claimed = f"{claim:.3g} ({claim / measured['step_ms'] - 1:+.0%})"
        print(
            f"| `{workload}`, `{measured['precision']}` "
            f"| {measured['peak_mib']:,.1f} | {peak:,.1f} ({peak_error:+.1%}) "
            f"| {measured['step_ms']:.3g} | {step:.3g} ({step_error:+.0%}) | {claimed} |"
        )
        if abs(peak_error) > PEAK_TOLERANCE or abs(step_error) > STEP_TOLERANCE:
            missed.append(workload)
    if missed:
        print(f"Out of tolerance: {', '.join(missed)}", file=sys.stderr)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
