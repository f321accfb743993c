"""The Triton kernels as a GPU would get them, and what a step asks of the host."""

import itertools
import json
import os

import pytest
from support import run_python

pytest.importorskip("triton")

DTYPES = ["float32", "float16", "bfloat16"]
ACTIVATIONS = ["linear", "relu", "capped_relu", "leaky_relu", "silu", "hard_silu"]
ACTIVATIONS += ["gelu", "approximate_gelu"]
CLIPPINGS = ["none", "value", "norm", "global_norm"]
RULES = [
    ("Lamb", {}),
    ("Adam", {"amsgrad": True}),
    ("RMSprop", {"momentum": 0.5, "centered": True}),
    *[(name, {}) for name in ("SGD", "Adam", "RMSprop", "Adagrad", "Lion")],
    ("SGD", {"momentum": 0.5}),
    ("SGD", {"momentum": 0.5, "nesterov": True}),
    ("RMSprop", {"momentum": 0.5}),
    ("RMSprop", {"centered": True}),
]


def on_a_mock_gpu(call, **environment):
    code = f"import sys; sys.path.append({os.path.dirname(__file__)!r}); import mock_gpu\n"
    settings = {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", **environment}
    return json.loads(run_python(f"{code}mock_gpu.{call}", **settings))


def check(capability, norms, updates, sample_norms=()):
    found = on_a_mock_gpu(f"compile_all({capability}, {norms}, {updates}, {sample_norms})")
    for case, kernels in zip([*norms, *sample_norms, *updates], found, strict=True):
        narrow = case not in updates and case[1] % (4 if case[0] == "float32" else 8)
        assert kernels
        for kernel in kernels:
            assert not kernel["spilled"] and not kernel["atomics"], (case, kernel)
            frozen = kernel["name"] == "gradients" and not case[4]
            only_sums = frozen or kernel["name"] == "norms"
            assert kernel["wide loads"] or narrow or only_sums, (case, kernel)


@pytest.mark.parametrize(
    ("index", "capability"), [(0, 75), pytest.param(1, 80, marks=pytest.mark.slow), (2, 90)]
)
def test_each_kernel_compiles(index, capability):
    norms = [
        (DTYPES[index], 64, "relu", True, True),
        (DTYPES[index - 1], [3, 72, 24][index], ACTIVATIONS[3 + index], False, index != 1),
    ]
    updates = [(*RULES[0], "norm", True), (*RULES[1 + index], "value", False)]
    sample_norm = (
        DTYPES[index],
        [768, 8, 96][index],
        ACTIVATIONS[5 + index],
        32 * (index == 1),
        index < 2,
    )
    check(capability, norms, updates, [sample_norm])


@pytest.mark.slow
@pytest.mark.parametrize("capability", [75, 80, 90])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_norm_compiles(capability, dtype):
    flags = [True, False]
    norms = list(itertools.product([dtype], [64], ACTIVATIONS, flags, flags))
    norms += [(dtype, channels, "silu", True, True) for channels in (1, 3, 8, 12, 16, 30, 65)]
    widths = [(3, 0), (192, 0), (1024, 0), (4096, 0), (1, 32), (4, 32), (40, 32)]
    check(capability, norms, [], [(dtype, w, "gelu", g, adds) for w, g in widths for adds in flags])


@pytest.mark.slow
@pytest.mark.parametrize("capability", [75, 80, 90])
def test_every_rule_compiles(capability):
    options = [("none", False), *((clipping, True) for clipping in CLIPPINGS)]
    check(capability, [], [(*rule, *option) for rule in RULES for option in options])


@pytest.mark.parametrize("route", ["triton", "framework"])
def test_a_resnet50_step_asks_little_of_the_host(route):
    found = on_a_mock_gpu("count_a_step()", KERAS_FASTNORM_ROUTE=route)
    print(found)
    assert found["routes"] == [route]
    assert found["launches"] == (4 * 53 + 1 if route == "triton" else 0)
    assert found["ops"] + found["launches"] <= 600
    assert found["calls"] <= 25_000
