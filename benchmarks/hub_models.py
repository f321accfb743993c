"""Pretrained models through KerasHub, which needs an older Keras than the newest."""

from collections.abc import Callable
from typing import Any

import keras
import keras_hub
import numpy as np

from keras_fastnorm import FastNormCallback, convert

_TEXT = "The committee met on Tuesday to discuss the harbour, and then it went out for lunch. " * 8
_TOKENS = 128


def _gpt2() -> Any:
    model = keras_hub.models.GPT2CausalLM.from_preset("hf://distilbert/distilgpt2")
    model.preprocessor.sequence_length = _TOKENS
    return model


def training(name: str, fused: bool) -> Callable[[], float]:
    """With each task's own loss and metrics. The text is tokenized beforehand."""
    keras.utils.set_random_seed(0)
    if name == "DistilBERT":
        preset = "hf://distilbert/distilbert-base-uncased"
        model = keras_hub.models.TextClassifier.from_preset(preset, num_classes=2)
        model.preprocessor.sequence_length = _TOKENS
        batch = model.preprocessor([_TEXT] * 8, np.arange(8) % 2)
    else:
        model = _gpt2()
        if name.endswith("LoRA"):
            model.backbone.enable_lora(4)
        batch = model.preprocessor([_TEXT] * 4)
    model.preprocessor = None
    model.compile(keras.optimizers.AdamW(2e-5), jit_compile=keras.backend.backend() == "jax")
    if fused:
        FastNormCallback().set_model(model)
    return lambda: float(model.train_on_batch(*batch, return_dict=True)["loss"])


def generation(fused: bool) -> Callable[[], float]:
    """Of 32 tokens, greedily. It gives a checksum of them."""
    model = _gpt2()
    prompt = model.preprocessor.generate_preprocess(["The committee met on"], sequence_length=32)
    model.preprocessor = None
    (convert(model) if fused else model).compile(sampler="greedy")

    def generate() -> float:
        tokens = model.generate(prompt, stop_token_ids=None)["token_ids"]
        return float(np.asarray(tokens[0]) @ np.arange(1, 33))

    return generate
