"""What the planner returns."""

import dataclasses
import textwrap
from typing import NamedTuple

import numpy as np

from .._chips.device import Device
from .._chips.soc import Basis, weakest
from .._dtypes import Spec
from .._order.order import Order, Schedule
from .routing import Route


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stage(Schedule):
    """One reduction of an op: its orders, why the chip picks them, and how well that is known."""

    name: str
    cause: str
    basis: Basis


class Signature(NamedTuple):
    """The part of a plan that does not depend on sizes."""

    output: Spec
    route: Route


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """How a chip computes one op. The arithmetic, the audit and the plots all read this record."""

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
        return weakest(*(stage.basis for stage in self.stages)) if self.stages else self.route.basis

    @property
    def races(self) -> bool:
        """Whether the result depends on the run."""
        return any(stage.races for stage in self.stages)

    @property
    def order(self) -> Order:
        """The first output's order in the first reduction."""
        return self.order_at(0)

    def order_at(self, *index: int) -> Order:
        """The first reduction's order for one output, given by its coordinates or by one flat index."""
        if not self.stages:
            return Order()
        stage = self.stages[0]
        if stage.uniform:
            return stage.order
        shape = self.output.shape if len(index) > 1 else (int(np.prod(self.output.shape)),)
        flat = np.ravel_multi_index(
            [range(size)[i] for size, i in zip(shape, index, strict=True)], shape
        )
        return stage.orders[int(stage.choice(*np.unravel_index(flat, stage.grid)))]

    def __repr__(self) -> str:
        lines = [
            f"{self.op} {' '.join(map(str, self.inputs))} -> {self.output} on {self.device}",
            f"  engine: {self.engine} ({self.route.basis})",
        ]
        for stage in self.stages:
            distinct = list(dict.fromkeys(stage.orders))
            others = f" and {len(distinct) - 1} more, by {stage.tile[0]}x{stage.tile[1]} tile" * (
                len(distinct) > 1
            )
            lines.append(
                f"  {stage.name}: {stage.terms} terms, {stage.order}{others} ({stage.basis})"
            )
            lines.append(
                textwrap.fill(stage.cause, 100, initial_indent="    ", subsequent_indent="    ")
            )
        return "\n".join(lines)
