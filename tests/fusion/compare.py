"""Holds a fused model to the stock one."""

import copy

import torch
from torch import nn

import torch_convfind as cf


def twins(model):
    """The model with BatchNorms that are not the identity, and a fused copy."""
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1 and tensor.is_floating_point():
            tensor.uniform_(*((0.7, 1.3) if name.endswith(("weight", "running_var")) else (-0.3, 0.3)))
    return model, cf.fuse(copy.deepcopy(model))


def tensors_of(value):
    if isinstance(value, torch.Tensor):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()
    return [tensor for item in items for tensor in tensors_of(item)]


def observe(model, *args, **kwargs):
    """Everything that one seeded forward and backward leaves behind."""
    args = [arg.detach().clone().requires_grad_() if isinstance(arg, torch.Tensor) else arg for arg in args]
    torch.manual_seed(1)
    model.zero_grad()
    outputs = tensors_of(model(*(arg * 1 if isinstance(arg, torch.Tensor) else arg for arg in args), **kwargs))
    weights = [torch.arange(out.numel(), device=out.device).view(out.shape).sin() for out in outputs]
    sum((out * weight).sum() for out, weight in zip(outputs, weights, strict=True)).backward()
    return {
        "outputs": outputs,
        "layouts": [
            torch.tensor([step for step, size in zip(out.stride(), out.shape, strict=True) if size > 1])
            for out in outputs
        ],
        "inputs": [arg.grad for arg in tensors_of(args)],
        "gradients": {name: parameter.grad for name, parameter in model.named_parameters()},
        "buffers": dict(model.named_buffers()),
        "random": torch.rand(1, device=outputs[0].device),
    }


def assert_agree(stock, fused, *args, **kwargs):
    """For float64 models."""
    torch.testing.assert_close(observe(fused, *args, **kwargs), observe(stock, *args, **kwargs), rtol=1e-6, atol=1e-6)


def operators_run(model, *args):
    """The names of the torch operators that a forward calls. Capturing calls them all, on fake tensors."""
    if isinstance(model, nn.Module):
        model(*args)
    with torch.autograd.profiler.profile() as profile:
        model(*args)
    return {event.name.removeprefix("aten::") for event in profile.function_events}


def fused_with(model):
    return {row.module: " ".join(row.operations) for row in cf.fusions(model)}


def reasons(model):
    return {row.module: row.reason for row in cf.fusions(model)}


class Block(nn.Module):
    """Two convolutions with their BatchNorms. Subclasses wire them."""

    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.Conv2d(4, 4, 1)
        self.bn1, self.bn2, self.relu = nn.BatchNorm2d(4), nn.BatchNorm2d(4), nn.ReLU(inplace=True)
        self.double()

    def forward(self, x):
        out = self.relu(self.bn1(self.conv1(x)))
        out = self.bn2(self.conv2(out))
        out += x
        return self.relu(out)


WHOLE = {"conv1": "conv batch_norm relu", "conv2": "conv bias batch_norm residual relu"}


def wired(forward):
    return twins(type("Wired", (Block,), {"forward": forward})())


def first(self, x):
    return self.relu(self.bn1(self.conv1(x)))


def image(*shape, dtype=torch.float64, device="cpu"):
    return torch.randn(shape or (3, 4, 5, 6), generator=torch.Generator().manual_seed(2)).to(device, dtype)
