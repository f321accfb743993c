"""A Triton kernel is kept only if it is right and faster. The clock here is made up."""

import itertools
import warnings

import keras
import pytest
import torch
from models import residual, twins
from optimizer_table import Twins, adam
from support import NormPair, assert_close, forward_backward, norm_rows, normal, route_of

from keras_fastnorm import convert, notices, optimizers, report
from keras_fastnorm.backends.torch import context
from keras_fastnorm.backends.torch.triton import launch, trials, update_trial
from keras_fastnorm.ops import kernels
from keras_fastnorm.ops.kernels import Context
from keras_fastnorm.tools.cli.main import main

pytest.importorskip("triton")
SHAPE = (6, 32)


@pytest.fixture(autouse=True)
def first_use(monkeypatch):
    """As on a GPU that nothing has been tried on."""
    for name in ("_checks", "_races"):
        monkeypatch.setattr(trials, name, {})
    monkeypatch.setattr(launch, "failure", "")
    monkeypatch.setattr(notices, "_warned", set())
    monkeypatch.setattr(context, "Context", lambda *a, **k: Context(*a, **k | {"on_cpu": False}))
    monkeypatch.setattr(trials, "_SIZES", [2**8, 2**12])
    monkeypatch.setattr(update_trial, "_TIMED", [5])


def clock(monkeypatch, ours, theirs):
    times, readings = itertools.cycle([ours, theirs]), []
    monkeypatch.setattr(trials, "_seconds", lambda *_: readings.append(1) or next(times))
    return readings


def spoil(monkeypatch, name, fault):
    """`fault` takes the place of one kernel's launches."""
    real = launch.launch

    def launch_or_fault(kernel, programs, arguments, constants):
        if kernel.fn.__name__ == name:
            return fault(lambda other: real(other, programs, arguments, constants), arguments)
        return real(kernel, programs, arguments, constants)

    monkeypatch.setattr(launch, "launch", launch_or_fault)


def cannot_compile(launch_instead, arguments):
    class Broken:
        fn = None

        def __getitem__(self, grid):
            raise RuntimeError("Failed to find C compiler.")

    launch_instead(Broken())


def our_notices(caught):
    return [str(w.message) for w in caught if "keras_fastnorm" in str(w.message)]


@pytest.mark.parametrize(("ours", "route"), [(1, "triton"), (3, "framework")])
def test_the_faster_one_is_kept(monkeypatch, ours, route):
    readings = clock(monkeypatch, ours, 2)
    pair = NormPair(SHAPE, "relu")
    state = torch.get_rng_state()
    with warnings.catch_warnings(record=True) as caught:
        pair.check(normal(SHAPE), normal(SHAPE, 1))
    assert torch.equal(state, torch.get_rng_state())
    steps = Twins(adam(global_clipnorm=1.0), [(5,)]).run(2)
    steps.check(route)
    assert route_of(pair.fused) == route and not our_notices(caught)
    for reason in (norm_rows(pair.fused)[0].reason, optimizers.route_of(steps.fused).reason):
        assert ("slower" in reason) == (route == "framework")
    count = len(readings)
    pair.check(normal(SHAPE), normal(SHAPE, 1))
    assert len(readings) == count > 0
    pair.check(normal((60, 32)), normal((60, 32), 1))  # another size is timed again
    assert len(readings) > count


def test_no_timing_decides_in_deterministic_mode(monkeypatch):
    readings, pair = clock(monkeypatch, 3, 2), NormPair(SHAPE)
    pair.check(normal(SHAPE))
    assert route_of(pair.fused) == "framework"
    readings.clear()
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    pair.check(normal(SHAPE))
    assert route_of(pair.fused) == "triton" and not readings


def test_the_real_clock_runs_each_contender():
    calls = []
    assert trials._seconds(lambda: calls.append(1), str(keras.ops.ones(1).device)) >= 0
    assert calls


@pytest.mark.parametrize(
    ("name", "fault", "reason"),
    [
        ("gradients", lambda _, arguments: arguments[2].fill_(1.0), "wrong result"),
        ("update", lambda *_: None, "wrong result"),
        ("forward", cannot_compile, "C compiler"),
        ("update", cannot_compile, "C compiler"),
    ],
    ids=["wrong norm", "wrong update", "no norm", "no update"],
)
def test_a_bad_kernel_falls_back_with_one_notice(monkeypatch, name, fault, reason):
    clock(monkeypatch, 1, 2)
    spoil(monkeypatch, name, fault)
    pair = NormPair(SHAPE, "relu")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            pair.check(normal(SHAPE))
            steps = Twins(adam(), [(5,)]).run(1)
            steps.check("framework")
    assert [reason in notice for notice in our_notices(caught)] == [True]
    assert route_of(pair.fused) == "framework"
    assert reason in norm_rows(pair.fused)[0].reason
    assert reason in optimizers.route_of(steps.fused).reason


