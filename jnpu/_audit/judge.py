"""The verdict on one reduction: for each promise, a pass or a finding with its cure."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .._chips.soc import weakest
from .._plan.promises import DEFINED_AT, Standing, standing
from .._source import UNKNOWN
from . import lengths, orders
from .finding import UNPROMISED, Finding
from .orders import Disagreement
from .uses import Use
from .witness import witness

_UNPROMISED_CAUSE = (
    "The vendor does not promise this, and no public kernel shows it. jnpu's model finds no "
    "difference, but a card may have one."
)


class Trust(NamedTuple):
    """What a pass takes on trust: a sentence about `{ops}`. It may be a level's definition."""

    sentence: str
    op: str
    by_definition: bool = False


class Judge:
    """Judges uses over the sizes of one dimension.

    Args:
        check: the promises that the user asked about, and that this dimension can answer.
        sizes: the batch sizes, or the lengths.
        symbol: what stands for the size in shapes.
    """

    def __init__(self, check: tuple[str, ...], sizes: range, symbol: str) -> None:
        self.check = check
        self.sizes = sizes
        self.symbol = symbol
        self._modelled: Callable[[Use, str], Disagreement | None] = functools.cache(self._search)

    def _search(self, use: Use, axis: str) -> Disagreement | None:
        if axis == "run":
            return orders.race(use, self.sizes)
        if use.op is None or not use.op.orders_its_outputs:
            return None
        if axis == "position":
            return orders.position(use, self.sizes)
        if axis == "length":
            return lengths.length(use, self.sizes)
        # Each of these two includes the promise before it, unless that is reported by itself.
        if axis == "batch":
            found, included = orders.batch(use, self.sizes), "position"
        else:
            found, included = lengths.padding(use, self.sizes), "length"
        return found if found or included in self.check else self._modelled(use, included)

    def _promise(self, use: Use, axis: str) -> str | None:
        """Which of the vendor's three promises answers for an axis. None covers a summed axis."""
        if axis not in ("length", "padding"):
            return axis
        if axis == "padding" and "length" in self.check:
            return None
        return "batch" if use.keeps_a_growing_axis else None

    def _standing(self, use: Use, axis: str) -> Standing:
        promise = self._promise(use, axis)
        if promise is None:
            return Standing.SHOWN
        claims = (use.claim(size) for size in (self.sizes[0], self.sizes[-1]))
        return max(standing(claim, promise, use.device) for claim in claims)

    def _passes(self, use: Use, axis: str) -> bool:
        return self._standing(use, axis) != Standing.UNPROMISED and not self._modelled(use, axis)

    def _axes(self, use: Use) -> list[str]:
        """A race breaks every promise, so runs are always compared."""
        grows = any(array.axes for array in (*use.operands, use.output))
        others = [axis for axis in self.check if axis != "run" and use.apart and grows]
        return ["run", *others]

    def findings(self, use: Use) -> Iterator[Finding]:
        """What else an op that races breaks is judged at the level that stops the race."""
        for axis in self._axes(use):
            found = self._modelled(use, axis)
            unpromised = self._standing(use, axis) == Standing.UNPROMISED and axis in self.check
            if not found and not unpromised:
                continue
            higher = range(use.device.level + 1, use.device.soc.max_level + 1)
            cure = next(
                (level for level in higher if self._passes(use.at_level(level), axis)), None
            )
            yield self._finding(use, axis if axis in self.check else self.check[0], found, cure)
            if axis == "run" and found:
                if cure is None:
                    return
                use = use.at_level(cure)

    def _finding(
        self, use: Use, axis: str, found: Disagreement | None, cure: int | None
    ) -> Finding:
        shapes = " ".join(operand.text(use.sizes, self.symbol) for operand in use.operands)
        own_device = str(use.device) if use.own_device else ""
        if found is None:
            return Finding(
                axis,
                use.name,
                UNKNOWN,
                shapes,
                _UNPROMISED_CAUSE,
                UNPROMISED,
                cure,
                own_device=own_device,
            )
        left, right = found.sides
        # If the order is cut on one side only, that is the cause; the other side is the usual way.
        stages = [side.stage for side in found.sides if not side.stage.is_plain]
        # Likewise a cut says more than a rotation, which a lower level cures.
        stages = [stage for stage in stages if stage.uniform] or stages or [left.stage, right.stage]
        variants = [side.stage for side in found.sides if side.stage.advice]
        if left.stage.variant == right.stage.variant:
            variants = []
        stages = variants or stages
        cause = " ".join(dict.fromkeys(stage.cause for stage in stages))
        if right.padding:
            cause = "Masked tokens in front move the others into other steps and lanes of the sum."
        if cure is None and use.op and use.op.across_ranks and use.device.hccl:
            cause += " The device's hccl option overrides its level."
        return Finding(
            axis,
            use.name,
            UNKNOWN,
            shapes,
            cause,
            weakest(*(stage.basis for stage in stages)),
            cure,
            sizes=(left.size, right.size),
            rows=() if left.stage.races else (left.sample, right.sample),
            switches=found.switches,
            own_device=own_device,
            advice=variants[0].advice if variants else "",
            _witness=functools.partial(witness, use, found),
        )

    def trust(self, use: Use) -> Iterator[Trust]:
        """What the promises that `use` keeps rest on, other than a public kernel or statement."""
        soc = use.device.soc
        stages = use.stages(use.specs(self.sizes[-1])) if use.op else ()
        if any(stage.basis == "assumed" for stage in stages):
            yield Trust(f"On {soc}, the order of additions of {{ops}} is assumed.", use.name)
        for axis in self._axes(use):
            if axis not in self.check or not self._passes(use, axis):
                continue
            found = self._standing(use, axis)
            if found == Standing.DEFINED:
                level = DEFINED_AT[self._promise(use, axis) or axis]
                sentence = (
                    f"No public kernel shows that level {level} keeps its promise for {{ops}}"
                )
                yield Trust(f"{sentence} on {soc}; jnpu assumes so.", use.name, by_definition=True)
            elif found == Standing.BORROWED:
                yield Trust(
                    f"What {soc} promises for {{ops}} is inferred from other chips.", use.name
                )
            if axis in ("length", "padding") and use.op and use.summed:
                yield Trust(
                    "Along the length, your mask is taken to make the extra terms of {ops} zero. "
                    "That zeros change no bits holds in jnpu's model; no vendor promises it.",
                    use.name,
                )
