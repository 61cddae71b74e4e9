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

SEQUENCES = """
<ir_version: 9, opset_import: ["" : 18]>
sequences (float[5, 2] x) => (float[?, 2] joined, float[?, ?] stacked, float[?, ?] middle)
<int64 two = {2}, int64 second_last = {-2}, int64[3] lengths = {1, 3, 1}> {
    pairs = SplitToSequence(x, two)
    count = SequenceLength(pairs)
    none = SequenceEmpty()
    reversed = Loop <body = prepend (int64 turn, bool go, list) => (bool again, longer) {
        again = Identity(go)
        front = Constant <value_int = 0> ()
        pair = SequenceAt(pairs, turn)
        longer = SequenceInsert(list, pair, front)
    }> (count, "", none)
    appended = SequenceInsert(reversed, x, count)
    joined = ConcatFromSequence <axis = 0> (appended)
    rows = SplitToSequence <keepdims = 0> (x)
    fewer = SequenceErase(rows, second_last)
    fewest = SequenceErase(fewer)
    stacked = ConcatFromSequence <axis = -1, new_axis = 1> (fewest)
    parts = SplitToSequence(x, lengths)
    part = SequenceAt(parts, second_last)
    twice = SequenceConstruct(part, part)
    middle = ConcatFromSequence <axis = 1> (twice)
}
"""

# The angles are atan2, as PyTorch's exporter writes it.
SPECTRA = """
<ir_version: 9, opset_import: ["" : 18]>
spectra (float[batch, 8, 1] x) => (float[batch, 8, 2] twice, float[batch, 2, 5, 2] frames, float[batch, 8] angles)
<int64 hop = {3}, float[5] window = {0.2, 0.7, 1, 0.6, 0.1}, float[2] shift = {0.5, -2}, int64 first = {0},
 int64 second = {1}, float zero = {0}, float pi = {3.14159274}> {
    complex = Mul(x, shift)
    frames = STFT <onesided = 0> (complex, hop, window)
    once = DFT(complex)
    twice = DFT(once)
    real = Gather <axis = 2> (once, first)
    imaginary = Gather <axis = 2> (once, second)
    slope = Div(imaginary, real)
    angle = Atan(slope)
    is_above = Greater(imaginary, zero)
    added = Add(angle, pi)
    taken = Sub(angle, pi)
    turned = Where(is_above, added, taken)
    is_left = Less(real, zero)
    angles = Where(is_left, turned, angle)
}
"""

# Regions that reach out of their images, and one that is empty.
DETECTION = """
<ir_version: 9, opset_import: ["" : 18]>
detection (float[2, 3, 6, 4] x) => (int64[?, 3] chosen, float[3, 3, 2, 3] aligned, float[3, 3, 1, 1] shifted)
<float[3, 4] regions = {1, 2, 7, 11, -5, -3, 12, 4.5, 3, 3, 3, 3}, int64[3] images = {1, 0, 1}, int64 first = {0},
 int64 most = {4}, float overlap = {0.05}, float least = {-1}> {
    boxes = Gather <axis = 1> (x, first)
    scores = Gather <axis = 3> (x, first)
    chosen = NonMaxSuppression(boxes, scores, most, overlap, least)
    aligned = RoiAlign <output_height = 2, output_width = 3, spatial_scale = 0.5> (x, regions, images)
    shifted = RoiAlign <sampling_ratio = 3, coordinate_transformation_mode = "output_half_pixel"> (x, regions, images)
}
"""

PATCHES = """
<ir_version: 9, opset_import: ["" : 18]>
patches (float[2, 4, 6] x) => (float[2, 1, 3, 4] folded, float[2, 4, 6] unpooled, float[?] distinct, int64[?] firsts,
                               int64[?] inverse, int64[?] counts)
<int64[2] image = {3, 4}, int64[2] block = {2, 2}> {
    folded = Col2Im <pads = [1, 0, 0, 1], strides = [1, 2], dilations = [1, 2]> (x, image, block)
    maxima, indices = MaxPool <kernel_shape = [2], strides = [2]> (x)
    unpooled = MaxUnpool <kernel_shape = [2], strides = [2]> (maxima, indices)
    rounded = Ceil(x)
    sizes = Abs(rounded)
    distinct, firsts, inverse, counts = Unique <sorted = 0> (sizes)
}
"""

# An opset that rounds up where it shrinks; a convolution of bytes along one axis; and scores that are rounded as they
# are divided, so that they are not attention's.
INTEGERS = """
<ir_version: 9, opset_import: ["" : 10]>
integers (float[3, 5] x) => (float[?, ?] shrunk, int32[1, 1, 4] sums, float[3, 5] mixed)
<float[2] scales = {1, 0.6}, uint8[1, 1, 5] bytes = {9, 200, 3, 77, 255}, uint8[1, 1, 2] w = {4, 130}, uint8 zero = {7},
 int32[3, 2] queries = {1, 2, 3, -1, 0, 2}, int32 three = {3}> {
    shrunk = Resize(x, scales)
    sums = ConvInteger(bytes, w, zero, zero)
    keys = Transpose(queries)
    products = MatMul(queries, keys)
    thirds = Div(products, three)
    scores = Cast <to = 1> (thirds)
    weights = Softmax(scores)
    mixed = MatMul(weights, x)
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
    for name, source, shape in [
        ("sequences", SEQUENCES, (5, 2)),
        ("spectra", SPECTRA, (2, 8, 1)),
        ("detection", DETECTION, (2, 3, 6, 4)),
        ("patches", PATCHES, (2, 4, 6)),
        ("integers", INTEGERS, (3, 5)),
    ]:
        save(name, onnx.parser.parse_model(source), [torch.randn(shape)])


if __name__ == "__main__":
    main()
