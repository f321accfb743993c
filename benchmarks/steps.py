"""Whole training steps, each contender in a process of its own."""

import functools
import itertools
import statistics
import sys
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace

import page

from keras_fastnorm import hardware
from keras_fastnorm.cli import bench, contenders, doctor
from keras_fastnorm.cli.contenders import Contender, Result
from keras_fastnorm.cli.pairing import ratio
from keras_fastnorm.cli.workloads import Workload
from keras_fastnorm.native import library

_ROUNDS = 5
_APPLICATIONS = ("ResNet50", "MobileNetV2", "EfficientNetB0", "DenseNet121")
# Those in lower case are in networks.py.
_BATCHES = {
    **{"ResNet50": 16, "MobileNetV2": 16, "EfficientNetB0": 16, "Xception": 8, "ConvNeXtTiny": 4},
    **{"unet": 8, "group_norm_unet": 8, "resnet_1d": 32, "convnet_3d": 8, "vit": 16},
}
_BACKENDS = {"torch": "PyTorch", "jax": "JAX"}
EITHER_SETTING = (
    "stock, ms, oneDNN on / off",
    "fused, the same",
    "best over best",
    "fused, off over on",
)
_PAIR = ("stock, ms", "fused, ms", "speed-up", "first step, s", "peak memory, MiB")


def machine() -> str:
    import torch

    found = doctor.environment() | {"torch": torch.__version__, "kernels": library.require().isa}
    return page.table(list(found), [list(found.values())])


def _ms(result: Result) -> str:
    return f"{1000 * statistics.median(result.seconds):,.0f}"


def race(entries: Mapping[str, Contender], rounds: int = _ROUNDS) -> dict[str, Result]:
    results = contenders.race(entries, rounds)
    print({name: _ms(result) for name, result in results.items()}, file=sys.stderr, flush=True)
    return results


def _pair(results: dict[str, Result]) -> list[str]:
    stock, fused = results["stock"], results["fused"]
    if not bench.same_loss(stock, fused, "float32"):
        raise RuntimeError(f"The losses differ: {stock.first_loss} and {fused.first_loss}.")
    first = fused.first_seconds / stock.first_seconds
    return [
        *(_ms(stock), _ms(fused), f"**{ratio(stock.seconds, fused.seconds)}**"),
        f"{stock.first_seconds:.1f} → {fused.first_seconds:.1f} ({first:.2f}x)",
        f"{stock.peak_mb:,.0f} → {fused.peak_mb:,.0f}",
    ]


def _sides(workload: Workload, **environment: str) -> dict[str, Contender]:
    return {side: workload.contender(side == "fused", **environment) for side in ("stock", "fused")}


def _own(factory: str, **arguments: object) -> dict[str, Contender]:
    sides = ("stock", "fused")
    return {
        s: Contender(f"networks:{factory}", {"fused": s == "fused", **arguments}) for s in sides
    }


def applications() -> str:
    rows, peer_rows, bars = [], [], {}
    for name in _APPLICATIONS:
        workload = Workload(name, 16, 224)
        peers = {
            "tf_keras": Contender("peers:tf_keras_step", asdict(workload)),
            "PyTorch": Contender("peers:torch_step", asdict(workload), {"KERAS_BACKEND": "torch"}),
            "no norms": Contender("networks:step_without_norms", asdict(workload)),
        }
        results = race(_sides(workload) | peers)
        rows.append([name, *_pair(results)])
        ours = results["fused"].seconds
        peer_rows.append(
            [name, *(f"{_ms(results[p])} ms; {ratio(results[p].seconds, ours)}" for p in peers)]
        )
        shown = {"Keras 3": "stock", "tf_keras": "tf_keras", "PyTorch": "PyTorch"}
        bars[name] = {
            label: ratio(results["stock"].seconds, results[key].seconds)
            for label, key in (shown | {"Keras 3 + keras_fastnorm": "fused"}).items()
        }
    title = f"Training step, batch 16, 224 px, float32, on a CPU ({hardware.cpu_name()})"
    page.chart(bars, page.DOCS / "speedup.png", title)
    return "\n\n".join(
        [
            page.table(["model", *_PAIR], rows),
            "Each peer's step, and how many times as long as the fused one it takes:",
            page.table(["model", "tf_keras", "PyTorch", "stock with no norms"], peer_rows),
        ]
    )


def on_and_off(sides: Mapping[str, Contender]) -> dict[str, Contender]:
    return {
        f"{side} {name}": replace(contender, environment={"TF_ENABLE_ONEDNN_OPTS": flag})
        for side, contender in sides.items()
        for name, flag in (("on", "1"), ("off", "0"))
    }


def _better(results: Mapping[str, Result], side: str) -> Result:
    return min(
        results[f"{side} on"], results[f"{side} off"], key=lambda r: statistics.median(r.seconds)
    )


