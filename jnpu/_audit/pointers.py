"""Follows integers that may come to address each sample's own rows.

`arange(b)` and what is computed from it differ from sample to sample, but do no harm as long as
they only pick a sample's own rows. Each rule gives the fact of a step's result, or None.
"""

import math
from collections.abc import Sequence

from .constants import as_numpy
from .paired import PairedStep, PairedValue
from .tracks import Columns, Constant, Counts, Fact, Integers, Layout, Pointer, Positions, Track

_MOVES = ("broadcast_in_dim", "reshape", "squeeze", "transpose", "tile")


def is_integer(value: PairedValue) -> bool:
    return getattr(value.dtype, "kind", "") in ("i", "u")


def _natural(fact: Fact | None) -> bool:
    return (
        isinstance(fact, Pointer | Positions)
        or (isinstance(fact, Integers) and fact.natural)
        or _bound(fact) is not None
    )


def _number(track: Track) -> int | None:
    """The value of an integer constant that does not follow the size."""
    if isinstance(track.fact, Constant) and type(track.fact.value) is int and not track.pending:
        return track.fact.value
    return None


def _bound(fact: Fact | None) -> int | None:
    if isinstance(fact, Constant) and type(fact.value) is int and fact.value >= 0:
        return fact.value + 1
    return fact.bound if isinstance(fact, Integers) else None


def _moved(step: PairedStep, fact: Fact | None) -> Fact | None:
    source, result = step.inputs[0], step.outputs[0]
    same_elements = math.prod(source.small) == math.prod(result.small)
    if isinstance(fact, Pointer):
        in_order = same_elements and step.name != "transpose"
        return Pointer(fact.target, fact.reach, fact.every and in_order)
    if isinstance(fact, Integers) and not same_elements:
        return Integers(result, fact.natural, fact.bound)
    if isinstance(fact, Positions):
        return fact if source.sizes(source.growing[0]) == result.sizes(result.growing[0]) else None
    return fact if isinstance(fact, Constant | Integers) else None


def _converted(step: PairedStep, fact: Fact | None) -> Fact | None:
    source, result = step.inputs[0], step.outputs[0]
    if is_integer(source) and is_integer(result) and result.dtype.itemsize >= 4:
        return fact
    if isinstance(fact, Constant):
        return Constant(None)  # The same everywhere, though no longer of a known value.
    return None


def _arithmetic(name: str, result: PairedValue, left: Track, right: Track) -> Fact | None:
    if name in ("add", "mul", "max") and not isinstance(left.fact, Pointer | Integers):
        left, right = right, left
    fact, number = left.fact, _number(right)
    if name == "lt" and number == 0 and _natural(fact):
        return Constant(False)
    if name == "max" and number == 0:
        # Sorting and counting treat a negative expert number alike: as the first.
        return Integers(fact.origin, True, fact.bound) if isinstance(fact, Integers) else None
    if name == "rem" and number and number > 0 and _natural(fact) and not isinstance(fact, Pointer):
        return Integers(result, True, number)
    if not isinstance(fact, Pointer) or fact.target.shuffle:
        return None
    outer, inner = fact.target.outer, int(fact.target.inner)
    if name == "add" and (bound := _bound(right.fact)) and not right.pending:
        reach = fact.reach + bound - 1
        return Pointer(fact.target, reach) if reach <= inner else None
    if not number or number < 0:
        return None
    if name == "mul":
        return Pointer(Layout(outer, inner * number), (fact.reach - 1) * number + 1)
    if name == "div" and inner % number == 0:
        return Pointer(Layout(outer, inner // number), (fact.reach - 1) // number + 1)
    return None


def drops_the_sample(name: str, tracks: Sequence[Track]) -> bool:
    """Whether this is a pointer modulo part of its stride, which is the same for every sample."""
    if name != "rem" or not isinstance(tracks[0].fact, Pointer) or tracks[0].fact.target.shuffle:
        return False
    number = _number(tracks[1])
    return bool(number) and tracks[0].fact.target.inner % (number or 1) == 0


def fact_of(step: PairedStep, name: str, tracks: Sequence[Track]) -> Fact | None:
    """For a step with one result. `name` is what the step computes."""
    (result,) = step.outputs
    if name in _MOVES:
        return _moved(step, tracks[0].fact)
    if name == "convert_element_type":
        return _converted(step, tracks[0].fact)
    if name == "cumsum" and isinstance(counts := tracks[0].fact, Counts):
        forwards = not counts.running and not step.node.params["reverse"]
        return Counts(counts.origin, running=True) if forwards else None
    if name == "iota" and is_integer(result):
        return Integers(result, True, result.small[step.node.params["dimension"]])
    if name in ("argmax", "argmin"):
        (axis,) = step.node.params["axes"]
        return Integers(
            result, True, None if axis in step.inputs[0].growing else step.inputs[0].small[axis]
        )
    if name == "concatenate" and is_integer(result) and all(x.small[-1] == 1 for x in step.inputs):
        joins_columns = step.node.params["dimension"] == len(result.small) - 1
        return Columns(tuple(tracks)) if joins_columns else None
    if len(tracks) == 2 and all(map(is_integer, step.inputs)):
        return _arithmetic(name, result, *tracks)
    return None


def wraps_negative_indices(select: PairedStep) -> bool:
    """Recognises `where(i < 0, i + size, i)`, which indexing applies to every index."""
    if len(select.inputs) != 3:
        return False
    test, index, wrapped = select.inputs
    if not (test.maker and wrapped.maker) or (test.maker.name, wrapped.maker.name) != ("lt", "add"):
        return False
    zero, size = test.maker.inputs[1], wrapped.maker.inputs[1]
    if not (zero.constants and size.constants) or as_numpy(zero.constants[0]).any():
        return False
    return all(
        value is index or bool(value.constants and index.constants)
        for value in (test.maker.inputs[0], wrapped.maker.inputs[0])
    )
