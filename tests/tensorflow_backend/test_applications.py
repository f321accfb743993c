"""One model of each `keras.applications` family that has batch normalization."""

import keras
import pytest
from real_models import (
    assert_as_accurate_as_stock,
    assert_every_norm_is_native,
    training_pass,
)
from support import norm_rows, normal

QUICK = {"MobileNetV2": 64, "MobileNetV3Small": 64}
OTHERS = {
    **dict.fromkeys(["ResNet50", "ResNet50V2", "DenseNet121", "MobileNet", "NASNetMobile"], 64),
    **dict.fromkeys(["EfficientNetB0", "EfficientNetV2B0"], 64),
    **dict.fromkeys(["InceptionV3", "InceptionResNetV2", "Xception"], 107),
}


@pytest.mark.parametrize(
    ("name", "size"),
    [*QUICK.items(), *(pytest.param(*item, marks=pytest.mark.slow) for item in OTHERS.items())],
)
def test_family(name, size):
    options = {"input_shape": (size, size, 3), "classes": 5, "classifier_activation": None}
    x = normal((4, size, size, 3), mean=100, deviation=50)
    model = assert_as_accurate_as_stock(
        lambda: getattr(keras.applications, name)(weights=None, **options),
        lambda model, _: training_pass(model, x),
    )
    assert_every_norm_is_native(model)
    assert any(row.fused_with for row in norm_rows(model))
