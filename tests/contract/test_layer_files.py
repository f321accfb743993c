"""What the layer stores, and what it loads."""

import pickle
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers
from packaging.version import Version
from support import assert_close, images, normal, randomize, residual_network, run_python

from keras_fastnorm import FusedBatchNormalization, convert, revert, to_stock

STORED = Path(__file__).parents[1] / "stored"
X = normal((2, 4, 4, 2))


def plain(norm):
    return keras.Sequential(
        [keras.Input((8, 8, 3)), norm(), layers.Conv2D(4, 3), norm(scale=False), layers.ReLU()]
    )


@pytest.mark.parametrize("order", [1, -1])
def test_weights_files_are_interchangeable_with_stock(tmp_path, order):
    source, target = [plain(layers.BatchNormalization), plain(FusedBatchNormalization)][::order]
    randomize(source).save_weights(tmp_path / "m.weights.h5")
    target.load_weights(tmp_path / "m.weights.h5")
    assert_close(target(images()[0]), source(images()[0]))


def saved(model, tmp_path):
    model.save(tmp_path / "m.keras")
    return keras.saving.load_model(tmp_path / "m.keras")


def cloned(model, _):
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    return clone


@pytest.mark.parametrize("copy", [saved, cloned, lambda m, _: pickle.loads(pickle.dumps(m))])
def test_round_trip(tmp_path, copy):
    model = randomize(residual_network(fused=True))
    loaded = copy(model, tmp_path)
    assert type(loaded.get_layer("a2")) is FusedBatchNormalization
    assert_close(loaded(images()[0]), model(images()[0]), 0)


def test_a_layer_as_the_activation(tmp_path):
    norm = FusedBatchNormalization(activation=layers.PReLU("ones", shared_axes=[1, 2]))
    model = randomize(keras.Sequential([keras.Input((8, 8, 3)), norm]))
    norm.activation.alpha.assign(norm.activation.alpha * 0.3)
    assert_close(saved(model, tmp_path)(images()[0]), model(images()[0]), 0)


def test_the_stored_names_never_change():
    config = keras.saving.serialize_keras_object(FusedBatchNormalization(activation="relu"))
    assert config["class_name"] == "BatchNormalization"
    assert config["registered_name"] == "keras_fastnorm>FusedBatchNormalization"
    assert config["config"]["activation"] == "relu"


def test_stock_files_still_load_as_stock(tmp_path):
    loaded = saved(plain(layers.BatchNormalization), tmp_path)
    assert type(loaded.layers[0]) is layers.BatchNormalization


needs_the_writers_keras = pytest.mark.skipif(
    Version(keras.__version__) < Version("3.16"), reason="Keras can't read a newer Keras' layers"
)


@needs_the_writers_keras
def test_a_file_from_the_first_release_opens_whole():
    model = keras.saving.load_model(STORED / "0.1.0.keras")
    assert type(model.get_layer("norm")) is FusedBatchNormalization
    assert int(model.optimizer.iterations.numpy()) == 1
    assert_close(model(np.float32([[1, 2, 3]])), np.float32([[2.508836, 4.033342, 4.243467]]))


class Network:
    """Writes one network in stock or in fused layers. Its forms make their layers in one order."""

    def __init__(self, body, form, named=False):
        self.form, self.named, self.parts = form, named, []
        inputs = keras.Input(X.shape[1:])
        self.model = keras.Model(inputs, body(self, inputs))

    def part(self, cls, *args, **kwargs):
        name = f"part{len(self.parts)}" if self.named else None
        self.parts.append(cls(*args, name=name, **kwargs))
        return self.parts[-1]

    def conv(self, x, size=1):
        return self.part(layers.Conv2D, 2, size, padding="same", use_bias=False)(x)

    def norm(self, x, residual=None, relu=False):
        if self.form == "fused":
            norm = self.part(FusedBatchNormalization, activation="relu" if relu else None)
            return norm(x) if residual is None else norm(x, residual=residual)
        cls = FusedBatchNormalization if self.form == "one for one" else layers.BatchNormalization
        x = self.part(cls)(x)
        if residual is not None and self.form == "ops":
            return keras.ops.relu(x + residual)
        if residual is not None:
            x = layers.Add()([residual, x] if self.form == "shortcut first" else [x, residual])
        return layers.ReLU()(x) if relu else x

    def weights(self):
        return [w.numpy() for part in self.parts for w in part.weights]

    def randomized(self):
        for seed, weight in enumerate(w for part in self.parts for w in part.weights):
            weight.assign(np.abs(normal(weight.shape, seed)))
        return self


