"""Rewrites of JAX's float primitives into jnpu's ops and simpler primitives.

A rule is `rule(site, *operands, **params)`. What it returns is dispatched in turn, so it may use
plain JAX arithmetic, and it leaves the run's key to the interpreter.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._dtypes import F32, I32, is_float
from .._errors import UnmodelledOpError
from .._numerics.elementwise import FUNCTIONS
from .._order.windows import Window, patches
from .._plan.promises import Claim
from .._walk.frames import Node
from .._walk.signatures import windows_of
from ..ops._call import with_rank
from ..ops._collectives import all_reduce_rows, reduce_scatter_rows
from ..ops._cumsum import cumsum_along
from ..ops._elementwise import cast, compute
from ..ops._scatter import Scatter, scatter_rows
from ..ops._sum import sum_over
from .products import PRODUCT_RULES
from .scatters import SCATTER_RULES
from .site import Rule, Site, merge_to_front

RULES: dict[str, Rule] = SCATTER_RULES | PRODUCT_RULES


def rule(name: str) -> Callable[[Rule], Rule]:
    def register(fn: Rule) -> Rule:
        RULES[name] = fn
        return fn

    return register


def unordered(node: Node) -> tuple[str, Claim] | None:
    """The name and the claim of a primitive whose rule fixes an order that no plan shows."""
    if node.name == "scatter":
        _, indices, _ = node.inputs
        return "index_put", Claim("index_put", 1 + math.prod(indices.shape[:-1]))
    if node.name == "reduce_prod":
        return "prod", Claim(None, math.prod(node.inputs[0].shape[i] for i in node.params["axes"]))
    if node.name in ("cumprod", "cumlogsumexp"):
        return node.name, Claim(None, node.inputs[0].shape[node.params["axis"]])
    return None


# Elementwise


def _elementwise(name: str, site: Site, *operands: Array, out_dtype: Any = None, **_: Any) -> Array:
    dtype = np.dtype(out_dtype or operands[0].dtype)
    rank = max(x.ndim for x in operands)
    # An integer exponent must keep its value, which a 16-bit float might not.
    has_integer = not all(is_float(x.dtype) for x in operands)
    inner = F32 if has_integer and dtype.itemsize < 4 else dtype
    aligned = [with_rank(cast(site.context, x, inner), rank) for x in operands]
    return cast(site.context, compute(site.context, name, *aligned), dtype)


RULES |= {name: functools.partial(_elementwise, name) for name in FUNCTIONS}
RULES |= {"add_any": RULES["add"], "fmuladd": RULES["fma"]}


@rule("convert_element_type")
def _convert(site: Site, x: Array, *, new_dtype: Any, **_: Any) -> Array:
    return cast(site.context, x, np.dtype(new_dtype))


@rule("square")
def _square(site: Site, x: Array) -> Array:
    return x * x


@rule("one_minus_square")
def _one_minus_square(site: Site, x: Array) -> Array:
    return (1 + x) * (1 - x)


@rule("polynomial")
def _polynomial(site: Site, x: Array, *coefficients: Array, **_: Any) -> Array:
    """By Horner's scheme. The constant term comes first."""
    shape = lax.broadcast_shapes(x.shape, *(c.shape for c in coefficients))
    total = jnp.zeros(shape, x.dtype) + coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


