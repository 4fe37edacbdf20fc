"""Convolution, as a matmul over patches."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from .._axes import Action, Axes, Label
from .._chips.device import Device
from .._dtypes import F32, Spec, as_dtype
from .._errors import ArgumentError, whole_number
from .._order.additions import load_term
from .._order.cube import contract
from .._order.order import cdiv
from .._order.platform import on_cpu
from .._order.row_blocks import fill_rows, own_rows
from .._order.windows import Window, dilated, patch_rows
from .._plan.cube import cube_format
from .._plan.matmul import conv_stage
from .._plan.plan import Plan, Signature, Stage
from .._plan.promises import Claim
from .._plan.promotion import promote
from .._plan.routing import route_op
from ._call import Key, call_op
from ._elementwise import cast, product_tangent
from ._kernels import cube_load, cube_store, finish, require_modelled
from ._op import Arrays, Context, Op, Specs, Tangents, broadcast
from ._sum import unbroadcast

Pair = int | tuple[int, int]


class Groups(NamedTuple):
    """Into how many groups the features, or the samples, are divided. One of the two is 1."""

    features: int
    samples: int = 1


_PATCHES_ON_A_CPU = 2**21  # Elements.
_PATCHES_ELSEWHERE = 2**27


@dataclasses.dataclass(frozen=True)
class Conv(Op):
    """Takes `x[..., groups, N, *space, C]`, `w[..., groups, *window, C, O]` and maybe a bias.

    `name` is "conv", or "conv_backward" for the gradient of the weights.
    """

    name: str
    windows: tuple[Window, ...]
    dtype: np.dtype

    takes_key = True

    @property
    def core(self) -> int:
        """How many of an operand's last axes belong to one convolution."""
        return len(self.windows) + 2

    def _space(self, x: Any) -> tuple[int, ...]:
        return x.shape[1 - self.core : -1]

    def check(self, device: Device, operands: Specs) -> Signature:
        for dtype in (*(operand.dtype for operand in operands), self.dtype):
            require_modelled(dtype)
        x, w = operands[:2]
        groups = broadcast(*(operand.shape[: -self.core] for operand in operands))
        places = map(Window.count, self.windows, self._space(x))
        output = Spec((*groups, x.shape[-self.core], *places, w.shape[-1]), self.dtype)
        return Signature(output, route_op("conv2d", promote(x.dtype, w.dtype), device))

    def stages(self, device: Device, operands: Specs) -> tuple[Stage, ...]:
        x, w = operands[:2]
        operand_format = cube_format("conv2d", promote(x.dtype, w.dtype), device)
        depth = math.prod(w.shape[-self.core : -1])
        return (conv_stage(device, operand_format, depth, self.name == "conv_backward"),)

    def claim(self, device: Device, operands: Specs) -> Claim | None:
        row = "weight_gradient" if self.name == "conv_backward" else "conv"
        return Claim(row, math.prod(operands[1].shape[-self.core : -1]))

    def axes(self, operands: Specs) -> Axes:
        groups = range(len(operands[0].shape) - self.core)
        space = [("space", axis) for axis in range(len(self.windows))]
        window = [("window", axis) for axis in range(len(self.windows))]
        output = (*groups, "n", *space, "o")
        inputs = ((*groups, "n", *space, "c"), (*groups, *window, "c", "o"), output)
        actions: dict[Label, Action] = {"c": Action.SUM}
        actions |= dict.fromkeys(space, Action.WINDOW) | dict.fromkeys(window, Action.OTHER)
        return Axes(inputs[: len(operands)], (output,), actions)

    def for_witness(self, operands: Specs) -> tuple[Op, Specs]:
        return dataclasses.replace(self, dtype=F32), operands

    def kernel(self, plan: Plan, operands: Arrays, key: Array | None) -> Array:
        x, w, *added = operands
        (stage,) = plan.stages
        dtype = promote(x.dtype, w.dtype)
        load = cube_load(plan.device, cube_format("conv2d", dtype, plan.device), dtype)
        store = cube_store(plan.device, "conv2d", dtype)
        outputs = plan.output.shape[-self.core :]
        w = w.reshape(*w.shape[: -self.core], stage.terms, w.shape[-1])
        bias = None
        if added:
            bias = store(load_term(added[0])).reshape(*added[0].shape[: -self.core], 1, -1)

        def of_samples(count: int, first: Array) -> Array:
            rows = patch_rows(own_rows(x, first, count, -self.core), self.windows)
            rows = rows.reshape(*rows.shape[:-3], count * rows.shape[-2], stage.terms)
            product = contract(rows, w, stage, load, bias=bias, key=key)
            return finish(plan, store(product)).reshape(*product.shape[:-2], count, *outputs[1:])

        # The patches are several times as large as the input, so a few samples go at a time.
        samples = outputs[0]
        elements = math.prod(x.shape[: -self.core]) * math.prod(outputs[:-1]) * stage.terms
        count = cdiv(
            samples, max(1, cdiv(elements, _PATCHES_ON_A_CPU if on_cpu() else _PATCHES_ELSEWHERE))
        )
        launches = broadcast(*(each.shape[: -self.core] for each in operands))
        result = Spec((*launches, *outputs), plan.output.dtype)
        return fill_rows(functools.partial(of_samples, count), result, count, -self.core)

    def jvp(self, context: Context, result: Array, operands: Arrays, tangents: Tangents) -> Array:
        return product_tangent(self, context, result, operands, tangents)

    def transpose(
        self, context: Context, cotangent: Array, position: int, operands: Sequence[Any]
    ) -> Array:
        x, w = operands
        core = self.core
        cotangent = cast(context, cotangent, promote(x.dtype, w.dtype))
        geometry = (self.windows, self._space(x), self._space(cotangent))
        if position == 0:
            op = Conv("conv", tuple(map(_window_for_input, *geometry)), x.dtype)
            flipped = jnp.flip(w, range(-core, -2)).mT
            return unbroadcast(context, op(context, cotangent, flipped), x)
        # The samples are now the axis that is summed, and the cotangent is the window's weights.
        op = Conv("conv_backward", tuple(map(_window_for_weights, *geometry)), w.dtype)
        gradient = op(context, jnp.swapaxes(x, -core, -1), jnp.moveaxis(cotangent, -core, -2))
        return unbroadcast(context, jnp.moveaxis(gradient, -core, -2), w)


