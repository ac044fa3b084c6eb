"""`quantize`, by simulation on the CPU, and with the kernels in the emulator or on a GPU."""

import copy
import itertools
import json
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_convfind as cf
from torch_convfind.capture import marks
from torch_convfind.core import fp8
from torch_convfind.graph import fp8_check, program
from torch_convfind.quantizing import choosing, gains
from torch_convfind.quantizing.trials import Simulation, decibels, noise_of
from torch_convfind.runtime import files

from ..harness import HAS_GPU, planned_for

pytestmark = pytest.mark.filterwarnings("error::torch_convfind.ConvfindWarning", "ignore:.*FP8 is simulated")
needs_fp8 = pytest.mark.skipif(planned_for().arch != 90, reason="needs a Hopper GPU")


class Net(nn.Module):
    """`quiet` adds little to the output, `loud` makes it, and `spare` is never called."""

    def __init__(self):
        super().__init__()
        self.stem, self.quiet = nn.Conv2d(3, 16, 1), nn.Conv2d(16, 16, 3, padding=1)
        self.loud, self.spare = nn.ConvTranspose2d(16, 16, 2, 2, bias=False), nn.Conv2d(16, 16, 1)
        self.quiet.weight.data /= 20
        self.eval()

    def forward(self, x):
        x = self.stem(x)
        return self.loud(x + self.quiet(x.relu()))


def image(channels=3, *size):
    return torch.randn(2, channels, *size or (5, 6), generator=torch.Generator().manual_seed(1))


def snr(output, reference):
    return float(10 * (reference.double().var(correction=0) / (output.double() - reference).square().mean()).log10())


def rounded(x, conv):
    """The operands of a layer in FP8."""
    axis, expected = int(conv.transposed), torch.tensor([marks.scale_of(conv)], device=x.device)
    weight = fp8.widened(*fp8.quantized_weight(conv.weight, axis), x.dtype, axis)
    return fp8.widened(*fp8.quantized_image(x, expected), x.dtype), weight


def by_hand(net, x):
    """With `quiet` alone in FP8."""
    x = F.conv2d(x, net.stem.weight, net.stem.bias)
    return F.conv_transpose2d(
        x + F.conv2d(*rounded(x.relu(), net.quiet), net.quiet.bias, 1, 1), net.loud.weight, stride=2
    )


def flags(model):
    return [key for module in model.modules() for key in vars(module) if key.startswith("_convfind")]


@pytest.fixture(scope="module")
def quantized():
    torch.manual_seed(0)
    stock = Net()
    net = copy.deepcopy(stock)
    return stock, net, cf.quantize(net, lambda model: {"out": model(image())}, min_snr=40)


@torch.no_grad()
def test_it_chooses_within_the_limit_and_reports_the_true_error(quantized):
    stock, net, report = quantized
    assert report.chosen == ("quiet",)
    assert 40 < report.snr == pytest.approx(snr(net(image()), stock(image())), abs=0.01)
    torch.testing.assert_close(net(image()), by_hand(net, image()))
    stem, quiet, loud, spare = report.layers
    assert ("multiple of 16" in stem.reason, "too large" in loud.reason, "not call" in spare.reason) == (True,) * 3
    assert (quiet.share, quiet.snr) == pytest.approx((2304 / (48 + 2304 + 1024), report.snr), abs=0.01)
    assert (report.simulated, report.speedup) == (True, None)
    assert "1 of 4 layers run in FP8, with 68% of the arithmetic" in str(report)
    torch.testing.assert_close(net.state_dict(), stock.state_dict(), rtol=0, atol=0)


@torch.no_grad()
def test_other_ranges_are_not_clipped_and_inf_shows(quantized):
    net = quantized[1]
    for factor in (1e4, 1e30):
        torch.testing.assert_close(net(image() * factor) / factor, by_hand(net, image() * factor) / factor)
        assert snr(net(image() * factor), quantized[0](image() * factor)) > 40
    (x := image())[0, :, 0, 0] = torch.inf
    assert not net(x)[0, :, :4, :4].isfinite().any()
    assert torch.equal(net(x)[1], net(image())[1])


