"""Both trainers on one device: their flags, their results, and the whole ResNet-50."""

import subprocess
import sys
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from example_files import encode, write_files, write_folders, write_idx, write_records
from example_runs import (
    assert_same_run,
    both_trainers,
    history_of,
    prepare,
    start,
    summary_of,
    train_here,
    weights_of,
)
from PIL import Image
from resnet50.messages import RunError
from tf_support import two_replicas

import keras_fastnorm

SMALL = ("--image_size=32", "--batch_size=4")


def train(trainer, model_dir, *flags, status=0, **kind):
    result = start(trainer, f"--model_dir={model_dir}", *flags, **kind)
    assert result.returncode == status, result.stderr[-3000:]
    assert "Traceback" not in result.stderr
    return summary_of(model_dir), result


@pytest.mark.parametrize(
    ("trainer", "flags"),
    [
        ("fit", "--steps_per_loop=2 --single_l2_loss_op --eval_steps=2"),
        ("ctl", "--steps_per_loop=3 --eval_steps=1"),
        ("ctl", "--steps_per_loop=2 --single_l2_loss_op --run_eagerly"),
        pytest.param("fit", "--steps_per_loop=2 --run_eagerly", marks=pytest.mark.slow),
        pytest.param("fit", "--steps_per_loop=2 --enable_xla", marks=pytest.mark.slow),
        pytest.param("ctl", "--steps_per_loop=2 --enable_xla", marks=pytest.mark.slow),
    ],
)
def test_the_speed_and_evaluation_flags_keep_stock_fits_results(
    tmp_path, reference, trainer, flags
):
    train_here(trainer, tmp_path, *reference.flags, *flags.split())
    assert_same_run(tmp_path, reference.model_dir)


@pytest.mark.slow
@pytest.mark.parametrize(("trainer", "library"), [("ctl", "--fastnorm"), ("fit", "--nofastnorm")])
def test_channels_first_keeps_stock_fits_results(tmp_path, reference, trainer, library):
    # As a command, which turns oneDNN on: Keras 3.12 needs it for this layout on a CPU.
    flags = (*reference.flags, "--data_format=channels_first", library)
    train(trainer, tmp_path, *flags, on_tiny=True)
    assert_same_run(tmp_path, reference.model_dir)


def test_the_reference_run_moves_every_weight(tmp_path, reference):
    """Otherwise agreeing with it would prove little."""
    trained = weights_of(reference.model_dir)
    for weight in prepare(tmp_path, *reference.flags).network.weights:
        assert not np.allclose(weight.numpy(), trained[weight.path], 1e-4, 1e-6), weight.path


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], {}),
        (["--batchnorm_spatial_persistent"], {"persistent": True}),
        (["--nobatchnorm_spatial_persistent"], {"persistent": False}),
    ],
)
def test_the_package_gets_auto_and_only_a_persistent_mode_that_was_named(
    tmp_path, monkeypatch, flags, expected
):
    setup = mock.Mock(wraps=keras_fastnorm.setup)
    callback = mock.Mock(side_effect=InterruptedError)  # There is no need to train.
    monkeypatch.setattr(keras_fastnorm, "setup", setup)
    monkeypatch.setattr(keras_fastnorm, "FastNormCallback", callback)
    with pytest.raises(InterruptedError):
        train_here("fit", tmp_path, f"--data_dir={write_idx(tmp_path / 'data')}", *flags)
    setup.assert_called_once_with(precision="auto", **expected)
    callback.assert_called_once_with(precision=keras.config.dtype_policy().name, **expected)


def test_both_trainers_agree_on_another_recipe(tmp_path, reference):
    flags = (*reference.flags, "--optimizer=adamw", "--label_smoothing=0.1", "--train_steps=2")
    fit, ctl = (train_here(name, tmp_path / name, *flags) for name in ("fit", "ctl"))
    assert (fit["optimizer"], fit["label_smoothing"]) == ("adamw", 0.1)
    assert fit["loss"] == pytest.approx(ctl["loss"], rel=1e-5)
    assert prepare(tmp_path, *flags).model.losses == []


