"""Puts a function of requests under autograd and the compiler."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch
from torch import Tensor

from keras_fastnorm.backends.torch import binding, compat
from keras_fastnorm.native import plain, requests
from keras_fastnorm.native.requests import SUM, Application, Request, Run, Upstream
from keras_fastnorm.ops.kernels import Withdrawn

Runs = tuple[Run, Run]  # a way to run requests at once, and the same as an op for a compiler


def bound_to(runs: Runs) -> requests.Binding:
    return requests.Binding(functools.partial(_apply, runs), _differentiates)


def _differentiates(tensors: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def _apply(runs: Runs, application: Application, operands: Sequence[Any]) -> tuple[Any, Any]:
    if compat.is_under_dynamo():
        # A compiler chooses for itself what to keep, and sums gradients in its own loops.
        operands = application.split(operands)[0]
        application = Application(application.function, None, application.sums, application.sums)
        outputs = _Compiled.apply(runs[1], application, *operands)
    elif _differentiates(operands):
        outputs = _eager(runs, application, *operands)
    else:
        outputs = runs[0](application.request(operands, prunes=False))
    return (outputs[:-1], outputs[-1]) if application.passes_on else (outputs, None)


def _forward(ctx: Any, run: Run, application: Application, operands: Any, needed: Any) -> tuple:
    outputs = run(application.request(operands, prunes=False))
    ctx.application, ctx.shape, ctx.needed = application, tuple(operands[0].shape), needed
    ctx.save_for_backward(*application.keep(operands, outputs, needed))
    ctx.mark_non_differentiable(*outputs[1 : SUM if application.sums else None])
    aliases = application.passes_on and not application.sums
    return (*outputs, operands[0].view_as(operands[0])) if aliases else tuple(outputs)


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, application: Application, *operands: Any) -> tuple:
        ctx.run = run
        return _forward(ctx, run, application, operands, ctx.needs_input_grad[2:])

    @staticmethod
    def backward(ctx: Any, dy: Tensor, *others: Any) -> tuple[Any, ...]:
        up = Upstream(dy, others[-1] if ctx.application.sums else None, ctx.shape, ctx.needed)
        return None, None, *ctx.application.backward(ctx.run, ctx.saved_tensors, up)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, runs: Runs, application: Application, *operands: Any) -> tuple:
        needed = application.split(ctx.needs_input_grad[2:])[0]
        outputs = _forward(ctx, runs[0], application, operands, needed)
        ctx.runs, ctx.y = runs, outputs[0].shape
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, dy: Any, *others: Any) -> tuple[Any, ...]:
        application, kept = ctx.application, ctx.saved_tensors  # once, as checkpointing demands
        skip, nothing = others[-1] if application.passes_on else None, len(ctx.needs_input_grad)
        if dy is None:
            if skip is None:
                return (None,) * nothing
            dy = skip.new_zeros(ctx.y)
        up = Upstream(dy, skip, ctx.shape, ctx.needed)
        found = None
        if not torch.is_grad_enabled() and all(x is None or compat.has_storage(x) for x in up[:2]):
            try:
                found = application.backward(ctx.runs[compat.is_under_dynamo()], kept, up)
            except Withdrawn:
                pass
            else:
                if application.steps is not None and found[0] is not None:
                    setattr(found[0], binding.SPARE, True)
        if found is None:  # by ops that can be differentiated again, or mapped over a batch
            with keras.device(str(up.dy.device)):
                found = application.backward(run_plainly, kept, up)
        return (None, None, *found, *[None] * nothing)[:nothing]


_eager = compat.quick_apply(_Eager)


def _pullback(function: Callable[..., Any], sources: Sequence[Tensor], dy: Tensor) -> Any:
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that no gradient counts a path from one of these to another.
        sources = [
            x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in sources
        ]
        y = function(*sources)
    return torch.autograd.grad(y, sources, dy, create_graph=again)


def run_plainly(request: Request, after: Sequence[Any] = ()) -> list[Any]:
    return plain.run(_pullback, request)


def as_an_op(name: str, call: Callable[..., None]) -> Run:
    """A compiler can't see into a kernel, so it gets each request as an op that changes nothing."""

    def empty(like: Tensor, sizes: list[int], ranks: list[int], dtypes: str) -> list[Tensor]:
        rest, kinds = iter(sizes), [getattr(torch, word, None) for word in dtypes.split()]
        shapes = [[next(rest) for _ in range(rank)] for rank in ranks]
        return [like.new_empty(s, dtype=kind) for s, kind in zip(shapes, kinds, strict=True)]

    @torch.library.custom_op(f"keras_fastnorm::{name}", mutates_args=())
    def op(
        kernel: str,
        inputs: list[Tensor | None],
        numbers: list[float],
        text: str,
        sizes: list[int],
        ranks: list[int],
        dtypes: str,
    ) -> list[Tensor]:
        outputs = empty(inputs[0], sizes, ranks, dtypes)
        call(kernel, inputs, outputs, numbers, text)
        return outputs

    op.register_fake(lambda kernel, inputs, numbers, text, *shapes: empty(inputs[0], *shapes))

    def run(request: Request, after: Sequence[Any] = ()) -> list[Any]:
        outputs, numbers = request.outputs, [float(number) for number in request.numbers]
        sizes, ranks = [n for y in outputs for n in y.shape], [len(y.shape) for y in outputs]
        dtypes = " ".join([y.dtype or "own" for y in outputs])
        inputs = list(request.inputs)
        return list(op(request.name, inputs, numbers, request.text, sizes, ranks, dtypes))

    return run


NATIVE = bound_to((binding.run, as_an_op("native", binding.call)))
