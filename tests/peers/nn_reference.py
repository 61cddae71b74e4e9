"""Writes what PyTorch's layers, optimizers and schedules compute, for tests/suite/nn/peers.

Run it with PyTorch 2.9 or later and safetensors: python tests/peers/nn_reference.py
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn, optim
from torch.nn import functional
from torch.nn.utils import parametrizations
from torch.optim import lr_scheduler, swa_utils

STEPS = 20
saved: dict[str, Tensor] = {}


def keep(prefix: str, tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        saved[f"{prefix}/{name}"] = tensor.detach().clone().contiguous()


def numbered(tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return {str(number): tensor for number, tensor in enumerate(tensors)}


def layer(
    name: str, module: nn.Module, inputs: Sequence[Tensor], run: Callable[..., Sequence[Tensor]] | None = None
) -> None:
    """Keeps a layer's state and inputs, its outputs, the gradients of their sum under seeds, and its state after."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    keep(f"{name}/state", module.state_dict())
    keep(f"{name}/input", numbered(inputs))
    inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    outputs = run(module, *inputs) if run else [module(*inputs)]
    seeds = [torch.randn_like(output) for output in outputs]
    torch.autograd.backward(outputs, seeds)
    keep(f"{name}/output", numbered(outputs))
    keep(f"{name}/seed", numbered(seeds))
    keep(f"{name}/gradient", {path: parameter.grad for path, parameter in module.named_parameters()})
    keep(f"{name}/gradient", {path: x.grad for path, x in numbered(inputs).items() if x.requires_grad})
    keep(f"{name}/after", dict(module.named_buffers()))


def lstm_with_state(module: nn.LSTM, x: Tensor, hidden: Tensor, memory: Tensor) -> list[Tensor]:
    output, state = module(x, (hidden, memory))
    return [output, *state]


def train_twice_then_evaluate(module: nn.Module, *batches: Tensor) -> list[Tensor]:
    return [module(batches[0]), module(batches[1]), module.eval()(batches[2])]


