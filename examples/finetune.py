"""Fine-tunes a `keras.applications` model on a folder of images, sped up by one line.

    python examples/finetune.py --data_dir=flowers --model=ResNet50 --output=flowers.keras

The folder holds one subfolder of images per class. The saved model takes RGB values from 0 to
255, after its family's `preprocess_input`, and loads without this package.
"""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # TensorFlow reads it on import

import keras
import tensorflow as tf
from absl import app, flags

import keras_fastnorm as fastnorm

_FAMILIES = {
    "ResNet50": keras.applications.resnet,
    "ResNet50V2": keras.applications.resnet_v2,
    "MobileNetV2": keras.applications.mobilenet_v2,
    "MobileNetV3Small": keras.applications.mobilenet_v3,
    "EfficientNetB0": keras.applications.efficientnet,
    "DenseNet121": keras.applications.densenet,
}

FLAGS = flags.FLAGS
flags.DEFINE_string("data_dir", None, "A folder of class folders.", required=True)
flags.DEFINE_enum("model", "ResNet50", list(_FAMILIES), "The backbone.")
flags.DEFINE_string("weights", "imagenet", "imagenet (a download), a weights file, or none.")
flags.DEFINE_integer("image_size", 224, "Height and width.", lower_bound=32)
flags.DEFINE_integer("batch_size", 16, "Images per step.", lower_bound=1)
flags.DEFINE_integer("epochs", 3, "Passes over the images.", lower_bound=1)
flags.DEFINE_bool("freeze_norms", False, "Keep the norms' weights and statistics as they are.")
flags.DEFINE_string("output", "finetuned.keras", "Where to save the model.")
flags.register_validator(
    "output",
    lambda path: path.endswith(".keras") and Path(path).parent.is_dir(),
    "Expected a name that ends in .keras, in a folder that exists.",
)


def load_images() -> tuple[list[tf.data.Dataset], list[str]]:
    """The training and validation sets, and the classes' names."""
    parts = keras.utils.image_dataset_from_directory(
        FLAGS.data_dir,
        image_size=(FLAGS.image_size, FLAGS.image_size),
        batch_size=FLAGS.batch_size,
        validation_split=0.2,
        subset="both",
        seed=0,
        follow_links=True,
    )
    preprocess = _FAMILIES[FLAGS.model].preprocess_input
    return [part.map(lambda x, y: (preprocess(x), y)) for part in parts], parts[0].class_names


def build_model(classes: int) -> keras.Model:
    backbone = getattr(keras.applications, FLAGS.model)(
        include_top=False,
        weights=None if FLAGS.weights == "none" else FLAGS.weights,
        input_shape=(FLAGS.image_size, FLAGS.image_size, 3),
        pooling="avg",
    )
    for layer in backbone.layers:
        if FLAGS.freeze_norms and isinstance(layer, keras.layers.BatchNormalization):
            layer.trainable = False
    return keras.Model(backbone.input, keras.layers.Dense(classes, "softmax")(backbone.output))


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Expected only flags. Received: {argv[1]}")
    try:
        (train, validation), names = load_images()
        model = build_model(len(names))
    except Exception as error:  # Keras raises a bare Exception when a download fails
        sys.exit(f"Error: {' '.join(str(error).split())}")
    model.compile(keras.optimizers.AdamW(1e-4), "sparse_categorical_crossentropy", metrics=["acc"])

    callbacks = [fastnorm.FastNormCallback()]  # the one line
    history = model.fit(
        train,
        validation_data=validation,
        epochs=FLAGS.epochs,
        callbacks=callbacks,
        shuffle=False,  # the data set does that itself
    ).history

    print(fastnorm.report(model))
    model.save(FLAGS.output)
    print(f"The outputs are, in order: {names}")
    print(f"Validation accuracy: {history['val_acc'][-1]:.3f}. Saved {FLAGS.output}")


if __name__ == "__main__":
    app.run(main)
