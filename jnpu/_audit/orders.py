"""Compares one sample's order of additions across rows and batch sizes, for one op."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._dtypes import Spec
from .._order.order import Order
from .._plan.plan import Stage
from ..ops._primitive import Op
from .lanes import Lane
from .tracing import shape_at

_LISTED_SWITCHES = 16


class Disagreement(NamedTuple):
    """Sample `samples[0]` of a batch of `sizes[0]` is computed otherwise than `samples[1]` of `sizes[1]`."""

    sizes: tuple[int, int]
    samples: tuple[int, int]
    stages: tuple[Stage, Stage]
    orders: tuple[Order, Order]
    switches: tuple[int, ...] = ()


class Use:
    """One op whose shapes are written in terms of the batch size."""

    def __init__(
        self,
        op: Op,
        params: dict[str, Any],
        inputs: Sequence[Any],
        output: Any,
        lanes: Sequence[Lane | None],
    ) -> None:
        self.op, self.params, self.inputs, self.output, self.lanes = (
            op,
            params,
            list(inputs),
            output,
            list(lanes),
        )
        launch, self.operands, self.options = op.unpack(inputs, params)
        self.device, self.lane = launch.device, lanes[-1]
        self.name: str = self.options.get("name", op.name.removeprefix("jnpu_"))
        self._lines = [
            (shape_at(x.shape, 1), shape_at(x.shape, 2), x.dtype) for x in (*self.operands, output)
        ]
        self._numbers: dict[Order, int] = {}

    def at_level(self, level: int) -> "Use":
        return Use(
            self.op,
            self.params | {"device": self.device.at_level(level)},
            self.inputs,
            self.output,
            self.lanes,
        )

    def specs(self, batch: int) -> list[Spec]:
        """The operands' specs, followed by the output's."""
        return [
            Spec(tuple(m + (n - m) * (batch - 1) for m, n in zip(one, two)), dtype)
            for one, two, dtype in self._lines
        ]

    def stages(self, batch: int) -> tuple[Stage, ...]:
        return self.op.stages(self.device, *self.specs(batch)[:-1], **self.options)

    def race(self, sizes: Sequence[int]) -> Disagreement | None:
        racing = ((size, stage) for size in sizes for stage in self.stages(size) if stage.races)
        return next(
            (Disagreement((n, n), (0, 0), (s, s), (s.order, s.order)) for n, s in racing), None
        )

    @functools.cached_property
    def _probes(self) -> tuple[np.ndarray, np.ndarray, int]:
        """A sample's outputs at both ends of each tile: flat index `(outer * batch + sample) * stride + within`.

        Orders repeat after one tile per core, apart from the last tiles, so that many are enough.
        """
        assert self.lane
        shape, soc = self._lines[-1][0], self.device.soc
        steps = [*[1] * len(shape), *soc.matmul.tile][-len(shape) :]
        axis, inner = self.lane.axis, self.lane.inner or shape[self.lane.axis]

        def flat(sizes: Sequence[int], steps: Sequence[int]) -> np.ndarray:
            index = np.zeros(1, np.int64)
            for size, step in zip(sizes, steps):
                starts = np.arange(0, size, step)[: soc.cube_cores]
                ends = np.unique([*starts, *np.minimum(starts + step, size) - 1, size - 1])
                index = np.add.outer(index * size, ends).ravel()
            return index

        within = (inner, *shape[axis + 1 :])
        return (
            flat((*shape[:axis], shape[axis] // inner), [*steps[:axis], 1]),
            flat(within, steps[axis:]),
            math.prod(within),
        )

    def _orders(self, stage: Stage, batch: int, sample: int) -> np.ndarray:
        """A number for the canonical order of each probe; one number stands for all."""
        numbers = np.array(
            [
                self._numbers.setdefault(o.canonical(stage.terms), len(self._numbers))
                for o in stage.orders
            ]
        )
        if stage.uniform:
            return numbers
        outer, within, stride = self._probes
        index = np.add.outer((outer * batch + sample) * stride, within).ravel()
        return numbers[stage.choice(*np.unravel_index(index, stage.grid))]

    def _differing(self, left: np.ndarray, right: np.ndarray) -> tuple[Order, Order] | None:
        if (left == right).all():
            return None
        left, right = np.broadcast_arrays(left, right)
        first, orders = np.argmax(left != right), list(self._numbers)
        return orders[left[first]], orders[right[first]]

    def position(self, max_batch: int) -> Disagreement | None:
        """The smallest batch whose last sample is computed otherwise than its first."""
        for batch in range(2, max_batch + 1):
            for stage in self.stages(batch):
                if not stage.uniform and (
                    orders := self._differing(
                        *(self._orders(stage, batch, s) for s in (0, batch - 1))
                    )
                ):
                    return Disagreement((batch, batch), (0, batch - 1), (stage, stage), orders)
        return None

    def _switches(self, max_batch: int) -> Iterator[Disagreement]:
        before = self.stages(1)
        for batch in range(2, max_batch + 1):
            now = self.stages(batch)
            for old, new in zip(before, now):
                alike = (old.orders, old.tile, old.tail, new.tail) == (new.orders, new.tile, 0, 0)
                if alike and (new.uniform or not self._probes[0].any()):
                    continue  # The first sample keeps its tiles.
                if orders := self._differing(
                    self._orders(old, batch - 1, 0), self._orders(new, batch, 0)
                ):
                    yield Disagreement((batch - 1, batch), (0, 0), (old, new), orders)
                    break
            before = now

    def batch(self, max_batch: int) -> Disagreement | None:
        """The first batch size at which the first sample's order changes, with the later ones listed."""
        found = [switch for switch, _ in zip(self._switches(max_batch), range(_LISTED_SWITCHES))]
        return (
            found[0]._replace(switches=tuple(switch.sizes[1] for switch in found))
            if found
            else None
        )
