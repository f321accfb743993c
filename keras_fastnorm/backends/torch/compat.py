"""Private names of PyTorch, checked on 2.13."""

from collections.abc import Sequence
from typing import Any

import torch


class _Foreach:
    """`foreach.add_(xs, ys)` is `x.add_(y)` for each pair, in one launch on a GPU."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, f"_foreach_{name}")


foreach = _Foreach()


_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [f"_global{name}" for name in _HOOKS]


def is_hooked(module: torch.nn.Module) -> bool:
    """Whether PyTorch does more around a module's call than run Keras' `forward`."""
    own = map(vars(module).get, (*_HOOKS, "forward", "_compiled_call_impl"))
    return any(own) or any(map(vars(torch.nn.modules.module).get, _GLOBAL_HOOKS))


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
    # PyTorch puts epsilon after its bias correction and Keras before. At a step this late its
    # corrections are exactly 1, so the caller can apply Keras'.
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
