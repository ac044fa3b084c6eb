"""Every plain 2-D layer of 26 real models has a tuned solver in each direction, in bf16 channels-last."""

import json
import os
from pathlib import Path

import pytest

from torch_convfind.algorithms import registry
from torch_convfind.core.device import H100
from torch_convfind.core.problem import DIRECTIONS

from ..harness import applies, half_problem, verify

MODELS = json.loads((Path(__file__).parents[1] / "data" / "model_layers.json").read_text())
TUNED = [solver.name for solver in registry.TUNED]


def _layers():
    distinct = {}
    for layer in (layer for layers in MODELS.values() for layer in layers):
        if layer["ndim"] == 2 and not layer["transposed"]:
            input = tuple(layer[size] for size in "nchw")
            weight = (layer["k"], layer["c"] // layer["groups"], layer["r"], layer["s"])
            options = {name: layer[name] for name in ("stride", "padding", "dilation", "groups")}
            problems = [half_problem(input, weight, direction=direction, **options) for direction in DIRECTIONS]
            distinct[str(problems[0])] = problems
    return distinct


LAYERS = _layers()
# Compiling a kernel for each takes a quarter of an hour of one core, so all are checked only with ALL_LAYERS=1.
CHECKED = list(LAYERS)[:: 1 if os.environ.get("ALL_LAYERS") else 16]


@pytest.mark.parametrize("index", range(3), ids=DIRECTIONS)
def test_a_tuned_solver_plans_every_layer(index):
    assert len(LAYERS) > 400
    layers = list(LAYERS.values())
    for problem in (problems[index] for problems in (layers if os.environ.get("ALL_LAYERS") else layers[index::3])):
        offers = (candidate for name in TUNED for candidate in registry.candidates(name, problem, H100))
        assert (candidate := next(offers, None)), f"no tuned solver takes {problem}"
        assert candidate.plan.launches
        assert all(launch.shared_bytes <= H100.shared_bytes for launch in candidate.plan.launches)


@pytest.mark.gpu
@pytest.mark.parametrize("layer", CHECKED)
def test_the_first_tuned_solver_is_right(layer):
    for problem in LAYERS[layer]:
        verify(next(name for name in TUNED if applies(name, problem)), problem, pick=0)
