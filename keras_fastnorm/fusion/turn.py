"""A block's turn to run: what it is given, and what it gives back and notes."""

import contextlib
from typing import Any, NamedTuple

import keras

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.compat import keras_api
from keras_fastnorm.fusion.patterns import Block
from keras_fastnorm.ops.norm import Backlog
from keras_fastnorm.ops.recipe import Part, Recipe
from keras_fastnorm.patching import undo_log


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
    parts: tuple[Part, ...] = ()  # of x, if it is a concatenation that needn't be made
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
    choice: undo_log.Choice


def note(layer: keras.Layer, choice: undo_log.Choice) -> None:
    if not BACKEND.is_compiling() and not keras_api.in_symbolic_scope():
        undo_log.note_choice(layer, choice)


def entering(layer: keras.Layer, x: Any, given: Arguments) -> Any:
    return keras_api.entered(layer, x) if given.bypasses else contextlib.nullcontext(x)
