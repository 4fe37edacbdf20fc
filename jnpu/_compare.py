"""`jnpu.compare`: how far apart two results are, in bits and in value."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ._dtypes import Spec, is_float
from ._errors import ArgumentError

if TYPE_CHECKING:
    import chex

_CHUNK = 2**18  # Keeps the float64 temporaries in cache.


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """The differences between two arrays or pytrees. It is true if all bits are equal.

    Attributes:
        count: how many elements differ in their bits, out of `size`.
        max_ulps: the most representable values between two elements; infinite if only one is NaN.
        first_path, first_index: the first leaf that differs, and the row-major first element in it.
        max_rel: the largest `|x - y| / max(|x|, |y|)`.
        cosine: of the angle between the finite values, taken as two long vectors.
        leaves: for pytrees, the comparison of each leaf, by path.
    """

    size: int
    count: int
    max_ulps: float
    max_abs: float
    max_rel: float
    first_path: str | None
    first_index: tuple[int, ...] | None
    _products: tuple[float, float, float]
    leaves: dict[str, Comparison] = dataclasses.field(default_factory=dict)

    @property
    def equal(self) -> bool:
        return self.count == 0

    @property
    def changed(self) -> float:
        """The share of elements whose bits differ."""
        return self.count / max(self.size, 1)

    @property
    def cosine(self) -> float:
        cross, left, right = self._products
        return (
            min(1.0, cross / math.sqrt(left) / math.sqrt(right))
            if left and right
            else 1.0
            if self.equal
            else math.nan
        )

    def __bool__(self) -> bool:
        return self.equal

    def _summary(self) -> str:
        if self.equal:
            return f"all {self.size:,} elements have equal bits"
        return (
            f"{self.count:,} of {self.size:,} elements differ ({100 * self.changed:.3g}%), first at "
            f"{self.first_path}{list(self.first_index or ())}; at most {self.max_ulps:,.0f} ulps, "
            f"{self.max_abs:.3g} absolute, {self.max_rel:.3g} relative; cosine {self.cosine:.12g}"
        )

    def __repr__(self) -> str:
        differing = [f"  {leaf._summary()}" for leaf in self.leaves.values() if not leaf.equal]
        return "\n".join([self._summary(), *(differing if len(self.leaves) > 1 else ())])


def _words(x: np.ndarray) -> np.ndarray:
    return x.view(f"u{x.itemsize}")


def ulps(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """How many representable values apart the elements are. The two zeros are 0 apart, as are two NaNs."""
    if not is_float(x.dtype):
        return _words(np.maximum(x, y)) - _words(np.minimum(x, y))
    sign = 1 << (8 * x.itemsize - 1)
    a, b = (_words(v).astype(np.uint64) for v in (x, y))
    size_a, size_b = a & (sign - 1), b & (sign - 1)
    apart = np.where(
        (a ^ b) & sign, size_a + size_b, np.maximum(size_a, size_b) - np.minimum(size_a, size_b)
    )
    return np.where(
        np.isnan(x) | np.isnan(y), np.where(np.isnan(x) == np.isnan(y), 0, np.inf), apart
    )


def _merged(parts: list[Comparison], leaves: dict[str, Comparison]) -> Comparison:
    first = next((part for part in parts if part.count), None)
    worst = (
        max((getattr(part, name) for part in parts), default=0.0)
        for name in ("max_ulps", "max_abs", "max_rel")
    )
    products: Any = tuple(math.fsum(part._products[i] for part in parts) for i in range(3))
    size, count = sum(part.size for part in parts), sum(part.count for part in parts)
    where = (None, None) if first is None else (first.first_path, first.first_index)
    return Comparison(size, count, next(worst), next(worst), next(worst), *where, products, leaves)


@np.errstate(all="ignore")
def _compare_chunk(
    x: np.ndarray, y: np.ndarray, path: str, offset: int, shape: tuple[int, ...]
) -> Comparison:
    """`x` and `y` are [elements, parts]: a complex element has two parts."""
    differs = np.flatnonzero((_words(x) != _words(y)).any(1))
    a, b = x.astype(np.float64).ravel(), y.astype(np.float64).ravel()
    products = float(a @ b), float(a @ a), float(b @ b)
    if not all(map(math.isfinite, products)):
        finite = np.isfinite(a) & np.isfinite(b)
        products = (
            float(a[finite] @ b[finite]),
            float(a[finite] @ a[finite]),
            float(b[finite] @ b[finite]),
        )
    if not len(differs):
        return Comparison(len(x), 0, 0, 0.0, 0.0, None, None, products)
    apart = ulps(x[differs], y[differs])
    a, b = a.reshape(x.shape)[differs], b.reshape(x.shape)[differs]
    gap = (
        np.where(apart == 0, 0, np.nan_to_num(abs(a - b), nan=np.inf, posinf=np.inf))
        if is_float(x.dtype)
        else apart
    )
    relative = np.where(gap == 0, 0, np.nan_to_num(gap / np.maximum(abs(a), abs(b)), nan=np.inf))
    index = tuple(map(int, np.unravel_index(offset + differs[0], shape)))
    return Comparison(
        len(x),
        len(differs),
        float(apart.max()),
        float(gap.max()),
        float(relative.max()),
        path,
        index,
        products,
    )


def as_numbers(leaf: Any, path: str = "") -> np.ndarray:
    is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    array = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
    array = (
        array.astype(array.dtype.newbyteorder("="), copy=False)
        if not array.dtype.isnative
        else array
    )
    if array.real.itemsize > 8 or (array.dtype.kind not in "biufc" and not is_float(array.dtype)):
        raise ArgumentError(
            f"Cannot compare {path or 'the input'}: {array.dtype} is not a number of up to 64 bits."
        )
    return array


def _compare_leaf(x: Any, y: Any, path: str) -> Comparison:
    x, y = as_numbers(x, path), as_numbers(y, path)
    if Spec.of(x) != Spec.of(y):
        raise ArgumentError(
            f"Cannot compare the bits of {Spec.of(x)} and {Spec.of(y)}{path and ' at '}{path}. Cast or reshape one."
        )
    a, b = (v.ravel().view(v.real.dtype).reshape(-1, 1 + (v.dtype.kind == "c")) for v in (x, y))
    return _merged(
        [
            _compare_chunk(a[i : i + _CHUNK], b[i : i + _CHUNK], path, i, x.shape)
            for i in range(0, len(a), _CHUNK)
        ],
        {},
    )


def compare(x: chex.ArrayTree, y: chex.ArrayTree) -> Comparison:
    """Compares two arrays, or two pytrees of the same structure, bit for bit.

    Equal bits on one input do not show that two orders are the same: a reordered bfloat16 matmul
    changes very few outputs. `jnpu.audit` compares the orders themselves.
    """
    left, right = (
        {jax.tree_util.keystr(p): leaf for p, leaf in jax.tree.leaves_with_path(tree)}
        for tree in (x, y)
    )
    if left.keys() != right.keys():
        lone = [path or "(the root)" for path in sorted(left.keys() ^ right.keys())]
        raise ArgumentError(
            f"The two have different structures. Only one of them has {', '.join(lone[:5])}."
        )
    # A module's activation functions and names are leaves too; equal ones are not numbers to compare.
    static = {
        path
        for path, leaf in left.items()
        if (callable(leaf) or isinstance(leaf, str))
        and type(leaf) is type(right[path])
        and leaf == right[path]
    }
    leaves = {
        path: _compare_leaf(left[path], right[path], path) for path in left if path not in static
    }
    return _merged(list(leaves.values()), {} if list(leaves) == [""] else leaves)
