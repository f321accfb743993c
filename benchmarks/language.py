"""Transformers: their steps, their memory on long sequences, and KerasHub's pretrained ones."""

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
_BUILD = Path(__file__).resolve().parents[1] / "build"


def _sides(factory: str, backend: str, path: str = "", **arguments: Any) -> dict[str, Contender]:
    own = {"KERAS_BACKEND": backend, "PYTHONPATH": path + os.environ["PYTHONPATH"]}
    sides = {s: Contender(factory, {**arguments, "fused": s == "fused"}, own) for s in SIDES}
    return on_and_off(sides) if backend == "tensorflow" else sides


def _cells(found: dict[str, Result]) -> list[str]:
    return [*(ms(found[better(found, side)]) for side in SIDES), *gains(found)]


def steps(backends: Iterable[str] = ALL_BACKENDS) -> str:
    rows = []
    for backend in backends:
        for name, title in _MODELS.items():
            entries = _sides("transformer_models:step", backend, name=name)
            if name != "decoder_from_ops":
                entries["plain"] = Contender(
                    "transformer_peers:step", {"name": name}, {"KERAS_BACKEND": "torch"}
                )
            found = race(entries, 7)
            plain, ours = found.get("plain"), found[better(found, "fused")]
            peer = f"{ms(plain)} ms; {ratio(plain.seconds, ours.seconds)}" if plain else ""
            rows.append([title, ALL_BACKENDS[backend], *_cells(found), peer])
    header = ["model", "backend", "stock, ms", "fused, ms", "speed-up", "first step, s"]
    return page.table([*header, "peak memory, MiB", "plain PyTorch"], rows)


def memory() -> str:
    cases = {"long_sequence": (410, 4100), "large_head": (1, 2050)}
    rows = []
    for backend, title in ALL_BACKENDS.items():
        cells = []
        for name, counts in cases.items():
            own = {"KERAS_BACKEND": backend}
            peaks = [
                race(
                    {
                        "": Contender(
                            "transformer_models:step",
                            {"name": name, "fused": fused, "count": n},
                            own,
                        )
                    },
                    1,
                )[""].peak_mb
                for fused in (False, True)
                for n in counts
            ]
            cells.append(f"{peaks[1] - peaks[0]:,.0f} → **{peaks[3] - peaks[2]:,.0f}**")
        rows.append([title, *cells])
    return page.table(
        ["added peak memory, MiB", "from 410 tokens to 4,100", "2,050 tokens with 50,000 words"],
        rows,
    )


def hub() -> str:
    path = "".join(f"{_BUILD / folder}{os.pathsep}" for folder in ("keras-3.15.1", "hub"))
    rows = []
    for name in ("DistilBERT", "distilgpt2", "distilgpt2 with LoRA"):
        found = race(_sides("hub_models:training", "tensorflow", path, name=name), 5)
        rows.append([f"{name}, a step", "TensorFlow", *_cells(found)])
    for backend, title in ALL_BACKENDS.items():
        found = race(_sides("hub_models:generation", backend, path), 7)
        if len({result.first_loss for result in found.values()}) > 1:
            raise RuntimeError(f"The tokens differ on {title}.")
        rows.append(["distilgpt2, `generate`", title, *_cells(found)])
    header = ["work", "backend", "stock, ms", "fused, ms", "speed-up", "first call, s"]
    return page.table([*header, "peak memory, MiB"], rows)
