"""Rewrites of JAX's float primitives into jnpu's ops and simpler primitives.

A rule is `rule(site, *operands, **params)`. What it returns is walked in turn, so it may use plain
JAX arithmetic, and it leaves keys to the walker.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import F32, I32, is_float
from .._errors import UnmodelledOpError
from .._numerics.elementwise import FUNCTIONS
from .._order.windows import Window, patches
from .._plan.promotion import promote
from ..ops._call import with_rank
from ..ops._collectives import sum_ranks
from ..ops._conv import convolve
from ..ops._elementwise import cast, compute
from ..ops._matmul import matmul_p
from ..ops._reduce import reduce, scan
from ..ops._scatter import scatter_rows
from .scatters import SCATTER_RULES
from .site import Rule, Site, merge_axes, other_axes

RULES: dict[str, Rule] = dict(SCATTER_RULES)


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(fn: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, fn))
        return fn

    return register


def _elementwise(name: str, site: Site, *operands: Array, out_dtype: Any = None, **_: Any) -> Array:
    dtype, rank = np.dtype(out_dtype or operands[0].dtype), max(x.ndim for x in operands)
    # An integer exponent must keep its value, which a 16-bit float might not.
    inner = F32 if dtype.itemsize < 4 and any(not is_float(x.dtype) for x in operands) else dtype
    operands = tuple(with_rank(cast(site.launch, x, inner), rank) for x in operands)
    return cast(site.launch, compute(site.launch, name, *operands), dtype)


RULES |= {name: functools.partial(_elementwise, name) for name in FUNCTIONS}
RULES |= {"add_any": RULES["add"], "fmuladd": RULES["fma"]}
RULES |= {
    "convert_element_type": lambda site, x, new_dtype, **_: cast(
        site.launch, x, np.dtype(new_dtype)
    ),
    "square": lambda site, x: x * x,
    "one_minus_square": lambda site, x: (1 + x) * (1 - x),
    "reduce_sum": lambda site, x, axes, **_: (
        lax.squeeze(reduce(site.launch, x, axes), axes) if axes else x
    ),
    "cumsum": lambda site, x, axis, reverse: scan(site.launch, x, axis=axis, reverse=reverse),
    "cumprod": lambda site, x, axis, reverse: lax.associative_scan(lax.mul, x, reverse, axis),
    "cumlogsumexp": lambda site, x, axis, reverse: lax.associative_scan(
        jnp.logaddexp, x, reverse, axis
    ),
}


@rule("polynomial")
def _polynomial(site: Site, x: Array, *coefficients: Array, **_: Any) -> Array:
    zero = jnp.zeros(lax.broadcast_shapes(x.shape, *(c.shape for c in coefficients)), x.dtype)
    return functools.reduce(
        lambda total, c: total * x + c, coefficients[-2::-1], zero + coefficients[-1]
    )


@rule("integer_pow")
def _integer_pow(site: Site, x: Array, *, y: int) -> Array:
    if 0 <= y <= 3:
        return functools.reduce(lax.mul, [x] * y) if y else jnp.ones_like(x)
    if not is_float(x.dtype):
        return (
            1 / lax.integer_pow(x, -y)
            if y < 0
            else lax.integer_pow(x, y // 2) * lax.integer_pow(x, y - y // 2)
        )
    return 1 / x if y == -1 else _elementwise("pow", site, x, jnp.asarray(y, I32))


@rule("reduce_prod")
def _reduce_prod(site: Site, x: Array, *, axes: Sequence[int], **_: Any) -> Array:
    """By pairs, an assumed order."""
    x = merge_axes(x, [axes, *([axis] for axis in other_axes(x, axes))])
    while x.shape[0] != 1:
        x = jnp.concatenate(
            [x, jnp.ones((x.shape[0] % 2 if x.shape[0] else 2, *x.shape[1:]), x.dtype)]
        )
        x = x[::2] * x[1::2]
    return x[0]


@rule("dot_general")
def _dot_general(
    site: Site, a: Array, b: Array, *, dimension_numbers: Any, preferred_element_type: Any, **_: Any
) -> Array:
    """The chip's options decide the precision, so JAX's `precision` is ignored."""
    (a_inner, b_inner), (a_batch, b_batch) = dimension_numbers
    a_free, b_free = other_axes(a, a_inner, a_batch), other_axes(b, b_inner, b_batch)
    shape = [a.shape[axis] for axis in (*a_batch, *a_free)] + [b.shape[axis] for axis in b_free]
    dtype = np.dtype(preferred_element_type or promote(a.dtype, b.dtype))
    a, b = (
        x if is_float(x.dtype) or x.dtype.kind == "c" else cast(site.launch, x, dtype)
        for x in (a, b)
    )
    transposed = bool(b_free) and b.ndim - 1 in b_inner and a.ndim - 1 in a_inner
    left = merge_axes(a, [*([axis] for axis in a_batch), a_free, a_inner])
    right = merge_axes(
        b,
        [*([axis] for axis in b_batch), *((b_free, b_inner) if transposed else (b_inner, b_free))],
    )
    return lax.reshape(
        matmul_p(site.launch, left, right, transposed=transposed, dtype=dtype), shape
    )


@rule("conv_general_dilated")
def _conv(
    site: Site,
    x: Array,
    w: Array,
    *,
    dimension_numbers: Any,
    preferred_element_type: Any,
    **params: Any,
) -> Array:
    (
        (x_batch, x_feature, *x_space),
        (w_out, w_in, *w_space),
        (out_batch, out_feature, *out_space),
    ) = dimension_numbers
    geometry = (
        params[name] for name in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")
    )
    windows = tuple(map(Window, (w.shape[axis] for axis in w_space), *geometry))
    # The weight gradient is the convolution in which the input's batch and feature axes trade places.
    name = "conv_backward" if site.backward and x_batch > x_feature else "conv"
    x, w = x.transpose(x_batch, *x_space, x_feature), w.transpose(*w_space, w_in, w_out)
    groups = params["feature_group_count"], params["batch_group_count"]
    result = convolve(
        site.launch, x, w, None, windows, groups, np.dtype(preferred_element_type or x.dtype), name
    )
    return result.transpose(np.argsort([out_batch, *out_space, out_feature]).tolist())


def _pool_patches(x: Array, fill: Any, params: dict[str, Any]) -> Array:
    geometry = (
        "window_dimensions",
        "window_strides",
        "padding",
        "base_dilation",
        "window_dilation",
    )
    windows = list(map(Window, *(params[name] for name in geometry if name in params)))
    axes = [axis for axis, window in enumerate(windows) if window != Window(1)]
    return patches(x, axes, [windows[axis] for axis in axes], fill)


@rule("reduce_window_sum")
def _reduce_window_sum(site: Site, x: Array, **params: Any) -> Array:
    return lax.reduce_sum(_pool_patches(x, 0, params), (x.ndim,))


@rule("select_and_scatter_add")
def _max_pool_gradient(
    site: Site, source: Array, x: Array, *, select_prim: Any, **params: Any
) -> Array:
    """Each window's gradient goes to its first extreme, and overlapping windows add in index order."""
    largest = select_prim is lax.ge_p
    choices = _pool_patches(x, -np.inf if largest else np.inf, params)
    winner = (lax.argmax if largest else lax.argmin)(choices, x.ndim, I32)
    targets = jnp.take_along_axis(
        _pool_patches(lax.iota(I32, x.size).reshape(x.shape), -1, params), winner[..., None], -1
    )
    zeros = jnp.zeros((x.size, 1), x.dtype)
    return scatter_rows(
        site.launch, zeros, targets.ravel(), source.reshape(source.size, 1), "max_pool_backward"
    ).reshape(x.shape)


