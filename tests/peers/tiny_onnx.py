"""Write the small ONNX files under onnx/, each with inputs and the outputs that ONNX Runtime gives for them.

pip install torch torchvision transformers onnx onnxscript onnxruntime && python3 tiny_onnx.py
"""

import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from onnx import numpy_helper
from torch import nn
from torchvision.models import VisionTransformer
from torchvision.models.efficientnet import MBConv, MBConvConfig
from torchvision.models.mobilenetv3 import InvertedResidual, InvertedResidualConfig

FOLDER = Path(__file__).parent / "onnx"

CONTROL = """
<ir_version: 9, opset_import: ["" : 18, "local" : 1]>
control (float[rows, 2] x) => (float[2] total, float[turns, 2] halves, float[rows, 2] sums) {
    zero = Constant <value_floats = [0.0, 0.0]> ()
    total, sums = Scan <num_scan_inputs = 1, scan_input_directions = [1], body = add (state, row) => (next, same) {
        scaled = local.Scale <factor = 3.0> (row)
        next = Add(state, scaled)
        same = Identity(next)
    }> (zero, x)
    rows = Shape <end = 1> (x)
    count = Squeeze(rows)
    last, halves = Loop <body = halve (int64 turn, bool go, value) => (bool again, half, row) {
        again = Identity(go)
        first = Constant <value_int = 0> ()
        is_first = Equal(turn, first)
        half = If <then_branch = a () => (negated) { negated = Neg(total) },
                   else_branch = b () => (halved) { halved = local.Scale(value) }> (is_first)
        row = Identity(half)
    }> (count, "", zero)
}
<domain: "local", opset_import: ["" : 18]>
Scale <factor: float = 0.5> (x) => (y) {
    by = Constant <value_float: float = @factor> ()
    y = Mul(x, by)
}
"""

CONVOLUTIONS = """
<ir_version: 9, opset_import: ["" : 19]>
convolutions (float[batch, 1, 6, 6] x) => (float[batch, 1, 3, 3] y)
<float[1, 1, 2, 2] w = {1, -2, 0.5, 3}, float[4] scales = {1, 1, 1.5, 1.5}, int64[8] pads = {0, 0, 1, 0, 0, 0, 0, 1}> {
    a = Conv <auto_pad = "SAME_UPPER"> (x, w)
    b = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [0, 1, 1, 0]> (a)
    c = Resize <mode = "linear"> (b, "", scales)
    d = ConvTranspose <strides = [2, 2], pads = [1, 0, 0, 1]> (c, w)
    e = Pad <mode = "reflect"> (d, pads)
    y = AveragePool <kernel_shape = [3, 3], strides = [3, 3], ceil_mode = 1> (e)
}
"""

# Scores that do not fit the values' half type; a hidden key that is NaN; and a query whose keys are all hidden.
ATTENTION = """
<ir_version: 9, opset_import: ["" : 18]>
attention (float[3, 2] x) => (float[3, 2] wide, float[3, 2] masked)
<bool[3, 3] hidden = {0, 0, 1, 1, 0, 1, 1, 1, 1}, float[3] spoiled = {0, 0, nan}> {
    large = Constant <value_float = 1e5> ()
    least = Constant <value_float = -3e38> ()
    keys = Transpose(x)
    queries = Add(x, large)
    scores = MatMul(queries, keys)
    weights = Softmax(scores)
    half_weights = Cast <to = 10> (weights)
    half_values = Cast <to = 10> (x)
    mixed = MatMul(half_weights, half_values)
    wide = Cast <to = 1> (mixed)

    spoiled_keys = Add(keys, spoiled)
    spoiled_scores = MatMul(x, spoiled_keys)
    filled = Where(hidden, least, spoiled_scores)
    masked_weights = Softmax(filled)
    masked = MatMul(masked_weights, x)
}
"""


class Text(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=ids, attention_mask=mask, use_cache=False)[0][:, 2, :4]


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.gru = nn.LSTM(3, 4, batch_first=True, bidirectional=True), nn.GRU(8, 2, batch_first=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.gru(self.lstm(x)[0])[0]


def classifier(block: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2), block, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))


def save(name: str, model: onnx.ModelProto, inputs: list[torch.Tensor]) -> None:
    """Without the exporter's notes, which hold paths and are most of the file."""
    for part in [
        model,
        model.graph,
        *model.graph.node,
        *model.graph.input,
        *model.graph.output,
        *model.graph.initializer,
    ]:
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    model.graph.ClearField("value_info")
    data = FOLDER / name / "test_data_set_0"
    data.mkdir(parents=True, exist_ok=True)
    onnx.save(model, data.parent / "model.onnx")
    session = onnxruntime.InferenceSession(data.parent / "model.onnx")
    arrays = [tensor.numpy() for tensor in inputs]
    outputs = session.run(None, {info.name: array for info, array in zip(session.get_inputs(), arrays, strict=True)})
    for role, values in [("input", arrays), ("output", outputs)]:
        for number, value in enumerate(values):
            (data / f"{role}_{number}.pb").write_bytes(numpy_helper.from_array(np.asarray(value)).SerializeToString())


def export(name: str, model: nn.Module, inputs: list[torch.Tensor], axes: dict[int, str]) -> None:
    """From an example that is smaller than the inputs. A name that ends in -script takes the older exporter."""
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    example = tuple(x[:2, :5] if 1 in axes else x[:2] for x in inputs)
    path, names = FOLDER / "exported.onnx", ["input", "mask"][: len(inputs)]
    if name.endswith("-script"):
        options = {"dynamo": False, "opset_version": 14, "dynamic_axes": dict.fromkeys(names, axes)}
    else:
        options = {"external_data": False, "verbose": False, "dynamic_shapes": [axes] * len(inputs)}
    torch.onnx.export(model.eval(), example, path, input_names=names, output_names=["output"], **options)
    save(name, onnx.load(path), inputs)
    path.unlink()


def main() -> None:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    FOLDER.mkdir(exist_ok=True)
    save("control", onnx.parser.parse_model(CONTROL), [torch.randn(4, 2)])
    save("convolutions", onnx.parser.parse_model(CONVOLUTIONS), [torch.randn(2, 1, 6, 6)])
    images, batch, sequence = [torch.randn(3, 3, 12, 12)], {0: "batch"}, {0: "batch", 1: "sequence"}
    inverted = InvertedResidual(InvertedResidualConfig(8, 3, 16, 8, True, "HS", 1, 1, 1.0), nn.BatchNorm2d)
    export("mobilenet", classifier(inverted), images, batch)
    export("efficientnet", classifier(MBConv(MBConvConfig(2, 3, 1, 8, 8, 1), 0.1, nn.BatchNorm2d)), images, batch)
    export("vit", VisionTransformer(12, 4, 1, 2, 8, 16, num_classes=3), images, batch)
    export("recurrent-script", Recurrent(), [torch.randn(3, 7, 3)], sequence)
    text = [torch.randint(0, 12, (3, 7)), (torch.arange(7) < torch.tensor([[7], [3], [5]])).long()]
    sizes = {"vocab_size": 12, "hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 8}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    export("bert-script", Text(transformers.BertModel(transformers.BertConfig(**sizes))), text, sequence)
    llama = transformers.LlamaModel(transformers.LlamaConfig(num_key_value_heads=1, **sizes))
    export("llama", Text(llama), text, sequence)
    save("attention", onnx.parser.parse_model(ATTENTION), [torch.randn(3, 2)])


if __name__ == "__main__":
    main()