def bottleneck(net, x, size=1):
    shortcut = net.norm(net.conv(x))
    return net.norm(net.conv(x, size), shortcut, relu=True)


def basic_block(net, x):
    """The shapes of its kernels tell the branches apart."""
    return bottleneck(net, x, size=3)


def identity_block(net, x):
    return net.norm(net.conv(net.norm(net.conv(x), relu=True)), x, relu=True)


def branches(net, x):
    """No residual: a merged activation alone makes the second branch as short as the first."""
    return layers.Concatenate()([net.norm(net.conv(x)), net.norm(net.conv(x), relu=True)])


def even_branches(net, x):
    return layers.Concatenate()([net.norm(net.conv(x), relu=True) for _ in range(2)])


def nested(net, x):
    inputs = keras.Input(X.shape[1:])
    return keras.Sequential([keras.Model(inputs, bottleneck(net, inputs))])(x)


def written(model, path):
    if path.name.endswith("json"):
        largest = max(w.numpy().nbytes for w in model.weights)
        model.save_weights(path, max_shard_size=2 * largest / 2**30)
    elif path.name.endswith("weights.h5"):
        model.save_weights(path)
    else:
        model.save(path)
    return path


def refused():
    return pytest.raises(ValueError, match="Load the file into the network that wrote it")


FILES = ["m.weights.h5", "m.weights.json", "m.keras", "m.h5"]


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(
    ("body", "file"),
    [
        *((bottleneck, file) for file in FILES),
        *((body, "m.weights.h5") for body in (basic_block, branches, nested)),
    ],
)
def test_a_file_in_another_order_is_refused(tmp_path, body, file, named):
    stock, fused = (Network(body, form, named).randomized() for form in ("stock", "fused"))
    with refused():
        fused.model.load_weights(written(stock.model, tmp_path / file))

    fused.randomized()
    copy = revert(convert(to_stock(fused.model)))
    with refused():
        copy.load_weights(written(fused.model, tmp_path / file))
    if file != "m.h5":  # Keras has no hook before it sets a legacy file's weights
        assert_close(copy(X), fused.model(X))


@pytest.mark.parametrize("named", [False, True])
def test_a_refused_load_stops_at_the_first_norm_even_with_skip_mismatch(tmp_path, named):
    def body(net, x):
        return bottleneck(net, net.norm(x, relu=True))

    path = written(Network(body, "stock", named).randomized().model, tmp_path / "m.weights.h5")
    fused = Network(body, "fused", named)
    before = fused.weights()
    with pytest.warns(UserWarning, match="Load the file into the network that wrote it"):
        fused.model.load_weights(path, skip_mismatch=True)
    np.testing.assert_equal(fused.weights(), before)


@pytest.mark.parametrize(
    ("source", "target", "named"), [("ops", "fused", True), ("fused", "one for one", False)]
)
def test_other_forms_of_the_network_are_refused(tmp_path, source, target, named):
    path = written(Network(bottleneck, source, named).model, tmp_path / "m.weights.h5")
    with refused():
        Network(bottleneck, target, named).model.load_weights(path)


