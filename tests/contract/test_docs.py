"""Each Python snippet of the README and the docs runs, and each signature there is the real one."""

import inspect
import io
import json
import re
from pathlib import Path

import keras
import numpy as np
import pytest
from support import BACKEND, LOSS, assert_close, images, randomize

import keras_fastnorm as fastnorm

pytestmark = pytest.mark.skipif(BACKEND != "tensorflow", reason="once is enough")
ROOT = Path(__file__).parents[2]


def blocks(signatures):
    """A signature starts with a public name. A snippet would write `fastnorm.` before it."""
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        text = page.read_text()
        for block in re.finditer(r"^( *)```python\n(.*?)^\1```", text, re.DOTALL | re.MULTILINE):
            code, line = inspect.cleandoc(f"\n{block[2]}"), text.count("\n", 0, block.start()) + 1
            if (code.partition("(")[0] in fastnorm.__all__) == signatures:
                yield pytest.param(code, id=f"{page.name}:{line}")


def build_model():
    layers = keras.layers
    stack = [layers.Conv2D(4, 3), layers.BatchNormalization(), layers.ReLU(), layers.Flatten()]
    return keras.Sequential([keras.Input((4, 4, 3)), *stack, layers.Dense(4)])


def stand_ins():
    """What the snippets take for granted."""
    import tensorflow as tf

    model = randomize(build_model())
    model.compile("sgd", LOSS)
    x, y = images(32, size=4)
    return {
        **{"keras": keras, "fastnorm": fastnorm, "model": model, "build_model": build_model},
        **{"x": x, "images": x, "train_images": x, "shortcut": x, "y": y, "labels": y},
        "data": tf.data.Dataset.from_tensor_slices((x, y)).batch(16),
    }


@pytest.mark.parametrize("code", list(blocks(signatures=False)))
def test_a_snippet_runs(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The search for a batch size would go on until this tiny model filled the memory.
    search = fastnorm.find_batch_size
    monkeypatch.setattr(
        fastnorm, "find_batch_size", lambda *a, **k: search(*a, **{"max_batch_size": 16} | k)
    )
    names = stand_ins()
    exec(code, names)
    for file in re.findall(r"\.(?:export|save|save_weights)\(\"(.+?)\"", code):
        assert (tmp_path / file).exists()
    if "application" in names:
        assert [answer_to(names, names["x"][:1, :n]) for n in (3, 4)] == ["400", "200"]
    # Whatever a snippet did to the model, it still gives stock's results.
    stock, x = build_model(), images(4, size=4)[0]
    stock.set_weights(names["model"].get_weights())
    assert_close(names["model"](x), stock(x))


@pytest.mark.parametrize(
    ("page", "lines"),
    [
        ("architecture", [r".* = conv\(.*", r".* = batch_norm\(.*relu.*", r"moving_average\(.*"]),
        (
            "kernels",
            ["layer .*", r"conv\S* +native.*", r"\S+ +native +relu", r"re_lu\S* +native.*"],
        ),
        ("limits", ["layer .*", r"dense\S* +stock .* so few rows.*", ".*"]),
    ],
)
def test_an_opening_example_prints_what_its_page_says(page, lines, capsys):
    exec(next(b.values[0] for b in blocks(signatures=False) if b.id.startswith(page)), {})
    assert re.fullmatch(r" *\n".join([*lines, ""]), capsys.readouterr().out)


def answer_to(names, batch):
    """The status from the guide's web handler."""
    body, found = json.dumps(batch.tolist()).encode(), []
    request = {"wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body))}
    (answer,) = names["application"](request, lambda status, _: found.append(status[:3]))
    if found == ["200"]:
        assert_close(np.array(json.loads(answer)), names["model"](batch))
    return found[0]


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(p.name, p.kind, p.default) for p in found if p.name != "self"]


@pytest.mark.parametrize("code", list(blocks(signatures=True)))
def test_a_signature_is_the_real_one(code):
    """A layer's second list is that of its `call`. With `...`, it lists only some arguments."""
    name, _, rest = code.partition("(")
    public = getattr(fastnorm, name)
    functions = (
        [public.__init__, getattr(public, "call", None)] if inspect.isclass(public) else [public]
    )
    for listed, function in zip(rest[:-1].split(")("), functions, strict=False):
        documented = parameters(eval(f"(lambda {listed.replace('..., ', '')}: 0)"))
        real = parameters(function)
        if "..." in rest:
            # The page calls a layer's input `x`.
            assert set(documented[function.__name__ == "call" :]) <= set(real)
        else:
            assert documented == real
