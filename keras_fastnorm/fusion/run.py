"""The executor: runs one block, on the best kernels for the here and now."""

from dataclasses import replace
from typing import Any, NamedTuple

import keras

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.fusion import patterns, specs
from keras_fastnorm.fusion.patterns import Block, Stop
from keras_fastnorm.fusion.run_producer import produce
from keras_fastnorm.fusion.turn import Arguments, Outcome, Ran, entering, note
from keras_fastnorm.ops.epilogue import LINEAR, Epilogue
from keras_fastnorm.ops.kernels import Route, Withdrawn
from keras_fastnorm.ops.norm import Norm, Normalized, NormKernel
from keras_fastnorm.ops.recipe import Recipe
from keras_fastnorm.ops.tensors import dtype_of, read, static_shape

_ORIGIN = "_keras_fastnorm_origin"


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


def normalize(block: Block, given: Arguments, made: Outcome | None = None) -> Outcome:
    assert block.norm is not None
    layer, made = block.norm.operation, made or Outcome(given.x, block)
    with entering(layer, made.y, given) as x:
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
        return Epilogue(residual, activation, remade=block.recompute)
    shape = static_shape(x) or ()
    one_batch = given.one_batch and None not in shape[1:]
    return Epilogue(residual, activation, None in shape, one_batch, block.recompute)


def _finish(found: Normalized, origin: Origin, marks: bool) -> Any:
    assert origin.block.norm is not None
    note(origin.block.norm.operation, origin.block.norm_choice(origin.route))
    # Not eagerly: nothing is pruned there, and a tape keeps every op's output.
    if marks and origin.kernel.extend and BACKEND.is_traced(found.y):
        # With no graph to go by, a sum must be taken to be kept in any case.
        recipe = found.recipe if origin.norm.epilogue.residual is None else None
        setattr(found.y, _ORIGIN, origin._replace(saved=found.saved, recipe=recipe))
    return found.y
