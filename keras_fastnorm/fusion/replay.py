"""Runs a block on the kernels that it chose before, where nothing that they depend on differs.

Reading the layers and choosing takes several times as long as launching does.
"""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import keras

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.compat import keras_api
from keras_fastnorm.fusion import run, run_producer
from keras_fastnorm.fusion.patterns import Block
from keras_fastnorm.fusion.turn import Arguments, Outcome, Ran
from keras_fastnorm.ops import kernels
from keras_fastnorm.ops.epilogue import Epilogue
from keras_fastnorm.ops.norm import Norm
from keras_fastnorm.patching import undo_log

_MOST_KEPT = 8  # for one block: training and inference, on a few shapes


class _Replay(NamedTuple):
    """Its specs hold variables, but no tensors."""

    producer: Ran | None  # None also where it must go the long way
    norm: Ran | None


def situation() -> Hashable:
    """None where each block must choose anew."""
    if BACKEND.eager is None or keras_api.in_stateless_scope():
        return None
    own = BACKEND.eager.situation()
    return None if own is None else (own, kernels.forced())


def block(block: Block, given: Arguments, memo: dict[Any, Any], now: Hashable) -> Outcome | None:
    """As `run.block`. `memo` must last only as long as the block's layers stay as they are."""
    if now is None or BACKEND.eager is None:
        return run.block(block, given)
    signature = BACKEND.eager.signature
    key = now, bool(given.training), *map(signature, (given.x, given.residual, given.other))
    if (known := memo.get(key)) is not None:
        try:
            return _again(block, known, given)
        except kernels.Withdrawn:
            pass
    trail: list[Ran] = []
    outcome = run.block(block, given._replace(trail=trail))
    if outcome and outcome.block is block and (found := _replay_of(block, trail, given)):
        if len(memo) >= _MOST_KEPT:
            memo.clear()
        memo[key] = found
    return outcome


def _replay_of(block: Block, trail: list[Ran], given: Arguments) -> _Replay | None:
    """None if the norm's operands had to be cast or moved."""
    first = trail[0] if block.producer else None
    norm = trail[-1] if len(trail) > bool(first) else None
    if norm:
        spec, producer = norm.spec, block.producer and block.producer.operation
        if spec.epilogue.residual is not given.residual or spec.renorm is not None:
            return None
        if not (_feeds(producer, spec, given) if producer else spec.x is given.x):
            return None
        empty = replace(spec, x=None, bias=None, backlog=None, moments=None)
        empty.epilogue = spec.epilogue._replace(residual=None)
        norm = norm._replace(spec=empty)
    if first and first.kernel and first.spec.x is given.x and _is_stored(first.spec):
        return _Replay(first._replace(spec=first.spec.but(**_fed(Arguments(None)))), norm)
    return _Replay(None, norm)


def _fed(given: Arguments) -> dict[str, Any]:
    return {"x": given.x, "other": given.other, "residual": given.residual, "recipe": given.recipe}


def _feeds(producer: Any, norm: Norm, given: Arguments) -> bool:
    """Whether the norm is sure to get its output as it is."""
    known = keras_api.is_stock(producer.activation) or producer.activation is None
    same = producer.compute_dtype == norm.output_dtype and norm.x.device == given.x.device
    return known and same


def _is_stored(spec: Any) -> bool:
    """Not so a kernel with LoRA, which is computed in each call."""
    return not hasattr(spec, "kernel") or isinstance(spec.kernel, keras.Variable)


def _again(block: Block, known: _Replay, given: Arguments) -> Outcome | None:
    made: Outcome | None
    if block.producer and known.producer:
        kernel, spec, choice = known.producer
        made = run_producer.finished(block, kernel, spec.but(**_fed(given)))
        undo_log.note_choice(block.producer.operation, choice)
    else:
        made = run_producer.produce(block, given) if block.producer else Outcome(given.x, block)
    if made is None or block.norm is None or made.ended:
        return made
    if known.norm is None:  # the producer ran it then, when no gradient was wanted
        return run.normalize(block, given, made)
    kernel, spec, choice = known.norm
    fresh = {"x": made.y, "bias": made.bias, "moments": made.moments, "backlog": given.backlog}
    fresh["epilogue"] = Epilogue(given.residual, *spec.epilogue[1:])
    y, _, recipe = kernel.forward(Norm(**{**spec.__dict__, **fresh}))
    undo_log.note_choice(block.norm.operation, choice)
    return Outcome(y, block, recipe, made.passed)
