"""`python -m keras_fastnorm`."""

import json
import runpy
import sys
from unittest import mock

import keras
import numpy as np
import pytest
from keras import layers
from support import BACKEND, BEST_ROUTE, optimizer_route, residual_network, run_python

from keras_fastnorm import FusedBatchNormalization, hardware
from keras_fastnorm.tools.cli import bench, self_test
from keras_fastnorm.tools.cli.contenders import Result
from keras_fastnorm.tools.cli.main import main
from keras_fastnorm.tools.cli.workloads import Workload, make_step
from keras_fastnorm.tools.timing import pairing

on_tensorflow = pytest.mark.skipif(BACKEND != "tensorflow", reason="concerns TensorFlow alone")


def test_doctor(route, capsys):
    assert main(["doctor"]) == 0
    facts = dict(
        line.split("  ", 1) for line in capsys.readouterr().out.split("\n\n")[0].split("\n")
    )
    assert facts["norm route"].split()[0] == route
    assert facts["optimizer route"].split()[0] == optimizer_route(route)
    assert facts["self-test"].split()[0] == "passed"
    assert {"keras", BACKEND} <= set(facts)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_the_self_test_in_half_precision(policy):
    outcome = self_test.run(policy)
    assert (outcome.passed, outcome.norm.name) == (True, BEST_ROUTE)


def test_doctor_fails_on_a_wrong_result(monkeypatch, capsys):
    call = FusedBatchNormalization.call
    monkeypatch.setattr(
        FusedBatchNormalization,
        "call",
        lambda self, x, training=None, residual=None: call(
            self, x, training, residual=residual * 1.01
        ),
    )
    assert main(["doctor"]) == 1
    assert "FAILED (error" in capsys.readouterr().out


@on_tensorflow
def test_doctor_says_what_to_change(monkeypatch, capsys):
    from keras_fastnorm.native import library

    monkeypatch.setattr(library, "_outcome", "the compiled library is missing")
    monkeypatch.setattr(hardware, "onednn_is_on", lambda: False)
    monkeypatch.setattr(hardware, "has_gpu", lambda: False)
    keras.config.set_dtype_policy("mixed_float16")
    assert main(["doctor"]) == 0
    facts, advice = capsys.readouterr().out.split("To change:")
    assert "framework (the compiled library is missing)" in facts
    for words in ("C++17 compiler", "TF_ENABLE_ONEDNN_OPTS=1", "float16 is slow", "batch of one"):
        assert words in advice


@on_tensorflow
def test_bench_on_a_saved_model(tmp_path):
    inputs = {"image": keras.Input((None, None, 3)), "id": keras.Input((), dtype="int32")}
    x = FusedBatchNormalization(activation="relu")(layers.Conv2D(4, 3)(inputs["image"]))
    outputs = [layers.Dropout(0.5)(x), layers.Embedding(2, 3)(inputs["id"])]
    keras.Model(inputs, outputs).save(tmp_path / "m.keras")
    flags = f"--model={tmp_path / 'm.keras'}", "--image_size=8", "--rounds=2", "--json"
    script = "import runpy; runpy.run_module('keras_fastnorm', run_name='__main__')"
    summary = json.loads(run_python(script, "bench", *flags))
    assert summary["same_loss"] is True
    assert summary["speedup"]["low"] <= summary["speedup"]["median"] <= summary["speedup"]["high"]
    assert {"Embedding", "FusedBatchNormalization"} <= {
        r["type"] for r in summary["shares"]["rows"]
    }
    for side in ("stock", "fused"):
        assert all(value > 0 for value in summary[side].values())
        assert summary[side]["images_per_second"] == pytest.approx(
            16e3 / summary[side]["ms_per_batch"]
        )


@pytest.mark.parametrize("mode", ["graph", "eager", *["xla"] * (BACKEND != "torch")])
def test_both_sides_do_the_same_work(tmp_path, mode):
    residual_network(fused=False, size=4).save(tmp_path / "m.keras")
    fields = {"model": str(tmp_path / "m.keras"), "batch_size": 2, "mode": mode}
    assert make_step(True, **fields)() == pytest.approx(make_step(False, **fields)(), 1e-5)