def test_gradients_training_and_unpatch_have_no_fp8_and_weights_are_followed(quantized):
    stock, net = (copy.deepcopy(model) for model in quantized[:2])
    for model in (stock, net):
        model.quiet.weight.data.mul_(30).neg_()
    torch.testing.assert_close(net(image()), exact := stock(image()))
    with torch.no_grad():
        assert snr(net(image()), exact) < 45
        for model in (stock, net):
            model.quiet.weight.data.mul_(3)
        torch.testing.assert_close(net(image()), by_hand(net, image()))
    torch.testing.assert_close(checkpoint(net, image().requires_grad_(), use_reentrant=True), stock(image()))
    with torch.inference_mode():
        torch.testing.assert_close(net(image()), by_hand(net, image()))
        torch.testing.assert_close(net.train()(image()), stock(image()))
        assert not flags(cf.unpatch(net.eval()))
        assert torch.equal(net(image()), stock(image()))


@pytest.mark.oldest
@torch.no_grad()
def test_a_saved_choice_loads_and_reaches_a_compiled_model(quantized, tmp_path):
    stock, net, _ = quantized
    assert cf.save_quantization(net, path := tmp_path / "fp8.json") == 1
    compiled = torch.compile(cf.fuse(copy.deepcopy(stock)), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(image()), stock(image()))
    assert cf.load_quantization(compiled, path) is compiled
    assert torch.equal(compiled(image()), net(image()))


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({"other": {}}, "no convolution named 'other'"),
        ({"loud": {"shape": [16, 16, 3, 3], "scale": 1}}, r"are \[16, 16, 2, 2\] in the model"),
        *[({"loud": {"shape": [16, 16, 2, 2], "scale": s}}, "power of two") for s in (3, 0, -2, "1", math.nan, 2**999)],
        ({"loud": {"shape": [16, 16, 2, 2], "scale": 1, "fp8_residual": 1}}, "true or false"),
        ([], "did not write it"),
    ],
)
def test_a_wrong_file_changes_nothing(layers, message, tmp_path):
    layers = layers and {"quiet": {"shape": [16, 16, 3, 3], "scale": 0.5}} | layers
    (path := tmp_path / "fp8.json").write_text(json.dumps({"convfind_quantization": 1, "layers": layers}))
    with pytest.raises(ValueError, match=message):
        cf.load_quantization(net := Net(), path)
    assert not flags(net)


def test_harm_is_that_of_the_filter_with_an_upsampling_folded_in():
    model = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(16, 8, 3, padding=1)).eval()
    report = cf.quantize(model, lambda model: model(image(16, 48, 48)), min_snr=20)
    assert "transposed fp8" in cf.fusions(model).plan
    assert report.layers[0].snr == pytest.approx(report.snr, abs=1e-3)


class Skips(nn.Module):
    """The output is mostly the residual, which `inner` reads too."""

    def __init__(self):
        super().__init__()
        self.stem, self.inner, self.adder = nn.Conv2d(3, 16, 1), nn.Conv2d(16, 16, 1), nn.Conv2d(16, 16, 1)
        self.adder.weight.data /= 20
        self.eval().to(memory_format=torch.channels_last)

    def forward(self, x):
        x = self.stem(x.contiguous(memory_format=torch.channels_last))
        y = self.adder(self.inner(x))
        y += x
        return y


@torch.no_grad()
@pytest.mark.parametrize("min_snr", [25, 45])
def test_a_residual_is_rounded_only_if_the_limit_has_room(min_snr, tmp_path, monkeypatch):
    torch.manual_seed(0)
    stock, simulated, noise = Skips(), [], Simulation.noise
    monkeypatch.setattr(Simulation, "noise", lambda *given: simulated.append(noise(*given)) or simulated[-1])
    report = cf.quantize(net := copy.deepcopy(stock), lambda model: model(image()), min_snr=min_snr)
    assert report.chosen == ("inner", "adder")
    assert report.layers[-1].fp8_residual == ("with residual" in str(report)) == (min_snr == 25)
    assert report.snr == pytest.approx(decibels(simulated[-1]), abs=0.01)
    x = stock.stem(image())
    y = F.conv2d(*rounded(F.conv2d(*rounded(x, net.inner), net.inner.bias), net.adder), net.adder.bias)
    cf.save_quantization(net, path := tmp_path / "fp8.json")
    wanted = y + (rounded(x, net.inner)[0] if min_snr == 25 else x)
    torch.testing.assert_close(cf.load_quantization(stock, path)(image()), wanted)


def test_if_nothing_qualifies_nothing_changes():
    net, state = Net(), torch.get_rng_state()
    report = cf.quantize(net, lambda model: model(torch.randn(2, 3, 5, 6)), min_snr=90)
    assert "no layer qualifies for FP8 at 90 dB" in str(report)
    assert (report.chosen, flags(net)) == ((), [])
    assert torch.equal(torch.get_rng_state(), state)


