"""Tells a convolution where its input came from, when it is that input's only use."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from keras_fastnorm import patches
from keras_fastnorm.compat import graph_api
from keras_fastnorm.conversion.pending import Pending

_TAG = "_keras_fastnorm_source"
_NO_PADDING = ((0, 0), (0, 0))


class Source(NamedTuple):
    unpadded: Any  # or None, for the tensor itself
    padding: Any  # zeros before and after the rows and the columns
    remake: Callable[[], Any] | None  # computes the unpadded tensor again, from what is kept anyway


def of(tensor: Any) -> Source:
    found: Source = getattr(tensor, _TAG, Source(None, _NO_PADDING, None))
    return found._replace(unpadded=tensor) if found.unpadded is None else found


def note_norm(output: Any, pending: Pending, user: Any) -> None:
    # With a residual, the norm keeps its output, or the residual, in any case.
    kinds = (keras.layers.Conv2D, keras.layers.DepthwiseConv2D, keras.layers.ZeroPadding2D)
    if pending.route.name == "native" and pending.residual is None and type(user) in kinds:
        from keras_fastnorm.ops import tf_context

        if tf_context.in_this_trace(output):  # an eager tape keeps every op's output
            setattr(output, _TAG, Source(None, _NO_PADDING, pending.output))


def note_padding(output: Any, layer: Any, inputs: Any, user: Any) -> None:
    if (
        type(layer) is keras.layers.ZeroPadding2D
        and type(user) is keras.layers.DepthwiseConv2D
        and patches.installed(user, "call")
        and layer.data_format == "channels_last"
        and inputs.dtype == output.dtype
        and "call" not in vars(layer)
        and not graph_api.is_observed(layer)
    ):
        setattr(output, _TAG, Source(inputs, layer.padding, of(inputs).remake))
