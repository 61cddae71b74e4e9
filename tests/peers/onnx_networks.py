"""Run published networks in Tefra and in ONNX Runtime on the CPU, and print how far their outputs differ.

    pip install torch torchvision timm onnx onnxscript onnxruntime safetensors && python3 onnx_networks.py

The networks of images have random weights, and go through both of PyTorch's exporters. The last line is ONNX Runtime's
time for MiniLM, at the size at which the example `onnx_times` times Tefra.
"""

import argparse
import subprocess
import tempfile
import timeit
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import timm
import torch
import torchvision
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file


def compare(tefra: str, name: str, model: str, inputs: dict[str, Any], folder: Path) -> None:
    given, out = folder / "inputs.safetensors", folder / "outputs.safetensors"
    save_file(inputs, given)
    subprocess.run(
        [tefra, "run", model, "--inputs", given, "--out", out, "--device", "cpu"], check=True, capture_output=True
    )
    (want,), (got,) = onnxruntime.InferenceSession(model).run(None, inputs), load_file(out).values()
    print(f"{name}: {np.abs(got - want).max() / np.abs(want).max():.1e} of the largest output")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tefra", default="target/release/tefra", help="the command")
    tefra = parser.parse_args().tefra
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    images = torch.randn(3, 3, 224, 224)
    networks = {
        "MobileNetV3": torchvision.models.mobilenet_v3_small(),
        "EfficientNet": torchvision.models.efficientnet_b0(),
        "ViT": timm.create_model("vit_tiny_patch16_224"),
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder, path = Path(scratch), f"{scratch}/model.onnx"
        for name, network in networks.items():
            torch.optim.swa_utils.update_bn([images], network)
            for dynamo in (True, False):
                axes = {"dynamic_shapes": [{0: "batch"}]} if dynamo else {"dynamic_axes": {"x": {0: "batch"}}}
                torch.onnx.export(
                    network.eval(), (images[:2],), path, input_names=["x"], dynamo=dynamo, verbose=False, **axes
                )
                compare(tefra, f"{name}, dynamo={dynamo}", path, {"x": images.numpy()}, folder)
        minilm = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        ids = np.random.default_rng(0).integers(1000, 30000, (32, 64))
        mask = (np.arange(64) < np.arange(33, 65)[:, None]).astype(np.int64)
        texts = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        compare(tefra, "MiniLM", minilm, texts, folder)
    session = onnxruntime.InferenceSession(minilm)
    seconds = min(timeit.repeat(lambda: session.run(None, texts), number=1, repeat=20))
    print(f"MiniLM in ONNX Runtime {onnxruntime.__version__}: {1e3 * seconds:.1f} ms")


if __name__ == "__main__":
    main()