@pytest.mark.filterwarnings("ignore:keras_fastnorm")
@pytest.mark.parametrize("name", ["moments", "forward", "gradient_sums", "gradients", "update"])
def test_a_failure_after_the_trial_loses_nothing(monkeypatch, name):
    monkeypatch.setattr(trials, "verdict", lambda *_: launch.failure)
    (model, stock), steps = twins(residual), Twins(adam(), [(5,)])
    convert(model)
    for step in range(3):
        if step == 1:
            spoil(monkeypatch, name, cannot_compile)
        x = normal((2, 8, 8, 3), step)
        assert_close(*(forward_backward(each, [x], training=True) for each in (model, stock)))
        steps.run(1).check("framework" if step else "triton")
    assert {row.route for row in norm_rows(model)} == {"framework"}


def test_a_trial_that_runs_out_of_memory_turns_nothing_else_off(monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(trials, "_seconds", exhausted)
    pair = NormPair(SHAPE)
    pair.check(normal(SHAPE))
    assert "no memory" in norm_rows(pair.fused)[0].reason and not launch.failure


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize(("activation", "training"), [("relu", True), ("hard_silu", False)])
def test_right_kernels_pass_in_half_precision(monkeypatch, policy, activation, training):
    monkeypatch.setenv(kernels.VARIABLE, "triton")
    pair = NormPair(SHAPE, activation, dtype=policy)
    pair.call_fused(normal(SHAPE), normal(SHAPE, 1), training=training)
    assert route_of(pair.fused) == "triton"
    assert set(trials._checks.values()) == {""}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SGD", "AdamW", "Lamb", "RMSprop", "Adagrad", "Lion"])
@pytest.mark.parametrize("clipping", ["clipnorm", "global_clipnorm", "clipvalue"])
def test_right_rules_pass(monkeypatch, name, clipping):
    monkeypatch.setenv(kernels.VARIABLE, "triton")
    options = {"use_ema": True, clipping: 1.0}
    Twins(lambda: getattr(keras.optimizers, name)(**options), [(5,)]).run(1).check("triton")
    assert set(trials._checks.values()) == {""}


def test_without_triton(monkeypatch):
    monkeypatch.setattr(launch, "_triton", lambda: "Triton is not installed")
    pair = NormPair(SHAPE)
    pair.check(normal(SHAPE))
    assert norm_rows(pair.fused)[0].reason == "Triton is not installed"
    monkeypatch.setenv(kernels.VARIABLE, "triton")
    with pytest.raises(RuntimeError, match="Triton is not installed"):
        pair.call_fused(normal(SHAPE))


def test_doctor_shows_the_choice(monkeypatch, capsys):
    clock(monkeypatch, 3, 2)
    assert main(["doctor"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "norm route framework (Triton's kernel was slower" in printed
    assert "kernels tried 4 of 4 right; 0 of 4 faster" in printed


@pytest.mark.parametrize(
    "make",
    [
        keras.layers.LayerNormalization,
        keras.layers.RMSNormalization,
        lambda: keras.layers.GroupNormalization(4),
    ],
)
@pytest.mark.parametrize("outcome", ["faster", "slower", "wrong"])
def test_a_sample_norm_is_tried_too(make, outcome, monkeypatch):
    clock(monkeypatch, 2 if outcome == "slower" else 1, 1.5)
    if outcome == "wrong":
        for name in ("rows_backward", "groups_backward"):
            spoil(monkeypatch, name, lambda _, arguments: arguments[7].zero_())
    model, stock = twins(
        lambda: keras.Sequential([keras.Input((3, 32)), make(), keras.layers.Activation("gelu")])
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_close(*(forward_backward(m, [normal((2, 3, 32))]) for m in (convert(model), stock)))
    row = report(model).layers[0]
    assert row.route == ("triton" if outcome == "faster" else "stock")
    assert outcome == "faster" or outcome in row.reason
    assert sum("wrong result" in str(w.message) for w in caught) == (outcome == "wrong")


def test_a_trial_opens_no_context_on_another_gpu(monkeypatch):
    """Its thread starts on GPU 0."""
    events = []
    monkeypatch.setattr(torch.cuda, "set_device", events.append)

    def contenders():
        events.append("tensors")
        return list, list

    assert trials._attempt("cuda:1", lambda *_: "", contenders) == ""
    assert events == ["cuda:1", "tensors"]
