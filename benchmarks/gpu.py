"""Checks and times the package on each backend that finds a GPU, in under ten minutes.

python benchmarks/gpu.py [--backends tensorflow jax torch] [--minutes 9.5] [--nocompile] [--cpu]

It needs only this checkout, Keras and one backend: no install and no compiled library. Each
backend is first checked against float64. Cases that the time doesn't allow are named as skipped.
The figures replace the GPU section of docs/performance.md, or of `--page`.
`--cpu` runs tiny cases on the CPU, to test this script; its figures mean nothing.
"""

import argparse
import importlib.util
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import page

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

BACKENDS = ("tensorflow", "jax", "torch")
_SHARES = {"tensorflow": 4, "jax": 3, "torch": 8}  # of the time
_PERSISTENT = "TF_USE_CUDNN_BATCHNORM_SPATIAL_PERSISTENT"
_NO_GPU = 3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--nocompile", action="store_true", help="leave torch.compile out")
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--page", type=Path)
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options, time.time() + 60 * options.minutes)
    with tempfile.NamedTemporaryFile("r") as log:
        statuses = run_workers(options, Path(log.name))
        text = log.read().strip()
    if statuses == [_NO_GPU] * len(statuses):
        print("No backend found a GPU.", file=sys.stderr)
        return 1
    if any(status not in (0, _NO_GPU) for status in statuses):
        return 1
    if options.page or not options.cpu:
        page.replace("gpu", text, options.page or page.PAGE)
    return 0


def run_workers(options: argparse.Namespace, log: Path) -> list[int]:
    # TensorFlow reads the persistent mode once, so turning it off takes a second process.
    runs = [(b, "1") for b in options.backends if importlib.util.find_spec(b)]
    runs[:0] = [("tensorflow", "0")] * (("tensorflow", "1") in runs)
    shares = [_SHARES[backend] if persistent == "1" else 1 for backend, persistent in runs]
    deadline, statuses = time.time() + 60 * options.minutes, []
    flags = [f"--worker={log}", *["--cpu"] * options.cpu, *["--nocompile"] * options.nocompile]
    for index, (backend, persistent) in enumerate(runs):
        seconds = (deadline - time.time()) * shares[index] / sum(shares[index:])
        command = [sys.executable, __file__, f"--minutes={seconds / 60}", *flags]
        settings = {"KERAS_BACKEND": backend, _PERSISTENT: persistent, "TF_CPP_MIN_LOG_LEVEL": "3"}
        if options.cpu:
            route = "triton" if backend == "torch" else "framework"
            settings |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
            settings["KERAS_FASTNORM_ROUTE"] = route
        try:
            done = subprocess.run(command, env=os.environ | settings, timeout=seconds)
            statuses.append(done.returncode)
        except subprocess.TimeoutExpired:
            say(log, "\nOut of time: the case under way and those after it are skipped.")
            statuses.append(0)
    return statuses


def say(log: Path, text: str) -> None:
    print(text, flush=True)
    with log.open("a") as file:
        print(text, file=file)


def work(options: argparse.Namespace, deadline: float) -> int:
    import gpu_steps
    import keras

    from keras_fastnorm import hardware
    from keras_fastnorm.backends import BACKEND
    from keras_fastnorm.tools.cli import doctor, self_test

    backend, log, everything = (
        keras.backend.backend(),
        options.worker,
        os.environ[_PERSISTENT] == "1",
    )
    if not options.cpu and not hardware.has_gpu():
        print(f"{backend}: no GPU", flush=True)
        return _NO_GPU
    facts = doctor.environment()
    if backend == "tensorflow":
        facts["persistent mode"] = "on" if everything else "off"
    say(log, f"\n**{'; '.join(f'{name}: {value}' for name, value in facts.items())}**\n")
    for policy, jit in itertools.product(("float32", "mixed_float16"), (False, True)):
        if jit and (backend != "tensorflow" or not everything):
            continue  # JAX always compiles it, and torch.compile takes too long
        outcome = self_test.run(policy, jit)
        verdict = "ok" if outcome.passed else "FAILED"
        say(log, f"- Check in {policy}, {outcome.norm}: error {outcome.error:.1e}, {verdict}")
        if not outcome.passed:
            return 1
    if backend == "torch":
        import gpu_kernels

        say(log, f"\n{gpu_kernels.table(options.cpu)}")
    say(log, f"\n{page.table(gpu_steps.HEADER, [])}")
    for name, makers in gpu_steps.cases(everything, options.cpu, not options.nocompile):
        late = time.time() > deadline - 10
        rows = [["skipped, out of time"]] if late else gpu_steps.compare(makers, options.cpu)
        for row in rows:
            say(log, page.row([name, *row]))
    for name, value in BACKEND.facts().items():
        say(log, f"\n{name}: {value}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