def _overhang(window: Window, size: int, places: int) -> int:
    """How far the last window ends past the input; negative if it leaves some of it unread."""
    covered = dilated(places, window.stride) + window.reach - 1
    return covered - window.padding[0] - dilated(size, window.input_dilation)


def _window_for_input(window: Window, size: int, places: int) -> Window:
    """The flipped weights slide over the cotangent, whose elements stand a stride apart."""
    before = window.reach - 1 - window.padding[0]
    after = window.reach - 1 - _overhang(window, size, places)
    return Window(
        window.size, window.input_dilation, (before, after), window.stride, window.dilation
    )


def _window_for_weights(window: Window, size: int, places: int) -> Window:
    """The cotangent slides over the input, so stride and dilation trade places."""
    padding = (window.padding[0], _overhang(window, size, places))
    return Window(places, window.dilation, padding, window.input_dilation, window.stride)


def _groups_first(x: Array, axis: int, count: int) -> Array:
    """Divides `axis` into `count` groups, which become a new first axis."""
    axis %= x.ndim
    divided = x.reshape(*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :])
    return jnp.moveaxis(divided, axis, 0)


def convolve(
    context: Context, op: Conv, x: Array, w: Array, bias: Array | None, groups: Groups
) -> Array:
    """Convolves `x[N, *space, C]` with `w[*window, C, O]`."""
    count = groups.features * groups.samples
    divided_axis = 0 if groups.samples > 1 else -1
    operands = [_groups_first(x, divided_axis, count), _groups_first(w, -1, count)]
    if bias is not None:
        operands.append(_groups_first(bias.reshape(*(1,) * (x.ndim - 1), bias.size), -1, count))
    result = jnp.moveaxis(op(context, *operands), 0, -2)  # [N, *places, groups, O / groups]
    return result.reshape(*result.shape[:-2], w.shape[-1])


