"""Wraps an op's launches in autograd functions, and in custom ops for `torch.compile`."""

import ast
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch
from torch import Tensor

from keras_fastnorm.backends.torch import compat
from keras_fastnorm.ops import launches
from keras_fastnorm.ops.base import Attributes, Launch, Op, Run, Upstream
from keras_fastnorm.ops.kernels import Withdrawn

# (name, inputs, outputs, attributes) runs a kernel, which writes into the outputs.
Call = Callable[[str, Sequence[Any], Sequence[Tensor], Attributes], None]
Runs = tuple[Run, Run]  # (eager, as a custom op for `torch.compile`)
# Marks a gradient that only the next backward op can see, so that op may overwrite it.
_PRIVATE = "_keras_fastnorm_private"


def runs_of(name: str, call: Call) -> Runs:
    return functools.partial(_run, call), _as_an_op(name, call)


def _run(call: Call, launch: Launch, after: Sequence[Any] = ()) -> list[Tensor]:
    new, outputs = launch.inputs[0].new_empty, [None] * len(launch.outputs)
    for source, target in launch.overwrites:  # memory that has just been used is quicker to write
        if launch.inputs[source].__dict__.pop(_PRIVATE, False) and target == 0:
            outputs[target] = launch.inputs[source]
    made = [
        y if y is not None else new(shape, dtype=dtype and _DTYPES[dtype])
        for y, (shape, dtype) in zip(outputs, launch.outputs, strict=True)
    ]
    call(launch.name, launch.inputs, made, launch.attributes)
    return made


_DTYPES = {"float32": torch.float32, "uint8": torch.uint8}


def apply(runs: Runs, op: Op, *inputs: Any) -> Sequence[Any]:
    if compat.is_under_dynamo():
        return _Compiled.apply(runs[1], op, *inputs)
    if torch.is_grad_enabled() and [x for x in inputs if x is not None and x.requires_grad]:
        return _eager(runs, op, *inputs)
    outputs = runs[0](launches.forward(op, inputs, prunes=False))
    return [*outputs, inputs[0]] if op.returns_x else outputs


def _forward(ctx: Any, run: Run, op: Op, inputs: Any, needed: Any) -> tuple:
    outputs = run(launches.forward(op, inputs, prunes=False))
    ctx.op, ctx.shape, ctx.needed = op, tuple(inputs[0].shape), needed
    ctx.save_for_backward(*launches.saved(op, inputs, outputs, needed))
    if op.returns_x:
        outputs += [inputs[0].view_as(inputs[0])]
    if others := outputs[1 : -1 if op.accumulates else None]:
        ctx.mark_non_differentiable(*others)
    return tuple(outputs)


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, op: Op, *inputs: Any) -> tuple:
        ctx.run = run
        return _forward(ctx, run, op, inputs, ctx.needs_input_grad[2:])

    @staticmethod
    def backward(ctx: Any, dy: Tensor, *others: Any) -> tuple[Any, ...]:
        up = Upstream(dy, others[-1] if ctx.op.accumulates else None, ctx.shape, ctx.needed)
        return None, None, *launches.backward(ctx.op, ctx.run, ctx.saved_tensors, up)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, runs: Runs, op: Op, *inputs: Any) -> tuple:
        needed = launches.split(op, ctx.needs_input_grad[2:])[0]
        outputs = _forward(ctx, runs[0], op, inputs, needed)
        ctx.runs, ctx.y = runs, outputs[0].shape
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, dy: Any, *others: Any) -> tuple[Any, ...]:
        op, saved = ctx.op, ctx.saved_tensors  # checkpointing allows only one read
        skip, count = others[-1] if op.accumulates else None, len(ctx.needs_input_grad)
        if dy is None:
            if skip is None:
                return (None,) * count
            dy = skip.new_zeros(ctx.y)
        up, found = Upstream(dy, skip, ctx.shape, ctx.needed), None
        if compat.is_plain_backward(dy, skip):
            try:
                found = launches.backward(op, ctx.runs[compat.is_under_dynamo()], saved, up)
            except Withdrawn:
                pass
            else:
                if op.prologue is not None and found[0] is not None:
                    found[0].__dict__[_PRIVATE] = True
        if found is None:  # plain ops, which can be differentiated again, vmapped or traced
            with keras.device(str(dy.device)):
                found = launches.backward(op, run_plainly, saved, up)
        return (None, None, *found, *[None] * count)[:count]


_eager = compat.quick_apply(_Eager)


def pullback(function: Callable[..., Any], sources: Sequence[Tensor], dy: Tensor) -> Any:
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh views, so that if one source depends on another, its gradient isn't counted twice.
        sources = [
            x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in sources
        ]
        y = function(*sources)
    return torch.autograd.grad(y, sources, dy, create_graph=again)


def run_plainly(launch: Launch, after: Sequence[Any] = ()) -> list[Any]:
    return launches.run_plainly(pullback, launch)


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Any, gradient: Any, x: Tensor, scale: Tensor) -> Tensor:
        ctx.gradient, ctx.scale = gradient, scale
        y: Tensor = function(x)
        return y.view_as(y) if y is x else y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        return None, None, ctx.gradient(dy, ctx.scale), None


def with_gradient(function: Any, gradient: Any, x: Tensor, scale: Tensor) -> Any:
    return _WithGradient.apply(function, gradient, x, scale)


def _as_an_op(name: str, call: Call) -> Run:
    """Registers a functional custom op that runs any launch, since a compiler can't trace one."""

    def empty(like: Tensor, sizes: list[int], ranks: list[int], dtypes: str) -> list[Tensor]:
        rest, kinds = iter(sizes), map(_DTYPES.get, dtypes.split())
        shapes = [[next(rest) for _ in range(rank)] for rank in ranks]
        return [like.new_empty(s, dtype=kind) for s, kind in zip(shapes, kinds, strict=True)]

    @torch.library.custom_op(f"keras_fastnorm::{name}", mutates_args=())
    def op(
        kernel: str,
        inputs: list[Tensor | None],
        attributes: str,
        sizes: list[int],
        ranks: list[int],
        dtypes: str,
    ) -> list[Tensor]:
        outputs = empty(inputs[0], sizes, ranks, dtypes)
        call(kernel, inputs, outputs, _parsed(attributes))
        return outputs

    op.register_fake(lambda kernel, inputs, attributes, *shapes: empty(inputs[0], *shapes))

    def run(launch: Launch, after: Sequence[Any] = ()) -> list[Any]:
        outputs, attributes = launch.outputs, _written(launch.attributes)
        sizes, ranks = [n for y in outputs for n in y.shape], [len(y.shape) for y in outputs]
        dtypes = " ".join([y.dtype or "own" for y in outputs])
        return list(op(launch.name, list(launch.inputs), attributes, sizes, ranks, dtypes))

    return run


@torch.compiler.assume_constant_result
def _written(attributes: Attributes) -> str:
    return repr(attributes)


_parsed = functools.lru_cache(maxsize=1024)(ast.literal_eval)
