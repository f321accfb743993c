"""PyTorch's hooks see in a converted model what they see in a stock one."""

import pytest
import torch
from models import residual, twins
from support import assert_close, forward_backward, norm_rows, normal

from keras_fastnorm import convert

X = normal((3, 8, 8, 3))
HOOKS = ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]


def seen_by_hook(model, register):
    seen = []

    def hook(module, *tensors):
        flat = torch.utils._pytree.tree_leaves(tensors)
        seen.append([tensor.detach().clone() for tensor in flat if torch.is_tensor(tensor)])

    with register(hook):
        return forward_backward(model, [X], training=True), seen


@pytest.mark.parametrize("kind", HOOKS)
@pytest.mark.parametrize("name", ["stem", "act", "last", "sum"])
def test_a_hook_on_one_layer(kind, name):
    model, stock = twins(residual)
    convert(model)(X)
    ours, theirs = (
        seen_by_hook(m, getattr(m.get_layer(name), f"register_{kind}")) for m in (model, stock)
    )
    assert len(ours[1]) == len(theirs[1]) == 1
    assert_close(ours, theirs)
    model(X)  # the hook is gone
    assert [row.fused_with for row in norm_rows(model)] == [("relu",), (), ("add", "relu6")]


@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_on_all_modules(kind):
    model, stock = twins(residual)
    convert(model)(X)
    register = getattr(torch.nn.modules.module, f"register_module_{kind}")
    ours, theirs = (seen_by_hook(m, register) for m in (model, stock))
    assert len(ours[1]) == len(theirs[1]) > 5
    assert_close(ours, theirs)


def test_the_report_names_the_hook():
    model = convert(residual())
    model.get_layer("act").register_full_backward_hook(lambda *_: None)
    assert norm_rows(model)[0].reason == "act has a hook"
