"""Judges the launches of one run, of which no batch axis is known."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._axes import Action, Axes, Label
from .._chips.device import Device
from .._dispatch.launch import Launch
from .._dtypes import Spec
from .._source import Source
from .api import collective_notes, report_of
from .judge import Judge
from .paired import Sizes
from .render import AXES
from .report import Report
from .survey import Place, Survey
from .uses import Growing, Use

_ONE_AND_TWO = Sizes(1, 2)
_UNEXAMINED = (
    "whether the script itself couples samples",
    "ops that this run did not reach",
    "padding",
    "the number of ranks",
    "kernels that a card would fuse",
)


class Seen(NamedTuple):
    """A launch of a run. In a backward pass, rows are summed over, so only runs are compared."""

    launch: Launch
    backward: bool


def _arrays(launch: Launch) -> tuple[list[Spec], Axes]:
    """The operands and then the output, and their axes."""
    assert launch.op is not None
    return [*launch.inputs, launch.plan.output], launch.op.axes(launch.inputs)


def _use(launch: Launch, growing: Label = None, collapsed: Sequence[Label] = ()) -> Use:
    """The launch with any size along `growing`, and size 1 along the `collapsed` labels."""
    if launch.op is None:
        arrays = [Growing(x.shape, x.shape, x.dtype) for x in (*launch.inputs, launch.inputs[0])]
    else:
        specs, axes = _arrays(launch)
        arrays = []
        for number, (spec, labels) in enumerate(zip(specs, (*axes.inputs, *axes.outputs))):
            is_main = number in (0, len(specs) - 1)  # The others may be broadcast.
            shape = [1 if label in collapsed else size for label, size in zip(labels, spec.shape)]
            grows = [label == growing and (is_main or n > 1) for label, n in zip(labels, shape)]
            small, large = (
                tuple(size if it_grows else n for it_grows, n in zip(grows, shape))
                for size in _ONE_AND_TWO
            )
            arrays.append(Growing(small, large, spec.dtype))
    *operands, output = arrays
    fields = launch.name, launch.op, launch.device, False, tuple(operands), output
    return Use(*fields, _ONE_AND_TWO, launch.claim, layouts=(), apart=True)


def _with_any_rows(launch: Launch) -> Use:
    """The first axis that the op keeps counts the rows. A row-wise op has no other."""
    if launch.op is None or not launch.op.orders_its_outputs:
        return _use(launch)
    _, axes = _arrays(launch)
    kept = [label for label in axes.inputs[0] if axes.actions.get(label) in (None, Action.GROUPS)]
    if not kept:
        return _use(launch)
    if launch.op.multiplies or Action.WINDOW in axes.actions.values():
        return _use(launch, kept[0])
    return _use(launch, kept[0], collapsed=kept[1:])


def _summed_sizes(launch: Launch) -> dict[Label, int]:
    specs, axes = _arrays(launch)
    sizes: dict[Label, int] = {}
    for spec, labels in zip(specs, axes.inputs):
        for label, size in zip(labels, spec.shape):
            if axes.actions.get(label) in (Action.SUM, Action.PREFIX):
                sizes[label] = max(size, sizes.get(label, 0))
    return sizes


class _Varying(NamedTuple):
    """A reduced axis that had several lengths, and the last launch of its line."""

    launch: Launch
    label: Label
    lengths: range


def _varying(launches: Sequence[Launch]) -> Iterator[_Varying]:
    lengths: dict[tuple[Source, str, str, int, Label], set[int]] = collections.defaultdict(set)
    last = {}
    for launch in launches:
        if math.prod(launch.plan.output.shape) == 1:
            continue  # A loss or a norm, whose line may serve arrays of many sizes.
        for label, size in _summed_sizes(launch).items():
            site = launch.source, launch.scope, launch.name, len(launch.inputs[0].shape), label
            lengths[site].add(size)
            last[site] = launch
    for site, seen in lengths.items():
        if len(seen) > 1:
            yield _Varying(last[site], site[-1], range(min(seen), max(seen) + 1))


def audit_run(name: str, device: Device, seen: collections.Counter[Seen], max_rows: int) -> Report:
    """Judges each launch at every row count up to `max_rows`, and between the lengths seen."""
    survey = Survey()
    by_rows = Judge(AXES[:3], range(1, max_rows + 1), "b")
    by_runs = Judge(AXES[:1], range(1, 2), "b")
    places: dict[tuple[Source, Use, bool], Place] = {}
    for (launch, backward), count in seen.items():
        if launch.claims:
            use = _use(launch) if backward else _with_any_rows(launch)
            key = launch.source, use, backward
            place = places.get(key, Place(launch.source, launch.scope, 0))
            places[key] = place._replace(steps=place.steps + count)
    for (_, use, backward), place in places.items():
        survey.add_use(use, place, by_runs if backward else by_rows)

    launches = [launch for launch, _ in seen]
    notes = ["Here `b` counts an op's rows, of which a sample may have many."]
    forward = [each for each, backward in seen if each.op and each.claims and not backward]
    judged = set()
    for launch, label, lengths in _varying(forward):
        use = _use(launch, label)
        if (launch.source, use) not in judged:
            judged.add((launch.source, use))
            place = Place(launch.source, launch.scope, 1)
            survey.add_use(use, place, Judge(("length",), lengths, "n"))
            span = f"from {lengths[0]} to {lengths[-1]} terms"
            notes.append(f"The {launch.name} at {launch.source} summed {span}.")
    return report_of(
        survey,
        launches,
        function=name,
        device=str(device),
        checked=AXES[:4],
        max_batch=max_rows,
        notes=tuple(dict.fromkeys([*notes, *collective_notes(launches)])),
        unexamined=_UNEXAMINED,
    )
