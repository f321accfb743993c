"""An optimizer's step by our own kernels, native or Triton's: one call for all variables."""

import collections
from collections.abc import Sequence
from typing import Any

import keras
import torch
from torch import Tensor

from keras_fastnorm.backends.torch import binding, compat
from keras_fastnorm.backends.torch.triton import update_launches
from keras_fastnorm.backends.torch.update import has_repeats, state_of, unsupported_tensors
from keras_fastnorm.compat import keras_api, optimizer_api
from keras_fastnorm.ops import update_rules
from keras_fastnorm.ops.kernels import Context
from keras_fastnorm.ops.tensors import is_number
from keras_fastnorm.ops.update import Step, clipping_of, own_update, reference


def unsupported(step: Step, _: Context) -> str:
    if (reason := own_update(step)) or not step.variables:
        return reason
    if not torch.compiler.is_compiling() and compat.is_transformed():
        return "it runs under torch.func"
    return unsupported_tensors(step)


def forward(native: bool, step: Step) -> str:
    uses = collections.Counter(map(id, step.variables))

    def part(repeated: bool) -> Step:
        chosen = [i for i, v in enumerate(step.variables) if (uses[id(v)] > 1) == repeated]
        gradients, variables = ([xs[i] for i in chosen] for xs in (step.gradients, step.variables))
        return step._replace(gradients=gradients, variables=variables)

    _launch(native, part(False), step.rate, passes=False)
    if not has_repeats(step):
        return ""
    reference(part(True))
    return "variables that are listed twice are left to Keras"


def whole_step(native: bool, step: Step) -> str | None:
    optimizer = step.optimizer
    if optimizer.gradient_accumulation_steps or has_repeats(step):
        return None
    # The averages cover every variable, with a gradient in this step or not.
    complete = len(step.variables) == len(optimizer_api.built_variables(optimizer))
    _launch(native, step, optimizer.learning_rate, True, bool(optimizer.use_ema and complete))
    if optimizer.use_ema and not complete:
        optimizer_api.average_all(optimizer)
    return ""


def _launch(native: bool, step: Step, rate: Any, passes: bool, averages: bool = False) -> None:
    """Updates the variables in one call. With `passes`, it also unscales, clips and decays."""
    optimizer = step.optimizer
    pairs = zip(step.gradients, step.variables, keras_api.values_of(step.variables), strict=True)
    filled = [(g, variable, w) for g, variable, w in pairs if 0 not in w.shape]
    if not filled:
        return
    gradients, variables, weights = map(list, zip(*filled, strict=True))
    rate = keras.ops.cast(rate, "float32")
    rule = update_rules.rule_of(optimizer)
    clipping, clip = clipping_of(optimizer) if passes else ("none", 0.0)
    decay = optimizer.weight_decay if passes else None
    decays = [decay is not None and optimizer_api.decays(optimizer, v) for v in variables]
    scale = step.loss_scale.value if step.loss_scale else 1.0
    scalars = [rate, scale, 0.0 if decay is None else decay, clip]
    scalars += _averaging(optimizer) if averages else (0.0, 0.0)
    with torch.no_grad():
        state = state_of(optimizer, [*rule.slots, *["average"] * averages], variables)
        average = state.pop() if averages else []
        (_op if compat.is_under_dynamo() else _passes)(
            *(gradients, weights, average, [tensor for kind in state for tensor in kind]),
            _vector([*scalars, *rule.coefficients(rate)], weights[0].device),
            *(decays, rule.kernel, clipping, native),
        )


def _passes(
    gradients: list[Tensor],
    weights: list[Tensor],
    averages: list[Tensor],
    state: list[Tensor],
    scalars: Tensor,
    decays: list[bool],
    rule: str,
    clipping: str,
    native: bool,
) -> None:
    if native:
        attributes = ("rule", rule), ("clipping", clipping), ("decays", tuple(decays))
        binding.call("update", [scalars, *gradients], [*weights, *state], attributes)
        if averages:
            binding.call("average", [scalars], [*weights, *averages], ())
    else:
        update_launches.step(gradients, weights, averages, state, scalars, decays, rule, clipping)
    torch.autograd.graph.increment_version([*weights, *averages, *state])


# The same function as a custom op, for `torch.compile`.
_op = torch.library.custom_op(
    "keras_fastnorm::update", _passes, mutates_args=("weights", "averages", "state")
)


def _averaging(optimizer: keras.Optimizer) -> tuple[Any, Any]:
    """The average's momentum in this step, and whether the average then replaces the weights."""
    step, momentum = keras_api.values_of([optimizer.iterations, optimizer.ema_momentum])
    every = optimizer.ema_overwrite_frequency
    return (step != 0) * momentum, (step + 1) % every == 0 if every else 0.0


def _vector(values: Sequence[Any], device: torch.device) -> Any:
    """Stacks scalars on the device, since a copy from the host would wait for earlier work."""
    options = {"dtype": torch.float32, "device": device}
    return torch.stack(
        [
            torch.full((), x, **options) if is_number(x) else torch.as_tensor(x, **options)
            for x in keras_api.values_of(values)
        ]
    )