class RotaryAttention(nn.Module):
    """Causal attention of width 16 with four heads, two for keys and values, and positions as complex rotations."""

    def __init__(self, interleaved: bool) -> None:
        super().__init__()
        self.interleaved = interleaved
        self.in_proj_weight = nn.Parameter(0.2 * torch.randn(32, 16))
        self.out_proj = nn.Linear(16, 16, bias=False)

    def turn(self, x: Tensor) -> Tensor:
        angles = torch.outer(torch.arange(x.size(2)), 100.0 ** -(torch.arange(0, 4, 2) / 4))
        pairs = torch.complex(x[..., 0::2], x[..., 1::2]) if self.interleaved else torch.complex(*x.chunk(2, -1))
        turned = torch.view_as_real(pairs * torch.exp(1j * angles))
        return (turned if self.interleaved else turned.mT).flatten(-2)

    def forward(self, x: Tensor) -> Tensor:
        parts = functional.linear(x, self.in_proj_weight).split([16, 8, 8], -1)
        q, k, v = (part.unflatten(-1, (-1, 4)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(self.turn(q), self.turn(k), v, is_causal=True, enable_gqa=True)
        return self.out_proj(mixed.transpose(1, 2).flatten(2))


def layers() -> None:
    randn = torch.randn
    layer("conv1d", nn.Conv1d(4, 6, 3, padding="same", dilation=2, groups=2), [randn(2, 4, 7)])
    layer("conv_transpose2d", nn.ConvTranspose2d(4, 2, (3, 2), 2, 1, 1, groups=2), [randn(2, 4, 3, 3)])
    convolutional = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1, bias=False),
        nn.GroupNorm(2, 4),
        nn.SiLU(),
        nn.MaxPool2d(3, 2, 1),
        nn.AvgPool2d(2, 1, 1, count_include_pad=False),
        nn.AdaptiveAvgPool2d((2, 1)),
        nn.Flatten(),
        nn.RMSNorm(8),
        nn.GELU(),
        nn.Linear(8, 3),
        nn.Sigmoid(),
    )
    layer("sequential", convolutional, [randn(2, 2, 6, 6)])
    layer("embedding", nn.Embedding(5, 3, padding_idx=1), [torch.tensor([[4, 1, 4], [0, 1, 2]])])
    batches = [randn(3, 2, 2, 2) * 2 + 1 for _ in range(3)]
    layer("batch_norm", nn.BatchNorm2d(2), batches, train_twice_then_evaluate)
    batches = [randn(5, 3) - 2 for _ in range(3)]
    layer("batch_norm_1d", nn.BatchNorm1d(3, 1e-2, 0.3, affine=False), batches, train_twice_then_evaluate)

    lstm = nn.LSTM(3, 2, num_layers=2, bidirectional=True)
    layer("lstm", lstm, [randn(4, 3, 3), randn(4, 3, 2), randn(4, 3, 2)], lstm_with_state)
    layer("lstm_plain", nn.LSTM(3, 4, bias=False, batch_first=True), [randn(2, 3, 3)], lambda m, x: m(x)[:1])
    gru = nn.GRU(3, 2, num_layers=2, bidirectional=True, batch_first=True)
    layer("gru", gru, [randn(3, 4, 3), randn(4, 3, 2)], lambda m, x, hidden: m(x, hidden))

    padding = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
    layer(
        "cross_attention",
        nn.MultiheadAttention(6, 3),
        [randn(4, 2, 6), randn(5, 2, 6), randn(5, 2, 6), torch.ones(4, 5).triu(2).bool(), padding],
        lambda m, q, k, v, mask, padding: m(q, k, v, attn_mask=mask, key_padding_mask=padding)[:1],
    )
    layer(
        "self_attention",
        nn.MultiheadAttention(6, 3, batch_first=True),
        [randn(2, 4, 6), randn(6, 4, 4)],
        lambda m, x, mask: m(x, x, x, attn_mask=mask)[:1],
    )
    layer("rotary", RotaryAttention(interleaved=False), [randn(2, 5, 16)])
    layer("rotary_interleaved", RotaryAttention(interleaved=True), [randn(2, 5, 16)])
    layer("block", nn.TransformerEncoderLayer(6, 2, 8, dropout=0.0), [randn(4, 2, 6)])
    gpt_like = nn.TransformerEncoderLayer(6, 2, 8, 0.0, "gelu", 1e-3, batch_first=True, norm_first=True, bias=False)
    layer("block_norm_first", gpt_like, [randn(2, 4, 6)], lambda m, x: [m(x, torch.ones(4, 4).triu(1).bool())])

    volumes = nn.Sequential(
        nn.Conv3d(2, 4, (2, 3, 3), padding=1, groups=2),
        nn.InstanceNorm3d(4, affine=True),
        nn.PReLU(4),
        nn.MaxPool3d(2, 1),
        nn.ConvTranspose3d(4, 2, 2, (2, 1, 1), output_padding=(1, 0, 0)),
        nn.AvgPool3d(2, 1, 1, count_include_pad=False),
        nn.AdaptiveMaxPool3d((3, 4, 3)),
        nn.AdaptiveAvgPool3d(2),
    )
    layer("volumes", volumes, [randn(2, 2, 3, 4, 4)])
    sequences = nn.Sequential(
        parametrizations.weight_norm(nn.ConvTranspose1d(2, 3, 3, 2)),
        nn.MaxPool1d(2, ceil_mode=True),
        parametrizations.weight_norm(nn.Conv1d(3, 2, 2)),
        nn.AvgPool1d(3, 1),
        nn.AdaptiveMaxPool1d(4),
        nn.AdaptiveAvgPool1d(3),
    )
    layer("sequences", sequences, [randn(2, 2, 9)])
    batches = [randn(3, 2, 5) * 2 + 1 for _ in range(3)]
    layer("instance_norm", nn.InstanceNorm1d(2, 1e-3, 0.3, False, True), batches, train_twice_then_evaluate)
    layer("spectral_linear", parametrizations.spectral_norm(nn.Linear(5, 4)), batches, train_twice_then_evaluate)
    layer("spectral_transposed", parametrizations.spectral_norm(nn.ConvTranspose1d(2, 3, 2)), batches[:1])
    ids, offsets = torch.tensor([4, 1, 0, 4, 2, 1]), torch.tensor([0, 3, 3])
    layer("bag_mean", nn.EmbeddingBag(5, 3, padding_idx=1), [ids.view(2, 3)])
    layer("bag_sum", nn.EmbeddingBag(5, 3, mode="sum"), [ids, offsets, randn(6)])
    layer("rnn_cell", nn.RNNCell(3, 2, False, "relu"), [randn(4, 3)], lambda m, x: [m(x, m(x))])
    layer("gru_cell", nn.GRUCell(3, 2), [randn(4, 3), randn(4, 2)])
    layer("lstm_cell", nn.LSTMCell(3, 2), [randn(3)], lambda m, x: m(x, m(x)))
    layer("decoder", nn.TransformerDecoderLayer(6, 2, 8, 0.0), [randn(4, 2, 6), randn(5, 2, 6)])
    layer(
        "decoder_norm_first",
        nn.TransformerDecoderLayer(6, 2, 8, 0.0, "gelu", 1e-3, batch_first=True, norm_first=True, bias=False),
        [randn(2, 4, 6), randn(2, 5, 6), padding],
        lambda m, x, memory, padding: [m(x, memory, torch.ones(4, 4).triu(1).bool(), memory_key_padding_mask=padding)],
    )


