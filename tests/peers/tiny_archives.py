"""Write the small files of torch.save and numpy.savez under archives/.

pip install torch safetensors && python3 tiny_archives.py
"""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

FOLDER = Path(__file__).parent / "archives"


class MakesAFile:
    """Unpickling it creates `unpickled` in the working directory."""

    def __reduce__(self) -> tuple[object, tuple[str, str]]:
        return open, ("unpickled", "w")


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    matrix = torch.arange(6.0).reshape(2, 3)
    state = {"matrix": matrix, "transposed": matrix.t(), "wide": matrix.double(), "count": torch.tensor(7)}
    torch.save(state, FOLDER / "state.pt")
    torch.save(state, FOLDER / "legacy.pth", _use_new_zipfile_serialization=False)
    arrays = {name: tensor.numpy() for name, tensor in state.items()}
    np.savez(FOLDER / "arrays.npz", **arrays)
    np.savez_compressed(FOLDER / "compressed.npz", **arrays)
    torch.save({"epoch": 3, "model": {"weight": matrix.bfloat16()}}, FOLDER / "checkpoint.pt")
    torch.save({"weight": matrix, "code": MakesAFile()}, FOLDER / "code.pt")
    torch.save({"weight": torch.zeros(1).expand(1 << 30)}, FOLDER / "expanded.pt")
    np.savez(FOLDER / "objects.npz", code=np.array([MakesAFile()]))
    torch.save(load_file(FOLDER.parent / "checkpoints/bert/model.safetensors"), FOLDER / "bert.bin")


if __name__ == "__main__":
    main()
