"""One reduction of a program, at every size."""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, Self

from .._axes import Action, Axes, Label
from .._chips.device import Device
from .._dtypes import Spec
from .._plan.plan import Stage
from .._plan.promises import Claim
from ..ops._op import Op
from .intervals import Interval, Undecided, between
from .paired import PairedStep, PairedValue, Shape, Sizes
from .tracks import Layout, Layouts, Track

_WORTH_SKIPPING = 16


class Growing(NamedTuple):
    """An array's shapes in the two traces."""

    small: Shape
    large: Shape
    dtype: Any

    @classmethod
    def of(cls, value: PairedValue) -> Self:
        return cls(value.small, value.large, value.dtype)

    @property
    def axes(self) -> list[int]:
        return [axis for axis, (a, b) in enumerate(zip(self.small, self.large)) if a != b]

    def text(self, sizes: Sizes, symbol: str) -> str:
        """Such as `bf16[16*b,4096]`."""
        shape: Any = tuple(_size_text(sizes, *pair, symbol) for pair in zip(self.small, self.large))
        return str(Spec(shape, self.dtype))


def _size_text(sizes: Sizes, small: int, large: int, symbol: str) -> str:
    if small == large:
        return str(small)
    slope = (large - small) / (sizes.large - sizes.small)
    text = symbol if slope == 1 else f"{slope:.12g}*{symbol}"
    offset = sizes.at(0, small, large)
    return f"{text}{offset:+}" if offset else text


@dataclasses.dataclass(frozen=True)
class Use:
    """A launch whose shapes follow the size.

    Attributes:
        op: None if jnpu models no order for it, so that only the vendor's word counts.
        given_claim: for such a launch, its claim at the larger size.
        layouts: of its growing axes, by label.
        apart: whether it keeps the samples apart. If not, only its runs can be compared.
    """

    name: str
    op: Op | None
    device: Device
    own_device: bool
    operands: tuple[Growing, ...]
    output: Growing
    sizes: Sizes
    given_claim: Claim | None
    layouts: tuple[tuple[Label, Layout], ...]
    apart: bool

    @classmethod
    def of(
        cls, step: PairedStep, sizes: Sizes, result: Layouts, operands: Sequence[Track], apart: bool
    ) -> Self:
        assert step.launches is not None
        launch, twin = step.launches
        by_label: dict[Label, Layout] = {}
        if axes := step.axes:
            tracked = [*(track.layouts for track in operands), result]
            for layouts, labels in zip(tracked, (*axes.inputs, axes.outputs[0])):
                by_label |= {labels[axis]: layout for axis, layout in layouts.items()}
        # Shuffled rows can stand anywhere, so each counts as a sample of its own.
        plain = {
            label: Layout(1, 1)
            if layout.shuffle or layout.inner < 1
            else Layout(layout.outer, int(layout.inner))
            for label, layout in by_label.items()
        }
        return cls(
            launch.name,
            launch.op,
            launch.device,
            launch.own_device,
            tuple(map(Growing.of, step.inputs[: len(launch.inputs)])),
            Growing.of(step.outputs[0]),
            sizes,
            twin.claim,
            tuple(plain.items()),
            apart,
        )

    def at_level(self, level: int) -> Self:
        return dataclasses.replace(self, device=self.device.at_level(level))

    @functools.cached_property
    def axes(self) -> Axes:
        assert self.op is not None
        return self.op.axes([Spec(operand.large, operand.dtype) for operand in self.operands])

    @functools.cached_property
    def growing(self) -> list[Label]:
        """The labels of the axes that grow."""
        arrays = zip((*self.operands, self.output), (*self.axes.inputs, *self.axes.outputs))
        return list(dict.fromkeys(labels[axis] for array, labels in arrays for axis in array.axes))

    @functools.cached_property
    def summed(self) -> list[Label]:
        """Those along which it adds."""
        adding = (Action.SUM, Action.PREFIX)
        return [label for label in self.growing if self.axes.actions.get(label) in adding]

    @property
    def keeps_a_growing_axis(self) -> bool:
        if self.op is None:
            return any(array.axes for array in (*self.operands, self.output))
        return len(self.growing) > len(self.summed)

    def layout(self, label: Label) -> Layout:
        return dict(self.layouts).get(label, Layout(1, 1))

    def specs(self, size: int, fixed: Collection[Label] = (), least: int = 1) -> list[Spec]:
        """The operands and then the output at `size`. The `fixed` axes stay at `least`."""
        specs = []
        for array, labels in zip((*self.operands, self.output), self._labels):
            shape = list(array.small)
            for axis, label in labels:
                own_size = least if label in fixed else size
                shape[axis] = self.sizes.at(own_size, array.small[axis], array.large[axis])
            specs.append(Spec(tuple(shape), array.dtype))
        return specs

    @functools.cached_property
    def _labels(self) -> list[list[tuple[int, Label]]]:
        """For each array, its growing axes with their labels."""
        arrays = zip((*self.operands, self.output), (*self.axes.inputs, *self.axes.outputs))
        return [[(axis, labels[axis]) for axis in array.axes] for array, labels in arrays]

    def stages(self, specs: Sequence[Spec]) -> tuple[Stage, ...]:
        return self.op.stages(self.device, specs[:-1]) if self.op else ()

    def claim(self, size: int) -> Claim | None:
        return self.op.claim(self.device, self.specs(size)[:-1]) if self.op else self.given_claim

    def _is_steady(self, sizes: range, fixed: Collection[Label], least: int) -> bool:
        """Whether all outputs take one order at all these sizes, and added zeros leave it alone."""
        ends = (self.specs(size, fixed, least) for size in (sizes[0], sizes[-1]))
        specs = []
        for first, last in zip(*ends):
            shape: Any = tuple(map(between, first.shape, last.shape))
            specs.append(Spec(shape, first.dtype))
        try:
            stages = self.stages(specs)
        except Undecided:
            return False
        for stage in stages:
            gains_terms = isinstance(stage.terms, Interval)
            if not stage.uniform or (gains_terms and not stage.order.ignores_trailing_zeros):
                return False
        return True

    def sizes_to_plan(
        self, sizes: range, lagging: Sequence[Collection[Label]] = (), least: int = 1
    ) -> Iterator[int]:
        """`sizes`, without the inside of each stretch in which nothing changes.

        Nor may anything change there while one of the `lagging` sets of axes stays at `least`.
        """
        if len(sizes) <= _WORTH_SKIPPING:
            yield from sizes
        elif all(self._is_steady(sizes, fixed, least) for fixed in ((), *lagging)):
            yield from (sizes[0], sizes[-1])
        else:
            middle = len(sizes) // 2
            yield from self.sizes_to_plan(sizes[:middle], lagging, least)
            yield from self.sizes_to_plan(sizes[middle:], lagging, least)