def _psum(
    to: str, site: Site, x: Array, *, axes: Sequence[Any], axis_index_groups: Any = None
) -> Array:
    """Positional axes are what `vmap` leaves of named ones; they are ranks all the same."""
    named = tuple(axis for axis in axes if not isinstance(axis, int))
    positional = [axis for axis in axes if isinstance(axis, int)]
    if named:
        x = lax.all_gather(x, named, axis_index_groups=axis_index_groups, to=to)
        positional = [0, *(axis + 1 for axis in positional)]
    ranks = merge_axes(x, [positional, *([axis] for axis in other_axes(x, positional))])
    return sum_ranks(site.launch, ranks, name="all_reduce")


RULES |= {
    "psum": functools.partial(_psum, "varying"),
    "psum_invariant": functools.partial(_psum, "invarying"),
}


@rule("reduce_scatter")
def _psum_scatter(
    site: Site,
    x: Array,
    *,
    axis_name: Any,
    scatter_dimension: int,
    tiled: bool,
    axis_index_groups: Any,
    **_: Any,
) -> Array:
    if axis_index_groups is not None:
        raise UnmodelledOpError("jnpu does not model psum_scatter with axis_index_groups.")
    ranks = lax.all_gather(jnp.moveaxis(x, scatter_dimension, 0), axis_name)
    own = lax.dynamic_index_in_dim(
        sum_ranks(site.launch, ranks, name="reduce_scatter"),
        lax.axis_index(axis_name),
        keepdims=False,
    )
    return jnp.moveaxis(own, 0, scatter_dimension) if tiled else own[0]
