"""Transformers: their steps, their memory on long sequences, and KerasHub's pretrained ones."""

import itertools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import page
from settings import better, on_and_off
from steps import ALL_BACKENDS, SIDES, gains, ms, race

from keras_fastnorm.tools.cli.contenders import Contender, Result
from keras_fastnorm.tools.timing.pairing import ratio

_MODELS = {"encoder": "Encoder", "decoder": "Decoder", "decoder_from_ops": "Decoder from ops"}
COLUMNS = ("stock, ms", "fused, ms", "speed-up", "first call, s", "peak memory, MiB")
_BUILD = Path(__file__).resolve().parents[1] / "build"


def sides(factory: str, backend: str, path: str = "", **arguments: Any) -> dict[str, Contender]:
    own = {"KERAS_BACKEND": backend, "PYTHONPATH": path + os.environ["PYTHONPATH"]}
    both = {s: Contender(factory, {**arguments, "fused": s == "fused"}, own) for s in SIDES}
    return on_and_off(both) if backend == "tensorflow" else both


def cells(found: dict[str, Result]) -> list[str]:
    return [*(ms(found[better(found, side)]) for side in SIDES), *gains(found)]


def beside_pytorch(factory: str, peer: str, models: dict[str, str], backends: Iterable[str]) -> str:
    rows = []
    for backend, (name, title) in itertools.product(backends, models.items()):
        entries = sides(factory, backend, name=name)
        if not name.endswith("from_ops"):
            entries["plain"] = Contender(peer, {"name": name}, {"KERAS_BACKEND": "torch"})
        found = race(entries, 7)
        plain, ours = found.get("plain"), found[better(found, "fused")]
        gain = f"{ms(plain)} ms; {ratio(plain.seconds, ours.seconds)}" if plain else ""
        rows.append([title, ALL_BACKENDS[backend], *cells(found), gain])
    return page.table(["model", "backend", *COLUMNS, "plain PyTorch"], rows)


def steps(backends: Iterable[str] = ALL_BACKENDS) -> str:
    return beside_pytorch("transformer_models:step", "sequence_peers:step", _MODELS, backends)


def _peak(backend: str, **arguments: Any) -> float:
    alone = Contender("transformer_models:step", arguments, {"KERAS_BACKEND": backend})
    return race({"": alone}, 1)[""].peak_mb


def memory() -> str:
    cases = {"long_sequence": (410, 4100), "large_head": (1, 2050)}
    rows = []
    for backend, title in ALL_BACKENDS.items():
        rows.append([title])
        for name, counts in cases.items():
            pairs = itertools.product((False, True), counts)
            peaks = [_peak(backend, name=name, fused=fused, count=n) for fused, n in pairs]
            rows[-1].append(f"{peaks[1] - peaks[0]:,.0f} → **{peaks[3] - peaks[2]:,.0f}**")
    header = ["added peak memory, MiB", "from 410 tokens to 4,100", "2,050 tokens of 50,000 words"]
    return page.table(header, rows)


def hub() -> str:
    path = "".join(f"{_BUILD / folder}{os.pathsep}" for folder in ("keras-3.15.1", "hub"))
    rows = []
    for name in ("DistilBERT", "distilgpt2", "distilgpt2 with LoRA"):
        found = race(sides("hub_models:training", "tensorflow", path, name=name), 5)
        rows.append([f"{name}, a step", "TensorFlow", *cells(found)])
    for backend, title in ALL_BACKENDS.items():
        found = race(sides("hub_models:generation", backend, path), 7)
        if len({result.first_loss for result in found.values()}) > 1:
            raise RuntimeError(f"The tokens differ on {title}.")
        rows.append(["distilgpt2, `generate`", title, *cells(found)])
    return page.table(["work", "backend", *COLUMNS], rows)
