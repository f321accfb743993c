"""Small models of the kinds that tutorials teach, each with data in the units that users have.

Each gives a compiled model, its inputs and its targets.
"""

import keras
import numpy as np
from keras import layers, ops

COUNT = 256
CLASSES = "sparse_categorical_crossentropy"


def _rng():
    return np.random.default_rng(0)


def _chain(shape, loss, *stack, rate=0.01, dtype=None):
    model = keras.Sequential([keras.Input(shape, dtype=dtype), *stack])
    model.compile(keras.optimizers.Adam(rate), loss)
    return model


def _census():
    x = _rng().uniform([18, 0, 0], [80, 150_000, 1], (COUNT, 3)).astype("float32")
    return x, np.float32(x[:, 1:2] / 150_000 + x[:, :1] / 80 > 1.1)


def _pictures():
    """A bright square in one of four corners, over noise, at 0 to 255."""
    labels, x = np.arange(COUNT) % 4, _rng().uniform(0, 200, (COUNT, 8, 8, 3))
    for picture, label in zip(x, labels, strict=True):
        row, column = 4 * (label // 2), 4 * (label % 2)
        picture[row : row + 4, column : column + 4] += 55
    return x.round().astype("float32"), labels


def _readings():
    """Air pressure in hPa."""
    waves = np.sin(_rng().uniform(0, 7, (COUNT, 1)) + np.arange(13) / 2)[..., None]
    return np.float32(1000 + 10 * waves[:, :-1]), np.float32(waves[:, -1])


def _reviews():
    words = _rng().integers(1, 3000, (COUNT, 8))
    labels = np.arange(COUNT) % 2
    words[:, 3] = 2001 + labels
    return words, labels


def raw_table():
    first = layers.Dense(16), layers.BatchNormalization(momentum=0.8), layers.ReLU()
    last = layers.Dense(16, "relu"), layers.Dense(1, "sigmoid")
    x = _census()[0]  # unscaled, the incomes drown the other columns
    return _chain((3,), "binary_crossentropy", *first, *last), x, np.float32(x[:, 1:2] > 75_000)


def normalized_table():
    (x, y), scale = _census(), layers.Normalization()
    scale.adapt(x)
    stack = scale, layers.Dense(16, "relu"), layers.Dropout(0.1), layers.Dense(1, "sigmoid")
    return _chain((3,), "binary_crossentropy", *stack), x, y


def table_with_ids():
    x, y = _census()
    ids, numbers = keras.Input((1,)), keras.Input((3,))
    embedded = layers.Flatten()(layers.Embedding(2000, 4)(ids))
    both = layers.Concatenate()([embedded, layers.BatchNormalization(momentum=0.8)(numbers)])
    model = keras.Model([ids, numbers], layers.Dense(1, "sigmoid")(layers.Dense(16, "relu")(both)))
    model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy")
    return model, [1001 + y, x], y


def house_prices():
    (x, _), scale = _census(), layers.Normalization()
    scale.adapt(x)
    stack = scale, layers.Dense(32, "relu"), layers.Dense(32, "relu"), layers.Dense(1)
    return _chain((3,), "mae", *stack, rate=0.03), x, 1000 + x[:, 1:2] / 500


def forecast_by_convolution():
    stack = [layers.Conv1D(8, 3), layers.BatchNormalization(momentum=0.8), layers.ReLU()]
    stack += [layers.Conv1D(8, 3, activation="relu"), layers.Flatten(), layers.Dense(1)]
    return _chain(
        (12, 1), "mse", layers.Normalization(mean=1000, variance=50), *stack
    ), *_readings()


def forecast_by_lstm():
    first = layers.Normalization(mean=1000, variance=50), layers.LSTM(8)
    return _chain((12, 1), "mse", *first, layers.Dense(8, "relu"), layers.Dense(1)), *_readings()


def _convolutions():
    stack = [layers.Conv2D(8, 3, activation="relu"), layers.MaxPooling2D()]
    return [*stack, layers.Conv2D(8, 3, activation="relu"), layers.Flatten()]


def rescaled_images():
    stack = layers.Rescaling(1 / 255), *_convolutions(), layers.Dense(4, "softmax")
    return _chain((8, 8, 3), CLASSES, *stack), *_pictures()


def raw_images_with_norms():
    image = keras.Input((8, 8, 3))
    x = layers.ReLU()(layers.BatchNormalization(momentum=0.8)(layers.Conv2D(8, 3, 2)(image)))
    y = layers.BatchNormalization(momentum=0.8)(layers.SeparableConv2D(8, 3, padding="same")(x))
    model = keras.Model(image, layers.Dense(4, "softmax")(layers.Flatten()(ops.relu(x + y))))
    model.compile(keras.optimizers.Adam(0.01), CLASSES)
    return model, *_pictures()


def bag_of_words():
    stack = layers.Embedding(3000, 8), layers.Conv1D(8, 3, activation="relu")
    last = layers.GlobalMaxPooling1D(), layers.Dense(2, "softmax")
    return _chain((8,), CLASSES, *stack, *last, dtype="int32"), *_reviews()


def attention():
    words = keras.Input((8,), dtype="int32")
    x = layers.Embedding(3000, 8)(words)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x))
    x = layers.LayerNormalization()(x + layers.Dense(8)(layers.Dense(16, "gelu")(x)))
    model = keras.Model(words, layers.Dense(2, "softmax")(layers.GlobalAveragePooling1D()(x)))
    model.compile(keras.optimizers.Adam(0.01), CLASSES)
    return model, *_reviews()