def test_the_saved_model_gives_the_summarys_accuracy_without_the_package(tmp_path, reference):
    summary = train_here("ctl", tmp_path, *reference.flags, "--run_eagerly")
    images, labels, weights = next(
        prepare(tmp_path, *reference.flags).validation_batches().rebatch(16).as_numpy_iterator()
    )
    np.save(tmp_path / "images.npy", images[weights == 1])
    script = """
import sys
sys.modules["keras_fastnorm"] = sys.modules["resnet50"] = None
import keras, numpy as np
model = keras.saving.load_model("model.keras")
assert not model.compiled
np.save("probabilities.npy", model(np.load("images.npy")))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=600)
    ranked = np.argsort(-np.load(tmp_path / "probabilities.npy"))
    hits = ranked == labels[weights == 1, np.newaxis]
    assert summary["top1"] == pytest.approx(hits[:, 0].mean())
    assert summary["top5"] == pytest.approx(hits[:, :5].any(1).mean())


def test_tensorboard_gets_scalars_and_a_profile(tmp_path, reference):
    pytest.importorskip("tensorboard")
    flags = ("--enable_tensorboard", "--log_steps=2", "--profile_steps=2,3", "--loss_scale=dynamic")
    summary = train_here("ctl", tmp_path, *reference.flags, *flags, "--run_eagerly")

    scalars = {}
    (events,) = (tmp_path / "tensorboard").glob("events.*.v2")
    for record in tf.data.TFRecordDataset(str(events)).as_numpy_iterator():
        event = tf.compat.v1.Event.FromString(record)
        for value in event.summary.value:
            scalars.setdefault(value.tag, {})[event.step] = float(tf.make_ndarray(value.tensor))
    assert list(scalars["train/learning_rate"]) == list(scalars["train/top5"]) == [2, 4, 5]
    assert scalars["train/loss"][5] == pytest.approx(summary["loss"])
    assert scalars["train/loss_scale"][5] == 2**15
    assert scalars["validation/top5"][5] == pytest.approx(summary["top5"])
    assert len(list(tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb"))) == 1


def test_a_run_leaves_its_history_its_curves_and_its_class_names(tmp_path):
    classes = ['=1+1, "$x^{$"', "[red]é"]
    names = [f"{name}/{n}.png" for name in classes for n in range(3)]
    root = write_files(tmp_path / "data", dict.fromkeys(names, encode()))
    flags = ("--train_steps=5", "--log_steps=1", "--eval_steps=2", "--run_eagerly", *SMALL)
    summary = train_here("ctl", tmp_path, f"--data_dir={root}", *flags)

    assert summary["class_names"] == classes
    assert summary["validation_data"] == f"a held-out 10% of {root}"
    history = history_of(tmp_path)
    assert history["epoch"] == {n: n for n in range(1, 6)}
    assert list(history["validation_top1"]) == [2, 4, 5]
    for name in ("loss", "cross_entropy", "validation_cross_entropy"):
        assert history[name][5] == summary[name]
    start_weights = prepare(tmp_path / "new", f"--data_dir={root}", *flags).network.weights
    l2 = sum(1e-4 * np.square(w.numpy()).sum() for w in start_weights if w.name == "kernel")
    assert history["loss"][1] - history["cross_entropy"][1] == pytest.approx(l2, rel=1e-4)
    with Image.open(tmp_path / "curves.png") as picture:
        colours = {colour[:3] for _, colour in picture.getcolors(2**16)}
    assert {(31, 119, 180), (255, 127, 14)} <= colours  # training's and validation's lines

    train_here("ctl", tmp_path, f"--data_dir={root}", *flags)
    assert history_of(tmp_path) == history  # from the checkpoint


def test_a_run_below_a_minimum_fails_and_keeps_its_results(tmp_path, reference):
    flags = (*reference.flags, "--run_eagerly")
    with pytest.raises(RunError, match=r"below --min_top1=1; .* below --min_images_per_second=inf"):
        train_here("ctl", tmp_path, *flags, "--min_top1=1", "--min_images_per_second=inf")
    failed = summary_of(tmp_path)
    assert failed["status"] == "below minimum"
    assert (tmp_path / "model.keras").exists()

    # With no step left, the verdict rests on the speed that was measured before.
    met = (f"--min_top1={failed['top1']:.7f}", "--min_images_per_second=1e-9")
    again = train_here("fit", tmp_path, *flags, *met)
    assert (again["status"], again["resumed_from_step"]) == ("completed", 5)
    assert (again["loss"], again["images_per_second"]) == (
        failed["loss"],
        failed["images_per_second"],
    )


@pytest.mark.parametrize(
    ("every", "cause"), [(1, "weights are not finite after step 1"), (9, "loss is .* at step 2")]
)
def test_divergence_is_reported_and_not_saved(tmp_path, reference, every, cause):
    # This factor is infinite in float32.
    flags = ("--loss_scale=1e39", f"--checkpoint_steps={every}", "--run_eagerly")
    with pytest.raises(RunError, match=cause):
        train_here("fit", tmp_path, *reference.flags, *flags)
    assert summary_of(tmp_path).items() >= {"status": "non-finite loss", "top1": None}.items()
    assert not list(tmp_path.glob("checkpoint-*"))


def test_auto_asks_within_the_limit_and_shares_a_cpus_answer(tmp_path, reference, monkeypatch):
    asked = {}
    monkeypatch.setattr(
        keras_fastnorm, "find_batch_size", lambda *_, **limits: asked.update(limits) or 7
    )
    flags = (*reference.flags, "--batch_size=auto", "--memory_limit_mb=4000")
    assert prepare(tmp_path, *flags, strategy=two_replicas()).batch_size == 6
    assert asked == {"memory_limit_mb": 4000, "max_batch_size": 20}


@pytest.mark.parametrize(("flag", "fused"), [("--fastnorm", True), ("--nofastnorm", False)])
def test_auto_measures_the_model_that_is_trained(tmp_path, reference, monkeypatch, flag, fused):
    routes = {}

    def find(model, x, y, **_):
        model.train_on_batch(x, y)
        routes.update({row.layer: row.route for row in keras_fastnorm.report(model).layers})
        routes["optimizer"] = str(keras_fastnorm.report(model)).partition("optimizer: ")[2]
        return 4

    monkeypatch.setattr(keras_fastnorm, "find_batch_size", find)
    prepare(tmp_path, *reference.flags, "--batch_size=auto", "--run_eagerly", flag)
    assert (routes["stem_pool"] == "native") == fused
    assert routes["optimizer"].startswith("native") == fused


def test_auto_keeps_a_resumed_runs_size(reference):
    run = prepare(reference.model_dir, *reference.flags, "--nofastnorm", "--batch_size=auto")
    assert run.batch_size == 8


def test_auto_stops_at_the_data_sets_size_and_changes_nothing_else(tmp_path, reference):
    flags = (*reference.flags, "--train_steps=2", "--run_eagerly")
    train_here("ctl", tmp_path / "auto", *flags, "--batch_size=auto")
    train_here("ctl", tmp_path / "given", *flags, "--batch_size=20")
    assert_same_run(tmp_path / "auto", tmp_path / "given")


def test_auto_says_when_nothing_fits(tmp_path, reference):
    with pytest.raises(RunError, match="--batch_size=auto: "):
        prepare(tmp_path, *reference.flags, "--batch_size=auto", "--memory_limit_mb=1")


@pytest.mark.slow
def test_resnet50_trains_and_evaluates_on_a_messy_folder(tmp_path):
    root = write_files(write_folders(tmp_path / "data"), {"train/cat/broken.jpg": b"?"})
    summary, result = train("fit", tmp_path, f"--data_dir={root}", "--train_steps=3", *SMALL)
    assert (summary["steps"], summary["num_classes"], summary["skipped_images"]) == (3, 2, 1)
    # The two validation images are the same, in different classes.
    assert (summary["top1"], summary["top5"]) == (0.5, 1)
    assert min(summary["loss"], summary["images_per_second"], summary["peak_memory_mb"]) > 0
    assert "broken.jpg" in result.stderr
    assert "images/s" in result.stdout


@pytest.mark.slow
def test_resnet50s_fused_loop_matches_stock_fit(tmp_path):
    flags = (f"--data_dir={write_idx(tmp_path)}", "--train_steps=2", "--dtype=fp32", *SMALL)
    fused, _ = train("ctl", tmp_path / "fused", *flags)
    stock, _ = train("fit", tmp_path / "stock", "--nofastnorm", *flags)
    assert fused["loss"] == pytest.approx(stock["loss"], rel=1e-3)
    assert fused["top1"] == stock["top1"]


@pytest.mark.slow
def test_resnet50s_automatic_batch_trains_within_the_limit(tmp_path):
    flags = ("--batch_size=auto", "--memory_limit_mb=3500", "--image_size=160", "--train_steps=3")
    summary, _ = train("fit", tmp_path, *flags, "--skip_eval")
    assert 0.7 * 3500 <= summary["peak_memory_mb"] <= 3500


@pytest.mark.slow
@both_trainers
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--dtype=fp16"], {"precision": "mixed_float16", "loss_scale": "dynamic"}),
        (["--dtype=fp16", "--loss_scale=128"], {"precision": "mixed_float16", "loss_scale": 128}),
        (["--dtype=bf16"], {"precision": "mixed_bfloat16", "loss_scale": None}),
        (["--optimizer=rmsprop"], {"optimizer": "rmsprop"}),
    ],
)
def test_other_modes_train_on_records(tmp_path, trainer, flags, expected):
    root = write_records(tmp_path / "data")
    summary = train_here(trainer, tmp_path, f"--data_dir={root}", "--train_steps=2", *SMALL, *flags)
    assert summary.items() >= {"status": "completed", "steps": 2, **expected}.items()


@pytest.mark.slow
@both_trainers
def test_the_default_run_learns_the_synthetic_data(tmp_path, trainer):
    summary, _ = train(trainer, tmp_path)
    assert summary["top1"] > 0.8


@pytest.mark.slow
@both_trainers
@pytest.mark.parametrize(("dtype", "policy"), [("fp16", "float16"), ("bf16", "bfloat16")])
def test_half_precision_learns(tmp_path, trainer, dtype, policy):
    flags = "--train_steps=60", "--batch_size=16", "--image_size=32", "--log_steps=10"
    summary = train_here(trainer, tmp_path, *flags, f"--dtype={dtype}")
    losses = history_of(tmp_path)["cross_entropy"]
    assert summary["precision"] == f"mixed_{policy}"
    assert losses[60] < losses[10] / 4