def test_a_fused_file_fails_in_a_stock_network_without_this_package(tmp_path):
    written(Network(bottleneck, "stock").model, tmp_path / "stock.keras")
    written(Network(bottleneck, "fused").model, tmp_path / "fused.weights.h5")
    script = """
        import sys, keras
        model = keras.saving.load_model(f"{sys.argv[1]}/stock.keras")
        try:
            model.load_weights(f"{sys.argv[1]}/fused.weights.h5")
        except ValueError as error:
            print(error)
    """
    assert "expected 4 variables, but received 5" in run_python(script, tmp_path, package=False)


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize(
    ("body", "source", "target", "named"),
    [
        (bottleneck, "fused", "fused", False),
        (nested, "fused", "fused", False),
        (bottleneck, "stock", "one for one", False),
        (bottleneck, "one for one", "stock", False),
        (bottleneck, "shortcut first", "fused", True),
        (basic_block, "shortcut first", "fused", False),
        (basic_block, "fused", "shortcut first", False),
        (identity_block, "stock", "fused", False),
        (identity_block, "fused", "stock", False),
        (even_branches, "stock", "fused", False),
        (even_branches, "fused", "stock", False),
    ],
)
def test_a_file_in_the_same_order_loads(tmp_path, body, source, target, named, file):
    source, target = Network(body, source, named).randomized(), Network(body, target, named)
    target.model.load_weights(written(source.model, tmp_path / file))
    np.testing.assert_equal(target.weights(), source.weights())


@pytest.mark.parametrize(("body", "own"), [(bottleneck, True), (identity_block, False)])
def test_to_stock_loads_files_in_its_own_order(tmp_path, body, own):
    fused = Network(body, "fused").randomized().model
    copy = to_stock(Network(body, "fused").model)
    copy.load_weights(written(to_stock(fused) if own else fused, tmp_path / "m.weights.h5"))
    assert_close(copy(X), fused(X))


def test_lora_does_not_hide_the_order(tmp_path):
    source, target = Network(bottleneck, "fused").randomized(), Network(bottleneck, "fused")
    source.parts[0].enable_lora(1)
    target.parts[0].enable_lora(1)
    path = written(source.model, tmp_path / "m.weights.h5")
    target.model.load_weights(path)
    assert_close(target.model(X), source.model(X))
    with pytest.raises(ValueError, match="expected 4 variables"):
        Network(bottleneck, "stock").model.load_weights(path)


def two_classes(net, x):
    """Each class keeps its order, but the norms change places, and their slots look alike."""
    return layers.Concatenate()([net.part(layers.LayerNormalization)(x), net.norm(x, relu=True)])


def with_adam(net):
    net.model.compile("adam", "mse")
    net.model.optimizer.build(net.model.trainable_variables)
    return net


def test_optimizer_state_in_another_order_is_refused(tmp_path):
    stock = with_adam(Network(two_classes, "stock").randomized())
    path = written(stock.model, tmp_path / "m.weights.h5")
    fused = Network(two_classes, "fused")
    fused.model.load_weights(path)
    np.testing.assert_equal(fused.weights(), stock.weights())
    with refused():
        with_adam(fused).model.load_weights(path)


@pytest.mark.parametrize(
    "file", ["model.weights.h5", pytest.param("model.keras", marks=needs_the_writers_keras)]
)
def test_files_of_format_2_load_whole(file):
    """They hold a fused `bottleneck` with automatic names, after two steps of Adam."""
    path, expected = STORED / "format-2" / file, np.load(STORED / "format-2" / "expected.npz")
    if file == "model.keras":
        model = keras.saving.load_model(path)
    else:
        model = with_adam(Network(bottleneck, "fused")).model
        model.load_weights(path)
    state = [v.numpy() for v in (*model.weights, *model.optimizer.variables)]
    np.testing.assert_equal(state, [expected[f"arr_{i}"] for i in range(len(expected) - 1)])
    assert int(model.optimizer.iterations.numpy()) == 2
    assert_close(model(X), expected["y"])
    with refused():
        to_stock(model).load_weights(path)
