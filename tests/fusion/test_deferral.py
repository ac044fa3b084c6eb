"""A site leaves its pass to the next convolution's prologue: on a GPU, or else in the emulator."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models.resnet import BasicBlock

from torch_convfind.algorithms.passes import expansion
from torch_convfind.core.device import H100
from torch_convfind.core.view import View
from torch_convfind.ops import deferral, routes
from torch_convfind.ops.fused import routes as routes_by_call
from torch_convfind.rewrite import turning

from .neighbours import assert_as_accurate, gradients, on_hopper_kernels, stage


class Counts:
    """Outputs that were left unwritten, and those of them that a pass then had to write."""

    deferred = by_a_pass = 0


@pytest.fixture
def counts(kernels, monkeypatch):
    """Every site defers if it can. What it leaves is poisoned, since the allocator may hand out the right values."""
    counted, apply, finish = Counts(), routes._apply_through_passes, deferral.finish

    def poisoning(*args):
        result = apply(*args)
        out = result[0] if type(result) is tuple else result
        if getattr(out.grad_fn, "pending", deferral.NOTHING).ops:
            counted.deferred += 1
            out.data.fill_(torch.nan)
        return result

    def counting(*args):
        counted.by_a_pass += 1
        finish(*args)

    monkeypatch.setattr(routes, "_apply_through_passes", poisoning)
    monkeypatch.setattr(deferral, "finish", counting)
    monkeypatch.setattr(deferral, "pays", lambda view, device: True)
    with on_hopper_kernels(monkeypatch):
        yield counted


@pytest.mark.parametrize("widens", [False, True])
def test_each_reader_writes_its_input_and_nothing_changes(kernels, counts, monkeypatch, widens):
    monkeypatch.setattr(expansion, "pays", lambda channels, y, device: widens and y.shape[1] > channels)
    stock, fused = stage(kernels)
    assert_as_accurate(stock, fused)
    assert (counts.deferred, counts.by_a_pass) == (4, 0)
    torch.testing.assert_close(fused.state_dict(), stock.state_dict(), rtol=2e-2, atol=2e-3)

    replayed = gradients(fused)
    monkeypatch.setattr(deferral, "pays", lambda view, device: False)
    routes_by_call.clear()
    for ours, apart in zip(replayed, gradients(fused), strict=True):
        assert (ours - apart).norm() <= 1e-2 * apart.norm()
    assert counts.deferred == 8


def unit(conv=None, activation=nn.ReLU):
    conv = conv or nn.Conv2d(128, 128, 1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels), activation())


class Branching(nn.Sequential):
    def forward(self, x):
        return self[0](x) if x.isfinite().all() else x


class Broadcasting(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = unit(), unit(activation=nn.Identity)

    def forward(self, x):
        offset = x.mean((2, 3), keepdim=True)
        return (self.second(self.first(x)) + offset).relu()


class ReadingFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = unit()

    def forward(self, x):
        return x.mean() + self.inner(x)


def hooked():
    module = unit()
    module.register_forward_pre_hook(lambda module, inputs: inputs[0] * 2)
    return module


READERS = {
    "hooked": hooked,
    "not traceable": lambda: Branching(unit()),
    "another user first": ReadingFirst,
    "falls back": Broadcasting,
    "no BatchNorm": lambda: nn.Sequential(nn.Conv2d(128, 128, 1), nn.ReLU()),
    "grouped": lambda: unit(nn.Conv2d(128, 128, 1, groups=2, bias=False)),
    "wide 3x3": lambda: unit(nn.Conv2d(128, 128, 3, padding=1, bias=False)),
    "reflected": lambda: unit(nn.Conv2d(128, 128, 3, padding=1, padding_mode="reflect", bias=False)),
    "uneven padding": lambda: unit(nn.Conv2d(128, 128, (1, 2), padding="same", bias=False)),
    "widening": lambda: nn.Sequential(unit(nn.Conv2d(128, 256, 1, bias=False)), nn.Conv2d(256, 128, 1)),
    "forking": lambda: BasicBlock(128, 128),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("reader", READERS)
def test_any_other_reader_gets_a_written_value(kernels, counts, monkeypatch, reader):
    monkeypatch.setattr(expansion, "pays", lambda channels, y, device: y.shape[1] == 256)
    stock, fused = stage(kernels, unit(), READERS[reader]())
    assert_as_accurate(stock, fused)
    assert counts.deferred >= 1
    assert all(one.isfinite().all() for one in gradients(fused))


def test_an_nchw_model_gets_its_output_written_and_turned_back(kernels, counts, monkeypatch):
    monkeypatch.setattr(turning, "pays", lambda x: True)
    stock, fused = (model.to(memory_format=torch.contiguous_format) for model in stage(kernels, unit(), unit()))
    assert_as_accurate(stock, fused, nchw=True)
    assert (counts.deferred, counts.by_a_pass) == (2, 1)


def test_a_reader_that_cannot_stay_turned_gets_a_written_copy(kernels, counts, monkeypatch):
    monkeypatch.setattr(turning, "pays", lambda x: True)
    stock, fused = stage(kernels, unit(), unit())
    for model in (stock, fused):
        model[0].to(memory_format=torch.contiguous_format)  # the next block's weights stay channels-last
    assert_as_accurate(stock, fused, nchw=True)
    assert (counts.deferred, counts.by_a_pass) == (2, 2)


def test_checkpointing_recomputes_written_values(kernels, counts):
    assert_as_accurate(*stage(kernels), run=lambda model, x: checkpoint(model, x, use_reentrant=False))
    assert counts.deferred == 8


def test_hooks_on_saved_tensors_see_only_written_values(kernels, counts):
    def run(model, x):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
            return model(x)

    assert_as_accurate(*stage(kernels), run=run)
    assert counts.deferred == 4


def test_it_is_kept_for_images_that_outgrow_the_cache():
    assert deferral.pays(View.dense((128, 64, 56, 56), channels_last=True), H100)
    assert not deferral.pays(View.dense((128, 256, 14, 14), channels_last=True), H100)
