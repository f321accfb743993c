"""KerasHub's models train, generate and save as in stock. `make test-releases` runs these."""

import keras
import numpy as np
import pytest
from keras_hub import models
from support import BACKEND, assert_close, normal
from twins import nodes, padding, seeded, twins

from keras_fastnorm import FastNormCallback, Predictor, report

pytestmark = pytest.mark.usefixtures("native_for_any_shape")
WORDS, TOKENS = 1030, 10
RNG = np.random.default_rng(0)
TEXT = {
    "token_ids": RNG.integers(1, WORDS, (5, TOKENS), np.int32),
    "padding_mask": padding([10, 3, 7, 9, 4], TOKENS),
}
NEXT, CLASSES = np.roll(TEXT["token_ids"], -1, 1), np.arange(5) % 2
SIZES = {"vocabulary_size": WORDS, "num_layers": 1, "hidden_dim": 8, "intermediate_dim": 12}


def encoder():
    backbone = models.DistilBertBackbone(**SIZES, num_heads=2, max_sequence_length=TOKENS)
    return models.DistilBertTextClassifier(backbone, num_classes=2)


def gpt2():
    return models.GPT2CausalLM(
        models.GPT2Backbone(**SIZES, num_heads=2, max_sequence_length=TOKENS)
    )


def with_lora():
    model = gpt2()
    model.backbone.enable_lora(2)
    return model


def llama():
    return models.LlamaCausalLM(
        models.LlamaBackbone(**SIZES, num_query_heads=4, num_key_value_heads=2)
    )


def gemma():
    heads = {"num_query_heads": 4, "num_key_value_heads": 2, "head_dim": 4}
    return models.GemmaCausalLM(models.GemmaBackbone(**SIZES, **heads, dropout=0.1))


def vit():
    backbone = models.ViTBackbone(
        (8, 8, 3), 2, 1, 2, 8, 12, dropout_rate=0.1, attention_dropout=0.1
    )
    return models.ViTImageClassifier(backbone, num_classes=2)


LANGUAGE = TEXT, NEXT, np.float32(TEXT["padding_mask"])
CASES = [
    (encoder, (TEXT, CLASSES, None), ["attention", "dropout", "sample_norm"]),
    (with_lora, LANGUAGE, ["attention", "dropout", "head"]),
    (llama, LANGUAGE, ["attention", "sample_norm", "gate", "head"]),
    pytest.param(
        gemma, LANGUAGE, ["attention", "sample_norm", "gate", "head"], marks=pytest.mark.slow
    ),
    (vit, (normal((5, 8, 8, 3)), CLASSES, None), ["attention", "dropout"]),
]


@pytest.mark.parametrize(("make", "data", "kernels"), CASES)
def test_fit_gives_stocks_losses_and_weights(make, data, kernels):
    """The last batch is smaller, so TensorFlow traces with an unknown size."""

    def fit(model, *callbacks):
        model.compile(keras.optimizers.SGD(0.1), jit_compile=BACKEND == "jax")
        x, y, weights = data
        options = {"sample_weight": weights, "shuffle": False, "callbacks": callbacks}
        return model.fit(x, y, batch_size=3, epochs=2, verbose=0, **options).history, model.weights

    ours, stock = twins(make)
    assert_close(seeded(fit, ours, FastNormCallback()), seeded(fit, stock), 2e-5)
    assert [name for name in kernels if nodes(ours, name)] == kernels, report(ours)


@pytest.mark.parametrize("make", [gpt2, pytest.param(llama, marks=pytest.mark.slow)])
def test_greedy_decoding_gives_stocks_tokens(make):
    def generate(model):
        model.compile(sampler="greedy")
        return model.generate(TEXT, stop_token_ids=None)["token_ids"]

    np.testing.assert_array_equal(*map(generate, twins(make)))


def test_a_model_with_lora_saves_and_loads(tmp_path):
    ours, stock = twins(with_lora)
    ours.save(tmp_path / "model.keras")
    ours.backbone.save_to_preset(tmp_path / "preset")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(TEXT), stock(TEXT))
    assert_close(models.Backbone.from_preset(str(tmp_path / "preset"))(TEXT), stock.backbone(TEXT))


@pytest.mark.parametrize(("make", "data"), [(encoder, TEXT), (vit, normal((5, 8, 8, 3)))])
def test_a_predictor_gives_stocks_logits(make, data):
    ours, stock = twins(make)
    predictor, other = Predictor(ours), keras.tree.map_structure(lambda x: x[::-1], data)
    assert_close([predictor(data), predictor(other)], [stock(data), stock(other)], 2e-5)
    assert "of the framework's calls" in report(predictor).notes[0]
    assert "backbone" not in report(predictor).notes[0]


@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "tensorflow", reason="one is enough")
def test_a_predictor_of_a_pretrained_text_model():
    model = models.TextClassifier.from_preset(
        "hf://distilbert/distilbert-base-uncased", num_classes=2
    )
    texts = ["A short text.", "Another one, which has a few more words in it."]
    model.preprocessor.sequence_length = 16
    assert_close(Predictor(model)(texts), expected := model.predict_on_batch(texts), 1e-4)
    batches, model.preprocessor = [model.preprocessor([text]) for text in texts], None
    predictor = Predictor(model)
    assert_close(np.concatenate([predictor(batch) for batch in batches]), expected, 1e-4)
    assert "of the framework's calls" in report(predictor).notes[0]
