"""The executor: runs one block, on the best kernels for the here and now."""

import contextlib
from dataclasses import replace
from typing import Any, NamedTuple

import keras

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.changes import ledger
from keras_fastnorm.compat import keras_api
from keras_fastnorm.fusion import patterns, producers, roles, specs
from keras_fastnorm.fusion.patterns import Block, Stop
from keras_fastnorm.fusion.roles import Kind
from keras_fastnorm.ops.epilogue import LINEAR, Epilogue
from keras_fastnorm.ops.kernels import Route, Withdrawn
from keras_fastnorm.ops.norm import Backlog, Norm, Normalized, NormKernel
from keras_fastnorm.ops.producer import Produced, ProducerKernel
from keras_fastnorm.ops.recipe import Recipe
from keras_fastnorm.ops.tensors import dtype_of, read, static_shape

_ORIGIN = "_keras_fastnorm_origin"


class Arguments(NamedTuple):
    x: Any
    residual: Any = None
    training: Any = None
    mask: Any = None
    # Whether the block stands in for its layers' `__call__`s, instead of running inside one.
    bypasses: bool = False
    one_batch: bool = False  # whether all tensors come from one input of the model
    backlog: Backlog | None = None
    recipe: Recipe | None = None  # of x
    other: Any = None  # a gate, or what is added to x first
    frozen: bool = False  # whether no gradient is likely, whatever the framework records
    trail: list["Ran"] | None = None  # gets an entry for the producer, and one for the norm


class Outcome(NamedTuple):
    y: Any
    block: Block  # that y is of: without followers, if they don't fit
    recipe: Recipe | None = None  # of y
    passed: Any = None  # what the later uses of x, or of its sum, are to take
    # For a norm that is still to come: y's moments, and a bias that was left out of y.
    moments: Any = None
    bias: Any = None
    ended: bool = False  # whether the producer has run the norm too


class Ran(NamedTuple):
    kernel: Any  # None for Keras' own code
    spec: Any
    choice: ledger.Choice


class Origin(NamedTuple):
    """How a traced tensor was made. Making it again, or with more in it, costs one op."""

    block: Block
    kernel: NormKernel
    route: Route
    norm: Norm
    saved: Any = None
    recipe: Recipe | None = None


def origin_of(tensor: Any) -> Origin | None:
    return getattr(tensor, _ORIGIN, None) if BACKEND.is_traced(tensor) else None


def note(layer: keras.Layer, choice: ledger.Choice) -> None:
    if not BACKEND.is_compiling() and not keras_api.in_symbolic_scope():
        ledger.note_choice(layer, choice)


def block(block: Block, given: Arguments) -> Outcome | None:
    """None if its layers must be called one by one."""
    made = produce(block, given) if block.producer else Outcome(given.x, block)
    if block.norm is None or made is None or made.ended:
        return made
    if block.followers and block.residual is not None and len(block.norm.operands) == 1:
        add = block.followers[0]
        if why := patterns.misfit(add, made.y, given.residual, block.norm.role.dtype):
            block, given = block.bare(Stop(add.operation, why)), given._replace(residual=None)
    return normalize(block, given, made)


def _entering(layer: keras.Layer, x: Any, given: Arguments) -> Any:
    return keras_api.entered(layer, x) if given.bypasses else contextlib.nullcontext(x)


