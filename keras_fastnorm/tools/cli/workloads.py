"""One step of a named or a saved model, on stock Keras or with the callback added."""

import difflib
import inspect
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_fastnorm import hardware
from keras_fastnorm.callbacks import FastNormCallback
from keras_fastnorm.compat import graph_api, keras_api
from keras_fastnorm.layers import FusedBatchNormalization
from keras_fastnorm.tools.cli import model_files
from keras_fastnorm.tools.cli.contenders import Contender
from keras_fastnorm.tools.to_stock import to_stock

MODES = ("graph", "eager", "xla")
_SAMPLED = 4096
PRECISIONS = ("float32", "mixed_float16", "mixed_bfloat16", "auto")


@dataclass(frozen=True)
class Workload:
    model: str
    batch_size: int = 16
    image_size: int | None = None
    mode: str = "graph"
    precision: str = "float32"
    work: str = "train"
    imports: Sequence[str] = ()

    def checked(self) -> "Workload":
        """A copy with the model's name as Keras spells it. Raises ValueError if there is none."""
        if self.model.endswith(".keras"):
            if not Path(self.model).is_file():
                raise ValueError(f"Expected --model to be a file. Not found: {self.model}")
            return self
        functions = inspect.getmembers(keras.applications, inspect.isfunction)
        names = {name.lower(): name for name, _ in functions}
        if self.model.lower() in names:
            return replace(self, model=names[self.model.lower()], image_size=self.image_size or 224)
        close = difflib.get_close_matches(self.model.lower(), names, cutoff=0.3) or ["resnet50"]
        raise ValueError(
            "Expected --model to be a .keras file, or a name in keras.applications such as "
            f"{' or '.join(names[name] for name in close)}. Received: {self.model}"
        )

    def contender(self, fused: bool, **environment: str) -> Contender:
        return Contender(f"{__name__}:make_step", {"fused": fused, **asdict(self)}, environment)


def default_mode() -> str:
    """The mode that `compile` chooses when it is given no options."""
    return "xla" if hardware.is_tensorflow_on_a_gpu() else "graph"


def resolved(precision: str) -> str:
    return hardware.best_precision() if precision == "auto" else precision


def make_step(fused: bool, **fields: Any) -> "Step":
    workload = Workload(**fields)
    keras.utils.set_random_seed(0)
    return Step(load(workload, fused), workload, fused)


def load(workload: Workload, fused: bool) -> keras.Model:
    if not workload.model.endswith(".keras"):
        shape = [workload.image_size or 224] * 2
        shape.insert(0 if keras.config.image_data_format() == "channels_first" else 2, 3)
        # Untrained, its probabilities are all equal, and would hide any error in the logits.
        last = {"classifier_activation": None} if workload.work == "predict" else {}
        make = getattr(keras.applications, workload.model)
        return make(weights=None, input_shape=tuple(shape), **last)
    model = model_files.load(workload.model, workload.imports)
    if graph_api.inner_graph(model) is None:
        raise ValueError("Expected a Functional or Sequential model, whose inputs are known.")
    if any(isinstance(x, FusedBatchNormalization) for x in keras_api.all_layers(model)):
        model = model if fused else to_stock(model)
    _reseed(model)
    return model


def _reseed(model: keras.Model) -> None:
    """Makes both sides' dropout layers draw the same numbers."""
    for layer in keras_api.all_layers(model):
        generator = getattr(layer, "seed_generator", None)
        if isinstance(generator, keras.random.SeedGenerator):
            generator.state.assign([sum(layer.name.encode()), 0])


class Step:
    """A step on one random batch, by default of SGD. The first includes the callback's work.

    A call returns the loss. In prediction, the first returns the outputs' RMS, and later ones 0.

    Attributes:
        samples: Some values of each of the first step's outputs, or of its last kernel's gradient.
            An untrained model's loss hardly depends on what its layers compute, but these do.
    """

    def __init__(
        self,
        model: keras.Model,
        workload: Workload,
        fused: bool,
        optimizer: keras.Optimizer | None = None,
    ) -> None:
        self.model, self._trains, self._is_first = model, workload.work == "train", True
        self.samples: list[list[float]] = []
        self._x, self._y, loss = _task(model, workload)
        # JAX has no graph but XLA's, and PyTorch none but torch.compile's.
        mode = workload.mode
        jit = mode == "xla" or (mode, keras.backend.backend()) == ("graph", "jax")
        optimizer = optimizer or keras.optimizers.SGD(1e-4, momentum=0.9)
        model.compile(optimizer, loss, run_eagerly=mode == "eager", jit_compile=jit)
        # Both sides get one precision, which the callback's own "auto" would not promise.
        precision = resolved(workload.precision)
        self._callback = FastNormCallback(precision) if fused else None
        if not fused and precision != "float32":
            self._callback = FastNormCallback(precision, False, convert=False, fuse_optimizer=False)

    def __call__(self) -> float:
        is_first, self._is_first = self._is_first, False
        if is_first and self._callback:
            self._callback.set_model(self.model)
        if self._trains:
            loss = self.model.train_on_batch(self._x, self._y, return_dict=True)["loss"]
            if is_first:  # after one step, SGD's momentum is in proportion to the gradient
                momentums = getattr(self.model.optimizer, "momentums", [])
                self.samples = list(map(_sample, [m for m in momentums if m.ndim > 1][-1:]))
            return float(loss)
        outputs = keras.tree.flatten(self.model.predict_on_batch(self._x))
        if not is_first:
            return 0.0
        self.samples = list(map(_sample, outputs))
        return sum(float(np.mean(np.float64(y) ** 2) ** 0.5) for y in outputs)


def _sample(tensor: Any) -> list[float]:
    values = np.ravel(keras.ops.convert_to_numpy(tensor))
    places = np.random.default_rng(0).integers(0, values.size or 1, min(values.size, _SAMPLED))
    return [float(value) for value in values[places]] or [0.0]


def _task(model: keras.Model, workload: Workload) -> tuple[Any, Any, str]:
    rng = np.random.default_rng(0)

    def sample(spec: keras.KerasTensor) -> np.ndarray:
        shape = [workload.batch_size, *(n or workload.image_size or 224 for n in spec.shape[1:])]
        if keras.backend.is_float_dtype(spec.dtype):
            return rng.random(shape, np.float32)
        if spec.dtype == "string":
            raise ValueError(f"Expected numeric inputs. Received: {spec.name}, of strings")
        return rng.integers(0, 2, shape).astype(spec.dtype)

    graph = graph_api.inner_graph(model)
    x = keras.tree.map_structure(sample, graph_api.input_structure(graph))
    first = max(keras.tree.flatten(x), key=np.ndim)
    if workload.image_size and workload.image_size not in first.shape[1:]:
        raise ValueError(
            f"Expected --image_size to fit the model's input, {first.shape[1:]}. "
            f"Received: {workload.image_size}"
        )
    if not workload.model.endswith(".keras"):
        labels = rng.integers(0, model.output_shape[-1], (len(first), *model.output_shape[1:-1]))
        return x, labels, "sparse_categorical_crossentropy"
    specs = keras.tree.map_structure(lambda a: keras.KerasTensor(a.shape, a.dtype.name), x)
    outputs = model.compute_output_spec(specs)
    return x, keras.tree.map_structure(lambda y: rng.random(y.shape, np.float32), outputs), "mse"
