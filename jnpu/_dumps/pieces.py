"""Compares two open tensors piece by piece, at close to the speed of reading them."""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from .._compare import Comparison, Products, compare_chunk, merged, real_parts, ulps, words
from .._dtypes import BF16, C128, F16, F32, F64, FLOATS, is_float
from .._errors import ArgumentError
from .entries import PIECE, Values

# Between these, float32 sums of squares neither overflow nor lose what matters to underflow.
_SAFE_SQUARES = (1e-24, 1e36)
_FEWEST_FOR_FLOAT32 = 2**12


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """As for `numpy.isclose`, the second value is the reference. Two NaNs are close."""

    rtol: float
    atol: float

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if not 0 <= value < math.inf:
                raise ArgumentError(f"--{name} {value} must be a finite number, 0 or more.")

    def __str__(self) -> str:
        return f"rtol {self.rtol:g} and atol {self.atol:g}"

    @np.errstate(all="ignore")
    def exceeded(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        if x.dtype.kind in "biu":  # Exact, where float64 would round a large integer.
            return ulps(x, y) > self.atol + self.rtol * abs(y.astype(F64))
        wide = C128 if x.dtype.kind == "c" else F64
        return ~np.isclose(x.astype(wide), y.astype(wide), self.rtol, self.atol, equal_nan=True)


class Difference(NamedTuple):
    """Between two tensors.

    Attributes:
        beyond: how many elements are beyond the tolerance, if there is one.
        first_beyond: the first of those.
    """

    bits: Comparison
    beyond: int
    first_beyond: tuple[int, ...] | None


def common_dtype(x: np.dtype, y: np.dtype) -> np.dtype:
    """One that holds the values of both. Only 64-bit integers may not fit."""
    if x == y:
        return x
    x, y = (F32 if is_float(dtype) and dtype.itemsize < 4 else dtype for dtype in (x, y))
    return np.promote_types(x, y)


def _widened(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if x.dtype == dtype:
        return x
    if dtype == F32:
        return _as_float32(x)
    wide = x.astype(dtype)
    if x.dtype.kind in "iu" and dtype.kind in "fc" and abs(wide).max() >= 2**53:
        raise ArgumentError(f"{dtype} cannot hold its integers exactly.")
    return wide


_FLOAT16_VALUES = np.arange(2**16, dtype="u2").view(F16)
with np.errstate(invalid="ignore"):
    _FLOAT16_VALUES = _FLOAT16_VALUES.astype(F32)


def _as_float32(x: np.ndarray) -> np.ndarray:
    if x.dtype == BF16:
        wide = words(x).astype("u4")
        wide <<= 16
        return wide.view(F32)
    if x.dtype == F16:  # NumPy's own cast goes bit by bit.
        return _FLOAT16_VALUES.take(words(x), mode="wrap")
    return x.astype(F32, copy=False)


def _most_ulps(x: np.ndarray, y: np.ndarray) -> float:
    """Of finite values. Without its sign, a float's bits count the values between it and zero."""
    x_bits = x.view(f"i{x.itemsize}")
    y_bits = y.view(x_bits.dtype)
    signs = x_bits ^ y_bits
    most = 0
    if signs.min() < 0:
        signs >>= 8 * x.itemsize - 1  # -1 where they are opposite, and else 0.
        magnitude = np.iinfo(x_bits.dtype).max
        across_zero = words(x_bits & magnitude)
        across_zero += words(y_bits & magnitude)
        across_zero &= words(signs)
        most = int(across_zero.max())
        apart = x_bits - y_bits
        apart &= np.invert(signs, out=signs)
    else:
        apart = np.subtract(x_bits, y_bits, out=signs)
    return float(max(most, int(apart.max()), -int(apart.min())))


def _larger_magnitudes(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """In float32. Magnitudes are in the order of their bits, which are narrower to work on."""
    magnitude = np.iinfo(f"i{x.itemsize}").max
    larger = words(x) & magnitude
    np.maximum(larger, words(y) & magnitude, out=larger)
    return _as_float32(larger.view(x.dtype))


def _in_float32(
    x: np.ndarray, y: np.ndarray, path: str, offset: int, shape: tuple[int, ...]
) -> Comparison | None:
    """What `compare_chunk` finds, to float32's precision. None if the values need float64."""
    differs = words(x) != words(y)
    count = int(np.count_nonzero(differs))
    x_values = _as_float32(x)
    xx = float(x_values @ x_values)
    least, most = _SAFE_SQUARES
    if not least < xx < most and words(x).any():
        return None
    if count == 0:
        return Comparison(len(x), 0, 0.0, 0.0, 0.0, None, None, Products(xx, xx, xx))

    # Products with the gap keep a cosine near 1 accurate: y = x + gap.
    y_values = _as_float32(y)
    gap = y_values - x_values
    gg = float(gap @ gap)
    if not least < gg < most:
        return None
    xg = float(x_values @ gap)
    yy = xx + 2 * xg + gg
    if yy < xx / 4:  # That sum has cancelled.
        return None

    np.abs(gap, out=gap)
    max_abs = float(gap.max())
    larger = _larger_magnitudes(x, y)
    gap /= larger
    first_index = np.unravel_index(offset + differs.argmax(), shape)
    return Comparison(
        size=len(x),
        count=count,
        max_ulps=_most_ulps(x, y),
        max_abs=max_abs,
        max_rel=float(np.fmax.reduce(gap)),  # Passes over 0 / 0.
        first_path=path,
        first_index=tuple(map(int, first_index)),
        _products=Products(xx + xg, xx, yy),
    )


def _compare_piece(
    x: np.ndarray, y: np.ndarray, path: str, offset: int, shape: tuple[int, ...]
) -> Comparison:
    if x.dtype in FLOATS and len(x) >= _FEWEST_FOR_FLOAT32:
        quick = _in_float32(x, y, path, offset, shape)
        if quick is not None:
            return quick
    return compare_chunk(real_parts(x), real_parts(y), path, offset, shape)


def _doubtful(x: np.ndarray, y: np.ndarray, tolerance: Tolerance) -> np.ndarray:
    """The places that may be beyond the tolerance. Float32 clears most of the others quickly."""
    if x.dtype not in FLOATS:
        return np.arange(len(x))
    y_values = _as_float32(y)
    gap = np.abs(_as_float32(x) - y_values)
    allowed = np.abs(y_values)
    allowed *= np.float32(0.999 * tolerance.rtol)
    allowed += np.float32(0.999 * tolerance.atol)
    return np.flatnonzero(~(gap < allowed) & (gap != 0))


@functools.cache
def _keep_freed_memory() -> None:
    """Once glibc has freed one large block, it keeps up to twice that size for reuse.

    Otherwise each piece's temporaries go back to the system, and the page faults take three times
    as long as the arithmetic.
    """
    np.empty(2**24, np.uint8)


@np.errstate(all="ignore")
def difference(x: Values, y: Values, path: str, tolerance: Tolerance | None) -> Difference:
    shape = x.spec.shape
    if shape != y.spec.shape:
        raise ArgumentError(f"{x.spec} and {y.spec} have different shapes.")
    dtype = common_dtype(x.spec.dtype, y.spec.dtype)
    _keep_freed_memory()
    parts = []
    beyond = 0
    first_beyond = None
    for number, pair in enumerate(zip(x.pieces, y.pieces, strict=True)):
        offset = number * PIECE
        x_piece, y_piece = (_widened(piece, dtype) for piece in pair)
        part = _compare_piece(x_piece, y_piece, path, offset, shape)
        parts.append(part)
        if tolerance is None or part.equal:
            continue
        places = _doubtful(x_piece, y_piece, tolerance)
        places = places[tolerance.exceeded(x_piece[places], y_piece[places])]
        beyond += len(places)
        if first_beyond is None and len(places):
            first_beyond = tuple(map(int, np.unravel_index(offset + places[0], shape)))
    return Difference(merged(parts, leaves={}), beyond, first_beyond)
