"""The bounds of torch_npu's own functions.

The host cannot run them. So where a bound needs the sum of the terms' magnitudes, the chip runs the
call once more on the magnitudes of its operands, in whatever layout they have.
"""

import math
from typing import Any

import torch
from torch import Tensor

from . import replay_bounds as bounds
from .dispatch import map_tensors, tensors_in
from .replay_bounds import Case, F, NotReplayableError, Slack, magnitudes, reordering

_MOST_CODES_ON_A_TIE = 0.02


def _scale_slack(case: Case, terms: int, rounding: float = 0.0) -> Tensor:
    return (reordering(terms) + rounding) * magnitudes(case.emulated[1])


def rms_norm(case: Case, input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> list[Slack]:
    slack = bounds.normalised(case.u, input, gamma.ndim, gamma, epsilon, centred=False)
    return [slack, _scale_slack(case, gamma.numel())]


def gemma_rms_norm(case: Case, input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> list[Slack]:
    return rms_norm(case, input, gamma + 1, epsilon)


def add_rms_norm(
    case: Case, x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> list[Slack]:
    """Kernels differ in whether they round the sum before they normalise it."""
    slack = bounds.normalised(case.u, x1 + x2, gamma.ndim, gamma, epsilon, centred=False)
    return [slack, _scale_slack(case, gamma.numel(), case.u)]


def swiglu(case: Case, input: Tensor, dim: int = -1) -> Slack:
    gate, value = input.chunk(2, dim)
    return 8 * F * (gate * value).abs() + case.u * case.y


def rotary(case: Case, input: Tensor, r1: Tensor, *_: Any, **__: Any) -> Slack:
    """Two products may be rounded. The second is at most the result plus the first."""
    return 2 * case.u * (2 * (input * r1).abs() + case.y)


def cross_entropy(
    case: Case,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    *_: Any,
    **__: Any,
) -> list[Slack]:
    of_loss = bounds.loss(case, input, weight, reduction == "mean")
    return [of_loss, bounds.log_softmax(case, input, 1)]


def _unsigned(x: Tensor) -> Tensor:
    """Indices and packed codes stay as they are."""
    if x.dtype == torch.int8:
        return x.clamp(min=-127).abs()
    return x.float().abs().to(x.dtype) if x.is_floating_point() else x


def _sizes(case: Case, args: Any, kwargs: Any) -> Tensor:
    result = case.run(args, kwargs)[0]
    largest = torch.finfo(result.dtype).max
    return result.double().nan_to_num(0.0, largest, largest).abs()


def _term_sizes(case: Case) -> Tensor:
    return _sizes(case, *map_tensors(_unsigned, (case.args, case.kwargs)))


def attention(case: Case, query: Tensor, *_: Any, **__: Any) -> Slack:
    """Each side rounds its probabilities. The float32 scores and sums add in another order."""
    args = list(case.args)
    kwargs = dict(case.kwargs)
    if len(args) > 2:
        args[2] = _unsigned(args[2])
    else:
        kwargs["value"] = _unsigned(kwargs["value"])
    return (2 * case.u + reordering(query.numel())) * _sizes(case, args, kwargs)


def weighted_rows(case: Case, *_: Any, **__: Any) -> Slack:
    """A few experts' rows, which a kernel may add in their own dtype."""
    return (3 * case.u + 32 * F) * _term_sizes(case)


def codes(case: Case, *_: Any, **__: Any) -> Slack:
    """A value on a tie may round to the next code, but few values are on one."""
    emulated = case.emulated[0]
    if emulated.itemsize > 1:
        return 0.0
    differing = (case.dumped[0].double() != emulated.double()).sum()
    if differing > 1 + _MOST_CODES_ON_A_TIE * emulated.numel():
        return 0.0
    if not emulated.is_floating_point():
        return 1.0
    info = torch.finfo(emulated.dtype)
    return info.eps * case.y.clamp(min=info.smallest_normal)


def _depth(case: Case) -> int:
    return tensors_in((case.args, case.kwargs))[0].shape[-1]


def matmul(case: Case, *_: Any, bias: Any = None, **__: Any) -> Slack:
    if not case.u:
        return codes(case)
    biases = [float(x.abs().max()) for x in tensors_in(bias) if x.is_floating_point()]
    return reordering(_depth(case)) * _term_sizes(case) + 2 * case.u * max(biases, default=0.0)


def weight_quantized_matmul(case: Case, *args: Any, **kwargs: Any) -> Slack:
    """A kernel may round each dequantised weight. Those roundings add as squares."""
    if not case.u:
        return codes(case)
    independent = min(2, 6 / math.sqrt(_depth(case)))
    return matmul(case, *args, **kwargs) + independent * case.u * _term_sizes(case)


def check_grouped_matmul(*_: Any, split_item: int = 0, **__: Any) -> None:
    if split_item < 2:
        raise NotReplayableError("only a grouped matmul with one result has a bound")


def check_routing(
    *_: Any, active_expert_range: Any = None, expert_num: int = -1, **__: Any
) -> None:
    if active_expert_range and list(active_expert_range) != [0, expert_num]:
        raise NotReplayableError("a card leaves the rows of inactive experts undefined")


def _gate(case: Case, scores: Tensor) -> list[Slack]:
    """Where two experts' scores are within rounding, either may be chosen, with its own weight."""
    dumped = case.dumped[1]
    emulated = case.emulated[1]
    rounding = reordering(scores.shape[-1]) + 32 * F
    is_tie = bounds.ties(scores, -1, dumped, emulated, 2 * case.u + rounding)
    swapped = torch.where(is_tie & (dumped != emulated), math.inf, 0.0)
    return [rounding * case.y + swapped, swapped]


def softmax_gate(case: Case, x: Tensor, *_: Any, **__: Any) -> list[Slack]:
    return _gate(case, x.softmax(-1))


def gate(
    case: Case, x: Tensor, k: int, *, bias: Tensor | None = None, norm_type: int = 0, **_: Any
) -> list[Slack]:
    scores = x.sigmoid() if norm_type else x.softmax(-1)
    return _gate(case, scores if bias is None else scores + bias)