CUSTOM = """
import keras

{decorator}
class Doubling(keras.Layer):
    def call(self, x):
        return 2 * x

def make():
    stack = [keras.layers.BatchNormalization(), Doubling(), keras.layers.Dense(2)]
    return keras.Sequential([keras.Input((4,)), *stack])
"""


@pytest.mark.parametrize("decorator", ["", "@keras.saving.register_keras_serializable('mine')"])
@pytest.mark.parametrize("module", ["own_layers", "own_layers.py"])
def test_a_custom_layer_needs_its_module(tmp_path, monkeypatch, decorator, module):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own_layers.py").write_text(CUSTOM.format(decorator=decorator))
    with mock.patch.dict(keras.saving.get_custom_objects()):
        runpy.run_path("own_layers.py", run_name="__notebook__")["make"]().save("m.keras")
    with pytest.raises(ValueError, match=r"^m.keras needs Doubling, .* --import=MODULE[^{]*$"):
        make_step(True, model="m.keras")
    with pytest.raises(ValueError, match="--import=nowhere failed: ModuleNotFoundError"):
        make_step(True, model="m.keras", imports=["nowhere"])
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(keras.saving.get_custom_objects()):
        fields = {"model": "m.keras", "imports": [module], "work": "predict"}
        assert make_step(True, **fields)() == pytest.approx(make_step(False, **fields)(), 1e-5)
    sys.modules.pop("own_layers", None)


def test_the_flags_reach_both_sides(monkeypatch, capsys):
    def race(entries, *_):
        assert [(c.arguments["work"], c.arguments["imports"]) for c in entries.values()] == [
            ("predict", ["a", "b.py"])
        ] * 2
        rows = [{"type": "[bold]Own", "route": "stock", "share": 1.0}]
        return dict.fromkeys(entries, Result(1, 1, [1], 1, {"rows": rows, "left_to_stock": 1.0}))

    monkeypatch.setattr(bench.contenders, "race", race)
    assert main(["bench", "--work=predict", "--import=a", "--import", "b.py"]) == 0
    printed = capsys.readouterr().out
    assert "The outputs were compared only roughly" in printed
    assert printed.endswith(" 100%  [bold]Own  stock\nLeft to stock: 100%.\n")


@pytest.mark.parametrize("loss", [1.01, float("nan")])
def test_bench_notices_another_loss(loss, monkeypatch, capsys):
    results = {"stock": Result(1.0, 2, [4, 6], 9), "fused": Result(loss, 1, [2, 2], 8)}
    monkeypatch.setattr(bench.contenders, "race", lambda *_: results)
    assert main(["bench", "--model=mobilenetv2"]) == 1
    printed = capsys.readouterr().out
    assert printed.startswith("MobileNetV2, batch 16, 224 px")
    assert "2.50x (2.25-2.75)" in printed
    assert "The losses and gradients differ" in printed


def first_result(fused, error, **fields):
    """With an error in what the first layer computes."""
    step = make_step(fused, batch_size=2, **fields)
    kernel = step.model.weights[0]
    kernel.assign(kernel * (1 + error * (-1) ** np.arange(kernel.shape[-1])))
    return Result(step(), 1, [1], 1, samples=step.samples)


@pytest.mark.parametrize("work", ["train", "predict"])
def test_the_comparison_can_fail_for_an_untrained_model(work, monkeypatch):
    def faint(weights, input_shape, classifier_activation="softmax"):
        stack = [layers.Conv2D(16, 3, activation="relu"), layers.Rescaling(1e-9), layers.Flatten()]
        last = layers.Dense(10, classifier_activation)
        return keras.Sequential([keras.Input(input_shape), *stack, last])

    monkeypatch.setattr(keras.applications, "Faint", faint, raising=False)
    fields = {"model": "Faint", "image_size": 4, "work": work}
    stock, right, wrong = (first_result(*x, **fields) for x in ((False, 0), (True, 0), (True, 0.1)))
    assert bench.is_telling(stock, "float32")
    assert [bench.same_loss(stock, x, "float32") for x in (right, wrong)] == [True, False]


