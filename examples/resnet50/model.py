"""ResNet-50, version 1.5, on fused or on stock batch normalization."""

from dataclasses import dataclass
from typing import Any

import keras
from keras import KerasTensor, layers

# Bottleneck width, number of blocks, and the first block's stride.
_STAGES = ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2))
L2 = 1e-4
_SMALL_MAP = 8


@dataclass(frozen=True)
class _Style:
    fastnorm: bool
    zero_last_scale: bool
    synchronized: bool
    data_format: str

    @property
    def channel_axis(self) -> int:
        return -1 if self.data_format == "channels_last" else 1


def build_resnet50(
    num_classes: int,
    image_size: int,
    *,
    fastnorm: bool,
    zero_last_scale: bool = True,
    synchronized: bool = False,
    data_format: str = "channels_last",
) -> keras.Model:
    """Builds an uncompiled model from mean-subtracted RGB images to float32 probabilities.

    After the same `keras.utils.set_random_seed`, both variants hold the same weights in layers of
    the same names.

    Args:
        num_classes: Width of the output.
        image_size: Height and width of the input.
        fastnorm: Use `FusedBatchNormalization` instead of `BatchNormalization`, `Add` and `ReLU`.
        zero_last_scale: Start each block's last norm at scale zero, so that the block starts as
            its shortcut, which helps short runs. Blocks that shrink a small map are excepted.
        synchronized: Normalize by the statistics of all replicas.
        data_format: The layout inside the model. The input is channels-last either way.
    """
    style = _Style(fastnorm, zero_last_scale, synchronized, data_format)
    x = images = keras.Input((image_size, image_size, 3), name="images")
    if data_format == "channels_first":
        x = layers.Permute((3, 1, 2), name="to_channels_first")(x)
    x = _conv(x, 64, 7, 2, "stem_conv", data_format)
    x = _norm(x, "stem_norm", style)
    x = layers.MaxPooling2D(3, 2, "same", data_format, name="stem_pool")(x)
    for stage, (width, blocks, stride) in enumerate(_STAGES, start=1):
        for block in range(1, blocks + 1):
            name = f"stage{stage}_block{block}"
            x = _bottleneck(x, width, stride if block == 1 else 1, name, style)
    x = layers.GlobalAveragePooling2D(data_format, name="pool")(x)
    x = layers.Dense(
        num_classes,
        kernel_initializer=keras.initializers.RandomNormal(stddev=0.01),
        kernel_regularizer=keras.regularizers.L2(L2),
        name="logits",
    )(x)
    probabilities = layers.Activation("softmax", dtype="float32", name="probabilities")(x)
    return keras.Model(images, probabilities, name="resnet50")


def _bottleneck(x: KerasTensor, width: int, stride: int, name: str, style: _Style) -> KerasTensor:
    # A strided shortcut reads one pixel in four. If blocks that shrink a small map began as their
    # shortcuts, the classifier would begin by seeing only the image's top left corner.
    # Axis 2 is a side of the map in both layouts.
    zero_scale = style.zero_last_scale and (stride == 1 or x.shape[2] > _SMALL_MAP)
    shortcut = x
    if x.shape[style.channel_axis] != 4 * width:
        shortcut = _conv(x, 4 * width, 1, stride, f"{name}_shortcut_conv", style.data_format)
        shortcut = _norm(shortcut, f"{name}_shortcut_norm", style, relu=False)
    x = _conv(x, width, 1, 1, f"{name}_conv1", style.data_format)
    x = _norm(x, f"{name}_norm1", style)
    x = _conv(x, width, 3, stride, f"{name}_conv2", style.data_format)
    x = _norm(x, f"{name}_norm2", style)
    x = _conv(x, 4 * width, 1, 1, f"{name}_conv3", style.data_format)
    return _norm(x, f"{name}_norm3", style, residual=shortcut, zero_scale=zero_scale)


def _norm(
    x: KerasTensor,
    name: str,
    style: _Style,
    *,
    residual: KerasTensor | None = None,
    relu: bool = True,
    zero_scale: bool = False,
) -> KerasTensor:
    """relu(norm(x) + residual), as one fused layer or as three stock ones."""
    settings: dict[str, Any] = {
        "axis": style.channel_axis,
        "synchronized": style.synchronized,
        "momentum": 0.9,
        "epsilon": 1e-5,
        "gamma_initializer": "zeros" if zero_scale else "ones",
        "name": name,
    }
    if style.fastnorm:
        from keras_fastnorm import FusedBatchNormalization

        fused = FusedBatchNormalization(activation="relu" if relu else None, **settings)
        return fused(x) if residual is None else fused(x, residual=residual)

    x = layers.BatchNormalization(**settings)(x)
    if residual is not None:
        x = layers.Add(name=f"{name}_add")([x, residual])
    return layers.ReLU(name=f"{name}_relu")(x) if relu else x


def _conv(
    x: KerasTensor, filters: int, size: int, stride: int, name: str, data_format: str
) -> KerasTensor:
    return layers.Conv2D(
        *(filters, size, stride, "same", data_format),
        use_bias=False,
        kernel_initializer="he_normal",
        kernel_regularizer=keras.regularizers.L2(L2),
        name=name,
    )(x)
