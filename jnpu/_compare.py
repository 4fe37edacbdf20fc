"""`jnpu.compare`: how far apart two results are, in bits and in value."""

from __future__ import annotations

import dataclasses
import math
import sys
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from ._dtypes import Spec, is_float
from ._errors import ArgumentError
from ._from_torch import torch_side
from ._leaf_order import has_own_order, leaves_in_order

PyTree: TypeAlias = Any

_CHUNK = 2**18  # Keeps the float64 temporaries in cache.


class Products(NamedTuple):
    """The dot products from which a cosine is found. Those of two pieces add up."""

    xy: float
    xx: float
    yy: float

    @classmethod
    def of(cls, x: np.ndarray, y: np.ndarray) -> Products:
        return cls(float(x @ y), float(x @ x), float(y @ y))


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """The differences between two arrays or pytrees, as `jnpu.compare` returns them.

    It is true if all bits are equal.

    Attributes:
        size: how many elements were compared.
        count: how many of them differ in their bits.
        max_ulps: the most representable values between two elements; infinite if only one is NaN.
        max_abs: the largest `|x - y|`.
        max_rel: the largest `|x - y| / max(|x|, |y|)`.
        first_path: the first leaf that differs, or None.
        first_index: the row-major first element that differs in that leaf, or None.
        leaves: for pytrees, the comparison of each leaf, by path.

    Example:
        >>> import numpy as np
        >>> import jnpu
        >>> result = jnpu.compare(np.float32([1, 2, 3, 4]), np.float32([1, 2.0000005, 3, 4]))
        >>> bool(result), result.changed, result.first_index, result.max_ulps
        (False, 0.25, (1,), 2.0)
    """

    size: int
    count: int
    max_ulps: float
    max_abs: float
    max_rel: float
    first_path: str | None
    first_index: tuple[int, ...] | None
    _products: Products
    leaves: dict[str, Comparison] = dataclasses.field(default_factory=dict)

    @property
    def equal(self) -> bool:
        """Whether all bits are equal."""
        return self.count == 0

    @property
    def changed(self) -> float:
        """The share of elements whose bits differ."""
        return self.count / max(self.size, 1)

    @property
    def cosine(self) -> float:
        """Of the angle between the finite values, taken as two long vectors."""
        xy, xx, yy = self._products
        if xx and yy:
            return min(1.0, xy / math.sqrt(xx) / math.sqrt(yy))
        return 1.0 if self.equal else math.nan  # A vector of zeros has no direction.

    def __bool__(self) -> bool:
        return self.equal

    def _summary(self) -> str:
        if self.equal:
            return f"all {self.size:,} elements have equal bits"
        return (
            f"{self.count:,} of {self.size:,} elements differ ({100 * self.changed:.3g}%), "
            f"first at {self.first_path}{list(self.first_index or ())}; "
            f"at most {self.max_ulps:,.0f} ulps, {self.max_abs:.3g} absolute, "
            f"{self.max_rel:.3g} relative; cosine {self.cosine:.12g}"
        )

    def __repr__(self) -> str:
        lines = [self._summary()]
        if len(self.leaves) > 1:
            lines += [f"  {leaf._summary()}" for leaf in self.leaves.values() if not leaf.equal]
        return "\n".join(lines)


def words(x: np.ndarray) -> np.ndarray:
    return x.view(f"u{x.itemsize}")