def initializers() -> None:
    """Keeps the root mean square of each tensor of some fresh layers, over several seeds."""

    def fresh() -> nn.Module:
        return nn.ModuleList(
            [
                nn.Linear(20, 300),
                nn.Conv2d(8, 300, 3, groups=2),
                nn.ConvTranspose2d(2, 300, 2),
                nn.Embedding(2, 300, padding_idx=0),
                nn.BatchNorm1d(3),
                nn.GRU(5, 100),
                nn.TransformerEncoderLayer(256, 2, 300),
            ]
        )

    states = [fresh().state_dict() for _ in range(10)]
    keep("initial", {path: torch.stack([s[path].float() for s in states]).square().mean().sqrt() for path in states[0]})


def flat(model: nn.Module) -> Tensor:
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def optimizers() -> None:
    """Keeps a small network's weights after each step of each optimizer."""

    def network() -> nn.Module:
        return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))

    start, x, y = network().state_dict(), torch.randn(8, 3), torch.randn(8, 2)
    # Muon rounds to bf16, which would blow up a gradient's last bit. So its gradients are given, not computed.
    given = torch.randn(STEPS, 26)
    keep("network/state", start)
    keep("network", {"x": x, "y": y, "given": given})

    def train(
        name: str,
        make: Callable[[list[Tensor]], list[optim.Optimizer]],
        schedule: Callable[[optim.Optimizer], lr_scheduler.LRScheduler] | None = None,
        edit: Callable[[list[Tensor], int], object] | None = None,
    ) -> None:
        model = network()
        model.load_state_dict(start)
        parameters, weights = list(model.parameters()), []
        chosen = make(parameters)
        stepped = [*chosen, schedule(chosen[0])] if schedule else chosen
        uniform = swa_utils.AveragedModel(model)
        exponential = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
        for step in range(STEPS):
            model.zero_grad()
            if name.startswith("muon"):
                nn.utils.parameters_to_vector(parameters).dot(given[step]).backward()
            else:
                functional.mse_loss(model(x), y).backward()
            if edit:
                edit(parameters, step)
            for part in stepped:
                part.step()
            weights.append(flat(model))
            uniform.update_parameters(model)
            exponential.update_parameters(model)
        keep("weights", {name: torch.stack(weights)})
        if name == "sgd":
            keep("average/uniform", uniform.state_dict())
            keep("average/exponential", exponential.state_dict())

    def one_cycle(optimizer: optim.Optimizer) -> lr_scheduler.LRScheduler:
        return lr_scheduler.OneCycleLR(optimizer, 0.1, STEPS, pct_start=0.15)

    def clip(parameters: list[Tensor], _: int) -> None:
        nn.utils.clip_grad_value_(parameters, 0.2)
        nn.utils.clip_grad_norm_(parameters, 0.3)

    def drop_some(parameters: list[Tensor], step: int) -> None:
        if step % 3 == 0:
            parameters[0].grad = parameters[1].grad = None

    def groups(p: list[Tensor]) -> list[optim.Optimizer]:
        first_layer = {"params": p[:2], "lr": 0.01, "betas": (0.5, 0.9), "weight_decay": 0.3}
        return [
            optim.AdamW([first_layer, {"params": [p[2]]}, {"params": [p[3]], "weight_decay": 0}], 0.05, weight_decay=1)
        ]

    train("sgd", lambda p: [optim.SGD(p, 0.1)])
    train("sgd_momentum", lambda p: [optim.SGD(p, 0.1, 0.9, dampening=0.3, weight_decay=0.1)])
    train("sgd_nesterov", lambda p: [optim.SGD(p, 0.1, 0.9, nesterov=True)])
    train("sgd_one_cycle", lambda p: [optim.SGD(p)], one_cycle)
    train("sgd_clipped", lambda p: [optim.SGD(p, 0.3)], edit=clip)
    train("adam", lambda p: [optim.Adam(p, 0.05)])
    train("adam_amsgrad", lambda p: [optim.Adam(p, 0.05, (0.8, 0.7), 1e-2, 0.1, amsgrad=True)])
    train("adam_missing", lambda p: [optim.Adam(p, 0.05)], edit=drop_some)
    train("adamw_one_cycle", lambda p: [optim.AdamW(p)], one_cycle)
    train("adamw_groups", groups)
    train("rmsprop", lambda p: [optim.RMSprop(p, 0.01)])
    train("rmsprop_centered", lambda p: [optim.RMSprop(p, 0.01, 0.9, 1e-2, 0.1, 0.5, centered=True)])
    train("muon", lambda p: [optim.Muon(p[0::2], 0.02), optim.AdamW(p[1::2], 0.01)])
    options = {"momentum": 0.8, "nesterov": False, "ns_steps": 3, "adjust_lr_fn": "match_rms_adamw"}
    train("muon_options", lambda p: [optim.Muon(p[0::2], 0.02, **options), optim.SGD(p[1::2], 0.01)])


