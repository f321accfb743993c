"""Blocks, and the patterns by which they grow. Pure functions, on symbolic or real tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import keras

from keras_fastnorm.fusion.roles import PRODUCTS, Kind, Role
from keras_fastnorm.ops.epilogue import LINEAR, Activation
from keras_fastnorm.ops.kernels import Route
from keras_fastnorm.ops.tensors import dtype_of, is_dense, static_shape
from keras_fastnorm.patching.undo_log import Choice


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
    """Calls that run as one: activation(norm(producer(lead(x))) + residual), or a part of it."""

    lead: Call | None = None  # zeros before a convolution or a pool, or an add before a sample norm
    producer: Call | None = None
    norm: Call | None = None  # a batch norm
    followers: tuple[Call, ...] = ()  # the add and the activation, unless the norm has them in it
    residual: Any = None
    activation: Activation | None = None
    recompute: bool = False  # whether all that use the output may make it from its recipe
    passes_on: bool = False  # whether the input's later uses may take it from this block
    join: Call | None = None  # the concatenation that gives the input, if it has no other use
    stop: Stop | None = None

    @property
    def calls(self) -> list[Call]:
        return [c for c in (self.lead, self.producer, self.norm, *self.followers) if c]

    @property
    def host(self) -> Call | None:
        """The call in whose kernel the followers run."""
        return self.norm or self.producer

    @property
    def adds_first(self) -> bool:
        return self.lead is not None and self.lead.role.kind is Kind.ADD

    def bare(self, stop: Stop | None = None) -> "Block":
        """Without its followers."""
        kept: dict[str, Any] = {"passes_on": self.passes_on, "join": self.join}
        return Block(self.lead, self.producer, self.norm, stop=stop, **kept)

    def norm_choice(self, route: Route) -> Choice:
        parts = ("add",) * (self.residual is not None)
        if self.activation not in (None, LINEAR):
            parts += (str(self.activation),)
        return Choice(route, parts, tuple(call.operation for call in self.followers), self.stop)

    def producer_choice(self, route: Route, has_kernel: bool) -> Choice:
        if not has_kernel:
            return Choice(route)
        choice = Choice(route) if self.norm else self.norm_choice(route)
        if self.lead is None:
            return choice
        parts = ("add before" if self.adds_first else "padding", *choice.fused_with)
        return choice._replace(fused_with=parts, merged=(self.lead.operation, *choice.merged))


_READING = (*PRODUCTS, Kind.POOL, Kind.MEAN, Kind.GATE)
_NORMS = (Kind.NORM, Kind.SAMPLE_NORM)


def begin(call: Call) -> Block | None:
    """The block that starts with a call, whoever watches that call."""
    if call.role.kind is Kind.PADDING:
        return Block(lead=call)
    if call.role.kind in (*_READING, Kind.SAMPLE_NORM):
        return Block(producer=call)
    return _with_norm(Block(), call) if call.role.kind is Kind.NORM else None


def reads_recipes(block: Block) -> bool:
    return block.producer is not None and block.producer.role.kind in _READING


def gated(call: Call) -> Call:
    """A product of two tensors, with x first and then its gate; or with an objection."""
    for x, gate in (call.operands, call.operands[::-1]) if len(call.operands) == 2 else ():
        if isinstance(x, keras.KerasTensor) and is_gate(gate, x):
            return call._replace(operands=[x, gate])
    return call._replace(objection="is not a gate of each image's channels")


def is_gate(gate: Any, x: Any) -> bool:
    shape = static_shape(x) or ()
    if len(shape) < 3 or not hasattr(gate, "shape") or not is_dense(gate):
        return False
    ones = (1,) * (len(shape) - 2)
    return static_shape(gate) in ((shape[0], shape[-1]), (shape[0], *ones, shape[-1]))


def with_add_before(block: Block, call: Call) -> Block | None:
    """A sample norm with the add that gives its input, which may have other uses."""
    norm = block.producer
    if not norm or norm.role.kind is not Kind.SAMPLE_NORM or call.role.kind is not Kind.ADD:
        return None
    if _follower_obstacle(norm, call) or len(call.operands) != 2:
        return None
    x, other = call.operands
    fits = isinstance(x, keras.KerasTensor) and not misfit(call, x, other, norm.role.dtype)
    return replace(block, lead=call) if fits else None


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


def _window_after_padding(block: Block, call: Call, index: int) -> Block | None:
    windowed = call.role.kind in (Kind.CONVOLUTION, Kind.POOL)
    if not block.lead or block.producer or not windowed or call.obstacle:
        return None
    casts_alike = call.role.casts and block.lead.role.casts
    same = casts_alike and call.role.dtype == block.lead.role.dtype
    return replace(block, producer=call) if same else None


def _ends_on_a_product(block: Block) -> bool:
    return bool(block.host and block.host.role.kind in PRODUCTS and not block.followers)


def _norm_after_product(block: Block, call: Call, index: int) -> Block | None:
    fits = _ends_on_a_product(block) and call.role.kind is Kind.NORM and index == 0
    return _with_norm(block, call) if fits and not call.obstacle else None


def _add_after_norm(block: Block, call: Call, index: int) -> Block | str | None:
    norm = block.host
    if (
        not norm
        or norm.role.kind not in _NORMS
        or block.activation
        or call.role.kind is not Kind.ADD
    ):
        return None
    if reason := _follower_obstacle(norm, call):
        return reason
    if block.residual is not None:
        return "is a second add"
    if len(call.operands) != 2:
        return f"has {len(call.operands)} inputs"
    other = call.operands[1 - index]
    reason = misfit(call, call.operands[index], other, norm.role.dtype)
    return reason or replace(block, followers=(call,), residual=other)


def _activation_after(block: Block, call: Call, index: int) -> Block | str | None:
    host = block.host
    if not host or block.activation or call.role.kind is not Kind.ACTIVATION:
        return None
    linear = _ends_on_a_product(block) and host.role.activation == LINEAR
    if not linear and host.role.kind not in _NORMS:
        return None
    longer = replace(block, followers=(*block.followers, call), activation=call.role.activation)
    return _follower_obstacle(host, call) or longer


_PATTERNS: tuple[Pattern, ...] = (
    _window_after_padding,
    _norm_after_product,
    _add_after_norm,
    _activation_after,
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
