"""Networks for the benchmarks that `keras.applications` lacks, and steps that train them."""

from typing import Any

import keras
from keras import layers

from keras_fastnorm.tools.cli import workloads
from keras_fastnorm.tools.cli.workloads import Workload


def _conv(filters: int, size: int, stride: int = 1) -> keras.Layer:
    return layers.Conv2D(filters, size, stride, "same", activation="relu")


def alexnet() -> keras.Model:
    """The single-tower form."""
    stack = [keras.Input((224, 224, 3)), _conv(64, 11, 4), layers.MaxPooling2D(3, 2)]
    stack += [_conv(192, 5), layers.MaxPooling2D(3, 2), _conv(384, 3), _conv(256, 3), _conv(256, 3)]
    stack += [layers.MaxPooling2D(3, 2), layers.Flatten()]
    stack += [layers.Dense(4096, "relu"), layers.Dense(4096, "relu"), layers.Dense(1000, "softmax")]
    return keras.Sequential(stack)


# By stage: 1x1, 3x3's reduction, 3x3, 5x5's reduction, 5x5, and the pool's projection.
_INCEPTIONS = (
    ((64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64)),
    (
        *((192, 96, 208, 16, 48, 64), (160, 112, 224, 24, 64, 64), (128, 128, 256, 24, 64, 64)),
        *((112, 144, 288, 32, 64, 64), (256, 160, 320, 32, 128, 128)),
    ),
    ((256, 160, 320, 32, 128, 128), (384, 192, 384, 48, 128, 128)),
)


def googlenet() -> keras.Model:
    """Without its auxiliary heads."""
    images = keras.Input((224, 224, 3))
    x = _conv(192, 3)(_conv(64, 1)(layers.MaxPooling2D(3, 2, "same")(_conv(64, 7, 2)(images))))
    for stage in _INCEPTIONS:
        x = layers.MaxPooling2D(3, 2, "same")(x)
        for one, to_three, three, to_five, five, pooled in stage:
            branches = [_conv(one, 1)(x), _conv(three, 3)(_conv(to_three, 1)(x))]
            branches.append(_conv(five, 5)(_conv(to_five, 1)(x)))
            branches.append(_conv(pooled, 1)(layers.MaxPooling2D(3, 1, "same")(x)))
            x = layers.Concatenate()(branches)
    return keras.Model(images, layers.Dense(1000, "softmax")(layers.GlobalAveragePooling2D()(x)))


def smallnet() -> keras.Model:
    """The three-convolution CIFAR network."""
    stack = [keras.Input((32, 32, 3)), _conv(32, 5), layers.MaxPooling2D(3, 2, "same")]
    stack += [_conv(32, 5), layers.AveragePooling2D(3, 2, "same")]
    stack += [_conv(64, 3), layers.AveragePooling2D(3, 2, "same"), layers.Flatten()]
    return keras.Sequential([*stack, layers.Dense(64, "relu"), layers.Dense(10, "softmax")])


def transformer() -> keras.Model:
    """Six layers of width 128, over 32 tokens."""
    tokens = keras.Input((32,), dtype="int32")
    x = layers.Embedding(1000, 128)(tokens)
    for _ in range(6):
        y = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(4, 32)(y, y)
        x = x + layers.Dense(128)(layers.Dense(512, "relu")(layers.LayerNormalization()(x)))
    return keras.Model(tokens, layers.Dense(10, "softmax")(layers.GlobalAveragePooling1D()(x)))


def _normalized(x: Any, grouped: bool = False) -> Any:
    norm = layers.GroupNormalization(8) if grouped else layers.BatchNormalization()
    return layers.Activation("silu" if grouped else "relu")(norm(x))


def unet(size: int = 128, grouped: bool = False) -> keras.Model:
    """Widths 32 to 256, with transposed convolutions on the way up."""

    def twice(x: Any, width: int) -> Any:
        for _ in range(2):
            x = _normalized(layers.Conv2D(width, 3, padding="same")(x), grouped)
        return x

    x = images = keras.Input((size, size, 3))
    skips = []
    for width in (32, 64, 128):
        skips.append(twice(x, width))
        x = layers.MaxPooling2D()(skips[-1])
    x = twice(x, 256)
    for skip in reversed(skips):
        x = layers.Conv2DTranspose(skip.shape[-1], 2, 2)(x)
        x = twice(layers.Concatenate()([x, skip]), skip.shape[-1])
    return keras.Model(images, layers.Conv2D(3, 1, activation="softmax")(x))


def group_norm_unet() -> keras.Model:
    return unet(64, grouped=True)


def resnet_1d() -> keras.Model:
    """The usual baseline for time series, on 1,024 steps of 12 signals."""
    x = signals = keras.Input((1024, 12))
    for width in (64, 128, 128):
        y = x
        for size in (8, 5):
            y = _normalized(layers.Conv1D(width, size, padding="same")(y))
        y = layers.BatchNormalization()(layers.Conv1D(width, 3, padding="same")(y))
        shortcut = x if x.shape[-1] == width else layers.Conv1D(width, 1)(x)
        x = layers.ReLU()(layers.Add()([layers.BatchNormalization()(shortcut), y]))
    return keras.Model(signals, layers.Dense(10, "softmax")(layers.GlobalAveragePooling1D()(x)))


def convnet_3d() -> keras.Model:
    x = volumes = keras.Input((32, 32, 32, 1))
    for width in (32, 64, 128):
        x = layers.MaxPooling3D()(_normalized(layers.Conv3D(width, 3, padding="same")(x)))
    return keras.Model(volumes, layers.Dense(10, "softmax")(layers.GlobalAveragePooling3D()(x)))


def vit() -> keras.Model:
    """Six layers of width 192, over patches of 16 px."""
    images = keras.Input((224, 224, 3))
    x = layers.Reshape((196, 192))(layers.Conv2D(192, 16, 16)(images))
    for _ in range(6):
        y = layers.LayerNormalization(epsilon=1e-6)(x)
        x = layers.Add()([x, layers.MultiHeadAttention(3, 64)(y, y)])
        y = layers.Dense(768, "gelu")(layers.LayerNormalization(epsilon=1e-6)(x))
        x = layers.Add()([x, layers.Dense(192)(y)])
    x = layers.GlobalAveragePooling1D()(layers.LayerNormalization(epsilon=1e-6)(x))
    return keras.Model(images, layers.Dense(1000, "softmax")(x))


def own_step(fused: bool, **fields: Any) -> workloads.Step:
    """The model named "example" is the trainers' ResNet-50, as with and without `--nofastnorm`."""
    workload = Workload(**fields)
    keras.utils.set_random_seed(0)
    if workload.model == "example":
        from resnet50.model import build_resnet50

        return workloads.Step(build_resnet50(1000, 224, fastnorm=fused), workload, fused)
    optimizer = keras.optimizers.AdamW() if workload.model == "transformer" else None
    return workloads.Step(globals()[workload.model](), workload, fused, optimizer)
