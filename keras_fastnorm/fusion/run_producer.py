"""Runs a block as far as its batch norm."""

import contextlib
from typing import Any

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.compat import keras_api
from keras_fastnorm.fusion import patterns, producers, roles, specs
from keras_fastnorm.fusion.patterns import Block, Stop
from keras_fastnorm.fusion.roles import Kind
from keras_fastnorm.fusion.turn import Arguments, Outcome, Ran, entering, note
from keras_fastnorm.ops.epilogue import LINEAR
from keras_fastnorm.ops.kernels import Route, Withdrawn
from keras_fastnorm.ops.producer import Produced, ProducerKernel
from keras_fastnorm.ops.tensors import dtype_of, static_shape
from keras_fastnorm.patching import undo_log


def produce(block: Block, given: Arguments) -> Outcome | None:
    """None if its layers must be called one by one."""
    assert block.producer is not None
    layer, is_gate = block.producer.operation, block.producer.role.kind is Kind.GATE
    with entering(layer, given.x, given) as x:
        if given.other is not None and not _fits(given.other, x, is_gate, given):
            return None
        if (
            not block.norm
            and given.residual is not None
            and not _fits(given.residual, x, False, given)
        ):
            block = block.bare(Stop(block.followers[0].operation, "may broadcast, or casts"))
        kernel, spec, route = _choose(block, x, given)
        choice = block.producer_choice(route, kernel is not None)
        note(layer, choice)
        if given.trail is not None:
            given.trail.append(Ran(kernel, spec, choice))
        if kernel is not None:
            with contextlib.suppress(Withdrawn):
                return finished(block, kernel, spec)
        if given.other is not None:
            return None
        y = undo_log.stock(layer, "call")(block.lead.operation(x) if block.lead else x)
        return Outcome(y, block.bare() if block.followers and not block.norm else block)


def _fits(other: Any, x: Any, is_gate: bool, given: Arguments) -> bool:
    """Whether it is sure to, also where sizes are unknown while tracing."""
    shape = static_shape(x) or (None, None)
    fits = patterns.is_gate(other, x) if is_gate else static_shape(other) == shape
    known = (is_gate or all(shape[1:])) and (given.one_batch or shape[0] is not None)
    return fits and known and dtype_of(other) == dtype_of(x)


def _choose(block: Block, x: Any, given: Arguments) -> tuple[ProducerKernel | None, Any, Route]:
    assert block.producer is not None
    layer, norm = block.producer.operation, block.norm and block.norm.operation
    context = BACKEND.context([x, *keras_api.first_weight(layer)], keras_api.called_for_training())
    fields = {"other": given.other, "activation": LINEAR if norm else block.activation or LINEAR}
    if x is given.x:
        fields |= {"recipe": given.recipe, "passes_on": block.passes_on and not given.frozen}
    if not norm and block.residual is not None:
        fields["residual"] = given.residual
    if block.producer.role.kind in roles.PRODUCTS:
        fields |= _product_fields(layer, norm, block, x, given)
    return producers.choose(block, x, context, **fields)


def _product_fields(
    layer: Any, norm: Any, block: Block, x: Any, given: Arguments
) -> dict[str, Any]:
    """What a convolution may do for its own activation, and for a norm after it."""
    own, rank, residual = roles.own_activation(layer), len(x.shape), given.residual
    fields: dict[str, Any] = {"frozen": given.frozen}
    if x is given.x:
        fields["parts"] = given.parts
    if own not in (None, LINEAR):
        fields["activation"] = own
    if not norm or not own:
        return fields
    if given.training and norm.trainable:
        return fields | {"measures": norm.axis in (-1, rank - 1)}
    known = given.one_batch or x.shape[0] is not None
    if own == LINEAR and (residual is None or (known and dtype_of(residual) == "float32")):
        fields |= {
            "ending": specs.ending_of(norm, rank, block.activation or LINEAR),
            "residual": residual,
        }
    return fields


def finished(block: Block, kernel: ProducerKernel, spec: Any) -> Outcome:
    """Runs a producer's kernel, and what that leaves undone."""
    assert block.producer is not None
    layer, bias = block.producer.operation, None
    is_product = block.producer.role.kind in roles.PRODUCTS
    unknown = is_product and (block.producer.role.activation or roles.own_activation(layer)) is None
    if kernel.bias_is_a_pass and block.norm and not unknown and spec.activation == LINEAR:  # noqa: SIM102
        if block.norm.operation.axis in (-1, 3):
            (bias,), spec = keras_api.values_of([spec.bias]), spec.but(bias=None)
    made: Produced = kernel.forward(spec)
    if made.joined and block.join:
        own = block.producer_choice(Route(kernel.route), True)
        parts, merged = ("concatenation", *own.fused_with), (block.join.operation, *own.merged)
        note(layer, own._replace(fused_with=parts, merged=merged))
    if block.norm and made.ended:
        choice = block.norm_choice(Route(kernel.route))
        note(block.norm.operation, choice._replace(fused_with=("convolution", *choice.fused_with)))
        return Outcome(made.y, block, ended=True)
    if unknown:
        return Outcome(layer.activation(made.y), block, None, made.passed)
    y = made.y if kernel.ends_blocks or spec.activation == LINEAR else spec.activation(made.y)
    return Outcome(y, block, made.recipe, made.passed, made.moments, bias)
