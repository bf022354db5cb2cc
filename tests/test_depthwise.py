"""The optimised depthwise gradient is torch's own."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from proteinkappa.models.depthwise import DepthwiseConv2d, replace_depthwise_layers
from proteinkappa.models.network import ModelSpec, Network


@pytest.mark.parametrize("half", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("shape", "side", "bias"), [((3, 8, 9, 6), 7, True), ((1, 5, 1, 1), 7, True), ((2, 4, 4, 10), 5, False)]
)
def test_gradients_equal_torchs(shape, side, bias, half):
    channels = shape[1]
    reference = nn.Conv2d(channels, channels, side, padding=side // 2, groups=channels, bias=bias)
    optimised, inputs, gradient = deepcopy(reference), torch.randn(shape, requires_grad=True), torch.randn(shape)
    replace_depthwise_layers(optimised)
    with torch.autocast("cpu", half, enabled=half is not None):
        outputs = optimised(inputs.contiguous(memory_format=torch.channels_last))
    assert "Depthwise" in outputs.grad_fn.name()
    actual = torch.autograd.grad(outputs.float(), [inputs, *optimised.parameters()], gradient)
    expected = torch.autograd.grad(reference(inputs), [inputs, *reference.parameters()], gradient)
    for actual_part, expected_part in zip(actual, expected, strict=True):
        assert (actual_part - expected_part).norm() <= (0.02 if half else 1e-5) * expected_part.norm()


@pytest.mark.parametrize(
    "changes", [{"stride": 2}, {"dilation": 2}, {"padding": 0}, {"groups": 2}, {"padding_mode": "reflect"}]
)
def test_other_convolutions_are_unchanged(changes):
    layer = nn.Conv2d(4, 4, 7, **{"padding": 3, "groups": 4, **changes})
    replace_depthwise_layers(layer)
    assert type(layer) is nn.Conv2d


def test_every_block_of_a_convnext_is_replaced():
    model = Network(ModelSpec("convnext_atto", 3, 32, 5, "regression"))
    assert sum(isinstance(layer, DepthwiseConv2d) for layer in model.modules()) == 12
