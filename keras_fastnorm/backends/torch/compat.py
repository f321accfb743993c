"""Private names of PyTorch, checked on 2.13."""

import contextlib
import functools
import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch


class _Foreach:
    """`foreach.add_(xs, ys)` is `x.add_(y)` for each pair, in one launch on a GPU."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, f"_foreach_{name}")


foreach = _Foreach()

# Makes a GPU current, and returns the previous one. A negative index does nothing.
exchange_device = torch.cuda._exchange_device
# Makes a GPU current again, without creating a CUDA context on it.
return_to_device = torch.cuda._maybe_exchange_device
# Unlike `data_ptr`, this doesn't materialize a copy-on-write tensor.
address_to_read = getattr(torch.Tensor, "const_data_ptr", torch.Tensor.data_ptr)
EXTENSION = torch._C.__file__  # the library that links all others
is_autocasting = torch._C._is_any_autocast_enabled


_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [f"_global{name}" for name in _HOOKS]


def is_hooked(module: torch.nn.Module) -> bool:
    """Whether PyTorch does more around a module's call than run Keras' `forward`."""
    own = map(vars(module).get, (*_HOOKS, "forward", "_compiled_call_impl"))
    return any(own)


def are_all_hooked() -> bool:
    return any(map(vars(torch.nn.modules.module).get, _GLOBAL_HOOKS))


def clear_gradients(model: torch.nn.Module) -> None:
    """A quicker `zero_grad`, which doesn't build each parameter's name."""
    for module in model.modules():
        for parameter in module._parameters.values():
            if parameter is not None:
                parameter.grad = None


def is_under_dynamo() -> bool:
    """Whether Dynamo is tracing this call or, after a graph break, may trace the next one."""
    if torch.compiler.is_dynamo_compiling():
        return True
    return torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None


def constant(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes Dynamo call `function` for real. It can guard the result only as an attribute."""
    results, numbers = types.SimpleNamespace(), itertools.count()

    @torch.compiler.assume_constant_result
    def stored(*arguments: Any) -> str:
        name = f"{function.__name__}{next(numbers)}"
        setattr(results, name, function(*(x[0] if type(x) is list else x for x in arguments)))
        return name

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            # Dynamo passes a named tuple's items on only if the tuple is inside a list.
            wrapped = [[x] if isinstance(x, tuple | list) else x for x in arguments]
            return getattr(results, stored(*wrapped))
        return _untraced(function)(*arguments) if is_under_dynamo() else function(*arguments)

    return call


_untraced = functools.cache(torch.compiler.disable)


def has_modes() -> bool:
    """Whether a dispatch or function mode, such as a tracer, is on. Device modes don't count."""
    if torch._C._len_torch_dispatch_stack():
        return True
    if not torch._C._is_torch_function_mode_enabled():
        return False
    modes = torch.overrides._get_current_function_mode_stack()
    return any(type(mode).__name__ != "DeviceContext" for mode in modes)


def is_plain_backward(dy: torch.Tensor, skip: torch.Tensor | None) -> bool:
    """Whether no one records, watches or batches the ops of this backward pass."""
    if torch.is_grad_enabled() or has_modes():
        return False
    return bool(torch._C._has_storage(dy) and (skip is None or torch._C._has_storage(skip)))


def lazy_copy(x: torch.Tensor) -> torch.Tensor:
    """A copy-on-write clone. A leaf is copied at once, since another library may own its memory."""
    if x.grad_fn is None and x.requires_grad:
        return x  # PyTorch forbids in-place changes to such a leaf
    if x.grad_fn is not None:
        with contextlib.suppress(RuntimeError):  # as for memory that oneDNN has allocated
            return torch._lazy_clone(x)
    return x.clone()


def quick_apply(function: type) -> Any:
    """An autograd function's `apply`, less the Python that `torch.func` needs."""
    return super(torch.autograd.Function, function).apply


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    in_dual_level = torch.autograd.forward_ad._current_level >= 0
    return bool(in_dual_level or torch._C._are_functorch_transforms_active())


def uncorrected_adam(
    weights: Sequence[Any],
    gradients: Sequence[Any],
    state: Sequence[Sequence[Any]],
    step_size: Any,
    beta_1: float,
    beta_2: float,
    epsilon: float,
) -> None:
    """w -= step_size * m / (sqrt(v) + epsilon), for `state` of m, v and perhaps v's maximum."""
    # PyTorch adds epsilon after its bias correction, and Keras before. A huge step count makes
    # PyTorch's corrections exactly 1, so the caller can fold Keras' into `step_size`.
    late = torch.full((), 1e12, dtype=torch.float32, device=weights[0].device)
    torch._fused_adam_(
        *(weights, gradients, state[0], state[1], state[2] if len(state) > 2 else []),
        [late] * len(weights),
        lr=step_size,
        beta1=float(beta_1),
        beta2=float(beta_2),
        weight_decay=0.0,
        eps=float(epsilon),
        amsgrad=len(state) > 2,
        maximize=False,
    )


def batch_norm(x: Any, gamma: Any, beta: Any, mean: Any, variance: Any, epsilon: float) -> Any:
    """PyTorch's batch norm. With `mean=None` it trains, and adds the mean and 1 / deviation."""
    arguments = x, gamma, beta, mean, variance, mean is None, 0.0, epsilon
    if x.is_cpu:  # a CPU has only one implementation
        return torch.native_batch_norm(*arguments)
    return torch._batch_norm_impl_index(*arguments, torch.backends.cudnn.enabled)[:3]
