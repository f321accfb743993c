"""Decides whether a model gains from `precision="auto"` on hardware with a fast half precision."""

import math

import keras

from keras_fastnorm import hardware
from keras_fastnorm.compat import graph_api, keras_api
from keras_fastnorm.graph.report import report
from keras_fastnorm.native import trials
from keras_fastnorm.ops import conv

# Beyond this share of the multiplications, what Winograd's method saves outweighs bfloat16,
# unless the CPU has AMX.
_MOST_BY_WINOGRAD = 0.75


def reason_against(model: keras.Model, policy: str) -> str:
    """Why the model is faster without `policy`, as a clause to follow "since"; or ""."""
    if (
        policy == "mixed_bfloat16"
        and not trials.bfloat16_tile()
        and _has_faster_convolutions(model)
    ):
        return "our convolutions need float32, and gain more in this model than bfloat16 would"
    return ""


def advice(model: keras.Model) -> list[str]:
    """A note for the user of a float32 model, if half precision is worth a try."""
    best = hardware.best_precision(model)
    # Where these convolutions dominate, even our bfloat16 product gains little or nothing.
    if best == "float32" or (best == "mixed_bfloat16" and _has_faster_convolutions(model)):
        return []
    return [f'Pass precision="auto" to train in {best}, which speeds up large layers here.']


def _has_faster_convolutions(model: keras.Model) -> bool:
    """Whether our float32 depthwise or Winograd kernels gain more here than bfloat16 would."""
    native = {row.layer for row in report(model).layers if row.route == "native"}
    by_winograd = total = 0
    for layer in keras_api.all_layers(model):
        if layer.name in native and _is_depthwise(layer):
            return True
        if isinstance(layer, keras.layers.Conv2D) and layer.built:
            node = graph_api.last_node(layer)
            pixels = math.prod(n or 1 for n in node.outputs[0].shape[1:3]) if node else 1
            products = pixels * math.prod(keras_api.stored_kernel(layer).shape)
            total += products
            if layer.name in native and (layer.kernel_size, layer.strides) == ((3, 3), (1, 1)):
                by_winograd += products
    return by_winograd > _MOST_BY_WINOGRAD * total and "amx_bf16" not in hardware.cpu_flags()


def _is_depthwise(layer: keras.Layer) -> bool:
    """A separable layer doesn't count, since its 1x1 half gains more from bfloat16."""
    if isinstance(layer, keras.layers.Conv1D | keras.layers.Conv2D) and layer.built:
        return layer.groups > 1 and keras_api.stored_kernel(layer).shape[-2] == 1
    return isinstance(layer, conv.DEPTHWISE)
