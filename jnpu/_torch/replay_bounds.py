"""How far two correct results of a call can be apart, element by element.

With u the unit roundoff of the result's dtype and f that of float32, a float result y is allowed

    (4u + 32f) |y| + slack

and what underflow loses. The first term is the last bit of a function, on each side. The slack is
the call's own: a function here takes the `Case` and then the call's arguments, with the tensors in
float64 and what is not finite as 0, and gives the slack of each result.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .dispatch import map_tensors

F = 2.0**-24
_HF32 = 2.0**-11
_LONGEST_CHAIN = 4096
_SMALLEST_NORMAL = 2.0**-126

Slack: TypeAlias = Tensor | float
Bound: TypeAlias = Callable[..., Slack | list[Slack]]


class NotReplayableError(Exception):
    """The message is the reason for skipping a call."""


@dataclasses.dataclass(frozen=True)
class Case:
    """A dumped call, on the CPU.

    Attributes:
        run: gives the chip's results for other `args` and `kwargs`.
    """

    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    emulated: list[Tensor]
    dumped: list[Tensor]
    run: Callable[[Any, Any], list[Tensor]]

    @property
    def u(self) -> float:
        return roundoff(self.emulated[0].dtype)

    @property
    def y(self) -> Tensor:
        """The magnitudes of the first result."""
        return magnitudes(self.emulated[0])

    def given(self, position: int, name: str) -> Any:
        """An argument as it was dumped, with its dtype and its infinities."""
        return self.args[position] if position < len(self.args) else self.kwargs.get(name)


def roundoff(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2 if dtype.is_floating_point else 0.0


def finite(x: Tensor) -> Tensor:
    """An infinite operand must not make a bound that accepts anything."""
    return x.double().nan_to_num(0.0, 0.0, 0.0) if x.is_floating_point() else x


def magnitudes(x: Tensor) -> Tensor:
    return finite(x).double().abs()


def reordering(terms: int) -> float:
    """Two float32 sums of so many terms are at most this times the terms' magnitudes apart."""
    return 2 * F * min(terms, _LONGEST_CHAIN)


def _last_bits(result: Tensor) -> Tensor:
    if not result.is_floating_point() or result.itemsize == 1:  # Codes have a bound of their own.
        return torch.zeros(result.shape, dtype=torch.float64)
    info = torch.finfo(result.dtype)
    sizes = result.double().nan_to_num(0.0, info.max, info.max).abs()
    underflow = _SMALLEST_NORMAL + 2 * info.smallest_normal * info.eps
    return (4 * roundoff(result.dtype) + 32 * F) * sizes + underflow


def allowed(case: Case, bound: Bound | None) -> list[Tensor]:
    """The whole bound of each result. With no `bound`, the call rounds nothing."""
    if bound is None:
        return [torch.zeros(x.shape, dtype=torch.float64) for x in case.emulated]
    args, kwargs = map_tensors(finite, (case.args, case.kwargs))
    kwargs = {"input" if name == "self" else name: value for name, value in kwargs.items()}
    found = bound(case, *args, **kwargs)
    slacks = found if isinstance(found, list) else [found]
    slacks += [0.0] * (len(case.emulated) - len(slacks))
    bounds = []
    for result, slack in zip(case.emulated, slacks):
        own = torch.as_tensor(slack, dtype=torch.float64).nan_to_num(0.0, math.inf)
        bounds.append(_last_bits(result) + own)
    return bounds


def last_bit(case: Case, *_: Any, **__: Any) -> Slack:
    return 0.0


def near_zero(case: Case, input: Tensor, *_: Any, **__: Any) -> Slack:
    """Such as tanh, which kernels find from a difference of values near 1."""
    return 8 * F


def gated(case: Case, input: Tensor, *_: Any, **__: Any) -> Slack:
    """x times such a function, as GELU is; or a sine, whose argument is reduced in float32."""
    return 8 * F * input.abs()


def exponential(case: Case, *_: Any, **__: Any) -> Slack:
    """exp(t) turns a relative error in t into one that is |t| times as large."""
    return 4 * F * case.y * case.y.log().abs()


def power(case: Case, input: Any, exponent: Any) -> Slack:
    """A number may first be rounded to the tensor's dtype."""
    slack = exponential(case)
    dtype = case.emulated[0].dtype
    if isinstance(exponent, float) and torch.tensor(exponent, dtype=dtype).item() != exponent:
        slack = slack + case.u * case.y * case.y.log().abs()
    if isinstance(input, int | float):
        slack = slack + case.u * case.y * abs(exponent)
    return slack


def reflected_power(case: Case, input: Any, other: Any) -> Slack:
    return power(case, other, input)


