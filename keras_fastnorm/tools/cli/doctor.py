"""`doctor`: what is active here, whether its results are correct, and what to change."""

import os
import platform
import sys
import warnings

import keras

from keras_fastnorm import __version__, cudnn, hardware, notices
from keras_fastnorm.backends import BACKEND
from keras_fastnorm.native import library
from keras_fastnorm.ops.kernels import VARIABLE, forced
from keras_fastnorm.patching import trust
from keras_fastnorm.tools.cli import self_test


def environment() -> dict[str, str]:
    """What a timing depends on."""
    backend = keras.backend.backend()
    found = {"keras": keras.__version__, backend: sys.modules[backend].__version__}
    found["device"] = hardware.gpu_name() if hardware.has_gpu() else hardware.cpu_name()
    if backend == "tensorflow":
        found["oneDNN"] = "on" if hardware.onednn_is_on() else "off"
    return found


def run() -> int:
    """Returns the exit status: 1 if the self-test fails."""
    facts = {"keras_fastnorm": __version__, "python": platform.python_version(), **environment()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the advice below says the same
        kernels, advice = _kernels()
        facts |= kernels
        try:
            outcome = self_test.run(jit=hardware.is_tensorflow_on_a_gpu())
        except Exception as error:  # any failure goes into the report
            passed, facts["self-test"] = False, f"FAILED: {' '.join(str(error).split())[:300]}"
        else:
            passed = outcome.passed
            facts |= {"norm route": str(outcome.norm), "optimizer route": str(outcome.optimizer)}
            verdict = "passed" if passed else "FAILED"
            facts["self-test"] = f"{verdict} (error {outcome.error:.1e} against float64)"
    facts |= BACKEND.facts()
    facts['precision="auto"'] = hardware.best_precision()
    if not passed:
        advice.append(f"Export {VARIABLE}=portable, and report this output as a bug.")
    advice += _advice()
    width = max(map(len, facts))
    print("\n".join(f"{name:{width}}  {value}" for name, value in facts.items()))
    print("\nTo change:" if advice else "\nNothing to change.", *advice, sep="\n- ")
    return 0 if passed else 1


def _kernels() -> tuple[dict[str, str], list[str]]:
    if BACKEND.native_problem is None:
        return {}, []
    if problem := BACKEND.native_problem():
        advice = f"The native route is off, because {problem}. {library.REMEDY}"
        return {"library": problem}, [advice]
    loaded = library.require()
    isa = f"{loaded.isa} (this CPU has {', '.join(loaded.supported_isas)})"
    return {"library": str(loaded.path), "instruction set": isa, "threads": str(loaded.threads)}, []


def _advice() -> list[str]:
    advice, on_cpu = [], not hardware.has_gpu()
    on_tensorflow = keras.backend.backend() == "tensorflow"
    if on_tensorflow and on_cpu and not hardware.onednn_is_on():
        advice.append(
            "oneDNN is off. Exporting TF_ENABLE_ONEDNN_OPTS=1 before Python starts speeds up the "
            "training of most 2D networks. But on some CPUs it makes 3D convolutions and "
            "attention several times slower, and a batch of one image can take minutes. So time "
            "both, and leave it off for prediction on single images."
        )
    if hardware.is_tensorflow_on_a_gpu():
        advice.append(notices.XLA_ON_A_GPU)
    if on_cpu and keras.config.dtype_policy().compute_dtype == "float16":
        advice.append('float16 is slow on a CPU. Set "floatx" to "float32" in keras.json.')
    if trust.is_unseen():
        advice.append(
            "This Keras is newer than those that we know, so our code runs only where a check "
            "shows the same results. Look for a newer keras_fastnorm."
        )
    if forced() != "auto":
        advice.append(f"{VARIABLE} forces the {forced()} route. Unset it.")
    if on_tensorflow and not on_cpu and os.environ.get(cudnn.PERSISTENT) and not cudnn.persistent():
        advice.append(f"The exported {cudnn.PERSISTENT} turns cuDNN's persistent mode off.")
    return advice
