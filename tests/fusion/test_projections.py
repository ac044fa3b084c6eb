"""Linear layers that read one tensor run as one product, where nothing can tell."""

import pytest
import torch
from torch import nn

from torch_convfind.capture import projections

from .compare import assert_agree, image, twins


@pytest.fixture(autouse=True)
def _on_any_device(monkeypatch):
    monkeypatch.setattr(projections, "pays", lambda _: True)


class Conditioned(nn.Module):
    def __init__(self, wiring, bias=True):
        super().__init__()
        self.conv, self.norm, self.wiring = nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4), wiring
        self.a, self.b, self.c, self.d = (nn.Linear(5, width, bias) for width in (4, 4, 8, 4))

    def forward(self, x, t):
        return self.wiring(self, self.conv(x), t)


def chain(self, y, t):
    y = self.norm(y + self.a(t)[:, :, None, None]).sin() + self.b(t).relu_()[:, :, None, None]
    return y * self.c(t).view(-1, 2, 4).sum(1)[:, :, None, None] + self.d(t)[:, :, None, None]


def changed_between(self, y, t):
    first = self.a(t.mul_(2)).sum() + self.b(t).sum()
    return y + first + self.c(t := t.clone().add_(1)).sum() + self.d(t).sum()


def one_detached(self, y, t):
    return y + self.a(t).sum() + self.b(t).sum() + self.c(t).sum() + self.d(t).detach().sum()


def one_for_its_type(self, y, t):
    return (y + self.a(t).sum() + self.b(t).sum() + self.c(t).sum()).type_as(self.d(t))


def one_without_gradients(self, y, t):
    y = y + self.a(t).sum() + self.b(t).sum()
    with torch.no_grad():
        fixed = self.c(t).sum()
    return y + fixed + self.d(t).sum()


def heads(self, y, t):
    return y, self.a(t), self.b(t), self.c(t), self.d(t)


def products(model, *inputs):
    with torch.autograd.profiler.profile() as profile:
        model(*inputs)
    return sum(event.name == "aten::linear" for event in profile.function_events)


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("wiring", "bias", "count"),
    [
        (chain, True, 1),
        (chain, False, 1),
        (changed_between, True, 4),
        (one_detached, True, 2),
        (one_for_its_type, True, 2),
        (one_without_gradients, True, 4),
        (heads, True, 4),
    ],
)
def test_results_and_gradients_are_stocks(device, wiring, bias, count):
    stock, fused = twins(Conditioned(wiring, bias).to(device, torch.float64))
    x, t = image(device=device), image(3, 5, device=device)
    assert_agree(stock, fused, x, t)
    assert products(fused, x.requires_grad_() * 1, t.requires_grad_() * 1) == count


def test_a_change_in_place_between_them_is_seen_in_inference():
    def wiring(self, y, t):
        return y + self.a(t).sum() + self.b(t).sum() + t.add_(1).sum() + self.c(t).sum() + self.d(t).sum()

    stock, fused = twins(Conditioned(wiring).double())
    with torch.no_grad():
        torch.testing.assert_close(fused(image(), image(3, 5)), stock(image(), image(3, 5)))


def test_a_frozen_layer_gets_no_gradient():
    stock, fused = twins(Conditioned(chain).double())
    for model in stock, fused:
        model.b.weight.requires_grad_(False)
    assert_agree(stock, fused, image(), image(3, 5))
    assert fused.b.weight.grad is None