def autoencoder():
    x = _pictures()[0] / 255
    encoder = keras.Sequential([layers.Conv2D(8, 3, 2, "same", activation="relu")])
    up = layers.Conv2DTranspose(8, 3, 2, "same", activation="relu")
    decoder = keras.Sequential([up, layers.Conv2D(3, 3, padding="same", activation="sigmoid")])
    return _chain((8, 8, 3), "mse", encoder, decoder), x, x


def gan():
    """The model is the generator under its frozen critic, which `train_gan` trains in turn."""

    def network(name, *last):
        first = keras.Input((2,)), layers.Dense(16, "tanh"), layers.Dense(16), layers.LeakyReLU()
        return keras.Sequential([*first, *last], name=name)

    critic = network("critic", layers.Dense(1, "sigmoid"))
    critic.compile(keras.optimizers.Adam(0.004, 0.5), "binary_crossentropy")
    critic.trainable = False
    model = keras.Sequential([keras.Input((2,)), network("generator", layers.Dense(2)), critic])
    model.compile(keras.optimizers.Adam(0.001, 0.5), "binary_crossentropy")
    return model, _rng().normal(size=(COUNT, 2)).astype("float32"), np.ones((COUNT, 1), "float32")


def train_gan(model, noise, ones, callbacks):
    """Gives how far the samples' mean is from the data's, at first and near the end."""
    generator, critic = model.layers
    real, errors = 2 + noise[::-1] / 2, []
    for each in (model, critic) * len(callbacks):
        callbacks[0].set_model(each)
    for _ in range(400):
        fake = generator.predict_on_batch(noise)
        errors.append(np.abs(fake.mean(0) - real.mean(0)).mean())
        critic.trainable = True
        critic.train_on_batch(np.concatenate([real, fake]), np.concatenate([ones, 0 * ones]))
        critic.trainable = False
        model.train_on_batch(noise, ones)
    return [errors[0], np.mean(errors[-100:])]


MODELS = [
    *(raw_table, normalized_table, table_with_ids, house_prices),
    *(forecast_by_convolution, forecast_by_lstm, rescaled_images, raw_images_with_norms),
    *(bag_of_words, attention, autoencoder, gan),
]
