"""The record that says in which order terms are added. `form.py` says what its fields mean."""

import dataclasses
from typing import Any, Literal

from .._errors import ArgumentError, whole_number

TreeKind = Literal["chain", "fold"]
Merge = Literal["chain", "fold", "arrival"]


def cdiv(a: Any, b: Any) -> Any:
    """Division that rounds up."""
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return cdiv(a, multiple) * multiple


def round_down(a: int, multiple: int) -> int:
    return a // multiple * multiple


def power_of_two_at_least(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


@dataclasses.dataclass(frozen=True, repr=False)
class Order:
    """How the terms of one output are added. The fields apply as listed here.

    A *chain* adds left to right. *Pairs* adds neighbours and repeats. A *fold* adds item `i + P`
    onto item `i`, where `P` is the largest power of two below the count, and repeats.

    Args:
        span: cut the axis into slices this long; each gives one partial sum.
        longer: this many first slices are one `inner_span` longer.
        inner_span: cut each slice into pieces this long; their partial sums form a chain.
        join: a last piece that is shorter joins the one before it.
        start: begin each piece at this term and wrap round. Whole steps move.
        step: this many consecutive terms enter a chain as one wide sum, with one rounding.
        lanes: term `i` goes to lane `i % lanes`; the lanes are finally combined by pairs.
        tree: how a lane adds its terms.
        merge: how slices combine. "arrival" is a chain in an order drawn from the run's key.

    Example:
        >>> import jnpu
        >>> jnpu.Tree.of(jnpu.Order(span=3), 5)
        Tree of 5 terms in 4 steps: (((0+1)+2)+(3+4))
    """

    span: int | None = None
    inner_span: int | None = None
    start: int = 0
    step: int = 1
    lanes: int = 1
    tree: TreeKind = "chain"
    merge: Merge = "chain"
    longer: int = 0
    join: bool = False

    def __post_init__(self) -> None:
        for name in ("span", "inner_span", "step", "lanes"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), least=1)
        whole_number("start", self.start, least=0)
        whole_number("longer", self.longer, least=0)
        if (self.longer or self.join) and self.inner_span is None:
            raise ArgumentError(f"{self}: longer and join need an inner_span.")
        if self.longer and self.span is None:
            raise ArgumentError(f"{self}: longer needs a span.")
        if self.tree not in ("chain", "fold") or self.merge not in ("chain", "fold", "arrival"):
            raise ArgumentError(
                f"{self}: tree is 'chain' or 'fold'; merge is 'chain', 'fold' or 'arrival'."
            )
        if self.lanes != power_of_two_at_least(self.lanes):
            raise ArgumentError(f"{self}: lanes must be a power of two.")
        if self.start % self.step or (self.step > 1 and self.tree == "fold"):
            raise ArgumentError(
                f"{self}: steps belong to a chain, and start is a whole number of steps."
            )

    @property
    def ignores_trailing_zeros(self) -> bool:
        """Whether zeros after the terms leave their order as it is, however many there are."""
        return not self.start and not self.join

    def __repr__(self) -> str:
        given = [
            f"{field.name}={getattr(self, field.name)!r}"
            for field in dataclasses.fields(self)
            if getattr(self, field.name) != field.default
        ]
        return f"Order({', '.join(given)})"
