"""What Keras' recurrent layers do inside, checked on 3.12 to 3.16."""

from typing import Any

import keras
from keras import layers
from keras.src import backend

# The layers that we have a kernel for, with their cells.
CELLS = {layers.LSTM: layers.LSTMCell, layers.GRU: layers.GRUCell}
# The method that runs all steps. `call` sees to the initial states, dropout's draws and `stateful`.
LOOP = "inner_loop"
HELPERS = ("_compute_carry_and_output", "_compute_carry_and_output_fused")
# Whether a masked step outputs the hidden state. If not, leading masked steps output zeros.
SHOWS_MASKED_STATE = keras.backend.backend() == "jax"
# (step, inputs, states, **options) gives the last output, all outputs and the last states.
scan = getattr(backend.rnn, "rnn", backend.rnn)


def dropout_factors(cell: Any, training: Any) -> list[Any]:
    """The dropout masks that `call` drew for the inputs and the state: None, or one per gate.

    The inputs' mask may also be a single tensor for all gates.
    """
    drops_state = training and cell.recurrent_dropout and cell.implementation == 1
    inputs = cell.get_dropout_mask(None) if training and cell.dropout else None
    state = cell.get_recurrent_dropout_mask(None) if drops_state else None
    return [keras.ops.stack(list(x)) if isinstance(x, list) else x for x in (inputs, state)]