def with_either_setting(sides: Mapping[str, Contender]) -> list[object]:
    found = race(on_and_off(sides), 7)
    times = [f"{_ms(found[f'{side} on'])} / {_ms(found[f'{side} off'])}" for side in sides]
    best = _pair({side: _better(found, side) for side in sides})[2]
    cells: list[object] = [
        *times,
        best,
        ratio(found["fused off"].seconds, found["fused on"].seconds),
    ]
    print(page.row(cells), file=sys.stderr, flush=True)
    return cells


def layer_types(names: Iterable[str] = _BATCHES) -> str:
    rows = []
    for name in names:
        size, own = _BATCHES[name], name.islower()
        sides = (
            _own("own_step", name=name, batch_size=size)
            if own
            else _sides(Workload(name, size, 224))
        )
        rows.append([name, size, *with_either_setting(sides)])
    return f"{where()}\n\n{page.table(['model', 'batch', *EITHER_SETTING], rows)}"


def growth() -> str:
    rows = []
    for name in _APPLICATIONS[:2]:
        small, large = (race(_sides(Workload(name, size, 224)), 1) for size in (4, 32))
        stock, fused = ((large[s].peak_mb - small[s].peak_mb) / 28 for s in ("stock", "fused"))
        rows.append([name, f"{stock:.0f} → {fused:.0f} ({fused / stock:.2f}x)"])
    return page.table(["model", "peak MiB per added image, from batch 4 to 32"], rows)


def modes() -> str:
    def example(mode: str) -> dict[str, Contender]:
        return _own("example_step", **asdict(Workload("example", 16, 224, mode)))

    cases = {
        "ResNet50, eager": _sides(Workload("ResNet50", 16, 224, "eager")),
        "ResNet50, 32 px, batch 64": _sides(Workload("ResNet50", 64, 32)),
        "the trainers' ResNet-50": example("graph"),
        "the trainers' ResNet-50, eager": example("eager"),
    }
    return page.table(["case", *_PAIR], [[name, *_pair(race(c, 3))] for name, c in cases.items()])


def batches() -> str:
    rows, scalings = [], []
    for name in _APPLICATIONS:
        small = race(_sides(Workload(name, 4, 224)), 3)
        rows.append([name, 4, *_pair(small)])
        if name not in ("ResNet50", "MobileNetV2"):
            continue
        large = race(_sides(Workload(name, 32, 224)), 2)
        rows.append([name, 32, *_pair(large)])
        both = race({str(n): Workload(name, n, 224).contender(True) for n in (16, 160)}, 2)
        scaling = ratio([t / 10 for t in both["160"].seconds], both["16"].seconds)
        scalings.append([name, scaling])
    header = ["model", "fused time per image, batch 160 over 16"]
    return f"{page.table(['model', 'batch', *_PAIR], rows)}\n\n{page.table(header, scalings)}"


def without_norms() -> str:
    cases = [("alexnet", 16, ""), ("alexnet", 64, ""), ("googlenet", 4, ""), ("googlenet", 16, "")]
    cases += [("smallnet", 64, ""), ("smallnet", 256, ""), ("transformer", 16, "adamw")]
    rows = []
    for name, size, optimizer in cases:
        results = race(_own("own_step", name=name, batch_size=size, optimizer=optimizer), 7)
        rows.append([name + f" ({optimizer})" * bool(optimizer), size, *_pair(results)])
    return page.table(["model", "batch", *_PAIR], rows)


def where() -> str:
    return f"On {hardware.cpu_name()}, with the {library.require().isa} kernels."


def backends() -> str:
    rows = []
    for model, (backend, name) in itertools.product(_APPLICATIONS[:3], _BACKENDS.items()):
        large = race(_sides(Workload(model, 16, 224), KERAS_BACKEND=backend), 2)
        small = race(_sides(Workload(model, 4, 224), KERAS_BACKEND=backend), 1)
        stock, ours = ((large[s].peak_mb - small[s].peak_mb) / 12 for s in ("stock", "fused"))
        rows.append([model, name, *_pair(large), f"{stock:.0f} → {ours:.0f} ({ours / stock:.2f}x)"])
    table = page.table(["model", "backend", *_PAIR, "MiB per added image"], rows)
    return f"At batch 16. {where()}\n\n{table}"


def against_tensorflow() -> str:
    rows = []
    for model in _APPLICATIONS[:3]:
        contender = functools.partial(Workload(model, 16, 224).contender, True)
        found = race({b: contender(KERAS_BACKEND=b) for b in ("tensorflow", *_BACKENDS)}, 11)
        shares = (ratio(found["tensorflow"].seconds, found[b].seconds) for b in _BACKENDS)
        rows.append([model, _ms(found["tensorflow"]), *shares])
    table = page.table(["model", "TensorFlow, ms", *_BACKENDS.values()], rows)
    return f"At batch 16. {where()}\n\n{table}"