def test_equal_outputs_are_not_called_the_same(monkeypatch, capsys):
    flat = Result(1e-3, 1, [1], 1, samples=[[1e-3] * 9])
    monkeypatch.setattr(bench.contenders, "race", lambda *_: {"stock": flat, "fused": flat})
    assert main(["bench", "--work=predict"]) == 0
    assert "only roughly, because they are all nearly equal" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("model", "message"), [("ResNet51", "such as ResNet"), ("nowhere.keras", "Not found")]
)
def test_an_unknown_model(model, message, capsys):
    assert main(["bench", f"--model={model}"]) == 2
    assert message in capsys.readouterr().err


@on_tensorflow
@pytest.mark.slow
def test_a_file_that_is_no_model(tmp_path, capsys):
    (tmp_path / "m.keras").write_text("not a zip")
    assert main(["bench", f"--model={tmp_path / 'm.keras'}"]) == 2
    (line,) = capsys.readouterr().err.strip().splitlines()
    assert "m.keras" in line


def test_an_image_size_that_the_file_cannot_take(tmp_path):
    residual_network(fused=False).save(tmp_path / "m.keras")
    with pytest.raises(ValueError, match=r"\(8, 8, 3\). Received: 32"):
        make_step(**Workload(str(tmp_path / "m.keras"), image_size=32).contender(True).arguments)


def test_contenders_take_turns_in_both_orders():
    order = []
    timers = {name: lambda name=name: order.append(name) or len(order) for name in "ab"}
    assert pairing.alternate(timers, 2) == {"a": [4, 5], "b": [3, 6]}


@on_tensorflow
def test_doctor_describes_xla_where_keras_would_turn_it_on(monkeypatch, capsys):
    monkeypatch.setattr(hardware, "gpu_capabilities", lambda: [(8, 0)])
    assert main(["doctor"]) == 0
    facts, advice = capsys.readouterr().out.split("To change:")
    assert facts.count("portable (compiled by XLA)") == 2
    assert "jit_compile=False" in advice


@pytest.fixture
def timings(monkeypatch):
    """Stands in for the processes, with a step's seconds by mode and side."""
    seconds = {"graph": (4, 1), "eager": (9, 8), "xla": (2, 3)}

    def race(entries, *_):
        cases = {name: contender.arguments for name, contender in entries.items()}
        if any(seconds[case["mode"]] is None for case in cases.values()):
            raise bench.contenders.ContenderFailed("No kernel.")
        return {n: Result(1, 1, [seconds[c["mode"]][c["fused"]]], 1) for n, c in cases.items()}

    monkeypatch.setattr(bench.contenders, "race", race)
    return seconds


@on_tensorflow
@pytest.mark.parametrize(("gpu", "mode", "best"), [(False, "graph", 4), (True, "xla", 2)])
def test_bench_times_keras_own_default(timings, monkeypatch, capsys, gpu, mode, best):
    monkeypatch.setattr(hardware, "has_gpu", lambda: gpu)
    assert main(["bench", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mode"] == mode
    assert main(["bench", "--mode=all", "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["default"], len(summary["rows"])) == (mode, 6)
    assert (summary["same_loss"], summary["values_compared"]) == (True, False)
    assert max(row["speedup"]["median"] for row in summary["rows"]) == best
    assert summary["fastest"] == [
        "model.compile(..., jit_compile=False)",
        'model.fit(..., callbacks=[keras_fastnorm.FastNormCallback("float32")])',
    ]


@on_tensorflow
def test_all_modes_may_favour_stock_and_survive_a_failure(timings, capsys):
    timings.update(graph=(4, 3), eager=None)
    assert main(["bench", "--mode=all"]) == 0
    printed = capsys.readouterr().out
    assert "eager  failed: No kernel." in printed
    assert "compared only roughly" in printed  # these stand-ins give no values
    assert printed.endswith("model.compile(..., jit_compile=True)\n    model.fit(...)\n")
