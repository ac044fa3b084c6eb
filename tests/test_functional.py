"""Our functions against torch.nn.functional: values, strides, gradients and errors."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import torch_convfind as cf
from torch_convfind.core.view import View

from .harness import geometries, seeded
from .support import only_ours

pytestmark = pytest.mark.oldest

ALL = ("fwd", "bwd_data", "bwd_weights")


def leaves(device, *shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]


def with_gradients(function, *tensors, **options):
    output = function(*tensors, **options)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    return output, *torch.autograd.grad(output, tensors, upstream)


def channels_last(tensor):
    return tensor.detach().movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_()


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("transposed", [False, True])
@seeded(25, 10)
@given(data=st.data())
def test_values_and_strides_are_stocks(device, rank, transposed, data):
    image, taps, options = data.draw(geometries(rank, taps=3, image=3))
    groups, n, c, k = (data.draw(st.integers(1, 3)) for _ in range(4))
    if transposed:
        options["padding"] = [pad // 3 for pad in options["padding"]]
    weight = (c * groups, k, *taps) if transposed else (k * groups, c, *taps)
    dtype = data.draw(st.sampled_from([torch.float32, torch.float64]))
    x, w, b = leaves(device, (n, c * groups, *image), weight, (k * groups,), dtype=dtype)
    x, w = (channels_last(t) if data.draw(st.booleans()) else t for t in (x, w))
    name = f"conv_transpose{rank}d" if transposed else f"conv{rank}d"
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        with only_ours(*ALL):
            ours = with_gradients(getattr(cf, name), x, w, b, groups=groups, **options)
        stock = with_gradients(getattr(F, name), x, w, b, groups=groups, **options)
    assert_close(ours, stock, atol=1e-4, rtol=1e-4)
    assert (
        View(ours[0].shape, ours[0].stride()).significant_strides
        == View(stock[0].shape, stock[0].stride()).significant_strides
    )


@pytest.mark.parametrize("function", [cf.conv2d, cf.conv_transpose2d, cf.conv_bias_act])
def test_gradcheck_and_gradgradcheck(device, function):
    def call(x, w, b):
        return function(x, w, b, stride=(2, 1), padding=1, dilation=(1, 2), groups=2)

    tensors = leaves(device, (1, 4, 4, 4), (4, 2, 2, 2), (4,))
    with only_ours(*ALL):
        assert gradcheck(call, tensors)
        assert gradgradcheck(call, tensors)


@pytest.mark.parametrize(("wanted", "directions"), [(0, ["bwd_data"]), (1, ["bwd_weights"]), (2, [])])
def test_only_needed_gradients_are_computed(device, wanted, directions):
    tensors = [t.requires_grad_(i == wanted) for i, t in enumerate(leaves(device, (2, 3, 5, 5), (4, 3, 3, 3), (4,)))]
    with only_ours("fwd", *directions):
        cf.conv2d(*tensors).sum().backward()  # the gradient arrives with stride 0
    assert_close(tensors[wanted].grad, torch.autograd.grad(F.conv2d(*tensors).sum(), tensors[wanted])[0])


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize(("taps", "padding"), [(3, (1, 2)), ((4, 3), "same"), (2, "valid")])
@pytest.mark.parametrize("batch", [(2,), ()])
def test_module_padding(device, mode, taps, padding, batch):
    options = {"padding": padding, "padding_mode": mode, "device": device, "dtype": torch.float64}
    ours, stock = cf.nn.Conv2d(3, 4, taps, **options), torch.nn.Conv2d(3, 4, taps, **options)
    ours.load_state_dict(stock.state_dict())
    (x,) = leaves(device, (*batch, 3, 6, 7))
    with only_ours(*ALL):
        got = with_gradients(lambda x, *_: ours(x).relu_(), x, *ours.parameters())
    assert_close(got, with_gradients(lambda x, *_: stock(x).relu_(), x, *stock.parameters()))


@pytest.mark.parametrize("shape", [(0, 3, 5, 5), (2, 0, 5, 5)])
def test_empty_input(device, shape):
    tensors = leaves(device, shape, (4, shape[1], 3, 3))
    assert_close(with_gradients(cf.conv2d, *tensors), with_gradients(F.conv2d, *tensors))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(device, dtype):
    tensors = leaves(device, (2, 8, 6, 6), (16, 8, 3, 3), (16,), dtype=torch.float32)
    with only_ours(*ALL), torch.autocast(device, dtype):
        y, *grads = with_gradients(cf.conv2d, *tensors)
    assert (y.dtype, {grad.dtype for grad in grads}) == (dtype, {torch.float32})
    for ours, exact in zip((y, *grads), with_gradients(F.conv2d, *tensors), strict=True):
        assert (ours - exact).norm() < 2 * torch.finfo(dtype).eps * exact.norm()


@pytest.mark.parametrize("solver", ["direct", "aten"])
def test_autocast_reads_the_weight_anew_and_differentiates_twice(device, solver):
    tensors = leaves(device, (2, 8, 6, 6), (16, 8, 3, 3), (16,), dtype=torch.float32)

    def derivatives(conv, twice):
        with torch.autocast(device, torch.bfloat16):
            y = conv(*tensors).float()
        grads = torch.autograd.grad(y.square().sum(), tensors, create_graph=twice)
        return torch.autograd.grad(grads[0].square().sum(), tensors) if twice else (y, *grads)

    with cf.using(solver):
        for twice in (False, False, False, True):
            tensors[1].data.normal_()
            for ours, stock in zip(derivatives(cf.conv2d, twice), derivatives(F.conv2d, twice), strict=True):
                assert ours.dtype == stock.dtype
                assert (ours - stock).norm() < 0.02 * stock.norm()
    with pytest.raises(RuntimeError, match="type"):  # the same operands, outside autocast
        cf.conv2d(tensors[0].bfloat16(), tensors[1], tensors[2].bfloat16())


def test_unaligned_and_negated_views_of_a_cached_shape(device):
    x, w = leaves(device, (2, 8, 6, 6), (8, 8, 3, 3), dtype=torch.bfloat16)
    x, w = channels_last(x).detach(), channels_last(w).detach()
    shifted = x.new_empty(x.numel() + 1)[1:].as_strided(x.shape, x.stride()).copy_(x)
    with only_ours("fwd"):
        expected = cf.conv2d(x, w)
        assert_close(cf.conv2d(shifted, w), expected)
    assert [row.problem.aligned for row in cf.report()][-1] is False
    assert_close(cf.conv2d(x._neg_view(), w), -expected)


@pytest.mark.parametrize("residual_shape", [None, (2, 4, 3, 3), (4, 1, 1)])
def test_conv_bias_act(device, residual_shape):
    tensors = leaves(device, (2, 3, 5, 5), (4, 3, 3, 3), (4,), *[residual_shape] * bool(residual_shape))
    with only_ours(*ALL):
        ours = with_gradients(lambda x, w, b, r=None: cf.conv_bias_act(x, w, b, residual=r), *tensors)
    assert_close(ours, with_gradients(lambda x, w, b, r=0: F.relu(F.conv2d(x, w, b) + r), *tensors))
    broadcasts = residual_shape == (4, 1, 1)
    assert any(row.problem.has("relu") for row in cf.report()) != broadcasts


X, W = torch.ones(2, 4, 5, 5), torch.ones(6, 4, 3, 3)
BAD = {
    "channels": {"input": X[:, :3]},
    "filter too large": {"input": X[..., :2]},
    "empty image": {"input": X[..., :0]},
    "input rank": {"input": X[0, 0]},
    "weight rank": {"weight": W[0]},
    "no filters": {"weight": W[:0]},
    "dtypes differ": {"weight": W.double()},
    "bias dtype": {"bias": torch.ones(6).double()},
    "bias length": {"bias": torch.ones(5)},
    "bias rank": {"bias": torch.ones(6, 1)},
    "not a tensor": {"input": [1.0]},
    "no weight": {"weight": None},
    "sparse": {"input": X.to_sparse()},
    "bool": {"input": X.bool(), "weight": W.bool()},
    "zero stride": {"stride": 0},
    "float stride": {"stride": 1.0},
    "three strides": {"stride": (1, 1, 1)},
    "no strides": {"stride": ()},
    "negative padding": {"padding": -1},
    "huge padding": {"padding": 1 << 70},
    "unknown padding": {"padding": "full"},
    "strided same": {"padding": "same", "stride": 2},
    "zero dilation": {"dilation": 0},
    "zero groups": {"groups": 0},
    "groups": {"groups": 3},
}


@pytest.mark.parametrize("change", BAD.values(), ids=BAD)
@pytest.mark.parametrize("function", [cf.conv2d, cf.conv_bias_act])
def test_bad_arguments_raise_as_in_stock(device, function, change):
    good = {"input": X.to(device), "weight": W.to(device)}
    arguments = good | {name: v.to(device) if torch.is_tensor(v) else v for name, v in change.items()}
    with pytest.raises(Exception) as stock:
        F.conv2d(**arguments)
    with only_ours("fwd"):
        function(**good)
        with pytest.raises(stock.type):
            function(**arguments)


def test_transforms_and_other_tensors_go_to_stock():
    x, w = (t.detach() for t in leaves("cpu", (2, 3, 5, 5), (4, 3, 3, 3)))
    assert_close(torch.func.jvp(cf.conv2d, (x, w), (x, w)), torch.func.jvp(F.conv2d, (x, w), (x, w)))
    assert_close(torch.vmap(cf.conv2d, (0, None))(x, w), F.conv2d(x, w))
    assert_close(cf.conv2d(x.long(), w.long()), F.conv2d(x.long(), w.long()))
    assert cf.conv2d(x.to("meta"), w.to("meta")).shape == (2, 4, 3, 3)


def test_enable_takes_over_torchs_own_function(device, fresh):
    tensors = leaves(device, (2, 4, 6, 6), (6, 2, 3, 3), (6,))
    expected = with_gradients(F.conv2d, *tensors, stride=2, groups=2)
    with cf.enable():
        with cf.enable(), only_ours(*ALL):
            assert_close(with_gradients(F.conv2d, *tensors, stride=2, groups=2), expected)
        with cf.tuning():
            assert_close(with_gradients(F.conv2d, *tensors, stride=2, groups=2), expected)
        with pytest.raises(RuntimeError, match="groups"):
            F.conv2d(*tensors, groups=0)
    F.conv2d(*tensors, stride=2, groups=2)
    assert [(row.calls, row.source) for row in cf.report()] == [(2, "found")] * 3


def test_disable(fresh):
    cf.enable()
    F.conv2d(X, W)
    cf.disable()
    F.conv2d(X, W)
    assert [row.calls for row in cf.report()] == [1]
