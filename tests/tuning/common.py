import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torch_convfind as cf

WEIGHT = (4, 3, 3, 3)


def problem(batch=2, size=6, device="cpu", **options):
    return cf.Problem.create((batch, 3, size, size), WEIGHT, device=device, **options)


def convolve(batch=2, size=6, device="cpu", backward=False):
    """Runs the layer, compares it with stock, and returns the solver and source that served its forward."""
    x, w = (torch.randn(shape, device=device, requires_grad=backward) for shape in ((batch, 3, size, size), WEIGHT))
    ours, stock = cf.conv2d(x, w), F.conv2d(x, w)
    tolerance = {"atol": 0.1 if device == "cuda" else 1e-3, "rtol": 0}  # stock may use TF32
    assert_close(ours, stock, **tolerance)
    if backward:
        grad = torch.randn_like(ours)
        assert_close(*(torch.autograd.grad(y, (x, w), grad) for y in (ours, stock)), **tolerance)
    row = next(row for row in cf.report() if row.problem == problem(batch, size, device))
    return row.solver, row.source


def reasons(ranking, status="rejected"):
    return {result.solver: result.reason for result in ranking if result.status == status}
