"""Writes a Functional model out as the subclassed layers that a user would have written."""

import runpy

import keras

from keras_fastnorm.compat import graph_api

FUNCTIONS = {
    "Add": "{} + {}",
    "Multiply": "{} * {}",
    "Relu": "ops.relu({})",
    "Relu6": "ops.relu6({})",
    "Silu": "ops.silu({})",
    "LeakyRelu": "ops.leaky_relu({})",
    "Gelu": "ops.gelu({})",
}
NAMED = ("residual", "use_causal_mask")
SOURCE = """
import keras
from keras import ops

class Written(keras.Model):
    def __init__(self, parts):
        super().__init__()
        self.parts = parts
        self.built = True

    def call(self, t0):
        {body}
"""


def written_out(model, folder):
    """A subclassed model of the same layers, whose weights are in the same order."""
    own, names, lines = model.layers[1:], {id(model.input): "t0"}, []

    def text(x):
        if isinstance(x, list | tuple):
            return f"[{', '.join(map(text, x))}]"
        return names[id(x)] if isinstance(x, keras.KerasTensor) else repr(x)

    nodes = graph_api.nodes_of(model)
    last_use = {id(x): node for node in nodes for x in node.input_tensors}
    last_use |= dict.fromkeys(map(id, model.outputs))
    for node in nodes:
        operation, given = node.operation, list(map(text, node.arguments.args))
        if isinstance(operation, keras.Layer):
            named = [f"{k}={text(x)}" for k, x in node.arguments.kwargs.items() if k in NAMED]
            call = f"self.parts[{own.index(operation)}]({', '.join(given + named)})"
        else:
            call = FUNCTIONS[type(operation).__name__].format(*given)
        names[id(node.outputs[0])] = f"t{len(names)}"
        lines.append(f"{text(node.outputs[0])} = {call}")
        # Users reuse their variables. A tensor that one still holds at a cut is not fused away.
        lines += [f"{text(x)} = None" for x in node.input_tensors if last_use[id(x)] is node]
    path = folder / f"{model.name}.py"
    path.write_text(SOURCE.format(body="\n        ".join([*lines, f"return {text(model.output)}"])))
    parts = [written_out(x, folder) if isinstance(x, keras.Model) else x for x in own]
    return runpy.run_path(str(path), run_name=model.name)["Written"](parts)
