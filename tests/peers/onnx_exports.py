"""Check an exported file with ONNX's checker, and compare ONNX Runtime's outputs with Tefra's.

    python3 onnx_exports.py FOLDER

The folder has model.onnx, and NAME.npy for each input and output. This prints the type and the name of each node.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime


def main() -> None:
    folder = Path(sys.argv[1])
    path = folder / "model.onnx"
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    inputs = {info.name: np.load(folder / f"{info.name}.npy") for info in session.get_inputs()}
    for info, got in zip(session.get_outputs(), session.run(None, inputs), strict=True):
        want = np.load(folder / f"{info.name}.npy")
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * np.abs(want).max(), err_msg=info.name, strict=True)
    for node in onnx.load(path).graph.node:
        print(node.op_type, node.name)


if __name__ == "__main__":
    main()