def _pair(name: str, value: Any, least: int) -> list[int]:
    values = value if isinstance(value, tuple) else (value, value)
    if len(values) != 2:
        raise ArgumentError(f"{name}={value!r} must be an integer or a pair of them.")
    return [whole_number(name, one, least=least) for one in values]


def _windows(
    x: Array, w: Array, stride: Pair, padding: Pair | str, dilation: Pair
) -> tuple[Window, ...]:
    strides = _pair("stride", stride, 1)
    dilations = _pair("dilation", dilation, 1)
    if not isinstance(padding, str):
        pads = [(one, one) for one in _pair("padding", padding, 0)]
    elif padding.upper() in ("SAME", "VALID"):
        reaches = list(map(dilated, w.shape[2:], dilations))
        pads = lax.padtype_to_pads(x.shape[2:], reaches, strides, padding.upper())
    else:
        raise ArgumentError(f"padding={padding!r} must be 'same', 'valid', an integer or a pair.")
    return tuple(
        Window(size, step, (int(before), int(after)), dilation=gap)
        for size, step, (before, after), gap in zip(w.shape[2:], strides, pads, dilations)
    )


def _conv2d(
    context: Context,
    x: Array,
    w: Array,
    bias: Array | None,
    *,
    stride: Pair,
    padding: Pair | str,
    dilation: Pair,
    groups: int,
    out_dtype: DTypeLike | None,
) -> Array:
    call = f"conv2d of {Spec.of(x)} and {Spec.of(w)}"
    whole_number("groups", groups, least=1)
    if x.ndim != 4 or w.ndim != 4 or x.shape[1] != w.shape[1] * groups or w.shape[0] % groups:
        raise ArgumentError(
            f"{call} with groups={groups}: expected x[N, C, H, W] and w[O, C / groups, kh, kw]."
        )
    if bias is not None and bias.shape != w.shape[:1]:
        raise ArgumentError(f"{call}: bias must have shape {w.shape[:1]}, not {bias.shape}.")
    windows = _windows(x, w, stride, padding, dilation)
    if 0 in map(Window.count, windows, x.shape[2:]):
        raise ArgumentError(f"{call}: the kernel is larger than the padded input.")
    dtype = promote(x.dtype, w.dtype) if out_dtype is None else as_dtype(out_dtype)
    channels_last = x.transpose(0, 2, 3, 1), w.transpose(2, 3, 1, 0)
    result = convolve(context, Conv("conv", windows, dtype), *channels_last, bias, Groups(groups))
    return result.transpose(0, 3, 1, 2)


def conv2d(
    x: ArrayLike,
    w: ArrayLike,
    *,
    device: Device,
    bias: ArrayLike | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
    out_dtype: DTypeLike | None = None,
    key: Key | None = None,
) -> Array:
    """Convolves as `torch.nn.functional.conv2d` does.

    Each output is one chain of cube steps over (kh, kw, C), an assumed order.

    Args:
        x: `[N, C, H, W]`.
        w: `[O, C / groups, kh, kw]`.
        device: the chip and its level.
        bias: `[O]`, where the accumulators start.
        stride, dilation: an integer, or one for each of H and W.
        padding: the same, or "same" or "valid".
        groups: into how many groups the channels are divided.
        out_dtype: by default the operands' dtype.
        key: names the run, for the gradient of `w`, which races at level 0 on the 910B.

    Example:
        >>> import jnpu, numpy as np
        >>> x, w = np.ones((1, 2, 2, 3), np.float16), np.ones((1, 2, 2, 2), np.float16)
        >>> print(jnpu.ops.conv2d(x, w, device=jnpu.Device("ascend910b")))
        [[[[8. 8.]]]]
    """
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return call_op(_conv2d, device, key, x, w, bias, out_dtype=out_dtype, **geometry)
