"""What Keras' attention and dropout do inside, checked on 3.12 to 3.16."""

import operator
from typing import Any

import keras
from keras import layers
from keras.src import backend
from keras.src.random import seed_generator
from packaging.version import Version

_ATTENTION = (layers.MultiHeadAttention, layers.GroupQueryAttention)
# The layers whose own code a capture follows, as it does a user's, and the methods that it enters.
FOLLOWED = (*_ATTENTION, layers.ReversibleEmbedding)
FOLLOWED_METHODS = frozenset(
    vars(cls)[name]
    for cls in FOLLOWED
    for name in ("call", "_compute_attention", "_compute_attention_mask", "_masked_softmax")
    if name in vars(cls)
)
CAUSAL_MASKS = frozenset(cls._compute_causal_mask for cls in _ATTENTION)

# From 3.16 on, that code calls the backend's functions in place of those of `keras.ops`.
_BELOW_OPS = (
    *("numpy.einsum", "numpy.multiply", "numpy.expand_dims", "numpy.logical_and", "numpy.repeat"),
    *("cast", "nn.dot_product_attention"),
)
AS_OPS = {
    id(operator.attrgetter(path)(getattr(backend, "ops", backend))): getattr(
        keras.ops, path.rpartition(".")[2]
    )
    for path in _BELOW_OPS
}

# The score of a masked key, in `dot_product_attention` and in the `Softmax` layer.
ATTENTION_FILL, SOFTMAX_FILL = -0.7 * 3.38953e38, -1e9
# Whether `dot_product_attention` gives zeros for a query whose every score is minus infinity.
ZEROES_UNSEEN = keras.backend.backend() == "torch"
# Whether `Softmax` reads a mask value above 0.5 as true. Older releases multiply by it.
ROUNDS_MASKS = Version(keras.__version__).release >= (3, 15)


def next_seed(dropout: layers.Dropout) -> Any:
    """Draws the layer's next seed, in the framework's form, and advances the layer's state."""
    seed = seed_generator.draw_seed(dropout.seed_generator)
    return getattr(backend.random, "_cast_seed", lambda seed: seed)(seed)


def torch_generator(dropout: layers.Dropout) -> Any:
    """The `torch.Generator` for one call of the layer, or None if it uses the global one."""
    seeds = dropout.seed_generator
    return None if seeds._initial_seed is None else backend.random.torch_seed_generator(seeds)