def ulps(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """How many representable values apart the elements are. Two zeros, or two NaNs, are 0 apart."""
    if not is_float(x.dtype):
        return words(np.maximum(x, y)) - words(np.minimum(x, y))

    # Without its sign, a float's bits count the representable values between it and zero.
    sign = 1 << (8 * x.itemsize - 1)
    x_bits = words(x).astype(np.uint64)
    y_bits = words(y).astype(np.uint64)
    x_steps = x_bits & (sign - 1)
    y_steps = y_bits & (sign - 1)
    opposite_signs = (x_bits ^ y_bits) & sign
    on_one_side = np.maximum(x_steps, y_steps) - np.minimum(x_steps, y_steps)
    apart = np.where(opposite_signs, x_steps + y_steps, on_one_side)

    x_is_nan = np.isnan(x)
    y_is_nan = np.isnan(y)
    from_nan = np.where(x_is_nan & y_is_nan, 0, np.inf)
    return np.where(x_is_nan | y_is_nan, from_nan, apart)


def merged(parts: list[Comparison], leaves: dict[str, Comparison]) -> Comparison:
    first = next((part for part in parts if not part.equal), None)
    products = Products(
        xy=math.fsum(part._products.xy for part in parts),
        xx=math.fsum(part._products.xx for part in parts),
        yy=math.fsum(part._products.yy for part in parts),
    )
    return Comparison(
        size=sum(part.size for part in parts),
        count=sum(part.count for part in parts),
        max_ulps=max((part.max_ulps for part in parts), default=0.0),
        max_abs=max((part.max_abs for part in parts), default=0.0),
        max_rel=max((part.max_rel for part in parts), default=0.0),
        first_path=None if first is None else first.first_path,
        first_index=None if first is None else first.first_index,
        _products=products,
        leaves=leaves,
    )


def _finite_products(x: np.ndarray, y: np.ndarray) -> Products:
    products = Products.of(x, y)
    if all(map(math.isfinite, products)):
        return products  # The usual case needs no mask.
    finite = np.isfinite(x) & np.isfinite(y)
    return Products.of(x[finite], y[finite])


@np.errstate(all="ignore")
def compare_chunk(
    x: np.ndarray, y: np.ndarray, path: str, offset: int, shape: tuple[int, ...]
) -> Comparison:
    """`x` and `y` are [elements, parts], from the flat position `offset` of a leaf of `shape`."""
    x_values = x.astype(np.float64)
    y_values = y.astype(np.float64)
    products = _finite_products(x_values.ravel(), y_values.ravel())
    differing = np.flatnonzero((words(x) != words(y)).any(axis=1))
    if len(differing) == 0:
        return Comparison(
            size=len(x),
            count=0,
            max_ulps=0,
            max_abs=0.0,
            max_rel=0.0,
            first_path=None,
            first_index=None,
            _products=products,
        )

    x_values = x_values[differing]
    y_values = y_values[differing]
    apart = ulps(x[differing], y[differing])
    if is_float(x.dtype):
        gap = np.nan_to_num(abs(x_values - y_values), nan=np.inf, posinf=np.inf)
        gap = np.where(apart == 0, 0, gap)  # Such as two NaNs with different payloads.
    else:
        gap = apart  # Exact, where float64 would round a large integer.
    larger = np.maximum(abs(x_values), abs(y_values))
    relative = np.where(gap == 0, 0, np.nan_to_num(gap / larger, nan=np.inf))
    first_index = np.unravel_index(offset + differing[0], shape)
    return Comparison(
        size=len(x),
        count=len(differing),
        max_ulps=float(apart.max()),
        max_abs=float(gap.max()),
        max_rel=float(relative.max()),
        first_path=path,
        first_index=tuple(map(int, first_index)),
        _products=products,
    )


def as_numbers(leaf: Any, path: str = "") -> np.ndarray:
    """A leaf as a NumPy array of numbers in the host's byte order. A PRNG key gives its words."""
    if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    torch = sys.modules.get("torch")
    if torch and isinstance(leaf, torch.Tensor):
        leaf = torch_side("saved").values_of(leaf)
    array = np.asarray(leaf)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    is_numeric = array.dtype.kind in "biufc" or is_float(array.dtype)
    if not is_numeric or array.real.itemsize > 8:
        raise ArgumentError(
            f"Cannot compare {path or 'the input'}: {array.dtype} is not a number of up to 64 bits."
        )
    return array


def real_parts(x: np.ndarray) -> np.ndarray:
    """[elements, parts], where a complex element has two parts and any other has one."""
    parts = 2 if x.dtype.kind == "c" else 1
    return x.ravel().view(x.real.dtype).reshape(-1, parts)


def _compare_leaf(x: Any, y: Any, path: str) -> Comparison:
    x = as_numbers(x, path)
    y = as_numbers(y, path)
    if Spec.of(x) != Spec.of(y):
        where = f" at {path}" if path else ""
        raise ArgumentError(
            f"Cannot compare the bits of {Spec.of(x)} and {Spec.of(y)}{where}. Cast or reshape one."
        )
    x_parts = real_parts(x)
    y_parts = real_parts(y)
    chunks = []
    for start in range(0, x.size, _CHUNK):
        chunk = slice(start, start + _CHUNK)
        chunks.append(compare_chunk(x_parts[chunk], y_parts[chunk], path, start, x.shape))
    return merged(chunks, leaves={})


def _same_static(x: Any, y: Any) -> bool:
    """A module's activation functions and names are leaves too, but no numbers to compare."""
    is_static = callable(x) or isinstance(x, str)
    return is_static and type(x) is type(y) and x == y


def compare(x: PyTree, y: PyTree) -> Comparison:
    """`jnpu.compare`, for arrays and pytrees."""
    left = dict(leaves_in_order(x))
    right = dict(leaves_in_order(y))
    if left.keys() != right.keys():
        unmatched = [path or "(the root)" for path in sorted(left.keys() ^ right.keys())]
        raise ArgumentError(
            f"The two have different structures. Only one of them has {', '.join(unmatched[:5])}."
        )

    paths = list(left)
    if paths != list(right) and has_own_order(y) and not has_own_order(x):
        paths = list(right)
    leaves = {
        path: _compare_leaf(left[path], right[path], path)
        for path in paths
        if not _same_static(left[path], right[path])
    }
    is_bare_array = paths == [""]
    return merged(list(leaves.values()), leaves={} if is_bare_array else leaves)
