"""Fine-tunes a `keras.applications` model on a folder of images, sped up by one line.

    python examples/finetune.py --data_dir=flowers --model=ResNet50 --output=flowers.keras

The ResNet-50 trainers' code reads and crops the images, so keep `resnet50/` beside this file.
docs/training.md lists the layouts. The saved model takes RGB values from 0 to 255, after its
family's `preprocess_input`, and loads without this package.
"""

import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # TensorFlow reads it on import

import keras
import tensorflow as tf
from absl import app, flags
from resnet50 import data
from resnet50.data import choices
from resnet50.data.pipeline import CHANNEL_MEANS, Pipeline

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
choices.define_flags(sys.argv[0])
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


def preprocessed(batches: tf.data.Dataset) -> tf.data.Dataset:
    """The family's own preprocessing, in place of the trainers' mean subtraction."""
    preprocess = _FAMILIES[FLAGS.model].preprocess_input
    return batches.map(lambda images, *rest: (preprocess(images + CHANNEL_MEANS), *rest))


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
        data_dir = choices.local_path("data_dir", FLAGS.data_dir)
        source = data.load(data_dir, choices.from_flags(FLAGS))
        pipeline = Pipeline(source, FLAGS.image_size, FLAGS.batch_size, seed=0)
        model = build_model(source.num_classes)
    except Exception as error:  # Keras raises a bare Exception when a download fails
        sys.exit(f"Error: {' '.join(str(error).split())}")
    print(f"Data: {source.describe()}")
    # In validation, unreadable images and the padding of the last batch weigh 0.
    loss = keras.losses.SparseCategoricalCrossentropy(reduction="mean_with_sample_weight")
    model.compile(keras.optimizers.AdamW(1e-4), loss, weighted_metrics=["acc"])

    callbacks = [fastnorm.FastNormCallback()]  # the one line
    history = model.fit(
        preprocessed(pipeline.train_batches()),
        steps_per_epoch=math.ceil(len(source.train.labels) / FLAGS.batch_size),
        validation_data=preprocessed(pipeline.validation_batches()),
        epochs=FLAGS.epochs,
        callbacks=callbacks,
        shuffle=False,  # the data set does that itself
    ).history

    print(fastnorm.report(model))
    model.save(FLAGS.output)
    print(f"The outputs are, in order: {source.class_names}")
    print(f"Validation accuracy: {history['val_acc'][-1]:.3f}. Saved {FLAGS.output}")


if __name__ == "__main__":
    app.run(main)
