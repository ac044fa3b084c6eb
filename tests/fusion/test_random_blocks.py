"""Seeded random blocks agree with stock, in float64, in everything that can be seen of them."""

import operator
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_convfind as cf
from torch_convfind.capture import layouts, upsampling

from .compare import image, twins

LAYERS = {
    "conv": [
        lambda: nn.Conv2d(4, 4, 3, padding=1, bias=False),
        lambda: nn.Conv2d(4, 4, 1),
        lambda: nn.Conv2d(4, 4, 3, padding="same", groups=4, padding_mode="reflect"),
        lambda: nn.ConvTranspose2d(4, 4, 3, padding=1, groups=2),
    ],
    "norm": [
        lambda: nn.BatchNorm2d(4),
        lambda: nn.BatchNorm2d(4, momentum=None),
        lambda: nn.BatchNorm2d(4, affine=False),
        lambda: nn.BatchNorm2d(4, track_running_stats=False),
        lambda: nn.GroupNorm(2, 4),
        lambda: nn.GroupNorm(1, 4, affine=False),
        lambda: nn.InstanceNorm2d(4, affine=True),
    ],
}
ACTIVATIONS = ["F.relu({})", "F.relu({}, True)", "F.silu({}, True)", "{}.tanh()", "F.leaky_relu_({})", "F.gelu({})"]
ACTIVATIONS += ["F.mish({})", "F.leaky_relu({}, 0.1)"]
SUMS = ["{} + {}", "{}.add_({})", "operator.iadd({}, {})", "torch.add({}, {})", "{} + self.conv0({})"]
SUMS += ["{} * 0.2 + {}", "({} + {}) / 1.5", "operator.iadd({}, 3 * {}) * 0.5"]
OTHERS = [
    "{} * {}",
    "{}.mul_(0.5)",
    "{}.view_as(x0)",
    "{}[:, :]",
    "{}.detach()",
    "{}.contiguous()",
    "{}.transpose(2, 3)",
    "{}[:, :2].mul_(2).repeat(1, 2, 1, 1)",
    "{} + {}.mean((2, 3), keepdim=True)",
    "{} * torch.rand(len(x0), 1, 1, 1, dtype=x0.dtype, device=x0.device)",
    "torch.cat([{}, {}], 1)[:, 2:6]",
    "({} + x1) / 1.0",
    "self.norm0({} + {}.mean((2, 3), keepdim=True))",
    "self.norm1({}) * (1 + x0[:, :, :1, :1]) + x1[:, :, 1:2, :1]",
    "self.conv0(F.interpolate({}, scale_factor=2))[:, :, 1::2, ::2]",
    "torch.cat({}.chunk(2, 1)[::-1], 1)",
    "self.wide(torch.cat([{}, {}], 1))",
    "self.wide(torch.cat([*{}.chunk(2, 1), {}], 1))",
    "self.wide(torch.cat([{0}[:, 2:], {1}, self.narrow({0}[:, :2])], 1))",
    "torch.cat([(y := {}).split(2, 1)[0], y[:, 2:] + self.narrow(y[:, 2:])], 1)",
    "self.wide((y := torch.cat([{}, {}], 1)).relu()) + self.conv1(y[:, 2:6])",
    "F.max_pool2d({}, 3, 1, 1)",
    "F.dropout({}, 0.3, self.training)",
]


def random_block(draw, device):
    """With the source of its `forward`. Most calls read the latest value, and any may read an earlier one."""
    lines, count = [], 2
    for _ in range(draw.randint(1, 4)):
        calls = [f"self.{kind}{draw.randrange(3)}({{}})" for kind in LAYERS if draw.random() < 0.8]
        calls += [draw.choice(kind) for kind, share in ((SUMS, 0.5), (ACTIVATIONS, 0.7)) if draw.random() < share]
        while draw.random() < 0.4:
            calls.insert(draw.randint(0, len(calls)), draw.choice(OTHERS))
        for call in calls:
            operands = [count - 1 if draw.random() < 0.85 else draw.randrange(count), draw.randrange(count)]
            operands.sort(reverse=draw.random() < 0.8) if call in SUMS else None
            lines.append(f"x{count} = {call.format(*(f'x{number}' for number in operands))}")
            count += 1
    returned = {count - 1, *(draw.randrange(count) for _ in range(draw.choice([0, 0, 1, 2])))}
    source = "\n    ".join(["def forward(self, x0, x1):", *lines, f"return [{', '.join(f'x{n}' for n in returned)}]"])
    scope = {"F": F, "torch": torch, "operator": operator}
    exec(source, scope)
    block = type("Random", (nn.Module,), {"forward": scope["forward"]})()
    for kind, builders in LAYERS.items():
        for number in range(3):
            block.add_module(f"{kind}{number}", draw.choice(builders)().train(draw.random() < 0.7))
    block.wide, block.narrow = nn.Conv2d(8, 4, 1), nn.Conv2d(2, 2, 3, padding=1)
    for parameter in block.parameters():
        parameter.requires_grad_(draw.random() < 0.8)
    layout = draw.choice([torch.contiguous_format, torch.channels_last])
    return block.to(device, torch.float64, memory_format=layout), layout, source


def visible(model, inputs, learns, seed):
    """After a forward, and a backward from some of the outputs."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    model.zero_grad()
    leaves = [one.clone().requires_grad_(wanted) for one, wanted in zip(inputs, learns, strict=True)]
    given = [one.clone() for one in leaves]
    outputs = model(*given)
    shown = [*outputs, *given]
    seen = {
        "values": [one.detach().clone() for one in shown],
        "strides": [one.stride() for one in shown],
        "learns": [one.requires_grad for one in shown],
        "aliases": [[a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr() for a in shown] for b in shown],
    }
    learning = [one for one in outputs if one.requires_grad]
    for one in learning:
        one.retain_grad()
    if learning:
        sum(one.sin().sum() for one in draw.sample(learning, draw.randint(1, len(learning)))).backward()
    return seen | {
        "gradients": [one.grad for one in (*learning, *leaves, *model.parameters())],
        "buffers": [one.clone() for one in model.buffers()],
        "random": torch.rand(1, device=inputs[0].device),
    }


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXAMPLES", 60 if torch.cuda.is_available() else 26))))
def test_it_agrees_with_stock(device, monkeypatch, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    turns = draw.random() < 0.5
    monkeypatch.setattr(layouts, "pays", lambda output: turns)
    monkeypatch.setattr(upsampling, "pays", lambda image, weight: True)
    while True:
        block, layout, source = random_block(draw, device)
        stock, fused = twins(block)
        size = draw.choice([1, 5, 5, 5])
        x = image(draw.choice([1, 3, 3]), 4, size, size, device=device).contiguous(memory_format=layout)
        call = [x, x.cos()], [draw.random() < 0.6 for _ in range(2)], seed
        try:
            expected = [visible(stock, *call) for _ in range(2)]
        except (RuntimeError, ValueError):  # it changes in place what autograd needs, or the image is too small
            continue
        if "self.conv" in source:
            break
    print(source)
    for wanted in expected:
        torch.testing.assert_close(visible(fused, *call), wanted, rtol=1e-7, atol=1e-7)
    assert not [row.reason for row in cf.fusions(fused) if "plain Python" in (row.reason or "")]
