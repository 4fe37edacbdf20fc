"""Compares two recordings, op by op."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from .._compare import Comparison, compare
from .._errors import ArgumentError
from .._source import UNKNOWN, Source
from .common_part import Dimension, common_part, dimensions, matching_rows
from .executed import Site
from .recording import Checksum, Recorded, Recording

Pair = tuple[np.ndarray, np.ndarray]
RESULT = "result"


def _in_one_dtype(pair: Pair) -> Pair:
    x, y = pair
    if x.dtype == y.dtype:
        return pair
    wide = complex if "c" in (x.dtype.kind, y.dtype.kind) else float
    return x.astype(wide), y.astype(wide)


def _same_bits(pair: Pair) -> bool:
    x, y = _in_one_dtype(pair)
    return x.tobytes() == y.tobytes()


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class OpComparison:
    """One op in two recordings.

    Attributes:
        op, source, scope, backward: as in the first recording. The op "result" is what the function
            returned.

    Example:
        >>> import jnpu, numpy as np
        >>> x, chips = np.float16([300]), map(jnpu.Device, ("950", "310p"))
        >>> first = jnpu.compare(*(jnpu.record(lambda x: x * x, x, device=c) for c in chips)).first
        >>> first.op, first.inputs_equal, first.comparison.count
        ('mul', True, 1)
    """

    op: str
    source: Source
    scope: str
    backward: bool
    _sides: tuple[Recorded, Recorded]
    _dimensions: Sequence[Dimension]

    def _input_pairs(self) -> Iterator[tuple[Any, Any]]:
        return zip(*(side._inputs for side in self._sides))

    def _lies_in_place(self, x: Any, y: Any) -> bool:
        if isinstance(x, Checksum) or isinstance(y, Checksum):
            return isinstance(x, Checksum) and isinstance(y, Checksum) and x == y
        pair = common_part(x, y, self._dimensions)
        return pair is not None and _same_bits(pair)

    @functools.cached_property
    def _rows_have_moved(self) -> bool:
        """Whether the op has the same rows among others, but in places that no shape tells."""
        pairs = [
            pair for pair in self._input_pairs() if not any(isinstance(x, Checksum) for x in pair)
        ]
        displaced = [pair for pair in pairs if not self._lies_in_place(*pair)]
        return bool(self._dimensions) and any(matching_rows(*pair) for pair in displaced)

    def _common(self, x: np.ndarray, y: np.ndarray) -> Pair | None:
        pair = common_part(x, y, self._dimensions)
        if pair is None or _same_bits(pair) or not self._rows_have_moved:
            return pair
        rows = matching_rows(x, y)
        return (x[rows[0]], y[rows[1]]) if rows else pair

    @functools.cached_property
    def _pairs(self) -> list[Pair]:
        left, right = self._sides
        pairs = [self._common(x, y) for x, y in zip(left.values, right.values)]
        return [_in_one_dtype(pair) for pair in pairs if pair is not None]

    @functools.cached_property
    def equal(self) -> bool:
        """Whether its results have the same bits, in the part that both runs have."""
        return all(map(_same_bits, self._pairs))

    @property
    def inputs_equal(self) -> bool:
        """Whether its operands do. If so, the op itself is the cause of a difference."""
        pairs = list(self._input_pairs())
        displaced = [pair for pair in pairs if not self._lies_in_place(*pair)]
        if not self._rows_have_moved:
            return not displaced
        # The groups' sizes follow the other tokens, and so do the scales of rows that have moved.
        matrices = [pair for pair in displaced if isinstance(pair[0], Checksum) or pair[0].ndim > 1]
        return all(isinstance(x, np.ndarray) and matching_rows(x, y) for x, y in matrices)

    @functools.cached_property
    def comparison(self) -> Comparison:
        """How far apart its results are."""
        return (
            compare(*self._pairs[0])
            if len(self._pairs) == 1
            else compare(*map(list, zip(*self._pairs)))
        )

    @property
    def error(self) -> float:
        """The difference's norm over the larger result's. Infinite if only one side is finite."""
        if self.equal:
            return 0.0
        x, y = (
            np.concatenate([np.ravel(each).astype(complex) for each in side])
            for side in zip(*self._pairs)
        )
        finite = np.isfinite(x)
        if (finite != np.isfinite(y)).any():
            return np.inf
        x, y = x[finite], y[finite]
        return float(np.linalg.norm(x - y) / (max(np.linalg.norm(x), np.linalg.norm(y)) or 1))

    def __repr__(self) -> str:
        if self.op == RESULT:
            return f"the result: {self.comparison}"
        inputs = "from equal inputs" if self.inputs_equal else "from inputs that already differ"
        return f"{self.op} {self._sides[0]._site.place}, {inputs}: {self.comparison}"


@dataclasses.dataclass(frozen=True, repr=False)
class Divergence:
    """Where two recordings part. It is true if they do not.

    Attributes:
        ops: those that both runs have, in the first one's order, and then the function's result.
        unmatched: those that only one run has, or whose results have nothing in common.

    Example:
        >>> import jnpu, numpy as np
        >>> x = np.float32([[1, 2], [3, 4]])
        >>> alone, both = (jnpu.record(lambda x: x * x, part, device=None) for part in (x[1:], x))
        >>> jnpu.compare(alone, both, sample=1)
        The result and all 1 common ops have equal bits.
    """

    ops: tuple[OpComparison, ...]
    unmatched: tuple[Recorded, ...]

    @functools.cached_property
    def first(self) -> OpComparison | None:
        """The first op whose results differ, or None."""
        return next((op for op in self.ops if not op.equal), None)

    @property
    def equal(self) -> bool:
        """Whether none does."""
        return self.first is None

    def __bool__(self) -> bool:
        return self.equal

    def __repr__(self) -> str:
        count = sum(op.op != RESULT for op in self.ops)
        if self.first is not None:
            text = f"First difference, after {self.ops.index(self.first)} equal ops: {self.first}"
        else:
            result = "The result and all" if count < len(self.ops) else "All"
            text = f"{result} {count} common ops have equal bits."
        if self.unmatched:
            text += f"\n{len(self.unmatched)} ops were not compared, such as {self.unmatched[0]}."
        return text


def _by_site(recording: Recording) -> dict[tuple[Site, int], Recorded]:
    """An op that runs again, as in a loop, is told apart by its count."""
    counts: collections.Counter[Site] = collections.Counter()
    found = {}
    for op in recording:
        found[op._site, counts[op._site]] = op
        counts[op._site] += 1
    return found


def _as_op(recording: Recording) -> Recorded:
    leaves = [
        leaf
        for leaf in jax.tree.leaves(recording.result)
        if isinstance(getattr(leaf, "dtype", None), np.dtype)
    ]
    return Recorded(RESULT, tuple(map(np.asarray, leaves)), Site(RESULT, UNKNOWN, "", False), ())


def _have_a_common_part(left: Recorded, right: Recorded) -> bool:
    shapes = [(x, y) for x, y in zip(left.values, right.values)]
    return any(x.size == y.size or (x.ndim == y.ndim and x.size and y.size) for x, y in shapes)


def compare_recordings(left: Recording, right: Recording, sample: int) -> Divergence:
    dims = dimensions(left._argument_shapes, right._argument_shapes, sample)
    others = _by_site(right)
    pairs, unmatched = [], []
    for site, op in _by_site(left).items():
        if site in others and _have_a_common_part(op, others[site]):
            pairs.append((op, others.pop(site)))
        else:
            unmatched.append(op)
    if not pairs and (left or right):
        raise ArgumentError(
            "The recordings have no op in common. Ops are matched by line and scope."
        )
    results = _as_op(left), _as_op(right)
    if _have_a_common_part(*results):
        pairs.append(results)
    compared = [
        OpComparison(
            (ours if left.device else theirs).op,
            ours.source,
            ours.scope,
            ours.backward,
            (ours, theirs),
            dims,
        )
        for ours, theirs in pairs
    ]
    return Divergence(tuple(compared), (*unmatched, *others.values()))
