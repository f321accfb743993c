"""Reads one call of a Keras function or of an operator into nodes.

To learn which op a function stands for, we call it on symbolic tensors.
"""

import enum
import functools
import operator
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_fastnorm.backends import BACKEND
from keras_fastnorm.compat import graph_api
from keras_fastnorm.graph import reading
from keras_fastnorm.graph.reading import READERS, Reading, Template, Types
from keras_fastnorm.graph.types import Value
from keras_fastnorm.ops import activate, add, attention, tensors
from keras_fastnorm.ops.base import Output
from keras_fastnorm.ops.builder import Builder
from keras_fastnorm.ops.call import Call, Operand
from keras_fastnorm.ops.tensors import UNKNOWN, Shape, known

_ELEMENTWISE = (
    *("Add", "Subtract", "Multiply", "Divide", "TrueDivide", "Negative", "Maximum", "Minimum"),
    *("Abs", "Absolute", "Clip", "Exp", "Rsqrt", "Sqrt", "Square", "Cast", "Greater", "Less"),
    *("Elu", "HardSigmoid", "Mish", "Selu", "Sigmoid", "Softmax", "Softplus", "Tanh"),
    *("Power", "Reciprocal", "Where", "LogicalAnd"),
)
_MOVING = (
    *("Concatenate", "ExpandDims", "GetItem", "Pad", "Reshape", "Split", "Squeeze", "Stack"),
    *("Transpose", "Swapaxes", "Repeat"),
)
_OTHERS = ("Einsum", "Matmul", "Max", "Mean", "Sum", "DotProductAttention")
_OPERATORS = operator.attrgetter(
    "add", "sub", "mul", "truediv", "neg", "getitem", "pow", "matmul", "and_"
)(operator)
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_MOST_TEMPLATES = 4096


class Slot(enum.Enum):
    TENSOR = enum.auto()  # stands for an operand among a call's arguments


def read(function: Any, arguments: Any, types: Types) -> Reading | None:
    """Reads a call of an operator, Keras function or Keras op. `arguments` have `Slot`s."""
    template = _template(function, arguments, types)
    if template is None:
        return None
    stock = functools.partial(_call, function, arguments)
    return Reading(template, [stock, *[None] * (template.size - len(types) - 1)])


def is_known(function: Any) -> bool:
    is_keras = graph_api.is_function_or_operation(function) or function is attention.causal_mask
    return is_keras or any([function is each for each in _OPERATORS])


def filled(arguments: Any, operands: Any) -> Any:
    """`arguments` with each `Slot` replaced by the next item of the iterator `operands`."""
    if arguments is Slot.TENSOR:
        return next(operands)
    if type(arguments) is dict:
        return {name: filled(x, operands) for name, x in arguments.items()}
    if type(arguments) in (list, tuple):
        return type(arguments)([filled(x, operands) for x in arguments])
    return arguments


def with_slots(arguments: Any, operands: list[Any]) -> Any:
    """`arguments` with each non-constant moved to `operands` and replaced by a `Slot`."""
    cls = type(arguments)
    if cls is dict:
        return {name: with_slots(x, operands) for name, x in arguments.items()}
    if isinstance(arguments, list | tuple) and not hasattr(arguments, "_fields"):
        items = [with_slots(x, operands) for x in arguments]
        return items if isinstance(arguments, list) else tuple(items)
    if cls.__name__ in ("DType", "dtype") or isinstance(arguments, np.dtype):  # a backend's own
        return keras.backend.standardize_dtype(arguments)
    ends = (arguments.start, arguments.stop, arguments.step) if cls is slice else (arguments,)
    if all([type(x) in reading.CONSTANTS for x in ends]):
        return arguments
    operands.append(arguments)
    return Slot.TENSOR


def _call(function: Any, arguments: Any, *operands: Any) -> Any:
    args, kwargs = filled(arguments, iter(operands))
    return function(*args, **kwargs)


_templates: dict[Any, Template | None] = {}


@BACKEND.constant
def _template(function: Any, arguments: Any, types: Types) -> Template | None:
    key = function, repr(arguments), types
    if key not in _templates:
        if len(_templates) > _MOST_TEMPLATES:
            _templates.clear()
        template = _templates[key] = _read_symbolic_call(function, arguments, types)
        return template
    return _templates.get(key)


