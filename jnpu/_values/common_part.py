"""Finds the part of a larger run's array that a smaller run has too.

An axis may hold the samples or the tokens merged with other axes, in any order. Shapes do not say
which, so each arrangement that fits is tried, and the closest one counts.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .._errors import ArgumentError

_PROBES = 256
_MOST_ARRANGEMENTS = 256

Shape = tuple[int, ...]
Indices = tuple[np.ndarray, np.ndarray]
"""Along one axis, the common items of each array."""


class Dimension(NamedTuple):
    """A size in which the runs' arguments differ, and where the common part starts in each."""

    sizes: tuple[int, int]
    starts: tuple[int, int] = (0, 0)

    def common(self, side: int) -> np.ndarray:
        return self.starts[side] + np.arange(min(self.sizes))


def dimensions(left: Sequence[Shape], right: Sequence[Shape], sample: int) -> list[Dimension]:
    """From the shapes of two runs' arguments. `sample` counts along the first that differs."""
    shapes = [pair for pair in zip(left, right) if len(pair[0]) == len(pair[1])]
    differing = [
        (axis, sizes)
        for pair in shapes
        for axis, sizes in enumerate(zip(*pair))
        if sizes[0] != sizes[1]
    ]
    by_axis = dict.fromkeys(sizes for _, sizes in sorted(differing, key=lambda each: each[0]))
    found = list(map(Dimension, by_axis))
    if not sample:
        return found
    if not found:
        raise ArgumentError(f"sample={sample} needs runs whose arguments differ in size.")
    small, large = sorted(found[0].sizes)
    places = large - small + 1
    if not -places <= sample < places:
        raise ArgumentError(f"From sample={sample}, {small} of {large} samples do not fit.")
    start = sample % places
    found[0] = found[0]._replace(starts=(start, 0) if found[0].sizes[0] == large else (0, start))
    return found


def _merged(parts: Sequence[Dimension], outer: int, inner: int, side: int) -> np.ndarray:
    """The common items of an axis that is `[outer, *parts, inner]`."""
    indices = np.arange(outer)
    for part in (*parts, Dimension((inner, inner))):
        indices = np.add.outer(indices * part.sizes[side], part.common(side)).ravel()
    return indices


def _arrangements(sizes: tuple[int, int], dims: Sequence[Dimension]) -> Iterator[Indices]:
    if sizes[0] == sizes[1]:
        yield np.arange(sizes[0]), np.arange(sizes[0])
        return
    fitting = False
    for parts in itertools.chain(*(itertools.permutations(dims, count) for count in (1, 2))):
        left, right = (math.prod(part.sizes[side] for part in parts) for side in (0, 1))
        if left and sizes[0] % left == 0 and sizes[0] // left * right == sizes[1]:
            rest = sizes[0] // left
            for outer in (n for n in range(1, rest + 1) if rest % n == 0):
                fitting = True
                yield (
                    _merged(parts, outer, rest // outer, 0),
                    _merged(parts, outer, rest // outer, 1),
                )
    if not fitting:  # As for a cache with spare slots.
        yield np.arange(min(sizes)), np.arange(min(sizes))


def _taken(x: np.ndarray, indices: Sequence[np.ndarray]) -> np.ndarray:
    for axis, own in enumerate(indices):
        if len(own) != x.shape[axis]:
            x = x.take(own, axis)
    return x


def common_part(
    x: np.ndarray, y: np.ndarray, dims: Sequence[Dimension]
) -> tuple[np.ndarray, np.ndarray] | None:
    """Two arrays of one shape, or None if they have nothing in common."""
    if x.ndim != y.ndim:
        return (x, y.reshape(x.shape)) if x.size == y.size else None
    if x.shape == y.shape:
        return x, y
    if not x.size or not y.size:
        return None
    by_axis = [list(_arrangements(sizes, dims)) for sizes in zip(x.shape, y.shape)]
    rng = np.random.default_rng(0)
    probes = [rng.integers(len(choices[0][0]), size=_PROBES) for choices in by_axis]

    def distance(arrangement: Sequence[Indices]) -> float:
        left, right = (
            array[tuple(indices[side][probe] for indices, probe in zip(arrangement, probes))]
            for side, array in enumerate((x, y))
        )
        with np.errstate(all="ignore"):
            return float(
                np.nansum(np.minimum(np.abs(left.astype(complex) - right.astype(complex)), 1e300))
            )

    closest = min(itertools.islice(itertools.product(*by_axis), _MOST_ARRANGEMENTS), key=distance)
    left, right = zip(*closest)
    return _taken(x, left), _taken(y, right)


def matching_rows(x: np.ndarray, y: np.ndarray) -> Indices | None:
    """If every row of the array with fewer rows is also in the other, bit for bit, where they are.

    That is how tokens lie once they are sorted by expert.
    """
    if x.ndim != 2 or y.ndim != 2 or x.shape[1] != y.shape[1] or x.dtype != y.dtype:
        return None
    if len(x) > len(y):
        found = matching_rows(y, x)
        return found and (found[1], found[0])
    places = {row.tobytes(): place for place, row in enumerate(y)}
    wanted = [places.get(row.tobytes()) for row in x]
    return None if None in wanted else (np.arange(len(x)), np.array(wanted, int))
