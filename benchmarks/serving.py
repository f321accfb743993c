"""`Predictor` against dedicated runtimes, which run the same model exported to ONNX."""

import multiprocessing
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import inference
import keras
import numpy as np
import page
import steps
import transformer_models
from settings import over_fastest

from keras_fastnorm import Predictor, cgroups
from keras_fastnorm.tools.batch_size.memory import resident_mb
from keras_fastnorm.tools.cli.contenders import Contender

_MODELS = {"ResNet50": (1, 16), "MobileNetV2": (1,), "encoder": (1,)}
_RUNTIMES = ("Predictor", "ONNX Runtime", "OpenVINO")
_REQUESTS = 200

Answer = Callable[[np.ndarray], Any]


def _model(name: str) -> keras.Model:
    keras.utils.set_random_seed(0)
    return transformer_models.encoder()[0] if name == "encoder" else inference.model_of(name)


def _request(name: str, batch: int) -> np.ndarray:
    tokens = np.arange(batch * transformer_models.ENCODER_TOKENS, dtype=np.int32)
    return tokens.reshape(batch, -1) if name == "encoder" else inference.images(batch)


def _loader(runtime: str, name: str, folder: str, x: np.ndarray) -> Callable[[], Answer]:
    """With the imports done, and for us with the Keras model made."""
    path = str(Path(folder, f"{name}.onnx"))
    if runtime == "Predictor":
        model = _model(name)
        return lambda: Predictor(model)
    import onnxruntime
    import openvino

    def with_onnxruntime() -> Answer:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = cgroups.cores()
        session = onnxruntime.InferenceSession(path, options)
        key = session.get_inputs()[0].name
        return lambda x: session.run(None, {key: x})[0]

    def with_openvino() -> Answer:
        core, own = openvino.Core(), threading.local()
        model = core.read_model(path)
        model.reshape(x.shape)
        compiled = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})

        def answer(x: np.ndarray) -> Any:
            own.request = getattr(own, "request", None) or compiled.create_infer_request()
            return own.request.infer(x, share_inputs=True)[0]

        return answer

    return with_openvino if runtime == "OpenVINO" else with_onnxruntime


def step(runtime: str, name: str, folder: str, batch: int) -> Callable[[], float]:
    x = _request(name, batch)
    answer = _loader(runtime, name, folder, x)()
    return lambda: float(np.abs(answer(x)).mean())


def _export(name: str, folder: str) -> None:
    model = _model(name)
    for layer in model.layers:
        if getattr(layer, "activation", None) is keras.activations.gelu:  # ONNX has no erfc
            layer.activation = lambda x: x * (keras.ops.erf(x / 2**0.5) + 1) * 0.5
    inference.export(model, str(Path(folder, f"{name}.onnx")), _request(name, 1))


def speed() -> str:
    rows = []
    for name, batches in _MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            _export(name, folder)
            for batch in batches:
                own = {"name": name, "folder": folder, "batch": batch}
                entries = {r: Contender("serving:step", {"runtime": r, **own}) for r in _RUNTIMES}
                ours, *peers = found = list(steps.race(entries, 9).values())
                np.testing.assert_allclose([r.first_loss for r in peers], ours.first_loss, 1e-3)
                gain = over_fastest((peer.seconds for peer in peers), ours.seconds)
                rows.append([name, batch, *map(steps.ms, found), gain])
    header = ["model", "batch", *(f"{runtime}, ms" for runtime in _RUNTIMES)]
    return page.table([*header, "our speed over the faster peer's"], rows)


def _latencies(runtime: str, name: str, folder: str) -> list[str]:
    x = _request(name, 1)
    load = _loader(runtime, name, folder, x)
    before, start = resident_mb(), time.perf_counter()
    (answer := load())(x)
    first, cells = time.perf_counter() - start, []

    def timed(_: int) -> float:
        start = time.perf_counter()
        answer(x)
        return 1e3 * (time.perf_counter() - start)

    for callers in (1, 4):
        with ThreadPoolExecutor(callers) as pool:
            times = list(pool.map(timed, range(_REQUESTS)))
        cells.append(" / ".join(f"{ms:.1f}" for ms in np.percentile(times, [50, 99])))
    return [*cells, f"{first:.2f}", f"{resident_mb() - before:,.0f}"]


def latency() -> str:
    rows = []
    for name in _MODELS:
        with tempfile.TemporaryDirectory() as folder:
            _export(name, folder)
            for runtime in _RUNTIMES:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    rows.append(
                        [name, runtime, *pool.submit(_latencies, runtime, name, folder).result()]
                    )
    header = ["model", "runtime", "one caller, median / 99th percentile, ms", "four callers"]
    return page.table([*header, "first answer, s", "memory, MiB"], rows)
