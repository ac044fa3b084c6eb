"""On two gloo ranks, which may share a GPU: a fused model with SyncBatchNorm equals BatchNorm over the joined batch."""

import copy
import sys

import torch
import torch.distributed as dist
from torch import nn
from torchvision.models.resnet import BasicBlock

import torch_convfind as cf


class Network(nn.Module):
    """Its shortcut's norm, and its heads', come in an order that is not that of their chains and regions."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.BatchNorm2d(3), nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8, momentum=None), nn.SiLU())
        self.block = BasicBlock(8, 8, 2, nn.Sequential(nn.Conv2d(8, 8, 1, 2, bias=False), nn.BatchNorm2d(8)))
        self.first, self.last = nn.BatchNorm2d(8, affine=False), nn.Conv2d(8, 8, 1)
        self.other = nn.BatchNorm2d(8, track_running_stats=False)

    def forward(self, x):
        x = self.block(self.stem(x))
        first = self.first(x)
        other = self.other(x.square())
        return torch.stack([self.last(first), other], 1)


def step(model, x, grad):
    model.zero_grad()
    (out := model(x)).backward(grad)
    return out, [torch.zeros_like(one) if one.grad is None else one.grad for one in model.parameters()]


def check(device, sizes, fusing=(0, 1), dtype=torch.float64):
    """Of samples on each rank. A rank that is not `fusing` runs plain Python, with stock's SyncBatchNorm on a GPU."""
    torch.manual_seed(0)
    joined, rank = Network().to(device, torch.float64), dist.get_rank()
    for parameter in joined.parameters():
        parameter.detach().uniform_(-1, 1)
    model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(joined)).to(dtype)
    for module in [model] if rank in fusing else model.children() if device == "cpu" else []:
        cf.fuse(module)
    for _ in range(2):
        x, grad = (torch.randn(sum(sizes), *shape).to(device, torch.float64) for shape in ((3, 9, 8), (2, 8, 4, 3)))
        out, grads = step(model, x.split(sizes)[rank].to(dtype), grad.split(sizes)[rank].to(dtype))
        for one in grads:
            dist.all_reduce(one)
        whole, wanted = step(joined, x, grad)
        found, expected = (
            (out, grads, list(model.buffers())),
            (whole.split(sizes)[rank], wanted, list(joined.buffers())),
        )
        tolerance = 1e-8 if dtype is torch.float64 else 2e-3
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_dtype=False)
    return model


def sites(model):
    return {row.module: " ".join(row.operations) for row in cf.fusions(model) if row.fused}


def alone(device):
    """Before there is a process group."""
    early = cf.fuse(nn.Sequential(nn.SyncBatchNorm(3), nn.ReLU())).to(device)
    with cf.using(exclude="aten"):  # so that it waits for its kernels
        early(torch.randn(2, 3, 4, device=device))
    assert sites(early) == {"0": "batch_norm relu"}
    return early


def among_ranks(device, early):
    x = torch.randn(2, 3, 4, device=device)
    early(x)
    assert sites(early) == {"0": "sync_batch_norm relu"}
    if dist.get_rank() == 0:  # so any collective would hang
        early.eval()(x)
        assert sites(early) == {"0": "batch_norm relu"}

    model = check(device, [3, 2])
    assert sites(model)["block.downsample.0"] == "conv sync_batch_norm residual relu"
    plan = cf.fusions(model).plan
    assert (plan.count("+statistics"), plan.count("statistics of 2 ranks"), plan.count("sums of 2 ranks")) == (4, 7, 6)
    check(device, [0, 3])  # an empty batch runs operator by operator
    check(device, [2, 3], fusing=[1], dtype=torch.float32)
    if device == "cpu":
        early.train()
        outputs = [run(x) for run in (early, torch.compile(early, backend="eager") if dist.get_rank() else early)]
        torch.testing.assert_close(*outputs)


if __name__ == "__main__":
    torch.backends.cudnn.allow_tf32 = False
    early = alone(sys.argv[1])
    dist.init_process_group("gloo")
    with cf.tuning(budget=0):  # as above
        among_ranks(sys.argv[1], early)
    dist.destroy_process_group()
