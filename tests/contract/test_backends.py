"""The package needs only the backend in use, and its files move between backends."""

import numpy as np
import pytest
from support import BACKEND, images, randomize, residual_network, run_python


@pytest.mark.skipif(BACKEND == "tensorflow", reason="it is the backend")
def test_everything_works_without_tensorflow():
    script = """
        import sys
        sys.modules["tensorflow"] = None
        import keras_fastnorm as fastnorm
        from support import LOSS, images, norm_rows, residual_network
        for fused in (False, True):
            model = residual_network(fused)
            model.compile(fastnorm.FusedOptimizer("adam"), LOSS)
            fastnorm.setup()
            model.fit(*images(4), callbacks=[fastnorm.FastNormCallback()], verbose=0)
            stock = fastnorm.to_stock(fastnorm.revert(model))
            print(len(norm_rows(model)), len(stock.layers))
        print(fastnorm.find_batch_size(model, *images(2), max_batch_size=2))
    """
    assert run_python(script).split() == ["5", "20", "5", "20", "2"]


def test_a_saved_model_loads_on_the_next_backend(tmp_path):
    """In a ring, so that each backend both writes and reads."""
    other = {"tensorflow": "jax", "jax": "torch", "torch": "tensorflow"}[BACKEND]
    model, x = randomize(residual_network(fused=True)), images()[0]
    model.save(tmp_path / "m.keras")
    np.savez(tmp_path / "data.npz", x=x, y=model.predict(x, verbose=0))
    script = """
        import sys, keras, keras_fastnorm, numpy as np
        model, data = keras.saving.load_model(sys.argv[1]), np.load(sys.argv[2])
        np.testing.assert_allclose(model.predict(data["x"], verbose=0), data["y"], atol=1e-4)
        print(keras.backend.backend(), type(model.get_layer("a2")).__qualname__)
    """
    printed = run_python(script, tmp_path / "m.keras", tmp_path / "data.npz", KERAS_BACKEND=other)
    assert printed.split() == [other, "FusedBatchNormalization"]
