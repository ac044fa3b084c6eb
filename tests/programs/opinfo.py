"""Runs PyTorch's own samples and error inputs for the six convolutions through our kernels.

Its arguments are a device, and then optionally the names of some of them. It is a program of its own because
importing torch's test suite freezes the backend flags.
"""

import contextlib
import sys

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db

import torch_convfind as cf

NAMES = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]
DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def calls():
    return sum(row.calls for row in cf.report())


def run(function, sample, dtype):
    tensors = [t if t is None else t.detach().to(dtype).requires_grad_() for t in (sample.input, *sample.args)]
    output = function(*tensors, **sample.kwargs)
    upstream = (torch.arange(output.numel(), device=output.device) % 5 - 2).reshape(output.shape).to(dtype)
    return output, *torch.autograd.grad(output, [t for t in tensors if t is not None], upstream)


def check(op, function, route, device):
    for dtype in DTYPES:
        tolerance = 2 * torch.finfo(dtype).eps if dtype.itemsize == 2 else 100 * torch.finfo(dtype).eps
        for sample in op.sample_inputs(device, dtype):
            exact, stock, before = run(op.op, sample, torch.float64), run(op.op, sample, dtype), calls()
            with route(), cf.using(exclude="aten"):
                ours = run(function, sample, dtype)
            assert calls() - before == (3 if sample.input.numel() else 0), sample
            assert (ours[0].dtype, ours[0].stride()) == (dtype, stock[0].stride()), sample
            for got, wanted in zip(ours, exact, strict=True):
                assert (got - wanted).norm() <= tolerance * wanted.norm(), sample
    for case in op.error_inputs(device) if op.error_inputs_func else ():
        sample = case.sample_input
        with route(), cf.using(exclude="aten"), pytest.raises(case.error_type, match=case.error_regex):
            function(sample.input, *sample.args, **sample.kwargs)


if __name__ == "__main__":
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for name in sys.argv[2:] or NAMES:
            op = next(op for op in op_db if op.name == f"nn.functional.{name}")
            check(op, getattr(cf, name), contextlib.nullcontext, sys.argv[1])
            check(op, op.op, cf.enable, sys.argv[1])
    assert "aten" not in {row.solver for row in cf.report()}
    print(calls())
