"""`setup`: the dtype policy and cuDNN's variables."""

import os

import keras
import pytest

import keras_fastnorm as fastnorm
from keras_fastnorm import cudnn, hardware

PERSISTENT = "TF_USE_CUDNN_BATCHNORM_SPATIAL_PERSISTENT"
WORKSPACE = "TF_CUDNN_WORKSPACE_LIMIT_IN_MB"


def test_it_sets_the_variables_and_can_unset_its_own():
    settings = fastnorm.setup(None, conv_workspace_mb=512)
    assert (os.environ[PERSISTENT], os.environ[WORKSPACE]) == ("1", "512")
    assert (settings.persistent, settings.conv_workspace_mb, settings.notes) == (True, 512, ())
    settings = fastnorm.setup(None, persistent=False)
    assert PERSISTENT not in os.environ
    assert (settings.persistent, settings.conv_workspace_mb) == (False, 512)


def test_an_exported_value_wins(monkeypatch):
    monkeypatch.setenv(PERSISTENT, "0")
    monkeypatch.setenv(WORKSPACE, "64")
    settings = fastnorm.setup(None, conv_workspace_mb=512)
    assert (os.environ[PERSISTENT], os.environ[WORKSPACE]) == ("0", "64")
    assert (settings.persistent, settings.conv_workspace_mb) == (False, 64)
    assert [PERSISTENT in settings.notes[0], WORKSPACE in settings.notes[1]] == [True, True]


@pytest.mark.parametrize(
    ("gpus", "flags", "expected"),
    [
        ([(7, 0), (9, 0)], set(), "mixed_float16"),
        ([(8, 0), (9, 0)], set(), "mixed_bfloat16"),
        ([(6, 1), (8, 0)], {"amx_bf16"}, "float32"),
        ([], {"avx512_bf16"}, "mixed_bfloat16"),
        ([], {"avx2", "avx512f"}, "float32"),
    ],
)
def test_auto_follows_the_hardware(monkeypatch, gpus, flags, expected):
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS", raising=False)
    monkeypatch.setattr(hardware, "gpu_capabilities", lambda: gpus)
    monkeypatch.setattr(hardware, "cpu_flags", lambda: flags)
    if keras.backend.backend() == "jax" and not gpus:
        expected = "float32"  # XLA is not known to gain from a CPU's bfloat16
    assert fastnorm.setup("auto").precision == keras.config.dtype_policy().name == expected


def test_auto_is_for_the_models_device(monkeypatch):
    monkeypatch.setattr(hardware, "gpu_capabilities", lambda: [(7, 0)])
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    assert (hardware.best_precision(), hardware.best_precision(model)) == (
        "mixed_float16",
        "float32",
    )


@pytest.mark.parametrize(
    ("precision", "asked", "xla", "expected"),
    [
        ("float32", None, False, False),
        ("float32", True, False, True),
        ("float32", None, True, True),
        ("mixed_float16", None, False, True),
    ],
)
def test_the_persistent_mode_is_off_where_it_can_overflow(
    monkeypatch, precision, asked, xla, expected
):
    monkeypatch.setattr(hardware, "has_gpu", lambda: True)
    keras.config.set_dtype_policy(precision)
    model = keras.Sequential([keras.Input((2,)), keras.layers.BatchNormalization()])
    model.compile("sgd", "mse", jit_compile=xla)
    fastnorm.FastNormCallback(persistent=asked).set_model(model)
    assert cudnn.persistent() == (expected or keras.backend.backend() != "tensorflow")


@pytest.mark.parametrize("precision", ["auto", None])
def test_a_policy_in_use_is_left(precision):
    keras.config.set_dtype_policy("mixed_bfloat16")
    assert fastnorm.setup(precision).precision == "mixed_bfloat16"
    assert fastnorm.setup("float32").precision == "float32"


def test_float16_on_a_cpu_warns_once(monkeypatch):
    monkeypatch.setattr(hardware, "gpu_capabilities", list)
    with pytest.warns(UserWarning, match='precision="auto"') as caught:
        settings = fastnorm.setup("mixed_float16")
    assert (len(caught), len(settings.notes), settings.precision) == (1, 1, "mixed_float16")


def test_the_persistent_mode_asked_for_too_late():
    cudnn.note_use(PERSISTENT)
    with pytest.warns(UserWarning, match="before any model runs") as caught:
        fastnorm.setup(None)
    assert len(caught) == 1


@pytest.mark.parametrize("entry", [fastnorm.setup, fastnorm.FastNormCallback])
@pytest.mark.parametrize(
    "bad",
    [
        {"precision": "fp16"},
        {"persistent": "no"},
        *({"conv_workspace_mb": v} for v in (-1, 1.5, True)),
    ],
    ids=str,
)
def test_bad_arguments_change_nothing(entry, bad):
    with pytest.raises(ValueError, match=f"Received: {next(iter(bad))}="):
        entry(**bad)
    assert PERSISTENT not in os.environ