def _read_symbolic_call(function: Callable[..., Any], arguments: Any, types: Types) -> Any:
    builder = Builder(types, None)
    stock = builder.constant(None)
    if function is attention.causal_mask:
        mask = Output((1, *[shape[1] for shape, _ in types]), "bool")
        call = Call(results=(mask,), function="CausalMask")
        return reading.built(builder, builder.add(call, stock, *builder.operands)).template
    if not types:
        return _constant(builder, stock, function, *arguments)
    inputs = [keras.KerasTensor(known(shape), dtype) for shape, dtype in types]
    args, kwargs = filled(arguments, iter(inputs))
    if keras.backend.backend() != "jax" and any(function is each for each in _OPERATORS):
        args = [float(x) if type(x) is np.float64 else x for x in args]  # only JAX would widen
    found = graph_api.symbolic_call(function, args, kwargs)
    if found is None:
        return None
    operation, operands, result = found.operation, found.tensors, found.result
    name, outputs = type(operation).__name__, keras.tree.flatten(result)
    if not _has_one_dtype(name, [dtype for _, dtype in types]):
        return None
    read: Value | str = ""
    if type(operation) in READERS and list(map(id, operands)) == list(map(id, inputs)):
        read = READERS[type(operation)](builder, operation, *builder.operands)
    if isinstance(read, Value):
        return reading.built(builder, (read,)).template
    is_epilogue = type(operation) in (*activate.READERS, *add.READERS)
    elementwise = is_epilogue or name in _ELEMENTWISE
    is_widened = any("64" in y.dtype and y.dtype != types[0][1] for y in outputs)
    if is_widened or not (elementwise or name in (*_MOVING, *_OTHERS)):
        return None
    shapes: list[Shape] = [
        tuple(UNKNOWN if n is None else int(n) for n in y.shape) for y in outputs
    ]
    if elementwise:
        shapes = [tensors.broadcast(*(shape for shape, _ in types)) or shapes[0]]
    places = {id(x): Operand(place) for place, x in enumerate(inputs)}
    if name == "DotProductAttention":  # Keras gives it the query's width
        query, _, value = (types[places[id(x)].place][0] for x in found.args[:3])
        shapes = [(*query[:-1], value[-1])]
    call = Call(
        results=tuple(Output(shape, y.dtype) for shape, y in zip(shapes, outputs, strict=True)),
        function=name,
        arguments=_described(found.args, places),
        options=tuple((key, _described(x, places)) for key, x in found.options.items()),
        moves_data=name in _MOVING,
        unfused=read if is_epilogue else "",
    )
    template = reading.built(builder, builder.add(call, stock, *builder.operands)).template
    return template._replace(is_list=isinstance(result, list | tuple))


def _constant(builder: Builder, stock: Value, function: Any, args: Any, kwargs: Any) -> Any:
    """Reads `ops.cast` of a number, such as attention's scale, as a constant. Else None."""
    given = [*args, *kwargs.values()]
    if (
        function is not keras.ops.cast
        or given[1:] != ["float32"]
        or not tensors.is_number(given[0])
    ):
        return None
    call = Call(results=(Output((), "float32"),), function="Constant", arguments=(given[0],))
    return reading.built(builder, builder.add(call, stock)).template


def _has_one_dtype(name: str, dtypes: list[str]) -> bool:
    """Whether all operands but masks share a dtype. Backends promote mixed dtypes differently."""
    if set(dtypes) == {"bool"}:
        return name in ("LogicalAnd", "Cast", *_MOVING)
    if name == "Where":
        dtypes = dtypes[1:] if dtypes[0] == "bool" else []
    elif name == "DotProductAttention":
        dtypes = [dtype for dtype in dtypes if dtype != "bool"]
    return name != "LogicalAnd" and len(set(dtypes)) == 1 and dtypes[0] in _FLOATS


def _described(argument: Any, places: dict[int, Operand]) -> Any:
    """The argument in a hashable form, with an `Operand` for each tensor."""
    if isinstance(argument, list | tuple):
        return tuple([_described(x, places) for x in argument])
    if isinstance(argument, keras.KerasTensor):
        return places[id(argument)]
    return argument if type(argument) in reading.CONSTANTS else repr(argument)
