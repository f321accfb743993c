"""A precision that is lent to a model's layers for Keras' own steps.

Anywhere else they keep the user's policies: in files, exports, direct calls, and other models
that share them. So none of those needs to know of us.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
from keras import DTypePolicy

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.compat import keras_api
from keras_fastnorm.patching import narrowing, undo_log
from keras_fastnorm.patching.dataflow import Dataflow

_SWITCHABLE = ("float32", "mixed_float16", "mixed_bfloat16")
_LOAN, _LENT = "loan", "precision"


class Loan:
    """One model's lent policy.

    Attributes:
        automatic: Whether we chose it. Then only training uses it, and an overflow ends it.
        trusts_images: False once a batch has shown that the inputs don't hold images.
        withdrawn: Why the layers have their own policies again, if they have.
        version: Counts the changes, after each of which a step must be made again.
    """

    def __init__(self, model: keras.Model, automatic: bool) -> None:
        self.model, self.policy = model, DTypePolicy("float32")
        self.layers: list[keras.Layer] = []
        self._safe_for_any_input: list[keras.Layer] = []
        self.automatic, self.has_warned = automatic, False
        # Workers must all decide alike, so none may go by its own batch.
        self.sees_all = self.trusts_images = not BACKEND.devices.spans_processes(model)
        self.withdrawn = ""
        self.version = self.open_calls = 0
        # Made once, since torch.compile starts again for each new function.
        self._call = functools.wraps(model.call, updated=())(lambda *a, **k: self._counted(*a, **k))

    @property
    def is_active(self) -> bool:
        return bool(self.layers) and not self.withdrawn

    def lend(self, policy: str, automatic: bool) -> bool:
        """Moves the model to `policy`, as far as is safe. Returns whether anything changed.

        Raises:
            ValueError: If the policy needs other variables than the model has.
        """
        if policy not in _SWITCHABLE:
            _check_variables(self.model, policy)
            return False
        if policy == "float32":
            safe = self._safe_for_any_input = _computing_layers(self.model)
        else:
            flow = Dataflow(self.model)  # not later: in a step on JAX the variables are empty
            safe = narrowing.safe_layers(flow, self.trusts_images)
            self._safe_for_any_input = narrowing.safe_layers(flow, False)
        others, pinned = set(_SWITCHABLE) - {policy}, _pinned(self.model)
        chosen = [x for x in safe if own_policy(x).name in others and id(x) not in pinned]
        if chosen == self.layers and all(map(self._holds, chosen)):
            same = (policy, automatic) == (self.policy.name, self.automatic)
            if not chosen or (same and not self.withdrawn):
                return False
        for layer in filter(self._holds, self.layers):
            _give_back(layer)
        self.policy, self.layers, self.automatic = DTypePolicy(policy), chosen, automatic
        self.has_warned = False
        self.withdraw("")
        for layer in chosen:
            layer.dtype_policy = _Lent(own_policy(layer), self)
            undo_log.note_change(layer, _LENT, functools.partial(_give_back, layer))
            undo_log.patch(
                layer, keras_api.BEFORE_QUANTIZING, functools.partial(_quantizing, layer)
            )
        return True

    def distrust_images(self) -> bool:
        """Takes back what was lent on the strength of an input's shape. Returns whether any was."""
        self.trusts_images = False
        unsafe = set(self.layers) - set(self._safe_for_any_input)
        for layer in filter(self._holds, unsafe):
            _give_back(layer)
        self.layers = [layer for layer in self.layers if layer not in unsafe]
        self.version += bool(unsafe)
        return bool(unsafe)

    def withdraw(self, why: str) -> None:
        self.withdrawn = why
        self.version += 1

    def _holds(self, layer: keras.Layer) -> bool:
        return type(layer.dtype_policy) is _Lent and layer.dtype_policy.loan is self

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        """Only within the model's own `call`: a user's `train_step` may call its parts too."""
        self._inner = self.model.call
        with undo_log.replaced(self.model, "call", self._call):
            yield

    def _counted(self, *args: Any, **kwargs: Any) -> Any:
        self.open_calls += 1
        try:
            return self._inner(*args, **kwargs)
        finally:
            self.open_calls -= 1


class _Lent(DTypePolicy):
    """The lent policy in a step, and when a layer is asked what it trains in. Else the user's."""

    def __init__(self, own: DTypePolicy, loan: Loan) -> None:
        super().__init__(own.name)
        self.own, self.loan = own, loan

    def _present(self) -> DTypePolicy:
        lent = self.loan.open_calls or not keras_api.in_a_call()
        return self.loan.policy if lent and not self.loan.withdrawn else self.own

    @property
    def name(self) -> str:
        return str(self._present().name)

    @property
    def compute_dtype(self) -> str:
        return str(self._present().compute_dtype)

    def convert_input(self, x: Any, autocast: bool, dtype: str) -> Any:
        # Keras asks for `dtype` before it notes that a call has begun.
        dtype = dtype if self.loan.open_calls else self.own.compute_dtype
        return self.own.convert_input(x, autocast, dtype)

    # Keras writes these two into files.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.own)

    def get_config(self) -> dict[str, Any]:
        return dict(self.own.get_config())

    def __repr__(self) -> str:
        return repr(self._present())


def loan_of(model: keras.Layer) -> Loan | None:
    return undo_log.memory(model)[_LOAN] if undo_log.is_changed(model, _LOAN) else None


def open_loan(model: keras.Model, automatic: bool) -> Loan:
    if (loan := loan_of(model)) is None:
        loan = undo_log.memory(model)[_LOAN] = Loan(model, automatic)
        undo_log.note_change(model, _LOAN, lambda: None)
    return loan


def notes(model: keras.Layer) -> list[str]:
    loan = loan_of(model)
    return [f"precision: float32, since {loan.withdrawn}"] if loan and loan.withdrawn else []


def own_policy(layer: keras.Layer) -> DTypePolicy:
    policy = layer.dtype_policy
    return policy.own if type(policy) is _Lent else policy


def in_use(model: keras.Model) -> set[str]:
    """The policies that the model trains in."""
    with keras_api.outside_any_call():
        return {layer.dtype_policy.name for layer in _computing_layers(model)}


def _give_back(layer: keras.Layer) -> None:
    """A policy that the user has set since is theirs, and stays."""
    layer.dtype_policy = own_policy(layer)


def _quantizing(layer: keras.Layer, mode: str, _: str) -> None:
    """A quantized policy is named after the one before it, and is saved."""
    _give_back(layer)
    undo_log.stock(layer, keras_api.BEFORE_QUANTIZING)(mode, layer.compute_dtype)


def _computing_layers(model: keras.Model) -> list[keras.Layer]:
    return [x for x in keras_api.all_layers(model) if not isinstance(x, keras.layers.InputLayer)]


def _pinned(model: keras.Model) -> set[int]:
    """The ids of the layers that the user gave a dtype.

    The others share the policy object that was the global one, as models and inputs do.
    """
    layers = keras_api.all_layers(model)
    holders = [x for x in layers if isinstance(x, keras.Model | keras.layers.InputLayer)]
    defaults = {id(keras.config.dtype_policy()), *(id(own_policy(x)) for x in holders)}
    own = [x for x in layers if id(own_policy(x)) not in defaults]
    return {id(x) for x in own if not keras_api.came_from_config(x)}


def _check_variables(model: keras.Model, policy: str) -> None:
    if any(w.dtype != policy for w in model.trainable_weights):
        raise ValueError(
            f"A built model can't move to {policy}, which would change its variables' dtype. "
            f"Use a mixed policy, or call keras_fastnorm.setup({policy!r}) before building it."
        )
