"""Fused kernels that PyTorch expects of an accelerator, written in plain ops."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import UnmodelledOpError
from . import private
from .dispatch import composite
from .rules.table import aten
from .whole import WHOLE


def _with_biases(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    of_input: Tensor,
    of_hidden: Tensor,
    cell: Tensor,
    input_bias: Any = None,
    hidden_bias: Any = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _with_biases(of_input, input_bias) + _with_biases(of_hidden, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(
    of_input: Tensor,
    of_hidden: Tensor,
    hidden: Tensor,
    input_bias: Any = None,
    hidden_bias: Any = None,
) -> tuple[Tensor, Tensor]:
    inputs = _with_biases(of_input, input_bias).chunk(3, 1)
    states = _with_biases(of_hidden, hidden_bias).chunk(3, 1)
    reset = (inputs[0] + states[0]).sigmoid()
    update = (inputs[1] + states[1]).sigmoid()
    candidate = (inputs[2] + reset * states[2]).tanh()
    return candidate + update * (hidden - candidate), update


WHOLE[aten._thnn_fused_lstm_cell.default] = composite(aten._thnn_fused_lstm_cell.default)(
    _lstm_cell
)
WHOLE[aten._thnn_fused_gru_cell.default] = composite(aten._thnn_fused_gru_cell.default)(_gru_cell)


@composite(aten._nested_tensor_from_mask_left_aligned.default)
def _never_nest(x: Tensor, mask: Tensor) -> bool:
    """So `TransformerEncoder` keeps its padded batch."""
    return False


def _fused_adam(
    decouples: bool,
    *states: Sequence[Tensor],
    lr: Any,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    if amsgrad or maximize:
        raise UnmodelledOpError("jnpu does not model a fused Adam with amsgrad or maximize.")
    if found_inf is not None and found_inf.item():
        return
    weights, gradients, means, squares, _, steps = states
    for weight, gradient, mean, square, step in zip(weights, gradients, means, squares, steps):
        if grad_scale is not None:
            gradient.div_(grad_scale)
        if decouples:
            weight.mul_(1 - float(lr) * weight_decay)
        else:
            gradient = gradient.add(weight, alpha=weight_decay)
        mean.lerp_(gradient, 1 - beta1)
        square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        count = step.item()
        deviation = square.sqrt() / math.sqrt(1 - beta2**count) + eps
        weight.addcdiv_(mean, deviation, value=-float(lr) / (1 - beta1**count))


composite(aten._fused_adam_.default, aten._fused_adam_.tensor_lr)(
    functools.partial(_fused_adam, False)
)
composite(aten._fused_adamw_.default, aten._fused_adamw_.tensor_lr)(
    functools.partial(_fused_adam, True)
)


def _added_back(
    forward: private.Op, cotangent: Tensor, shape: Sequence[int], *options: Any
) -> Tensor:
    """The gradient of an op that only copies: the op itself says where each element came from."""
    rank = int(private.base_name(forward)[-2])
    plane = shape[-rank:]
    numbers = torch.arange(math.prod(plane), dtype=torch.float64, device="cpu").view(1, 1, *plane)
    sources = forward(numbers, *options).long().ravel().to(cotangent.device)
    zeros = cotangent.new_zeros(*shape[:-rank], math.prod(plane))
    return zeros.index_add(-1, sources, cotangent.flatten(-rank)).view(shape)


def _add_copying_gradients(rank: int) -> None:
    padding = getattr(aten, f"replication_pad{rank}d")
    composite(getattr(aten, f"replication_pad{rank}d_backward").default)(
        lambda cotangent, x, amounts: _added_back(padding.default, cotangent, x.shape, amounts)
    )
    for name in (f"upsample_nearest{rank}d", f"_upsample_nearest_exact{rank}d"):
        composite(getattr(aten, f"{name}_backward").default)(
            functools.partial(_nearest_gradient, getattr(aten, name).default)
        )


def _nearest_gradient(
    forward: private.Op, cotangent: Tensor, size: Any, shape: Any, *scales: Any
) -> Tensor:
    return _added_back(forward, cotangent, shape, size, *scales)


for _rank in (1, 2, 3):
    _add_copying_gradients(_rank)
