"""A driver under which Triton compiles for a GPU and launches nothing. For a fresh process."""

import collections
import cProfile
import json
import re
import subprocess
import tempfile
import types

import keras
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget

import keras_fastnorm
from keras_fastnorm.backends.torch import batch_norm_cpu, compat
from keras_fastnorm.backends.torch.triton import kernels, launch, trials, update_launches
from keras_fastnorm.ops import update_rules
from keras_fastnorm.ops.activations import Activation
from keras_fastnorm.ops.base import Upstream
from keras_fastnorm.ops.batch_norm import BatchNorm
from keras_fastnorm.ops.sample_norm import SampleNorm


class Driver:
    def __init__(self, capability):
        self.capability, self.launches = capability, []
        self.utils = types.SimpleNamespace(
            load_binary=lambda *_: (1, 1, 0, 0, 1024),
            unload_module=lambda *_: None,
            get_device_properties=lambda _: {"max_shared_mem": 48 * 1024},
        )
        triton.runtime.driver.set_active(self)

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def launcher_cls(self, source, metadata):
        expected = len(source.signature)

        def run(*arguments):
            assert len(arguments) == 9 + expected  # as the real launcher takes them
            self.launches.append(metadata.hash)

        return run


def _both_passes(op, *inputs):
    def run(launch, after=()):
        dtypes = (getattr(torch, y.dtype) if y.dtype else inputs[0].dtype for y in launch.outputs)
        outputs = [
            torch.ones(y.shape, dtype=t) for y, t in zip(launch.outputs, dtypes, strict=True)
        ]
        kernels.call(launch.name, launch.inputs, outputs, launch.attributes)
        return outputs

    x, needed = inputs[0], [False] * len(inputs)
    saved = op.saved(inputs, run(op.forward(*inputs)), needed)
    op.backward(run, saved, Upstream(x, x if op.accumulates else None, x.shape, needed))


def _norm(dtype, channels, activation, adds, training, rows=700, offset=0):
    x = torch.zeros(rows * channels + offset, dtype=getattr(torch, dtype))[offset:]
    x, vector = x.view(rows, channels), torch.ones(channels + offset)[offset:]
    op = BatchNorm(axis=1, epsilon=1e-3, training=training, activation=Activation(activation, 6.0))
    _both_passes(op, x, *[None if training else vector] * 2, vector, vector, x if adds else None)


def _sample_norm(dtype, width, activation, groups, adds, rows=700, offset=0):
    channels = width * (groups or 1)
    x = torch.zeros(rows * channels + offset, dtype=getattr(torch, dtype))[offset:]
    x, vector = x.view(1, rows, channels), torch.ones(channels + offset)[offset:]
    options = {"groups": groups, "centered": bool(adds or groups), "epsilon": 1e-3}
    options |= {"activation": Activation(activation, 6.0), "adds_first": adds, "accumulates": adds}
    _both_passes(SampleNorm(**options), x, vector, vector, *[x if adds else None] * 2)


def _update(name, options, clipping, averages, size=5000):
    rule = update_rules.rule_of(getattr(keras.optimizers, name)(**options))
    w = [torch.zeros(size)]
    state, scalars = w * len(rule.slots), torch.zeros(16)
    update_launches.step(w, w, w * averages, state, scalars, [True], rule.kernel, clipping)


def _facts(kernel):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = dict(re.findall(r"([A-Z]+):(\d+)", subprocess.check_output(command, text=True)))
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]) + int(usage["LOCAL"]),
        "wide loads": bool(re.search(r"ld\.global[.\w:]*\.(v4\.[bfu]32|v2\.[bu]64)", ptx)),
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
    }


def compile_all(capability, norms, updates, sample_norms):
    """Prints each case's kernels. Other sizes and addresses must need no others."""
    driver, found = Driver(capability), []
    cases = [(_norm, case, {"rows": 1, "offset": 1}) for case in norms]
    cases += [(_sample_norm, case, {"rows": 1, "offset": 1}) for case in sample_norms]
    for run, case, odd in cases + [(_update, case, {"size": 1}) for case in updates]:
        hashes = []
        for options, forget in (({}, True), (odd, False), (odd, True)):
            if forget:  # so that Triton's own dispatch chooses
                launch._compiled.clear()
            driver.launches.clear()
            run(*case, **options)
            hashes.append(list(driver.launches))
        assert hashes[0] == hashes[1] == hashes[2], case
        found.append([_facts(kernel) for kernel, *_ in launch._compiled.values()])
    print(json.dumps(found))


class _Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = collections.Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.ops[function.overloadpacket.__name__] += not function.is_view
        return function(*args, **(kwargs or {}))


def count_a_step(fused=True):
    """Prints the host's work in a ResNet50 step, as it is on a GPU."""
    driver = Driver(90)
    batch_norm_cpu.needs_care = lambda x: False
    trials.verdict = lambda *_: ""
    model = keras.applications.ResNet50(weights=None, input_shape=(32, 32, 3), classes=10)
    model.compile("adam", "sparse_categorical_crossentropy")
    if fused:
        keras_fastnorm.FusedOptimizer(keras_fastnorm.convert(model).optimizer)
    batch = torch.zeros(2, 32, 32, 3), torch.zeros(2)
    for _ in range(2):
        model.train_on_batch(*batch)
    profile = cProfile.Profile()
    profile.runcall(model.train_on_batch, *batch)
    driver.launches.clear()
    compat.has_modes = lambda: False  # else the counter itself would send every layer to Keras
    with _Counter() as counter:
        model.train_on_batch(*batch)
    allocations = sum(count for name, count in counter.ops.items() if "empty" in name)
    found = {
        "ops": counter.ops.total() - allocations,
        "launches": len(driver.launches),
        "allocations": allocations,
        # Of functions with one name and line, such as named tuples', pstats counts only one.
        "calls": sum(entry.callcount for entry in profile.getstats()),
        "routes": sorted(
            {row.route for row in keras_fastnorm.report(model) if row.layer.endswith("_bn")}
        ),
    }
    print(json.dumps(found))
