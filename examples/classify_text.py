"""Fine-tunes a pretrained text classifier from KerasHub, sped up by one line.

    pip install keras-hub huggingface_hub safetensors 'keras==3.15.1'
    python examples/classify_text.py --data_dir=reviews --output=reviews.keras

`reviews/` has a folder for each class, with one `.txt` file for each text. The saved model takes
strings, and loads without this package.
"""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # TensorFlow reads it on import

import keras
import keras_hub
import numpy as np
from absl import app, flags

import keras_fastnorm as fastnorm

FLAGS = flags.FLAGS
flags.DEFINE_string("data_dir", None, "A folder of class folders.", required=True)
flags.DEFINE_string("preset", "hf://distilbert/distilbert-base-uncased", "A name or a folder.")
flags.DEFINE_string("encoding", "utf-8-sig", "The files' encoding. The default reads any UTF-8.")
flags.DEFINE_integer("tokens", 128, "Longer texts are cut to this.", lower_bound=3)
flags.DEFINE_integer("batch_size", 16, "Texts per step.", lower_bound=1)
flags.DEFINE_integer("epochs", 2, "Passes over the texts.", lower_bound=1)
flags.DEFINE_string("output", "classifier.keras", "Where to save the model.")
flags.register_validator(
    "output",
    lambda path: path.endswith(".keras") and Path(path).parent.is_dir(),
    "Expected a name that ends in .keras, in a folder that exists.",
)


def read_text(path: Path) -> str:
    try:
        return path.read_text(FLAGS.encoding)
    except (OSError, UnicodeError, LookupError) as error:
        sys.exit(f"Error: could not read {path} with --encoding={FLAGS.encoding}: {error}")


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Expected only flags. Received: {argv[1]}")
    files = sorted(Path(FLAGS.data_dir).glob("[!.]*/[!.]*.[tT][xX][tT]"))
    files = [files[index] for index in np.random.default_rng(0).permutation(len(files))]
    names, labels = np.unique([path.parent.name for path in files], return_inverse=True)
    if len(names) < 2:
        sys.exit(f"Error: expected two or more folders of .txt files in {FLAGS.data_dir}.")
    texts, held = list(map(read_text, files)), max(len(files) // 5, 1)

    model = keras_hub.models.TextClassifier.from_preset(FLAGS.preset, num_classes=len(names))
    model.preprocessor.sequence_length = FLAGS.tokens
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.AdamW(5e-5), loss, metrics=["acc"])

    callbacks = [fastnorm.FastNormCallback()]  # the one line
    history = model.fit(
        texts[held:],
        labels[held:],
        validation_data=(texts[:held], labels[:held]),
        batch_size=FLAGS.batch_size,
        epochs=FLAGS.epochs,
        callbacks=callbacks,
    ).history

    print(fastnorm.report(model))
    model.save(FLAGS.output)
    print(f"The outputs are, in order: {names.tolist()}")
    print(f"Validation accuracy: {history['val_acc'][-1]:.3f}. Saved {FLAGS.output}")


if __name__ == "__main__":
    app.run(main)
