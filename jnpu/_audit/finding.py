"""One op that breaks one promise."""

import dataclasses
from collections.abc import Callable

from .._errors import ArgumentError
from .._source import Source
from .witness import Witness

PROGRAM = "program"
"""The basis of a finding whose cause is the function itself."""

UNPROMISED = "unpromised"
"""The basis of a finding that jnpu's model does not show, and that nothing rules out."""

_SHOWN_SWITCHES = 3


@dataclasses.dataclass(frozen=True, repr=False)
class Finding:
    """One op that breaks one promise, or for which nobody makes it.

    Attributes:
        axis: "run", "position", "batch", "length" or "padding".
        op, source: its name, and your line.
        shapes: of its operands, with `b` for the batch size and `n` for the length.
        cause: why.
        basis: how well that is known; "program" if the function itself is the cause; or
            "unpromised" if jnpu's model shows no difference, but nothing rules one out.
        cure: the lowest level that removes the finding, or None if no level does.
        sizes, rows: sample `rows[0]` at size `sizes[0]` disagrees with `rows[1]` at `sizes[1]`.
        switches: the first 16 batch sizes at which a sample's order changes.
        scope: the `jax.named_scope` path of its first use, which `levels=` accepts.
        count: how many steps of the program share this line, op and shapes.
        own_device: for a call of `jnpu.ops`, its device, which the audit's does not replace.
        advice: what to do instead, for some findings that no level cures.

    Example:
        >>> import jax, jnpu
        >>> x = jax.ShapeDtypeStruct((4, 40000), "float32")
        >>> (finding,) = jnpu.audit(lambda x: x.sum(1), x, device=jnpu.Device("910b", 2)).findings
        >>> finding.axis, finding.op, finding.shapes, finding.sizes, finding.cure
        ('batch', 'sum', 'f32[b,40000]', (1, 2), 3)
    """

    axis: str
    op: str
    source: Source
    shapes: str
    cause: str
    basis: str
    cure: int | None
    sizes: tuple[int, ...] = ()
    rows: tuple[int, ...] = ()
    switches: tuple[int, ...] = ()
    scope: str = ""
    count: int = 1
    own_device: str = ""
    advice: str = ""
    _witness: Callable[[], Witness] | None = dataclasses.field(default=None, compare=False)

    def witness(self) -> Witness:
        """Runs this one op on inputs that show a change of order, and returns what differs."""
        if self._witness is None:
            raise ArgumentError(
                "Only a finding about a modelled order has a witness, and only in the report that "
                "audit returned."
            )
        return self._witness()

    @property
    def when(self) -> str:
        """Between which calls the bits differ, such as "batch: from size 256 to 257"."""
        if not self.sizes or self.basis == PROGRAM or self.axis == "run":
            return self.axis
        first, second = self.sizes
        if self.axis in ("length", "padding"):
            return f"{self.axis}: first at {second}"
        if self.rows and self.rows[0] != self.rows[1]:
            return f"{self.axis}: rows {self.rows[0]} and {self.rows[1]} of {second}"
        if first == second:
            return self.axis
        later = [str(size) for size in self.switches[1 : 1 + _SHOWN_SWITCHES]]
        if len(self.switches) > 1 + _SHOWN_SWITCHES:
            later.append("...")
        also = f" (and at {', '.join(later)})" if later else ""
        return f"{self.axis}: from size {first} to {second}{also}"

    @property
    def remedy(self) -> str:
        if self.cure is None:
            return f"No level cures it. {self.advice}".strip()
        return f"Level {self.cure} cures it."

    def __repr__(self) -> str:
        call = f"{self.op} {self.shapes}".strip()
        return f"{call} at {self.source}, {self.when}. {self.cause} {self.remedy} ({self.basis})"
