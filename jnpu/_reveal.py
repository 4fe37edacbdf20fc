"""`jnpu.reveal`: recovers the summation tree of a black box.

The method is that of Xie et al., "Revealing Floating-Point Accumulation Orders in Software/Hardware
Implementations": plant a huge value and its negative among ones. The ones that are added to either
before the two cancel are lost, so the result counts the terms below the point where they meet.
"""

import itertools
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from . import ops
from ._chips.device import Device
from ._dtypes import F32
from ._errors import ArgumentError, RevealError, whole_number
from ._order.tree import Tree

MAX_TERMS = 16_384
_HUGE = 2.0**40  # Absorbs MAX_TERMS ones in float32, and none in float64.
_WIDEST_STEP, _CHECKS = 128, 32

_WIDE = (
    "The black box adds all its terms with more precision than float32, so their order leaves no trace. "
    "If it is one wide step of a cube, reveal more terms."
)
_NO_TREE = "The black box is not a fixed tree of float32 additions; it may sort, scale or compensate its terms."


class _Prober:
    """Builds the tree bottom-up. A step that adds several terms at once either keeps the ones beside
    the huge pair, as an exact sum does, or loses them, as one that aligns and truncates does."""

    def __init__(self, total: Callable[[np.ndarray], float], terms: int) -> None:
        self.total, self.terms = total, terms
        self.steps: list[list[int]] = []
        self.random = random.Random(
            0
        )  # A random pivot keeps a long chain from needing n**2 probes.

    def lost(self, i: int, j: int) -> int:
        x = np.ones(self.terms, F32)
        x[i], x[j] = _HUGE, -_HUGE
        survivors = self.total(x)
        if not np.isfinite(survivors):
            raise RevealError("The black box overflows at 2**40, so it is narrower than float32.")
        if survivors not in range(self.terms - 1):
            raise RevealError(_NO_TREE)
        return self.terms - int(survivors)

    def survives(self, i: int, j: int, k: int) -> bool:
        x = np.zeros(self.terms, F32)
        x[i], x[j], x[k] = _HUGE, -_HUGE, 1
        return self.total(x) == 1

    def build(self, leaves: list[int], size: int) -> tuple[list[int], list[int]]:
        """Takes one subtree of `size` terms out of `leaves`. Returns its root, or the children of a
        step that reaches past it, and the leaves that are left."""
        pivot = self.random.choice(leaves)
        losses = sorted((self.lost(pivot, leaf), leaf) for leaf in leaves if leaf != pivot)
        inside = losses[: size - 1]
        children, below, count, member = [pivot], 1, 1, None
        for loss, group in itertools.groupby(inside, key=lambda entry: entry[0]):
            rest = [leaf for _, leaf in group]
            if member is not None and not self.survives(pivot, rest[0], member):
                children, below = [self.step(children)], count
            member, count = rest[0], count + len(rest)
            reaches_past = loss > size
            each = len(rest) if reaches_past else loss - below
            if each < 1 or len(rest) % each:
                raise RevealError(_NO_TREE)
            if len(rest) // each > _WIDEST_STEP:
                raise RevealError(_WIDE)
            while rest:
                roots, rest = self.build(rest, each)
                children += roots
        open_ended = bool(inside) and inside[-1][0] > size
        roots = children if open_ended or len(children) == 1 else [self.step(children)]
        return roots, [leaf for _, leaf in losses[size - 1 :]]

    def step(self, children: list[int]) -> int:
        self.steps.append(children)
        return self.terms + len(self.steps) - 1


def reveal(black_box: Callable[[np.ndarray], Any], n: int) -> Tree:
    """The order in which `black_box` adds `n` float32 terms, including steps that add several at once.

    `black_box` takes a NumPy array of shape `(n,)` and returns its sum, so it can wrap a real device.
    It is called about `n log n` times. The tree is returned only if replaying it, as
    `ops.sum(x, device=..., order=tree)` does, gives the black box's bits on random data.

    Raises:
        RevealError: if the black box varies from call to call, is wider or narrower than float32, or is
            no tree. If only the bits of its wide steps differ, the error's `tree` holds what was found.
    """
    if not callable(black_box):
        raise ArgumentError(f"The black box must be a function, not {type(black_box).__name__}.")
    n = whole_number("n", n, least=1, most=MAX_TERMS)

    def total(x: np.ndarray) -> float:
        result = np.asarray(black_box(x.copy()))
        if result.size != 1 or result.dtype.kind not in "fiuV":
            raise RevealError(
                f"The black box must return one number, but returned {result.dtype}{list(result.shape)}."
            )
        return float(result.item())

    rng = np.random.default_rng(0)
    samples = np.ldexp(
        rng.standard_normal((_CHECKS, n), F32), rng.integers(-4, 5, (_CHECKS, n), np.int8)
    )
    first, second = ([total(x) for x in samples] for _ in range(2))
    if not np.array_equal(first, second, equal_nan=True):
        raise RevealError(
            "The black box gives different sums for the same terms, so it has no one order. Try level 1."
        )
    prober = _Prober(total, n)
    with np.errstate(over="ignore", invalid="ignore"):
        roots, _ = prober.build(list(range(n)), n)
    if len(roots) > 1:
        raise RevealError(_NO_TREE)
    tree = Tree(n, tuple(map(tuple, prober.steps)))
    if n > 2 and len(tree.steps) == 1:
        raise RevealError(_WIDE if prober.lost(0, 1) == 2 else _NO_TREE)
    if not np.array_equal(ops.sum(samples, -1, device=Device("toy"), order=tree), first):
        error = RevealError(
            "A tree was found, but replaying it gives other bits: the black box rounds its steps otherwise "
            "than to nearest float32, or rounds its inputs. The error's .tree holds it."
        )
        error.tree = tree
        raise error
    return tree
