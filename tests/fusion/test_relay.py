"""One site's backward-data begins the backward of the site before it: on a GPU, or else in the emulator."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models.resnet import Bottleneck

import torch_convfind as cf
from torch_convfind.algorithms.passes import expansion
from torch_convfind.core.device import H100
from torch_convfind.core.view import View
from torch_convfind.ops import relay
from torch_convfind.ops.tail import Passes

from .neighbours import assert_as_accurate, gradients, on_hopper_kernels, stage


@pytest.fixture
def begun(kernels, monkeypatch):
    """For each plain backward of a site, latest first: whether its output's reader had begun it."""
    seen, options = [], relay.Options
    monkeypatch.setattr(relay, "Options", lambda *args: seen.append(args[1]) or options(*args))
    with on_hopper_kernels(monkeypatch):
        yield seen


@pytest.mark.parametrize("widens", [False, True])
def test_every_site_but_the_last_is_begun_and_nothing_changes(kernels, begun, monkeypatch, widens):
    monkeypatch.setattr(expansion, "pays", lambda channels, y, device: widens and y.shape[1] > channels)
    stock, fused = stage(kernels)
    assert_as_accurate(stock, fused)
    replayed = gradients(fused)
    assert begun == [False, True, True, True, True, True] * 2

    monkeypatch.setattr(relay, "saving_hooks", lambda _: True)
    for ours, apart in zip(replayed, gradients(fused), strict=True):
        assert (ours - apart).norm() <= 1e-2 * apart.norm()
    assert not any(begun[12:])


def test_the_reduction_is_not_run_twice(kernels, begun, monkeypatch):
    whole, backward = [], Passes.backward
    monkeypatch.setattr(Passes, "backward", lambda *args: whole.append(1) or backward(*args))
    gradients(stage(kernels)[1])
    assert len(whole) == 1


def test_a_hook_between_blocks_gets_the_true_gradient_and_can_change_it(kernels, begun):
    seen = []

    def tamper(grad):
        seen.append(grad.clone())
        grad.data.abs_()

    stock, fused = stage(kernels)
    for model in (stock, fused):
        model[0].register_forward_hook(lambda module, inputs, out: out.register_hook(tamper) and None)
    assert_as_accurate(stock, fused)
    assert begun == [False, True, True, False, True, True]
    assert (seen[1] == 0).float().mean() < 0.05


def test_a_value_that_leaves_the_program_is_not_relayed(kernels, begun):
    gradients(stage(kernels)[1], lambda model, x: model[1](model[0](x)))
    assert begun == [False, True, True, False, True, True]


def test_a_value_that_is_also_returned_is_not_relayed(kernels, begun):
    class Pyramid(nn.Sequential):
        def forward(self, x):
            first = self.low(x)
            return first, self.high(first)

    model = Pyramid()
    model.low, model.high = stage(kernels)[0]
    gradients(cf.fuse(model), lambda model, x: sum(model(x)))
    assert begun == [False, True, True, False, True, True]


def test_a_gradient_that_is_joined_by_another_is_reduced_again(kernels, begun):
    assert_as_accurate(*stage(kernels), penalty=True)
    assert not begun[3], "the first block's output also got a gradient from the penalty"


def test_under_checkpointing_nothing_is_unpacked_twice(kernels, begun):
    assert_as_accurate(*stage(kernels), run=lambda model, x: checkpoint(model, x, use_reentrant=False))
    assert begun == [False] * 6


def test_a_partial_backward_leaves_nothing_for_the_next(kernels, begun):
    def run(model, x):
        out = model(x)
        torch.autograd.grad(out.sum(), model[1].conv2.weight, retain_graph=True)
        return out

    assert_as_accurate(*stage(kernels), run=run)
    assert begun == [False, True, False, True, True, True, True, True]


def test_a_backward_under_inference_mode_does_without(kernels, begun, monkeypatch):
    monkeypatch.setattr(torch.autograd, "grad", torch.inference_mode()(torch.autograd.grad))
    assert_as_accurate(*stage(kernels))
    assert begun == [False] * 6


def test_compiled_autograd_does_without(kernels, begun):
    _, fused = stage(kernels)
    expected = gradients(fused)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        found = gradients(fused)
    assert any(begun[:6])
    assert not any(begun[6:])
    for ours, right in zip(found, expected, strict=True):
        assert (ours - right).norm() <= 2e-2 * right.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
def test_at_full_size_through_the_dispatcher(monkeypatch, deterministic):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", deterministic)
    if not relay.has_kernels(torch.device("cuda", 0)):
        pytest.skip("needs Hopper")
    stock, fused = stage("cuda", Bottleneck(256, 64), Bottleneck(256, 64))
    size = {"shape": (80, 56, 56, 256)}
    with cf.using("halo_sm90", "igemm_sm90"):
        with cf.tuning():
            gradients(fused, **size)
        assert_as_accurate(stock, fused, **size)
        same_bits = all(map(torch.equal, gradients(fused, **size), gradients(fused, **size)))
        assert same_bits or not deterministic
    rows = [row for row in cf.report() if row.problem.is_relay]
    kinds = {op.kind for row in rows for op in row.problem.prologue + row.problem.epilogue}
    assert kinds >= {"scale_shift", "mask", "gate", "norm_gradient"}
    assert all(row.calls in (4, 8) for row in rows)
    assert {row.solver for row in rows} <= {"halo_sm90", "igemm_sm90"}
    assert all("relay" in row.config for row in rows) or not deterministic, "the fixed choice is the one kernel"
    assert not [result for row in rows for result in cf.find(row.problem) if result.status == "rejected"]


def test_it_is_kept_for_large_images():
    assert relay.pays(View.dense((128, 128, 28, 28), channels_last=True), H100)
    assert not relay.pays(View.dense((128, 512, 7, 7), channels_last=True), H100)
