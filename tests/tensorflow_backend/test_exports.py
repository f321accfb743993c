"""Exported models hold no native op, and run without this package."""

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from support import LOSS, assert_close, images, randomize, residual_network, run_python

from keras_fastnorm import FastNormCallback

pytestmark = pytest.mark.filterwarnings("ignore:mixed_float16 works on a CPU")
X, Y = images(4, size=2)


def trained(fused, policy):
    """Its maps are smaller than its kernels, and it has traces that hold native ops."""
    model = randomize(residual_network(fused, size=2))
    model.compile("sgd", LOSS)
    model.fit(X, Y, callbacks=[FastNormCallback(policy)], verbose=0)
    model.predict(X, verbose=0)
    return model


MODELS = [
    pytest.param((False, "float32"), id="converted"),
    pytest.param((True, "float32"), id="fused", marks=pytest.mark.slow),
    pytest.param((False, "mixed_float16"), id="converted float16", marks=pytest.mark.slow),
    pytest.param((True, "mixed_bfloat16"), id="fused bfloat16"),
]


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    return trained(*request.param)


def test_saved_models(model, tmp_path):
    model.export(tmp_path / "exported", verbose=False)
    module = tf.Module()
    module.state = [variable.value for variable in model.variables]
    module.serve = tf.function(lambda x: model(x, training=True), [tf.TensorSpec(X.shape)])
    np.savez(tmp_path / "data.npz", x=X, exported=model(X), training=module.serve(X))
    tf.saved_model.save(module, str(tmp_path / "training"))
    script = """
        import sys, numpy as np, tensorflow as tf
        data = np.load(f"{sys.argv[1]}/data.npz")
        for name in ("exported", "training"):
            loaded = tf.saved_model.load(f"{sys.argv[1]}/{name}")
            np.testing.assert_allclose(loaded.serve(data["x"]), data[name], atol=1e-4)
            print("same")
    """
    assert run_python(script, tmp_path, package=False).split() == ["same"] * 2


def test_litert_still_folds_the_norm(model, tmp_path):
    model.export(str(tmp_path / "m.tflite"), format="litert", verbose=False)
    interpreter = Interpreter(str(tmp_path / "m.tflite"))
    ops = {op["op_name"] for op in interpreter._get_ops_details()}
    assert ops - {"DELEGATE"} == {"CONV_2D", "ADD", "MEAN", "FULLY_CONNECTED"}
    run = interpreter.get_signature_runner()
    (output,) = run(**dict.fromkeys(run.get_input_details(), X)).values()
    assert_close(output, model(X), 1e-4)


def test_onnx(model, tmp_path):
    import onnxruntime

    model.export(str(tmp_path / "m.onnx"), format="onnx", verbose=False)
    assert b"FastNorm" not in (tmp_path / "m.onnx").read_bytes()
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    assert_close(session.run(None, {session.get_inputs()[0].name: X})[0], model(X), 1e-4)
