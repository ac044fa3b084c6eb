"""BatchNorm from the moments of a widening 1x1 convolution's input, on a GPU or else in the emulator."""

import copy

import pytest
import torch
from torch import nn

import torch_convfind as cf
from torch_convfind.algorithms.passes import expansion
from torch_convfind.algorithms.passes.tail import Norm, Slope, Tail
from torch_convfind.core.device import H100
from torch_convfind.core.epilogue import RELU
from torch_convfind.core.view import View
from torch_convfind.runtime import compiler, source

from .compare import twins

on_gpu = pytest.mark.gpu


class Widening(nn.Module):
    def __init__(self, c, k, activation, forks):
        super().__init__()
        self.conv, self.bn, self.activation = (
            nn.Conv2d(c, k, 1, bias=False),
            nn.BatchNorm2d(k, momentum=None),
            activation,
        )
        self.next = nn.Conv2d(k, c, 1, bias=False) if forks else None

    def forward(self, x, residual=None):
        out = self.bn(self.conv(x))
        out = self.activation(out if residual is None else out + residual)
        return out if self.next is None else self.next(out) + x


def results(model, inputs, grad, penalty):
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    with torch.autocast(grad.device.type, torch.bfloat16):
        out = model(*leaves)
    wanted = [*leaves, *model.parameters()]
    gradients = torch.autograd.grad(out, wanted, grad.to(out), create_graph=penalty)
    if penalty:
        gradients = torch.autograd.grad(gradients[0].square().sum(), [leaves[0], model.conv.weight, model.bn.weight])
    return [tensor.detach().double() for tensor in (out, *gradients, *model.buffers())]


def check(device, shape, k, activation=nn.ReLU, residual=False, forks=False, mean=0.4, grad_mean=0.0, penalty=False):
    """Against float64, each result may be as wrong as stock's is, and no more."""
    torch.manual_seed(0)
    stock, fused = twins(Widening(shape[1], k, activation(), forks).to(device).bfloat16().float())

    def draw(channels, mean=0.0):
        values = torch.randn(shape[0], *shape[2:], channels, device=device) + mean
        return values.bfloat16().permute(0, 3, 1, 2)

    inputs, grad = [draw(shape[1], mean), *[draw(k)] * residual], draw(shape[1] if forks else k, grad_mean)
    exact = results(copy.deepcopy(stock).double(), [tensor.double() for tensor in inputs], grad, penalty)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.shape) or t, lambda t: t):
        ours = results(fused, inputs, grad, penalty)
    assert (k + 1, shape[1]) in sizes, "the plain passes ran instead"
    for place, (our, their, right) in enumerate(zip(ours, results(stock, inputs, grad, penalty), exact, strict=True)):
        assert (our - right).norm() <= 1.5 * (their - right).norm() + 1e-3 * right.norm(), place
    torch.testing.assert_close(ours[-2], exact[-2], rtol=2e-3, atol=0)


@pytest.mark.parametrize(
    "case",
    [
        {"shape": (3, 24, 19, 17), "k": 136, "residual": True},
        {"shape": (3, 24, 19, 17), "k": 136, "residual": True, "mean": 100.0},
        {"shape": (3, 24, 19, 17), "k": 136, "residual": True, "penalty": True},
        {"shape": (2, 40, 13, 9), "k": 136, "activation": nn.ReLU6, "forks": True},
        {"shape": (2, 64, 13, 9), "k": 128, "residual": True, "mean": 100.0},
        *(
            pytest.param(case, marks=on_gpu)
            for case in [
                {"shape": (32, 64, 56, 56), "k": 256, "residual": True, "grad_mean": 1.0},
                {"shape": (32, 64, 56, 56), "k": 256, "activation": nn.Identity, "mean": 100.0},
                {"shape": (31, 128, 27, 29), "k": 512, "residual": True},
                {"shape": (31, 128, 27, 29), "k": 384, "activation": nn.Identity, "mean": 3.0},
                {"shape": (8, 16, 112, 112), "k": 96, "activation": nn.ReLU6, "forks": True},
                {"shape": (2, 8, 13, 11), "k": 520, "activation": nn.Identity, "forks": True},
            ]
        ),
    ],
    ids=str,
)
def test_it_is_as_accurate_as_stock(kernels, monkeypatch, case):
    monkeypatch.setattr(expansion, "pays", lambda channels, y, device: y.shape[1] > channels)
    check(kernels, **case)


@on_gpu
def test_with_our_own_convolutions():
    with cf.using(exclude=["aten"]):
        check("cuda", (40, 64, 56, 56), 256, residual=True, forks=True)


def test_it_is_kept_for_outputs_that_outgrow_the_cache():
    def pays(batch, c, k):
        return expansion.pays(c, View.dense((batch, k, 56, 56), channels_last=True), H100)

    assert pays(128, 64, 256)
    assert not (pays(8, 64, 256) or pays(128, 64, 64) or pays(128, 256, 1024) or pays(128, 20, 80))


def test_kernels_compile_for_hopper_without_spills():
    view, w = View.dense((128, 512, 28, 28), channels_last=True), View.dense((512, 128, 1, 1))
    norm = Norm(1e-5, torch.float32, True, 0.1)
    tail = Tail(view, torch.bfloat16, torch.bfloat16, frozenset({"gamma", "beta"}), RELU, norm, slope=Slope.FROM_OUTPUT)
    for launch in (expansion.forward(tail, 128, H100)[0] + expansion.backward(tail, w, H100)[0]).launches:
        assert launch.shared_bytes * launch.kernel.blocks_per_processor <= H100.shared_bytes
        assert (
            " 0 bytes spill stores" in compiler.run_nvrtc(source.translation_unit(launch), H100.arch, "--no-cache").log
        )