def addition(case: Case, input: Any, other: Any, *, alpha: float = 1) -> Slack:
    """An operand that is scaled, or of another dtype, may be rounded before it is added."""
    dtype = case.emulated[0].dtype
    slack: Slack = 0.0
    for position, (name, operand) in enumerate([("input", input), ("other", other)]):
        given = case.given(position, name)
        if alpha != 1 or not isinstance(given, Tensor) or given.dtype != dtype:
            size = magnitudes(torch.as_tensor(operand, dtype=torch.float64))
            slack = slack + 2 * case.u * max(1, abs(alpha)) * size
    return slack


def scaled_addition(case: Case, input: Tensor, *_: Any, **__: Any) -> Slack:
    """`addcmul` and `addcdiv`. What is added to `input` is at most the result plus `input`."""
    return 3 * case.u * (case.y + input.abs())


def _of_magnitudes(case: Case, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """The same call in float64, on the magnitudes of its operands."""
    args = [arg for arg in args if not isinstance(arg, torch.dtype)]
    options = {name: value for name, value in kwargs.items() if name != "dtype"}
    for name in options.keys() & {"alpha", "beta"}:
        options[name] = abs(options[name])
    args, options = map_tensors(magnitudes, (args, options))
    return case.function(*args, **options)


def total(case: Case, input: Tensor, *args: Any, **kwargs: Any) -> Slack:
    """`sum` and `mean`."""
    if not case.u:
        return 0.0
    terms = input.numel() // case.y.numel()
    sizes = _of_magnitudes(case, [input, *args], kwargs)
    given = case.given(0, "input")
    narrows = given is not None and roundoff(given.dtype) < case.u
    return (reordering(terms) + (case.u if narrows else 0)) * sizes


def running_total(case: Case, input: Tensor, dim: int, **_: Any) -> Slack:
    if not case.u or not input.ndim:
        return 0.0
    return reordering(input.shape[dim]) * magnitudes(input).cumsum(dim)


def _products(case: Case, terms: int, bias: Slack = 0.0) -> Slack:
    """An unfused kernel rounds the product before it adds the bias."""
    if not case.u:
        return 0.0
    return reordering(terms + 1) * _of_magnitudes(case, case.args, case.kwargs) + 2 * case.u * bias


def matmul(case: Case, input: Tensor, *_: Any, **__: Any) -> Slack:
    return _products(case, input.shape[-1])


def linear(case: Case, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Slack:
    return _products(case, input.shape[-1], 0.0 if bias is None else bias.abs())


def addmm(case: Case, input: Tensor, *args: Any, beta: float = 1, **kwargs: Any) -> Slack:
    left = args[0] if args else kwargs["mat1" if "mat1" in kwargs else "batch1"]
    return _products(case, left.shape[-1], (beta * input).abs())


def _at_most_two(equation: Any, *operands: Any) -> list[Tensor]:
    tensors = list(operands[0] if isinstance(operands[0], list) else operands)
    if not isinstance(equation, str) or len(tensors) > 2:
        raise NotReplayableError("only an einsum with an equation and two operands has a bound")
    return tensors


def check_einsum(equation: Any, *operands: Any) -> None:
    _at_most_two(equation, *operands)


def einsum(case: Case, equation: str, *operands: Any) -> Slack:
    ones = [torch.ones(x.shape) for x in _at_most_two(equation, *operands)]
    return _products(case, int(torch.einsum(equation, *ones).max()))


def convolution(
    case: Case, input: Tensor, weight: Tensor, bias: Tensor | None = None, *_: Any, **__: Any
) -> Slack:
    """A card rounds float32 operands to HF32 unless told not to, and the dump does not say."""
    by_channel = 0.0 if bias is None else bias.abs().reshape(-1, *[1] * (weight.ndim - 2))
    slack = _products(case, weight[0].numel(), by_channel)
    if case.u == F:
        slack = slack + 2 * _HF32 * _of_magnitudes(case, case.args, case.kwargs)
    return slack


def _softmax_axis(input: Tensor, dim: int | None) -> int:
    if dim is not None:
        return dim
    return 0 if input.ndim in (0, 1, 3) else 1  # PyTorch's old default.


def softmax(case: Case, input: Tensor, dim: int | None = None, *_: Any, **__: Any) -> Slack:
    """An unfused kernel rounds the distance from the largest score, which exp magnifies."""
    axis = _softmax_axis(input, dim)
    distance = (case.y.amax(axis, keepdim=True) / case.y).log()
    terms = input.shape[axis] if input.ndim else 1
    return case.y * (reordering(terms) + (case.u + 4 * F) * (1 + distance))


def _of_logarithms(u: float, scores: Tensor, axis: int) -> Tensor:
    """The slack of a log-softmax: its sum, and the subtraction of the largest score."""
    terms = scores.shape[axis] if scores.ndim else 1
    return 2 * u + reordering(terms) + 8 * F * scores.amax(axis, keepdim=True).abs()


def log_softmax(case: Case, input: Tensor, dim: int | None = None, *_: Any, **__: Any) -> Slack:
    return _of_logarithms(case.u, input, _softmax_axis(input, dim))


def loss(case: Case, input: Tensor, weight: Tensor | None, is_mean: bool) -> Slack:
    """A CPU keeps its partial sums of losses in their own dtype."""
    axis = min(1, input.ndim - 1)
    samples = input.numel() // input.shape[axis] // case.y.numel()
    each = _of_logarithms(case.u, input, axis).max()
    if not is_mean:
        each = each * samples * (1 if weight is None else weight.abs().max())
    return each + (reordering(samples) + 4 * case.u) * case.y


def cross_entropy(
    case: Case,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Slack:
    is_mean = reduction == "mean" and size_average is not False and reduce is not False
    return loss(case, input, weight, is_mean)


def normalised(u: float, x: Tensor, axes: int, gain: Slack, eps: float, centred: bool) -> Tensor:
    """For a norm over the last `axes`. Unfused, it rounds the mean, the scale and two products."""
    last = tuple(range(-axes, 0))
    sums = reordering(math.prod(x.shape[-axes:]))
    mean = x.mean(last, keepdim=True) if centred else torch.zeros(())
    variance = (x - mean).square().mean(last, keepdim=True)
    scale = (variance + eps).rsqrt().nan_to_num(posinf=0.0)
    unit = (x - mean).abs() * scale
    slack = (3 * u + 8 * F + sums) * unit
    if centred:
        of_mean = u * mean.abs() + (sums + 8 * F) * x.abs().mean(last, keepdim=True)
        slack = slack + of_mean * scale
    return slack * abs(gain)


def layer_norm(
    case: Case,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Slack:
    gain = 1.0 if weight is None else weight
    return normalised(case.u, input, len(normalized_shape), gain, eps, centred=True)


def rms_norm(
    case: Case,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Slack:
    gain = 1.0 if weight is None else weight
    return normalised(case.u, input, len(normalized_shape), gain, eps or 0.0, centred=False)


def ties(keys: Tensor, axis: int, dumped: Tensor, emulated: Tensor, within: float = 0.0) -> Tensor:
    """Where the dumped index is another right answer: it is in range, unique, and as good."""
    inside = dumped.long().clamp(0, keys.shape[axis] - 1)
    theirs = keys.gather(axis, inside)
    ours = keys.gather(axis, emulated.long())
    uses = torch.zeros_like(keys, dtype=torch.int64)
    uses.scatter_add_(axis, inside, torch.ones_like(inside))
    is_as_good = torch.isclose(theirs, ours, rtol=within, atol=0, equal_nan=True)
    return (inside == dumped) & (uses.gather(axis, inside) == 1) & is_as_good


def _choice(case: Case, dim: int | None) -> list[Slack]:
    """The last result holds indices along `dim`, or into the flat input."""
    keys = case.given(0, "input")
    if dim is None or not keys.ndim:
        keys = keys.flatten()
        dim = 0
    dumped = case.dumped[-1]
    emulated = case.emulated[-1]
    if dumped.ndim < keys.ndim:
        dumped = dumped.unsqueeze(dim)
        emulated = emulated.unsqueeze(dim)
    elif dumped.ndim > keys.ndim:
        dumped = dumped.flatten()
        emulated = emulated.flatten()
    is_tie = ties(keys, dim, dumped, emulated).reshape(case.dumped[-1].shape)
    values: list[Slack] = [0.0] * (len(case.dumped) - 1)
    return [*values, torch.where(is_tie, math.inf, 0.0)]


def extreme(case: Case, input: Tensor, dim: Any = None, *_: Any, **__: Any) -> Slack | list[Slack]:
    """`max` and `min`, which give indices only along an axis."""
    return _choice(case, dim) if len(case.dumped) > 1 else 0.0


def index_of_extreme(
    case: Case, input: Tensor, dim: int | None = None, keepdim: bool = False
) -> list[Slack]:
    return _choice(case, dim)


def sort(
    case: Case, input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False
) -> Slack | list[Slack]:
    return 0.0 if stable else _choice(case, dim)


def topk(case: Case, input: Tensor, k: int, dim: int = -1, *_: Any, **__: Any) -> list[Slack]:
    return _choice(case, dim)
