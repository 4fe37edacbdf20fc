"""How the 950 cuts a sum's rows, so that several share a buffer and the cores stay busy."""

import functools

import numpy as np
from numpy.typing import ArrayLike

from .._chips.soc import Soc
from .._order.order import cdiv, round_down, round_up

_BLOCK = 8  # Buffers are filled in blocks of this many float32 elements.
_FULL_PERCENT = 95


def _busy_cores(groups: ArrayLike, pieces: ArrayLike, cores: int) -> np.ndarray:
    """How many cores work, on `groups` groups of rows in `pieces` pieces each."""
    tasks = np.multiply(groups, pieces)
    busy = tasks // cdiv(tasks, cores)
    return np.where(busy <= groups, busy, busy // groups * groups)


def _is_full(busy: np.ndarray, cores: int) -> np.ndarray:
    return 100 * busy > _FULL_PERCENT * cores


def _rows_per_buffer(soc: Soc, terms: int, rows: int) -> int:
    """The fewest that keep most cores busy, if rows were cut into single vectors."""
    counts = np.arange(1, min(rows, soc.vector.sum_rows_per_buffer) + 1)
    busy = _busy_cores(cdiv(rows, counts), cdiv(terms, soc.vector.lanes), soc.vector_cores)
    return int(counts[busy.argmax()]) if _is_full(busy.max(), soc.vector_cores) else 1


@functools.lru_cache(maxsize=2**15)
def _span(soc: Soc, terms: int, rows: int) -> int | None:
    buffer = soc.vector.sum_buffer
    sharing = _rows_per_buffer(soc, terms, rows)
    if sharing * round_up(terms, _BLOCK) <= buffer:
        return None
    longest = max(_BLOCK, round_down(min(buffer // sharing, terms), _BLOCK))
    spans = np.arange(longest, soc.vector.lanes - 1, -_BLOCK)
    busy = _busy_cores(cdiv(rows, sharing), cdiv(terms, spans), soc.vector_cores)
    full = spans[_is_full(busy, soc.vector_cores)]
    return int(full[0]) if len(full) else longest


def buffered_span(soc: Soc, terms: int, rows: int) -> int | None:
    """The length of a row's slices, or None. More rows can start a cut, or end one."""
    if terms <= soc.vector.lanes or rows == 0:
        return None
    return _span(soc, terms, rows)
