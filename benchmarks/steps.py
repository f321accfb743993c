"""Whole steps, each contender in a process of its own."""

import itertools
import statistics
import sys
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace

import page
from settings import better, on_and_off

from keras_fastnorm.native import library
from keras_fastnorm.tools.cli import bench, contenders, doctor
from keras_fastnorm.tools.cli.contenders import Contender, Result
from keras_fastnorm.tools.cli.workloads import Workload
from keras_fastnorm.tools.timing.pairing import ratio

SIDES = ("stock", "fused")
MAIN_MODELS = ("ResNet50", "MobileNetV2")
# Those in lower case are in networks.py.
_BATCHES = {
    **{"ResNet50": 16, "MobileNetV2": 16, "EfficientNetB0": 16, "DenseNet121": 8, "Xception": 8},
    **{"ConvNeXtTiny": 4, "unet": 8, "group_norm_unet": 8, "resnet_1d": 32, "convnet_3d": 8},
    **{"vit": 16, "transformer": 16, "alexnet": 16, "googlenet": 16, "smallnet": 64},
}
BACKENDS = {"jax": "JAX", "torch": "PyTorch"}
ALL_BACKENDS = {"tensorflow": "TensorFlow", **BACKENDS}
_GAINS = ("speed-up", "first step, s", "peak memory, MiB")
EITHER_SETTING = ("stock, ms, on / off", "fused, ms, on / off", *_GAINS, "fused, off over on")


def machine() -> str:
    import jax
    import torch

    found = doctor.environment() | {"jax": jax.__version__, "torch": torch.__version__}
    del found["oneDNN"]
    return page.table([*found, "kernels"], [[*found.values(), library.require().isa]])


def ms(*results: Result) -> str:
    times = [1000 * statistics.median(result.seconds) for result in results]
    return " / ".join(f"{time:,.{int(time < 100)}f}" for time in times)


def race(entries: Mapping[str, Contender], rounds: int) -> dict[str, Result]:
    results = contenders.race(entries, rounds)
    print({name: ms(result) for name, result in results.items()}, file=sys.stderr, flush=True)
    return results


def gains(results: Mapping[str, Result]) -> list[str]:
    stock, fused = (results[better(results, side)] for side in SIDES)
    if not bench.same_loss(stock, fused, "float32"):
        raise RuntimeError(f"The results differ: {stock.first_loss} and {fused.first_loss}.")
    return [
        f"**{ratio(stock.seconds, fused.seconds)}**",
        f"{stock.first_seconds:.1f} → {fused.first_seconds:.1f}",
        f"{stock.peak_mb:,.0f} → {fused.peak_mb:,.0f}",
    ]


def _sides(workload: Workload, **environment: str) -> dict[str, Contender]:
    if workload.model.islower():
        own = {side: {"fused": side == "fused", **asdict(workload)} for side in SIDES}
        return {side: Contender("networks:own_step", own[side]) for side in SIDES}
    return {side: workload.contender(side == "fused", **environment) for side in SIDES}


def with_either_setting(sides: Mapping[str, Contender], rounds: int = 3) -> list[object]:
    found = race(on_and_off(sides), rounds)
    times = [ms(found[f"{side} on"], found[f"{side} off"]) for side in SIDES]
    return [*times, *gains(found), ratio(found["fused off"].seconds, found["fused on"].seconds)]


def training(names: Iterable[str] = _BATCHES) -> str:
    rows = [
        [name, _BATCHES[name], *with_either_setting(_sides(Workload(name, _BATCHES[name])))]
        for name in names
    ]
    return page.table(["model", "batch", *EITHER_SETTING], rows)


def peers() -> str:
    rows, names = [], ("tf_keras", "PyTorch", "`torch.compile`")
    for model in MAIN_MODELS:
        workload = Workload(model, 16, 224)
        old = Contender("peers:tf_keras_step", asdict(workload))
        entries = on_and_off({"fused": workload.contender(True), names[0]: old})
        for name, mode in zip(names[1:], ("eager", "xla"), strict=True):
            fields = asdict(replace(workload, mode=mode))
            entries[name] = Contender("peers:torch_step", fields, {"KERAS_BACKEND": "torch"})
        found = race(entries, 5)
        ours, *others = (found[better(found, name)] for name in ("fused", *names))
        rows.append([model, *(f"{ms(x)} ms; {ratio(x.seconds, ours.seconds)}" for x in others)])
    return page.table(["model", *names], rows)


def batches() -> str:
    rows = []
    for model in MAIN_MODELS:
        small, large = (race(on_and_off(_sides(Workload(model, n))), 2) for n in (4, 32))
        chosen = (better(large, side) for side in SIDES)
        stock, fused = ((large[name].peak_mb - small[name].peak_mb) / 28 for name in chosen)
        growth = f"{stock:.0f} → {fused:.0f} ({fused / stock:.2f}x)"
        rows.append([model, gains(small)[0], gains(large)[0], growth])
    return page.table(["model", "speed-up, batch 4", "batch 32", "peak MiB per added image"], rows)


def modes() -> str:
    cases = {
        "ResNet50, eager, batch 8": Workload("ResNet50", 8, mode="eager"),
        "ResNet50, 32 px, batch 64": Workload("ResNet50", 64, 32),
        "the trainers' ResNet-50, batch 8": Workload("example", 8),
    }
    rows = [[name, *with_either_setting(_sides(case), 3)] for name, case in cases.items()]
    return page.table(["case", *EITHER_SETTING], rows)


def backends() -> str:
    rows = []
    for work, model, backend in itertools.product(("train", "predict"), MAIN_MODELS, BACKENDS):
        workload = Workload(model, 16, work=work)
        reference = on_and_off({"ours": workload.contender(True)}) if work == "train" else {}
        found = race(_sides(workload, KERAS_BACKEND=backend) | reference, 3)
        cells = [work, model, BACKENDS[backend], *(ms(found[side]) for side in SIDES)]
        share = reference and ratio(found[better(found, "ours")].seconds, found["fused"].seconds)
        rows.append([*cells, *gains(found), share or ""])
    header = ["work", "model", "backend", "stock, ms", "fused, ms", *_GAINS]
    return page.table([*header, "share of our speed on TensorFlow"], rows)
