"""`jnpu.reveal`: recovers the summation tree of a black box.

The method is that of Xie et al., "Revealing Floating-Point Accumulation Orders in
Software/Hardware Implementations": plant a huge value and its negative among ones. The ones that
are added to either before the two cancel are lost, so the result counts the terms below the point
where they meet.
"""

import itertools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from . import ops
from ._chips.device import Device
from ._dtypes import F32
from ._errors import ArgumentError, RevealError, whole_number
from ._order.tree import Tree

MAX_TERMS = 16_384
_HUGE = 2.0**40  # Absorbs MAX_TERMS ones in float32, and none in float64.
_WIDEST_STEP = 128
_CHECKS = 32  # The random rows on which a tree must give the black box's bits.

_WIDE = (
    "The black box adds all its terms with more precision than float32, so their order leaves no "
    "trace. If it is one wide step of a cube, reveal more terms."
)
_NO_TREE = (
    "The black box is not a fixed tree of float32 additions; it may sort, scale or compensate its "
    "terms."
)


class _Meeting(NamedTuple):
    """Where a leaf meets the pivot: `lost` is the number of terms below that step."""

    lost: int
    leaf: int


class _Prober:
    """Builds the tree bottom-up, with nodes numbered as in `Tree`.

    A step that adds several terms at once either keeps the ones beside the huge pair, as an exact
    sum does, or loses them, as one that aligns and truncates does.
    """

    def __init__(self, total: Callable[[np.ndarray], float], terms: int) -> None:
        self.total = total
        self.terms = terms
        self.steps: list[list[int]] = []
        # A random pivot keeps a long chain from needing n**2 probes.
        self.random = random.Random(0)

    def lost(self, i: int, j: int) -> int:
        """How many terms are lost when `i` and `j` are the huge pair, counting those two."""
        x = np.ones(self.terms, F32)
        x[i] = _HUGE
        x[j] = -_HUGE
        survivors = self.total(x)
        if not np.isfinite(survivors):
            raise RevealError("The black box overflows at 2**40, so it is narrower than float32.")
        if survivors not in range(self.terms - 1):
            raise RevealError(_NO_TREE)
        return self.terms - int(survivors)

    def survives(self, i: int, j: int, k: int) -> bool:
        """Whether a lone 1 at `k` reaches the result when `i` and `j` are the huge pair."""
        x = np.zeros(self.terms, F32)
        x[i] = _HUGE
        x[j] = -_HUGE
        x[k] = 1
        return self.total(x) == 1

    def build(self, leaves: list[int], size: int) -> tuple[list[int], list[int]]:
        """Takes one subtree of `size` terms out of `leaves`.

        Returns its root, or the children of a step that reaches past it, and the leaves left.
        """
        pivot = self.random.choice(leaves)
        others = (leaf for leaf in leaves if leaf != pivot)
        meetings = sorted(_Meeting(self.lost(pivot, leaf), leaf) for leaf in others)
        inside = meetings[: size - 1]
        outside = [meeting.leaf for meeting in meetings[size - 1 :]]

        # Climb from the pivot, through the groups of leaves that meet it with equal losses.
        children = [pivot]  # Of the step that is being gathered.
        below = 1  # The terms under the child that holds the pivot.
        placed = 1
        previous_leaf = None
        reaches_past = False
        for lost, members in itertools.groupby(inside, key=lambda meeting: meeting.lost):
            group = [member.leaf for member in members]
            # If the previous group is absorbed before this one comes, its step is complete.
            if previous_leaf is not None and not self.survives(pivot, group[0], previous_leaf):
                children = [self.step(children)]
                below = placed
            previous_leaf = group[0]
            placed += len(group)
            reaches_past = lost > size
            sibling_size = len(group) if reaches_past else lost - below
            children += self.siblings(group, sibling_size)

        if reaches_past or len(children) == 1:
            return children, outside
        return [self.step(children)], outside

    def siblings(self, leaves: list[int], size: int) -> list[int]:
        """Sorts `leaves` into subtrees of `size` terms each, and returns their roots."""
        if size < 1 or len(leaves) % size != 0:
            raise RevealError(_NO_TREE)
        if len(leaves) // size > _WIDEST_STEP:
            raise RevealError(_WIDE)
        found = []
        while leaves:
            roots, leaves = self.build(leaves, size)
            found += roots
        return found

    def step(self, children: list[int]) -> int:
        """Records a step that adds `children`, and returns its number."""
        self.steps.append(children)
        return self.terms + len(self.steps) - 1


def _probe(total: Callable[[np.ndarray], float], terms: int) -> Tree:
    prober = _Prober(total, terms)
    with np.errstate(over="ignore", invalid="ignore"):
        roots, _ = prober.build(list(range(terms)), terms)
    if len(roots) > 1:
        raise RevealError(_NO_TREE)
    tree = Tree(terms, tuple(map(tuple, prober.steps)))
    if terms > 2 and len(tree.steps) == 1:
        loses_nothing = prober.lost(0, 1) == 2
        raise RevealError(_WIDE if loses_nothing else _NO_TREE)
    return tree


def _random_rows(terms: int) -> np.ndarray:
    """[_CHECKS, terms], of mixed magnitudes so that another order gives other bits."""
    rng = np.random.default_rng(0)
    values = rng.standard_normal((_CHECKS, terms), F32)
    exponents = rng.integers(-4, 5, (_CHECKS, terms), np.int8)
    return np.ldexp(values, exponents)


def reveal(black_box: Callable[[np.ndarray], Any], n: int) -> Tree:
    """The order in which `black_box` adds `n` float32 terms, with any steps that add several.

    The tree is returned only if replaying it, as `ops.sum(x, device=..., order=tree)` does, gives
    the black box's bits on random data.

    Args:
        black_box: takes a NumPy array of shape `(n,)` and returns its sum, so it can wrap a real
            device. It is called about `n log n` times.
        n: the number of terms, up to 16,384.

    Raises:
        RevealError: if the black box varies from call to call, is wider or narrower than float32,
            or is no tree. If only the bits of its wide steps differ, the error's `tree` holds what
            was found.

    Example:
        >>> import jnpu
        >>> jnpu.reveal(lambda x: (x[0] + x[2]) + (x[1] + x[3]), 4)
        Tree of 4 terms in 3 steps: ((0+2)+(1+3))
    """
    if not callable(black_box):
        raise ArgumentError(f"The black box must be a function, not {type(black_box).__name__}.")
    n = whole_number("n", n, least=1, most=MAX_TERMS)

    def total(x: np.ndarray) -> float:
        result = np.asarray(black_box(x.copy()))
        if result.size != 1 or result.dtype.kind not in "fiuV":  # bfloat16 is of kind V.
            returned = f"{result.dtype}{list(result.shape)}"
            raise RevealError(f"The black box must return one number, but returned {returned}.")
        return float(result.item())

    rows = _random_rows(n)
    sums = [total(row) for row in rows]
    sums_again = [total(row) for row in rows]
    if not np.array_equal(sums, sums_again, equal_nan=True):
        raise RevealError(
            "The black box gives different sums for the same terms, so it has no one order. "
            "Try level 1."
        )

    tree = _probe(total, n)
    replayed = ops.sum(rows, -1, device=Device("toy"), order=tree)
    if not np.array_equal(replayed, sums):
        error = RevealError(
            "A tree was found, but replaying it gives other bits: the black box rounds its steps "
            "otherwise than to nearest float32, or rounds its inputs. The error's .tree holds it."
        )
        error.tree = tree
        raise error
    return tree
