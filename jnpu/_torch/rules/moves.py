"""Exact ops in JAX's terms, so that the analyses can follow samples through them.

None of this is ever run. An exact op that is missing here is traced as a stand-in.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ..._errors import UnmodelledOpError
from ..._walk.stand_in import stand_in
from .indexing import as_index, corner, every_axis, index_put
from .table import Call, aten, axes, is_number, move

# Views


@move(aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default)
@move(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten._reshape_alias.default)
@move(aten.alias.default, aten.detach.default, aten.clone.default, aten.lift_fresh.default)
@move(aten._to_copy.default)
def reshape(call: Call, x: Array, *_: Any, **__: Any) -> Array:
    return x.reshape(call.shape)


@move(aten.permute.default)
def permute(call: Call, x: Array, dims: Sequence[int]) -> Array:
    return x.transpose(dims)


@move(aten.transpose.int, aten.t.default)
def transpose(call: Call, x: Array, first: int = 0, second: int = -1) -> Array:
    return x.swapaxes(first, second) if x.ndim > 1 else x


@move(aten.expand.default)
def expand(call: Call, x: Array, *_: Any, **__: Any) -> Array:
    return jnp.broadcast_to(x, call.shape)


@move(aten.slice.Tensor)
def slice_(
    call: Call, x: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Array:
    start, end, _ = slice(start, end).indices(x.shape[dim])
    return lax.slice_in_dim(x, start, max(start, end), step, dim)


@move(aten.select.int)
def select(call: Call, x: Array, dim: int, index: int) -> Array:
    return lax.index_in_dim(x, index, dim, keepdims=False)


@move(aten.split.Tensor, aten.split_with_sizes.default)
def split(call: Call, x: Array, _: Any, dim: int = 0) -> Sequence[Array]:
    return lax.split(x, [result.shape[dim] for result in call.results], dim)


@move(aten.unbind.int)
def unbind(call: Call, x: Array, dim: int = 0) -> Sequence[Array]:
    return jnp.unstack(x, axis=dim)


# Writing through a view. Each of these gives the base, with `part` in the view's place.


def put_reshaped(base: Array, part: Array, number: int, *_: Any, **__: Any) -> Array:
    return part.reshape(base.shape)


def put_permuted(base: Array, part: Array, number: int, dims: Sequence[int]) -> Array:
    return jnp.moveaxis(part, range(part.ndim), dims)


def put_transposed(
    base: Array, part: Array, number: int, first: int = 0, second: int = -1
) -> Array:
    return part.swapaxes(first, second) if part.ndim > 1 else part


def put_slice(
    base: Array,
    part: Array,
    number: int,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: int = 1,
) -> Array:
    if step != 1:
        return base.at[(slice(None),) * (dim % base.ndim) + (slice(start, end, step),)].set(part)
    start, _, _ = slice(start, end).indices(base.shape[dim])
    return lax.dynamic_update_slice_in_dim(base, part, start, dim, allow_negative_indices=False)


def put_selected(base: Array, part: Array, number: int, dim: int, index: int) -> Array:
    return put_slice(base, jnp.expand_dims(part, dim % base.ndim), number, dim, index)


def put_split(base: Array, part: Array, number: int, sizes: Any, dim: int = 0) -> Array:
    start = number * sizes if isinstance(sizes, int) else sum(sizes[:number])
    return put_slice(base, part, number, dim, start)


def put_unbound(base: Array, part: Array, number: int, dim: int = 0) -> Array:
    return put_selected(base, part, number, dim, number)


PUTS: dict[Callable[..., Any], Callable[..., Array]] = {
    reshape: put_reshaped,
    permute: put_permuted,
    transpose: put_transposed,
    slice_: put_slice,
    select: put_selected,
    split: put_split,
    unbind: put_unbound,
}


@move(aten.slice_backward.default)
def slice_backward(call: Call, part: Array, shape: Sequence[int], *place: Any) -> Array:
    return put_slice(jnp.zeros(shape, part.dtype), part, 0, *place)


@move(aten.select_backward.default)
def select_backward(call: Call, part: Array, shape: Sequence[int], dim: int, index: int) -> Array:
    return put_selected(jnp.zeros(shape, part.dtype), part, 0, dim, index)


# New arrays

_BLANKS = ("empty_like", "new_empty", "new_empty_strided", "zeros_like", "new_zeros", "zero")


@move(aten.empty.memory_format, aten.empty_strided.default)
@move(*(getattr(aten, name).default for name in _BLANKS))
def zeros(call: Call, *_: Any, **__: Any) -> Array:
    return jnp.zeros(call.shape, call.dtype)


@move(aten.ones_like.default, aten.new_ones.default)
def ones(call: Call, *_: Any, **__: Any) -> Array:
    return jnp.ones(call.shape, call.dtype)


@move(aten.fill.Scalar, aten.fill.Tensor, aten.full_like.default, aten.new_full.default)
def full(call: Call, *args: Any, **_: Any) -> Array:
    return jnp.full(call.shape, args[-1], call.dtype)


@move(aten.copy.default)
def copy(call: Call, _: Array, source: Array, non_blocking: bool = False) -> Array:
    return source


@move(aten.arange.start_step)
def arange(call: Call, start: int, end: int, step: int = 1, **_: Any) -> Array:
    numbers = lax.iota(call.dtype, call.shape[0])
    numbers = numbers if step == 1 else numbers * step
    return numbers + start if start else numbers


# Copies


@move(aten.cat.default)
def cat(call: Call, parts: Sequence[Array], dim: int = 0) -> Array:
    filled = [part.astype(call.dtype) for part in parts if part.size]
    return jnp.concatenate(filled, dim) if filled else zeros(call)


@move(aten.stack.default)
def stack(call: Call, parts: Sequence[Array], dim: int = 0) -> Array:
    return jnp.stack([part.astype(call.dtype) for part in parts], dim)


@move(aten.constant_pad_nd.default)
def pad(call: Call, x: Array, amounts: Sequence[int], value: Any = 0) -> Array:
    last_first = [(*pair, 0) for pair in zip(amounts[::2], amounts[1::2])]
    untouched = [(0, 0, 0)] * (x.ndim - len(last_first))
    return lax.pad(x, jnp.asarray(value, x.dtype), untouched + last_first[::-1])


@move(aten.flip.default)
def flip(call: Call, x: Array, dims: Sequence[int]) -> Array:
    return jnp.flip(x, dims) if x.ndim else x


@move(aten.roll.default)
def roll(call: Call, x: Array, shifts: Sequence[int], dims: Sequence[int] = ()) -> Array:
    return jnp.roll(x, shifts, dims) if dims else jnp.roll(x, shifts[0])


@move(aten.repeat.default)
def repeat(call: Call, x: Array, counts: Sequence[int]) -> Array:
    """Repeating an axis of size 1 is a broadcast, which is the same for every sample."""
    x = x.reshape(*[1] * (len(counts) - x.ndim), *x.shape)
    tiles = [1 if size == 1 else count for size, count in zip(x.shape, counts)]
    return jnp.broadcast_to(jnp.tile(x, tiles) if max(tiles, default=1) > 1 else x, call.shape)


move(aten.tril.default)(lambda call, x, diagonal=0: jnp.tril(x, diagonal))
move(aten.triu.default)(lambda call, x, diagonal=0: jnp.triu(x, diagonal))

# Indexing

move(aten.index_put.default, aten._unsafe_index_put.default)(index_put)


@move(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(call: Call, x: Array, indices: Sequence[Array | None]) -> Array:
    return x[as_index(indices)]


@move(aten.embedding.default)
def embedding(call: Call, table: Array, tokens: Array, *_: Any) -> Array:
    return table[tokens]


@move(aten.index_select.default)
def index_select(call: Call, x: Array, dim: int, index: Array) -> Array:
    return x[(slice(None),) * (dim % x.ndim) + (index.ravel(),)] if x.ndim else x


@move(aten.index_copy.default)
def index_copy(call: Call, x: Array, dim: int, index: Array, rows: Array) -> Array:
    return x.at[(slice(None),) * (dim % x.ndim) + (index.ravel(),)].set(rows)


@move(aten.index_add.default)
def index_add(call: Call, x: Array, dim: int, index: Array, rows: Array, alpha: int = 1) -> Array:
    return x.at[(slice(None),) * (dim % x.ndim) + (index.ravel(),)].add(rows * alpha)


@move(aten.gather.default)
def gather(call: Call, x: Array, dim: int, index: Array, **_: Any) -> Array:
    x, index = jnp.atleast_1d(x, index)
    reached = list(index.shape)
    reached[dim] = x.shape[dim]
    return jnp.take_along_axis(corner(x, reached), index, dim)


def _scatter(method: str) -> Callable[..., Array]:
    def scatter(call: Call, x: Array, dim: int, index: Array, updates: Any) -> Array:
        x, index = jnp.atleast_1d(x, index)
        # Writing one value twice cannot race.
        is_one_value = jnp.ndim(updates) == 0 and method == "set"
        updates = corner(updates, index.shape) if jnp.ndim(updates) else updates
        updates = jnp.broadcast_to(jnp.asarray(updates, x.dtype), index.shape)
        others = [axis for axis in range(x.ndim) if axis != dim % x.ndim]
        if any(index.shape[axis] != x.shape[axis] for axis in others):
            return getattr(x.at[every_axis(index, dim)], method)(updates)

        def along_one_row(row: Array, places: Array, values: Array) -> Array:
            return getattr(row.at[places], method)(values, unique_indices=is_one_value)

        along_every_row = jnp.vectorize(along_one_row, signature="(n),(m),(m)->(n)")
        rows = along_every_row(*(jnp.moveaxis(each, dim, -1) for each in (x, index, updates)))
        return jnp.moveaxis(rows, -1, dim)

    return scatter


move(aten.scatter.src, aten.scatter.value)(_scatter("set"))
move(aten.scatter_add.default)(_scatter("add"))


@move(aten.histc.default)
def histc(call: Call, x: Array, bins: int = 100, low: int = 0, high: int = 0) -> Array:
    if (low, high) != (0, bins - 1):
        return stand_in("aten.histc", [x], call.results, None)[0]
    return jnp.zeros(bins, call.dtype).at[x.ravel()].add(1)


# Sorting and selecting


@move(aten.sort.default, aten.sort.stable)
def sort(call: Call, x: Array, dim: int = -1, descending: bool = False, **_: Any) -> Any:
    x = jnp.atleast_1d(x)
    dim %= x.ndim
    places = lax.broadcasted_iota(call.results[1].dtype, x.shape, dim)
    ascending = lax.sort((x, places), dim, is_stable=True, num_keys=1)
    return [jnp.flip(each, dim) for each in ascending] if descending else ascending


@move(aten.topk.default)
def topk(call: Call, x: Array, k: int, dim: int = -1, *_: Any) -> Any:
    results = lax.top_k(jnp.moveaxis(jnp.atleast_1d(x), dim, -1), k)
    return [jnp.moveaxis(each, -1, dim) for each in results]


def _reduction(reduce: Callable[..., Array]) -> Callable[..., Array]:
    def reduction(call: Call, x: Array, dim: Any = None, keepdim: bool = False, **_: Any) -> Array:
        return reduce(x, axes(x, dim))

    return reduction


move(aten.amax.default, aten.max.default)(_reduction(jnp.max))
move(aten.amin.default, aten.min.default)(_reduction(jnp.min))
move(aten.any.default, aten.any.dim, aten.any.dims)(_reduction(jnp.any))
move(aten.all.default, aten.all.dim, aten.all.dims)(_reduction(jnp.all))
move(aten.sum.default, aten.sum.dim_IntList)(_reduction(jnp.sum))
move(aten.argmax.default)(lambda call, x, dim=None, *_: jnp.argmax(x, dim if x.ndim else None))
move(aten.argmin.default)(lambda call, x, dim=None, *_: jnp.argmin(x, dim if x.ndim else None))


@move(aten.max.dim, aten.min.dim)
def extreme(call: Call, x: Array, dim: int, keepdim: bool = False) -> Any:
    x = jnp.atleast_1d(x)
    return jnp.max(x, dim), jnp.argmax(x, dim)


@move(aten.cumsum.default)
def cumsum(call: Call, x: Array, dim: int, **_: Any) -> Array:
    x = jnp.atleast_1d(x).astype(call.dtype)
    return lax.cumsum(x, dim % x.ndim)


# One element at a time


def _binary(function: Callable[[Any, Any], Array]) -> Callable[..., Array]:
    def binary(call: Call, a: Any, b: Any, alpha: Any = 1) -> Array:
        return function(a, b if is_number(alpha, 1) else b * alpha)

    return binary


_BINARY = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_BINARY |= {name: getattr(operator, name) for name in ("add", "sub", "mul")}
_BINARY |= {
    "remainder": operator.mod,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "rsub": lambda a, b: b - a,
}
for _name, _overload in itertools.product(_BINARY, ("Tensor", "Scalar")):
    move(getattr(getattr(aten, _name), _overload))(_binary(_BINARY[_name]))
for _name in ("maximum", "minimum", "logical_and", "logical_or", "floor_divide"):
    move(getattr(aten, _name).default)(_binary(getattr(jnp, _name)))
for _name in ("abs", "logical_not", "bitwise_not"):
    move(getattr(aten, _name).default)(lambda call, x, name=_name: getattr(jnp, name)(x))
move(aten.neg.default)(lambda call, x: -x)
move(aten.where.self)(lambda call, test, a, b: jnp.where(test, a, b))


@move(aten.div.Tensor_mode, aten.div.Scalar_mode)
def divide_integers(call: Call, a: Any, b: Any, rounding_mode: str) -> Array:
    if rounding_mode != "floor":
        raise UnmodelledOpError("Only a floor division of integers is exact on every chip.")
    return jnp.floor_divide(a, b)


@move(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(call: Call, x: Array, mask: Array, value: Any) -> Array:
    return jnp.where(mask, jnp.asarray(value).astype(x.dtype), x)
