"""What the tests of work that passes between neighbouring sites share."""

import contextlib
import copy
import types

import torch
from torch import nn
from torchvision.models.resnet import Bottleneck

import torch_convfind as cf
from torch_convfind.algorithms import registry
from torch_convfind.core.epilogue import RELAYS
from torch_convfind.core.problem import Problem
from torch_convfind.dispatch.cache import choose
from torch_convfind.ops import deferral, eligibility, relay
from torch_convfind.runtime.executable import Executable

from ..harness import HAS_GPU
from .compare import twins


def _emulated_choice(direction, geometry, epilogue, inputs, like, scope, prologue=()):
    """The CPU has no such problems, so this is what a GPU's dispatcher might choose."""
    if not (prologue or any(op.kind in RELAYS for op in epilogue)):
        return choose(direction, geometry, epilogue, inputs, like, scope)
    x, w = inputs[:2] if like is None else (like, inputs[0])
    assert w.permute(0, 2, 3, 1).is_contiguous()
    options = {"direction": direction, "device": "cuda", "dtype": x.dtype, "channels_last": True}
    problem = Problem.create(x.shape, w.shape, **geometry._asdict(), epilogue=epilogue, prologue=prologue, **options)
    device, gpu = eligibility.target(x.device)
    offered = [one for name in ("halo_sm90", "igemm_sm90") for one in registry.candidates(name, problem, device)]
    plan = next(one for one in offered if one.config.get("rows", 8) == 8 and one.config.get("tile_m", 64) == 64).plan
    run = Executable(plan, list(problem.inputs), problem.outputs, x.device, "test", gpu).run
    return types.SimpleNamespace(run=run, interim=True)


def on_hopper_kernels(monkeypatch):
    """A context in which the neighbours' work is done by the Hopper solvers, with their first configs."""
    monkeypatch.setattr(relay, "pays", lambda view, device: True)
    if HAS_GPU:
        return cf.using("halo_sm90", "igemm_sm90", "igemm_sm80")
    for module in (relay, deferral):
        monkeypatch.setattr(module, "choose", _emulated_choice)
    return contextlib.nullcontext()


def stage(device, *blocks):
    model = nn.Sequential(*(blocks or (Bottleneck(128, 32), Bottleneck(128, 32))))
    return twins(model.to(device, memory_format=torch.channels_last).bfloat16().float())


def gradients(model, run=lambda model, x: model(x), penalty=False, nchw=False, shape=(3, 7, 6, 128)):
    generator, weight = torch.Generator().manual_seed(1), next(model.parameters())
    x, grad = torch.randn(2, *shape, generator=generator).bfloat16().permute(0, 1, 4, 2, 3).to(weight.device)
    x = x.contiguous() if nchw else x
    x = (x.double() if weight.dtype is torch.float64 else x).requires_grad_()
    with torch.autocast(x.device.type, torch.bfloat16):
        out = run(model, x)
    loss = (out * grad).sum()
    if penalty:
        loss = loss + torch.autograd.grad(loss, model[1].conv1.weight, create_graph=True)[0].square().sum() / 100
    return [one.double() for one in torch.autograd.grad(loss, [x, *model.parameters()])]


def assert_as_accurate(stock, fused, **options):
    exact = gradients(copy.deepcopy(stock).double(), **options)
    errors = [
        torch.stack([(one - right).norm() / right.norm() for one, right in zip(found, exact, strict=True)])
        for found in (gradients(fused, **options), gradients(stock, **options))
    ]
    assert errors[0].mean() <= 1.5 * errors[1].mean()
    assert errors[0].max() <= 2 * errors[1].max()
