"""The sizes at which an operator leaves the AI Core, although its dtype is on the list."""

import math
from typing import NamedTuple

import numpy as np

from .._chips.soc import AiCpuRules
from .._dtypes import I64

_KIB = 1024
_BLOCK_BYTES = 32
_SMALL_K = 8
_GATHER_BYTES_BELOW = 2**31
_GATHER_AXIS_BELOW = 2**30


class Sizes(NamedTuple):
    """What routing looks at besides the dtype. Without a `shape`, no size rule applies.

    Attributes:
        k: of "topk".
        stable: whether a sort is stable and ascending.
        index_shape: of "gather_elements" and "scatter_add"; by default `shape`.
        index_bytes: the size of one index.
    """

    shape: tuple[int, ...] = ()
    axis: int = -1
    k: int = _SMALL_K
    stable: bool = False
    index_shape: tuple[int, ...] = ()
    index_bytes: int = 8

    @property
    def along_last_axis(self) -> bool:
        return self.axis in (-1, len(self.shape) - 1)


def _sort(rules: AiCpuRules, dtype: np.dtype, sizes: Sizes) -> bool:
    length = sizes.shape[sizes.axis]
    return 0 < rules.sort_above < length or (rules.sort_of_one and length == 1)


def _topk(rules: AiCpuRules, dtype: np.dtype, sizes: Sizes) -> bool:
    elements = math.prod(sizes.shape)
    if 0 < rules.topk_above < elements and sizes.k < _SMALL_K:
        return True
    fewest, most = rules.topk_int64_elements
    short_rows = sizes.shape[-1] < rules.topk_int64_axis_below
    return dtype == I64 and short_rows and fewest <= elements <= most


def _gathered_rows_fit(rules: AiCpuRules, item_bytes: int, sizes: Sizes) -> bool:
    """The fast path loads a row, its indices and its results. Short results share whole blocks."""
    buffer = rules.gather_buffer_kib * _KIB
    row_bytes = sizes.shape[-1] * item_bytes
    indices = sizes.index_shape[-1]
    per_block = _BLOCK_BYTES // min(item_bytes, sizes.index_bytes)
    rows_at_once = per_block // math.gcd(indices, per_block)
    if rows_at_once == 1 and 2 * row_bytes <= buffer:
        return True
    return rows_at_once * (row_bytes + indices * (item_bytes + sizes.index_bytes)) < buffer


def _gather_elements(rules: AiCpuRules, dtype: np.dtype, sizes: Sizes) -> bool:
    if not rules.gather_buffer_kib:
        return False
    input_bytes = math.prod(sizes.shape) * dtype.itemsize
    if input_bytes >= _GATHER_BYTES_BELOW or sizes.shape[sizes.axis] >= _GATHER_AXIS_BELOW:
        return True
    large_input = input_bytes > rules.gather_above_kib * _KIB
    many_indices = math.prod(sizes.index_shape) > rules.gather_above_indices
    fast = sizes.along_last_axis and _gathered_rows_fit(rules, dtype.itemsize, sizes)
    return large_input and many_indices and not fast


def _scatter_axis_refused(rules: AiCpuRules, sizes: Sizes) -> bool:
    match rules.scatter_axes:
        case "last":
            return not sizes.along_last_axis
        case "first or last":
            return not sizes.along_last_axis and sizes.axis % len(sizes.shape) != 0
        case "swapped":
            # The axis trades places with the last. Then the middle ones must agree in size.
            differs = [a != b for a, b in zip(sizes.shape, sizes.index_shape)]
            differs[sizes.axis], differs[-1] = differs[-1], differs[sizes.axis]
            return any(differs[1:-1])
    return False


def _scatter_add(rules: AiCpuRules, dtype: np.dtype, sizes: Sizes) -> bool:
    length = sizes.shape[sizes.axis]
    if _scatter_axis_refused(rules, sizes) or 0 < rules.scatter_axis_below <= length:
        return True
    if rules.scatter_min_rows:
        is_matrix = len(sizes.index_shape) == 2
        if not is_matrix or sizes.index_shape[0] < rules.scatter_min_rows:
            return True
    if not 0 < rules.scatter_row_above_kib * _KIB < length * dtype.itemsize:
        return False
    many_elements = math.prod(sizes.shape) > rules.scatter_above_elements
    return many_elements or math.prod(sizes.index_shape) > rules.scatter_above_indices


_RULES = {
    "sort": _sort,
    "topk": _topk,
    "gather_elements": _gather_elements,
    "scatter_add": _scatter_add,
}


def leaves_ai_core(op: str, dtype: np.dtype, sizes: Sizes, rules: AiCpuRules) -> bool:
    if op == "sort" and sizes.stable and rules.sort_stable_ascending:
        return True
    if op not in _RULES or not sizes.shape:
        return False
    return _RULES[op](rules, dtype, sizes._replace(index_shape=sizes.index_shape or sizes.shape))
