"""What the planner returns."""

import dataclasses
import math
import textwrap
from typing import NamedTuple

import numpy as np

from .._chips.device import Device
from .._chips.soc import Basis, weakest
from .._dtypes import Spec
from .._order.form import Run
from .._order.order import Order
from .._order.schedule import Schedule
from .routing import Route


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stage(Schedule):
    """One reduction of an op: its orders, why the chip picks them, and how well that is known.

    Attributes:
        variant: names the arithmetic round the sum, where the chip picks among kernels that differ
            in more than their order.
        advice: what to do about that choice, which no level fixes.
    """

    name: str
    cause: str
    basis: Basis
    variant: str = ""
    advice: str = ""

    @property
    def is_plain(self) -> bool:
        """Whether every output takes one order, which cuts nothing."""
        return self.uniform and isinstance(self.form, Run)

    def describe(self) -> str:
        orders = str(self.order)
        others = len(set(self.orders)) - 1
        if others:
            orders += f" and {others} more, by {self.tile[0]}x{self.tile[1]} tile"
        heading = f"  {self.name}: {self.terms} terms, {orders} ({self.basis})"
        cause = textwrap.fill(self.cause, 100, initial_indent="    ", subsequent_indent="    ")
        return f"{heading}\n{cause}"


class Signature(NamedTuple):
    """The part of a plan that tracing needs: the result, and that the chip takes the call."""

    output: Spec
    route: Route


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """How a chip computes one op. The arithmetic, the audit and the plots all read this record.

    Attributes:
        op: the op's name.
        device: where it runs.
        inputs, output: shapes and dtypes.
        route: the engine, and the operator that the chip picks.
        stages: every reduction that the op performs, the main one first.

    Example:
        >>> import jnpu, numpy as np
        >>> plan = jnpu.plan(jnpu.ops.sum, np.ones(999, np.float32), device=jnpu.Device("910b"))
        >>> plan.engine, plan.order
        ('aicore', Order(lanes=64, tree='fold', merge='fold'))
    """

    op: str
    device: Device
    inputs: tuple[Spec, ...]
    output: Spec
    route: Route
    stages: tuple[Stage, ...]

    @property
    def engine(self) -> str:
        return self.route.engine

    @property
    def basis(self) -> Basis:
        """How well the least known order is known; for an op without one, its routing."""
        if not self.stages:
            return self.route.basis
        return weakest(*(stage.basis for stage in self.stages))

    @property
    def races(self) -> bool:
        """Whether the result depends on the run."""
        return any(stage.races for stage in self.stages)

    @property
    def order(self) -> Order:
        """The first output's order in the first reduction."""
        return self.order_at(0)

    def order_at(self, *index: int) -> Order:
        """The first reduction's order for one output.

        Args:
            index: the output's coordinates, or one flat index.

        Example:
            >>> import jnpu, numpy as np
            >>> a, b = np.ones((32, 64), np.float16), np.ones((64, 8), np.float16)
            >>> jnpu.plan(jnpu.ops.matmul, a, b, device=jnpu.Device("toy")).order_at(-1, 0)
            Order(start=16, step=16)
        """
        if not self.stages:
            return Order()
        stage = self.stages[0]
        if stage.uniform:
            return stage.order
        shape = self.output.shape if len(index) > 1 else (math.prod(self.output.shape),)
        from_the_front = [range(size)[i] for size, i in zip(shape, index, strict=True)]
        in_grid = np.unravel_index(np.ravel_multi_index(from_the_front, shape), stage.grid)
        return stage.orders[int(stage.choice(*in_grid))]

    def __repr__(self) -> str:
        lines = [
            f"{self.op} {' '.join(map(str, self.inputs))} -> {self.output} on {self.device}",
            f"  engine: {self.engine} ({self.route.basis})",
        ]
        return "\n".join(lines + [stage.describe() for stage in self.stages])
