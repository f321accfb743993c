"""Blocks, and the patterns by which they grow. Pure functions, on symbolic or real tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import keras

from keras_fastnorm.changes.ledger import Choice
from keras_fastnorm.fusion.roles import Kind, Role
from keras_fastnorm.ops.epilogue import LINEAR, Activation
from keras_fastnorm.ops.kernels import Route
from keras_fastnorm.ops.tensors import dtype_of, is_dense, static_shape


class Call(NamedTuple):
    operation: Any
    role: Role
    operands: Sequence[Any]
    node: Any = None  # in a graph
    objection: str = ""  # like the role's obstacle, but for this call's arguments

    @property
    def obstacle(self) -> str:
        return self.role.obstacle or self.objection


class Stop(NamedTuple):
    """The layer or op at which a block ends, and why."""

    operation: Any
    why: str  # reads on from its name


@dataclass(frozen=True)
class Block:
    """Calls that run as one: activation(norm(producer(padding(x))) + residual), or a part of it."""

    padding: Call | None = None
    producer: Call | None = None
    norm: Call | None = None
    followers: tuple[Call, ...] = ()  # the add and the activation, unless the norm has them in it
    residual: Any = None
    activation: Activation | None = None
    # Whether the next layer may compute the output again from what the norm keeps.
    recompute: bool = False
    stop: Stop | None = None

    @property
    def calls(self) -> list[Call]:
        return [c for c in (self.padding, self.producer, self.norm, *self.followers) if c]

    def norm_choice(self, route: Route) -> Choice:
        parts = ("add",) * (self.residual is not None)
        if self.activation not in (None, LINEAR):
            parts += (str(self.activation),)
        return Choice(route, parts, tuple(call.operation for call in self.followers), self.stop)

    def producer_choice(self, route: Route, took_padding: bool) -> Choice:
        if self.padding and took_padding:
            return Choice(route, ("padding",), (self.padding.operation,))
        return Choice(route)


def begin(call: Call) -> Block | None:
    """The block that starts with a call, whoever watches that call."""
    if call.role.kind is Kind.PADDING:
        return Block(padding=call)
    if call.role.kind in (Kind.CONVOLUTION, Kind.DEPTHWISE):
        return Block(producer=call)
    return _with_norm(Block(), call) if call.role.kind is Kind.NORM else None


def grow(block: Block, call: Call, index: int) -> Block:
    """The block with a call taken in, whose operand at `index` is the block's output.

    If that can't be, it is the same calls, with a `stop` where a user might expect more.
    """
    for pattern in _PATTERNS:
        found = pattern(block, call, index)
        if isinstance(found, Block):
            return found
        if found:
            return replace(block, stop=Stop(call.operation, found))
    return block


def has_grown(block: Block, call: Call) -> bool:
    return block.calls[-1] is call


# Each gives the longer block; or a reason; or None, where it doesn't concern the call.
Pattern = Callable[[Block, Call, int], Block | str | None]


def _depthwise_after_padding(block: Block, call: Call, index: int) -> Block | None:
    if not block.padding or block.producer or call.role.kind is not Kind.DEPTHWISE or call.obstacle:
        return None
    casts_alike = call.role.casts and block.padding.role.casts
    same = casts_alike and call.role.dtype == block.padding.role.dtype
    return replace(block, producer=call) if same else None


def _norm_after_producer(block: Block, call: Call, index: int) -> Block | None:
    fits = block.producer and not block.norm and call.role.kind is Kind.NORM and index == 0
    return _with_norm(block, call) if fits and not call.obstacle else None


def _add_after_norm(block: Block, call: Call, index: int) -> Block | str | None:
    if not block.norm or block.activation or call.role.kind is not Kind.ADD:
        return None
    if reason := _follower_obstacle(block.norm, call):
        return reason
    if block.residual is not None:
        return "is a second add"
    if len(call.operands) != 2:
        return f"has {len(call.operands)} inputs"
    other = call.operands[1 - index]
    reason = misfit(call, call.operands[index], other, block.norm.role.dtype)
    return reason or replace(block, followers=(call,), residual=other)


def _activation_after_norm(block: Block, call: Call, index: int) -> Block | str | None:
    if not block.norm or block.activation or call.role.kind is not Kind.ACTIVATION:
        return None
    longer = replace(block, followers=(*block.followers, call), activation=call.role.activation)
    return _follower_obstacle(block.norm, call) or longer


_PATTERNS: tuple[Pattern, ...] = (
    _depthwise_after_padding,
    _norm_after_producer,
    _add_after_norm,
    _activation_after_norm,
)


def _with_norm(block: Block, call: Call) -> Block:
    """`FusedBatchNormalization` comes with its residual and its activation."""
    residual = call.operands[1] if len(call.operands) > 1 else None
    return replace(block, norm=call, residual=residual, activation=call.role.activation)


def _follower_obstacle(norm: Call, call: Call) -> str:
    same = call.role.dtype in (None, norm.role.dtype)
    return call.obstacle or ("" if same else f"computes in {call.role.dtype}")


def misfit(add: Call, own: Any, other: Any, dtype: str | None) -> str:
    """Why `other` can't be the residual of a norm whose output is like `own`, in `dtype`."""
    symbolic = isinstance(other, keras.KerasTensor)
    if not symbolic and not keras.ops.is_tensor(other):
        return "adds a constant"
    if not is_dense(other):
        return "adds a sparse or ragged tensor"
    shape = static_shape(other)
    if shape is None or shape != static_shape(own):
        return "broadcasts"
    # A symbolic tensor's dtype dates from before any change of precision.
    will_fit = (add.role.casts or symbolic) and keras.backend.is_float_dtype(other.dtype)
    return "" if will_fit or dtype_of(other) == dtype else f"adds {dtype_of(other)} to {dtype}"