@rule("integer_pow")
def _integer_pow(site: Site, x: Array, *, y: int) -> Array:
    if y == 0:
        return jnp.ones_like(x)
    if 1 <= y <= 3:
        return functools.reduce(lax.mul, [x] * y)
    if is_float(x.dtype):
        return 1 / x if y == -1 else _elementwise("pow", site, x, jnp.asarray(y, I32))
    # There is no complex `pow`.
    if y < 0:
        return 1 / lax.integer_pow(x, -y)
    return lax.integer_pow(x, y // 2) * lax.integer_pow(x, y - y // 2)


# Reductions


@rule("reduce_sum")
def _reduce_sum(site: Site, x: Array, *, axes: Sequence[int], **_: Any) -> Array:
    return lax.squeeze(sum_over(site.context, x, axes), axes) if axes else x


@rule("reduce_prod")
def _reduce_prod(site: Site, x: Array, *, axes: Sequence[int], **_: Any) -> Array:
    """By pairs, an assumed order."""
    factors = merge_to_front(x, axes)
    if factors.shape[0] == 0:
        return jnp.ones(factors.shape[1:], x.dtype)
    while factors.shape[0] > 1:
        if factors.shape[0] % 2:
            factors = jnp.concatenate([factors, jnp.ones_like(factors[:1])])
        factors = factors[::2] * factors[1::2]
    return factors[0]


@rule("cumsum")
def _cumsum(site: Site, x: Array, *, axis: int, reverse: bool) -> Array:
    return cumsum_along(site.context, x, axis=axis, reverse=reverse)


@rule("cumprod")
def _cumprod(site: Site, x: Array, *, axis: int, reverse: bool) -> Array:
    return lax.associative_scan(lax.mul, x, reverse, axis)


@rule("cumlogsumexp")
def _cumlogsumexp(site: Site, x: Array, *, axis: int, reverse: bool) -> Array:
    return lax.associative_scan(jnp.logaddexp, x, reverse, axis)


# Pooling


def _pool_patches(x: Array, fill: float, params: dict[str, Any]) -> Array:
    windows = windows_of(params)
    axes = [axis for axis, window in enumerate(windows) if window != Window(1)]
    return patches(x, axes, [windows[axis] for axis in axes], fill)


@rule("reduce_window_sum")
def _reduce_window_sum(site: Site, x: Array, **params: Any) -> Array:
    return lax.reduce_sum(_pool_patches(x, 0, params), (x.ndim,))


@rule("select_and_scatter_add")
def _max_pool_gradient(
    site: Site, source: Array, x: Array, *, select_prim: Any, **params: Any
) -> Array:
    """Each window's gradient goes to its first extreme. Overlapping windows add in index order."""
    if select_prim is lax.ge_p:
        winner = lax.argmax(_pool_patches(x, -np.inf, params), x.ndim, I32)
    else:
        winner = lax.argmin(_pool_patches(x, np.inf, params), x.ndim, I32)
    positions = _pool_patches(lax.iota(I32, x.size).reshape(x.shape), -1, params)
    targets = jnp.take_along_axis(positions, winner[..., None], -1).ravel()
    zeros = jnp.zeros((x.size, 1), x.dtype)
    updates = source.reshape(source.size, 1)
    gradient = scatter_rows(site.context, Scatter("max_pool_backward"), zeros, targets, updates)
    return gradient.reshape(x.shape)


# Collectives


def _psum(
    to: str, site: Site, x: Array, *, axes: Sequence[Any], axis_index_groups: Any = None
) -> Array:
    """Positional axes are what `vmap` leaves of named ones; they are ranks all the same."""
    named = tuple(axis for axis in axes if not isinstance(axis, int))
    positional = [axis for axis in axes if isinstance(axis, int)]
    if named:
        x = lax.all_gather(x, named, axis_index_groups=axis_index_groups, to=to)
        positional = [0, *(axis + 1 for axis in positional)]
    return all_reduce_rows(site.context, merge_to_front(x, positional))


RULES["psum"] = functools.partial(_psum, "varying")
RULES["psum_invariant"] = functools.partial(_psum, "invarying")


@rule("reduce_scatter")
def _psum_scatter(
    site: Site, x: Array, *, axis_name: Any, scatter_dimension: int, tiled: bool, **params: Any
) -> Array:
    if params["axis_index_groups"] is not None:
        raise UnmodelledOpError("jnpu does not model psum_scatter with axis_index_groups.")
    ranks = lax.all_gather(jnp.moveaxis(x, scatter_dimension, 0), axis_name)
    shares = reduce_scatter_rows(site.context, ranks)
    own = lax.dynamic_index_in_dim(shares, lax.axis_index(axis_name), keepdims=False)
    return jnp.moveaxis(own, 0, scatter_dimension) if tiled else own[0]