def test_the_worst_output_counts_and_a_constant_is_no_signal():
    signal, one = torch.tensor([-1, 1, -1, 1, torch.inf]), torch.ones(1)
    assert noise_of([one, signal + 100.5], [one, signal + 100]) == pytest.approx(0.25)
    assert noise_of([one * 1.5, signal, one[:0]], [one, signal, one[:0]]) == 0.25
    for other in ([], [signal[:4]], [signal * torch.nan], [signal.nan_to_num()]):
        assert noise_of(other, [signal]) == math.inf


def test_every_value_of_a_large_output_counts_in_any_layout():
    reference = (torch.randn(2, 3, 150, 170, generator=torch.Generator().manual_seed(0)) + 7).bfloat16()
    output = (reference * 1.02).contiguous(memory_format=torch.channels_last)
    reference[1, 0, 3, 3] = output[1, 0, 3, 3] = -torch.inf
    ours, right = (one[reference.isfinite()].double() for one in (output, reference))
    assert noise_of([output], [reference]) == pytest.approx((ours - right).square().mean() / right.var(correction=0))
    output[-1, -1, -1, -1] = torch.nan
    assert noise_of([output], [reference]) == math.inf


def test_bad_arguments_change_nothing():
    net, calls = Net(), itertools.count()
    for error, message, calibrate, options in [
        (TypeError, "function of the model", image(), {}),
        (TypeError, "number of decibels", print, {"min_snr": "30"}),
        (ValueError, "between 0 and", print, {"min_snr": math.nan}),
        (ValueError, "must return the outputs", lambda model: model(image()).argmax(1), {}),
        (ValueError, "NaN even without FP8", lambda model: model(image() * math.nan), {}),
        (ValueError, "same inputs", lambda model: model(image() + next(calls)), {}),
        (ZeroDivisionError, "division", lambda model: 1 / (not flags(model)) * model(image()), {}),
    ]:
        with pytest.raises(error, match=message):
            cf.quantize(net, calibrate, **options)
        assert not flags(net)
        assert not net.quiet._forward_hooks
    with pytest.raises(ValueError, match=r"model\.eval"):
        cf.quantize(net.train(), print)


def test_the_choice_is_the_best_set_even_if_errors_do_not_just_add():
    draw = random.Random(0).random
    harms, saved = ({name: draw() for name in "abcdefghi"} for _ in range(2))
    sets = [names for count in range(10) for names in itertools.combinations(harms, count)]
    options = choosing.frontier(harms, saved)
    for limit, factor in itertools.product((1e-3, 0.5, 2, 9), (0.5, 1, 1.7)):

        def noise(names, factor=factor):
            return factor * sum(harms[name] for name in names)

        best = max(sum(saved[name] for name in names) for names in sets if noise(names) <= limit)
        found, measured = choosing.verified(choosing.within(options, noise, limit), noise, limit)
        assert (found.gain, measured) == pytest.approx((best, noise(found.names)))
        assert noise(choosing.verified(options, noise, limit)[0].names) <= limit
    assert choosing.verified(options, lambda names: math.inf, 1)[0].names == ()


