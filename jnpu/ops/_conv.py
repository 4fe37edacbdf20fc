"""Convolution, as a matmul over patches."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax import Array, lax

from .._chips.device import Device
from .._dtypes import Spec, as_dtype
from .._errors import ArgumentError, whole_number
from .._order.cube import contract
from .._order.execute import load_term, merge, split_axis
from .._order.order import Order
from .._order.windows import Window, dilated, patches
from .._plan.matmul import conv_stage
from .._plan.plan import Plan, Signature, Stage
from .._plan.promotion import promote
from .._plan.routing import cube_format, route_op
from ._call import launch_op
from ._elementwise import cast, product_rule
from ._matmul import cube_load
from ._primitive import Launch, Op, broadcast
from ._reduce import finish, require_modelled, unbroadcast

if TYPE_CHECKING:
    import chex

Windows = tuple[Window, ...]
Pair = int | tuple[int, int]


def _check(
    device: Device, x: Spec, w: Spec, *bias: Spec, windows: Windows, dtype: Any, **_: Any
) -> Signature:
    for operand in (x, w, *bias, Spec((), dtype)):
        require_modelled(operand.dtype)
    core = len(windows) + 2
    places = [window.count(size) for window, size in zip(windows, x.shape[1 - core : -1])]
    shape = (
        *broadcast(*(y.shape[:-core] for y in (x, w, *bias))),
        x.shape[-core],
        *places,
        w.shape[-1],
    )
    return Signature(Spec(shape, dtype), route_op("conv2d", promote(x.dtype, w.dtype), device))


def _stages(
    device: Device, x: Spec, w: Spec, *_: Spec, windows: Windows, name: str, **__: Any
) -> tuple[Stage, ...]:
    form = cube_format("conv2d", promote(x.dtype, w.dtype), device)
    return (
        conv_stage(
            device, form, math.prod(w.shape[-len(windows) - 2 : -1]), name == "conv_backward"
        ),
    )


def _kernel(
    plan: Plan, x: Array, w: Array, *bias: Array, windows: Windows, key: Any, **_: Any
) -> Array:
    core, stage, dtype = len(windows) + 2, plan.stages[0], promote(x.dtype, w.dtype)
    load = cube_load(plan.device, cube_format("conv2d", dtype, plan.device), dtype)
    rows = patches(x, range(x.ndim - core + 1, x.ndim - 1), windows).mT
    rows = rows.reshape(*x.shape[:-core], math.prod(plan.output.shape[-core:-1]), stage.terms)
    w = w.reshape(*w.shape[:-core], stage.terms, w.shape[-1])
    if stage.races:
        span, each = (
            stage.order.span or 1,
            dataclasses.replace(stage, orders=(Order(step=stage.order.step),)),
        )
        partials = contract(
            jnp.moveaxis(split_axis(rows, -1, span), -2, -3), split_axis(w, -2, span), each, load
        )
        product = load_term(merge(partials, -3, "arrival", key))
    else:
        start = load_term(bias[0]).reshape(*bias[0].shape[:-core], 1, -1) if bias else None
        product = contract(rows, w, stage, load, bias=start)
    return finish(plan, product).reshape(product.shape[:-2] + plan.output.shape[-core:])


def _mixes(*specs: Spec, windows: Windows, **_: Any) -> list[tuple[int, ...]]:
    core = len(windows) + 2
    return [tuple(range(1 - core, 0)), tuple(range(-core, -1)), ()][: len(specs)]


# x[..., groups, N, *space, C], w[..., groups, *window, C, O], and maybe a bias.
conv_p = Op("conv", check=_check, kernel=_kernel, stages=_stages, mixes=_mixes, may_race=True)
conv_p.define_jvp(product_rule(conv_p))


@conv_p.define_transpose
def _transpose(
    launch: Launch, cotangent: Array, position: int, operands: Any, *, windows: Windows, **_: Any
) -> Array:
    x, w = operands
    core, cotangent = len(windows) + 2, cast(launch, cotangent, promote(x.dtype, w.dtype))
    back = []
    for window, size, places in zip(
        windows, x.shape[1 - core : -1], cotangent.shape[1 - core : -1]
    ):
        before = window.padding[0]
        # How far the last window ends past the input; negative if it leaves some of it unread.
        overhang = (
            dilated(places, window.stride)
            + window.reach
            - 1
            - before
            - dilated(size, window.input_dilation)
        )
        if position == 0:
            padding = window.reach - 1 - before, window.reach - 1 - overhang
            back.append(
                Window(window.size, window.input_dilation, padding, window.stride, window.dilation)
            )
        else:
            back.append(
                Window(
                    places,
                    window.dilation,
                    (before, overhang),
                    window.input_dilation,
                    window.stride,
                )
            )
    if position == 0:
        flipped = jnp.flip(w, range(-core, -2)).mT
        return unbroadcast(
            launch,
            conv_p(launch, cotangent, flipped, name="conv", windows=tuple(back), dtype=x.dtype),
            x,
        )
    x, cotangent = jnp.swapaxes(x, -core, -1), jnp.moveaxis(cotangent, -core, -2)
    gradient = conv_p(
        launch, x, cotangent, name="conv_backward", windows=tuple(back), dtype=w.dtype
    )
    return unbroadcast(launch, jnp.moveaxis(gradient, -core, -2), w)


def convolve(
    launch: Launch,
    x: Array,
    w: Array,
    bias: Array | None,
    windows: Windows,
    groups: tuple[int, int],
    dtype: Any,
    name: str = "conv",
) -> Array:
    """Convolves `x[N, *space, C]` with `w[*window, C, O]`, in (feature, batch) `groups`."""
    features, batches = groups

    def group_first(y: Array, axis: int, count: int) -> Array:
        axis %= y.ndim
        return jnp.moveaxis(
            y.reshape(*y.shape[:axis], count, y.shape[axis] // count, *y.shape[axis + 1 :]), axis, 0
        )

    operands = [group_first(x, 0, batches) if batches > 1 else group_first(x, -1, features)]
    operands.append(group_first(w, -1, features * batches))
    if bias is not None:
        operands.append(group_first(bias.reshape(*(1,) * (x.ndim - 1), bias.size), -1, features))
    result = jnp.moveaxis(conv_p(launch, *operands, name=name, windows=windows, dtype=dtype), 0, -2)
    return result.reshape(*result.shape[:-2], w.shape[-1])


def _pair(name: str, value: Any, least: int) -> list[int]:
    values = value if isinstance(value, tuple) else (value, value)
    if len(values) != 2:
        raise ArgumentError(f"{name}={value!r} must be an integer or a pair of them.")
    return [whole_number(name, one, least=least) for one in values]


def _conv2d(
    launch: Launch,
    x: Array,
    w: Array,
    bias: Array | None,
    *,
    stride: Pair,
    padding: Any,
    dilation: Pair,
    groups: int,
    out_dtype: Any,
) -> Array:
    shapes = f"conv2d of {Spec.of(x)} and {Spec.of(w)}"
    whole_number("groups", groups, least=1)
    if x.ndim != 4 or w.ndim != 4 or x.shape[1] != w.shape[1] * groups or w.shape[0] % groups:
        raise ArgumentError(
            f"{shapes} with groups={groups}: expected x[N, C, H, W] and w[O, C / groups, kh, kw]."
        )
    if bias is not None and bias.shape != w.shape[:1]:
        raise ArgumentError(f"{shapes}: bias must have shape {w.shape[:1]}, not {bias.shape}.")
    strides, dilations = _pair("stride", stride, 1), _pair("dilation", dilation, 1)
    pads: Sequence[tuple[int, int]]
    if isinstance(padding, str):
        if padding.upper() not in ("SAME", "VALID"):
            raise ArgumentError(
                f"padding={padding!r} must be 'same', 'valid', an integer or a pair."
            )
        pads = lax.padtype_to_pads(
            x.shape[2:], list(map(dilated, w.shape[2:], dilations)), strides, padding.upper()
        )
    else:
        pads = [(one, one) for one in _pair("padding", padding, 0)]
    windows = tuple(
        Window(n, s, (int(p[0]), int(p[1])), 1, d)
        for n, s, p, d in zip(w.shape[2:], strides, pads, dilations)
    )
    if any(window.count(size) == 0 for window, size in zip(windows, x.shape[2:])):
        raise ArgumentError(f"{shapes}: the kernel is larger than the padded input.")
    dtype = promote(x.dtype, w.dtype) if out_dtype is None else as_dtype(out_dtype)
    result = convolve(
        launch, x.transpose(0, 2, 3, 1), w.transpose(2, 3, 1, 0), bias, windows, (groups, 1), dtype
    )
    return result.transpose(0, 3, 1, 2)


def conv2d(
    x: chex.Array,
    w: chex.Array,
    *,
    device: Device,
    bias: chex.Array | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
    out_dtype: Any = None,
    key: chex.PRNGKey | int | None = None,
) -> Array:
    """Convolves `x[N, C, H, W]` with `w[O, C / groups, kh, kw]`, as `torch.nn.functional.conv2d` does.

    Each output is one chain of cube steps over (kh, kw, C), an assumed order. `key` is for the
    gradient of `w`, which races at level 0 on the 910B.
    """
    options = {
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
        "out_dtype": out_dtype,
    }
    return launch_op(_conv2d, device, key, x, w, bias, **options)