def produce(block: Block, given: Arguments) -> Outcome | None:
    """Runs the block as far as its norm."""
    assert block.producer is not None
    layer, is_gate = block.producer.operation, block.producer.role.kind is Kind.GATE
    with _entering(layer, given.x, given) as x:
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
        y = ledger.stock(layer, "call")(block.lead.operation(x) if block.lead else x)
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
        own, fields["frozen"] = roles.own_activation(layer), given.frozen
        if own not in (None, LINEAR):
            fields["activation"] = own
        if norm and own and norm.axis in (-1, len(x.shape) - 1):
            fields["measures"] = bool(given.training and norm.trainable)
        residual = given.residual
        may_add = residual is None or (
            dtype_of(residual) == "float32" and (given.one_batch or x.shape[0] is not None)
        )
        if norm and own == LINEAR and may_add and not (given.training and norm.trainable):
            fields["ending"] = specs.ending_of(norm, len(x.shape), block.activation or LINEAR)
            fields["residual"] = residual
    return producers.choose(block, x, context, **fields)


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
    if block.norm and made.ended:
        choice = block.norm_choice(Route(kernel.route))
        note(block.norm.operation, choice._replace(fused_with=("convolution", *choice.fused_with)))
        return Outcome(made.y, block, ended=True)
    if unknown:
        return Outcome(layer.activation(made.y), block, None, made.passed)
    y = made.y if kernel.ends_blocks or spec.activation == LINEAR else spec.activation(made.y)
    return Outcome(y, block, made.recipe, made.passed, made.moments, bias)


def normalize(block: Block, given: Arguments, made: Outcome | None = None) -> Outcome:
    assert block.norm is not None
    layer, made = block.norm.operation, made or Outcome(given.x, block)
    with _entering(layer, made.y, given) as x:
        x = keras.ops.convert_to_tensor(x)
        norm = specs.norm_of(layer, x, given.training, given.mask, _epilogue(block, x, given))
        norm.bias, norm.backlog = made.bias, given.backlog
        norm.moments = made.moments if dtype_of(x) == "float32" else None
        context = BACKEND.context([x, norm.moving_mean], norm.called_for_training)
        kernel, route = specs.choose_norm(norm, context)
        try:
            found = kernel.forward(norm)
        except Withdrawn:
            kernel, route = specs.choose_norm(norm, context)
            found = kernel.forward(norm)
    if given.trail is not None:
        given.trail.append(Ran(kernel, norm, block.norm_choice(route)))
    y = _finish(found, Origin(block, kernel, route, norm), marks=not given.bypasses)
    return Outcome(y, block, found.recipe, made.passed)


def extended(origin: Origin, longer: Block, y: Any) -> Any:
    """The output of a block that is one call longer than the one which gave y."""
    assert origin.kernel.extend is not None
    epilogue = origin.norm.epilogue
    if longer.activation is None:
        epilogue = _epilogue(longer, origin.norm.x, Arguments(y, longer.residual))
    norm = replace(origin.norm, epilogue=epilogue._replace(activation=longer.activation or LINEAR))
    found = Normalized(y, origin.saved, origin.recipe)
    if longer.activation != LINEAR:
        found = origin.kernel.extend(norm, origin.saved, y)
    return _finish(found, origin._replace(block=longer, norm=norm), marks=True)


def _epilogue(block: Block, x: Any, given: Arguments) -> Epilogue:
    assert block.norm is not None
    activation = block.activation or LINEAR
    if given.residual is None:
        return Epilogue(None, activation)
    residual = read(keras.ops.convert_to_tensor(given.residual), block.norm.operation.compute_dtype)
    if len(block.norm.operands) > 1:  # the norm's own, which may never broadcast
        specs.check_residual(x, residual)
        return Epilogue(residual, activation)
    shape = static_shape(x) or ()
    return Epilogue(residual, activation, None in shape, given.one_batch and None not in shape[1:])


def _finish(found: Normalized, origin: Origin, marks: bool) -> Any:
    assert origin.block.norm is not None
    note(origin.block.norm.operation, origin.block.norm_choice(origin.route))
    # Not eagerly: nothing is pruned there, and a tape keeps every op's output.
    if marks and origin.kernel.extend and BACKEND.is_traced(found.y):
        # With no graph to go by, a sum must be taken to be kept in any case.
        recipe = found.recipe if origin.norm.epilogue.residual is None else None
        setattr(found.y, _ORIGIN, origin._replace(saved=found.saved, recipe=recipe))
    return found.y