class Stages(nn.Module):
    """Its layers' images come from outside, from an epilogue that must keep both types, and from a norm's pass."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.Conv2d(16, 16, 1) for _ in range(3))
        self.norm = nn.GroupNorm(2, 16)

    def forward(self, x):
        x = self.first(x).relu()
        return self.third(F.silu(self.norm(self.second(x) + x)))


def stages(device):
    torch.manual_seed(0)
    form = {"device": device, "dtype": torch.bfloat16, "memory_format": torch.channels_last}
    return Stages().eval().to(**form), image(16)[:1].to(**form)


def chosen(model):
    for module in model.children():
        marks.mark(module, fp8.expected_scale(3) if isinstance(module, nn.Conv2d) else None)
    return cf.fuse(model)


@needs_fp8
@torch.no_grad()
def test_the_kernels_match_the_simulation_with_no_pass_between_them(kernels):
    model, x = stages(kernels)
    chosen(model)

    def layer(conv, x):
        return F.conv2d(*(one.float() for one in rounded(x.bfloat16(), conv)), conv.bias.float())

    for factor in (1, 1000):
        with cf.using(exclude="aten") if HAS_GPU else torch.no_grad():
            output = model(x * factor)
        first = layer(model.first, x * factor).relu().bfloat16()
        normed = F.group_norm((layer(model.second, first) + first).bfloat16().float(), 2)
        assert snr(output, layer(model.third, F.silu(normed))) > 45
    plan = cf.fusions(model).plan
    assert (plan.count("copy"), plan.count("fp8 to bf16")) == (2, 3), plan
    assert all(part in plan for part in ("copy 3 weights to fp8", "+relu +also_fp8", "silu + to_fp8")), plan


@pytest.mark.gpu
@needs_fp8
@torch.no_grad()
def test_an_image_that_is_also_a_residual_is_written_once(kernels):
    model, x = stages(kernels)
    marks.mark(chosen(model).second, fp8.expected_scale(3), fp8_residual=True)
    with cf.using(exclude="aten") if HAS_GPU else torch.no_grad():
        output = model(x)
    assert all(part in cf.fusions(model).plan for part in ("+relu +to_fp8", "+residual_scale +residual"))
    assert snr(output, stages(kernels)[0](x)) > 20


@needs_fp8
@torch.no_grad()
@pytest.mark.parametrize("wrong", ["convolutions", "passes"])
def test_a_layer_stays_in_16_bits_if_a_kernel_fails_its_check(kernels, wrong, monkeypatch):
    model, x = stages(kernels)
    exact, choose = cf.fuse(copy.deepcopy(model))(x), program.choose_for
    if wrong == "passes":
        monkeypatch.setattr(fp8_check, "fault", fp8_check.fault.__wrapped__)
        monkeypatch.setattr(files, "_warned", set())
        monkeypatch.setattr(fp8, "quantized_weight", lambda w, axis: (w, w[:, 0, 0, 0]))  # which the kernel now misses
        with pytest.warns(cf.ConvfindWarning, match="stay in 16 bits, because `copy 1 weight to fp8` failed"):
            output = chosen(model)(x)
    else:

        def only_stock_is_right(problem, *rest):
            choice = choose(problem, *rest)
            choice.is_stock |= problem.fp8
            return choice

        monkeypatch.setattr(program, "choose_for", only_stock_is_right)
        output = chosen(model)(x)
    assert torch.equal(output, exact)
    assert "fp8" not in cf.fusions(model).plan


@pytest.mark.skipif(HAS_GPU, reason="the times are planted")
def test_with_kernels_only_layers_that_save_time_are_chosen(kernels, monkeypatch):
    def planted_us(problem, device):
        return 1000 if problem.fp8 == problem.has("relu") else 10

    model, x = stages(kernels)
    monkeypatch.setattr(gains, "choose_for", program.choose_for)
    monkeypatch.setattr(gains, "_convolution_us", planted_us)
    monkeypatch.setattr(gains.Stopwatch, "compare", lambda watch, runs: [3.0 for run in runs if run(*watch._sets[0])])
    monkeypatch.setattr(
        "torch_convfind.quantizing.quantizer.seconds_each", lambda *_: 1 if marks.scale_of(model.third) else 2
    )
    with cf.tuning(budget=0):
        report = cf.quantize(model, lambda model: model(x), min_snr=20)
    assert [(layer.reason, layer.saved_us) for layer in report.layers] == [
        ("FP8 is no faster", -990 - 3 - 3),
        (None, 990 - 3 - 1),
        (None, 990 - 3 + 1),
    ]
    assert (report.speedup, report.simulated) == (2, False)
    with torch.no_grad():
        assert 20 < report.snr == pytest.approx(snr(model(x), cf.fuse(stages(kernels)[0])(x)))


@pytest.mark.gpu
@needs_fp8
def test_a_wide_model_on_a_gpu():
    layers = (
        layer for _ in range(3) for layer in (nn.GroupNorm(32, 512), nn.SiLU(), nn.Conv2d(512, 512, 3, padding=1))
    )
    model = nn.Sequential(*layers).to("cuda", torch.bfloat16).eval()
    x = torch.randn(1, 512, 128, 128, device="cuda", dtype=torch.bfloat16)
    with torch.no_grad():
        exact, report = model(x), cf.quantize(model, lambda model: model(x), min_snr=20)
        assert len(report.chosen) == 3, report
        assert snr(model(x), exact) == pytest.approx(report.snr, abs=0.5)
    assert cf.fusions(model).plan.count("fp8 to bf16") == 3