def schedules() -> None:
    """Keeps each schedule's rate and momentum at each step."""

    def follow(name: str, make: Callable[[optim.Optimizer], lr_scheduler.LRScheduler]) -> None:
        optimizer = optim.SGD([nn.Parameter(torch.zeros(1))], 2.0)
        schedule, rows = make(optimizer), []
        for _ in range(STEPS):
            rows.append([optimizer.param_groups[0][key] for key in ("lr", "momentum")])
            optimizer.step()
            schedule.step()
        keep("schedule", {name: torch.tensor(rows)})

    def warm_cosine(optimizer: optim.Optimizer) -> lr_scheduler.LRScheduler:
        parts = [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=5), lr_scheduler.CosineAnnealingLR(optimizer, 15)]
        return lr_scheduler.SequentialLR(optimizer, parts, [5])

    follow("one_cycle", lambda o: lr_scheduler.OneCycleLR(o, 2.0, STEPS))
    options = {"pct_start": 0.03, "base_momentum": 0.5, "max_momentum": 0.7, "div_factor": 4, "final_div_factor": 3}
    follow("one_cycle_options", lambda o: lr_scheduler.OneCycleLR(o, 2.0, STEPS, **options))
    follow("cosine", lambda o: lr_scheduler.CosineAnnealingLR(o, STEPS, 0.5))
    follow("step", lambda o: lr_scheduler.StepLR(o, 6, 0.3))
    follow("warm_up", lambda o: lr_scheduler.LinearLR(o, 1 / 8, total_iters=7))
    follow("warm_cosine", warm_cosine)


if __name__ == "__main__":
    for write in (layers, initializers, optimizers, schedules):
        torch.manual_seed(0)
        write()
    save_file(saved, Path(__file__).with_suffix(".safetensors"))
