"""Runs a blamed op on inputs that are built to make a change of order visible."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import jax
import numpy as np

from .. import ops
from .._axes import Labels
from .._chips.device import Device
from .._compare import Comparison, compare
from .._dtypes import BF16, F32, Spec, is_float
from .._errors import LimitError
from ..ops._call import run_key
from ..ops._op import Context, Op
from .orders import Disagreement, Side
from .uses import Use

_ATTEMPTS = 64
_MOST_ELEMENTS = 2**27
_MOST_PRODUCTS = 2**36
_SAMPLE_SUMS = 256


@dataclasses.dataclass(frozen=True, repr=False)
class Witness:
    """Two results that would be equal if the promise held.

    Attributes:
        description: what was run.
        left, right: the results.
        comparison: how they differ.

    Example:
        >>> import jax, jnpu
        >>> x = jax.ShapeDtypeStruct((4, 40000), "float32")
        >>> report = jnpu.audit(lambda x: x.sum(1), x, device=jnpu.Device("910b", 2))
        >>> witness = report.findings[0].witness()
        >>> witness.description, witness.differs
        ('sum of f32[2,40000], one sample at sizes 1 and 2', True)
    """

    description: str
    left: np.ndarray
    right: np.ndarray
    comparison: Comparison

    @property
    def differs(self) -> bool:
        return not self.comparison.equal

    def __repr__(self) -> str:
        lines = [f"{self.description}: {self.comparison}"]
        if (index := self.comparison.first_index) is not None:
            for value in (np.asarray(self.left[index]), np.asarray(self.right[index])):
                pattern = value.view(f"u{value.itemsize}")
                lines.append(f"  0x{pattern:0{2 * value.itemsize}x} = {float(value)!r}")
        return "\n".join(lines)


def _cancelling(
    rng: np.random.Generator, spec: Spec, axis: int, seed: int, sign: int
) -> np.ndarray:
    """Each value meets its twin times `sign` along `axis`, so only rounding errors remain.

    Arrays with one `seed` have their twins in the same places.
    """
    length = spec.shape[axis]
    shape = (*np.delete(spec.shape, axis), (length + 1) // 2)
    half = np.ldexp(rng.standard_normal(shape, F32), rng.integers(-10, 5, shape, np.int8))
    if length % 2 and length > 1:
        # The term without a twin is far smaller than the others, so that it hides nothing.
        half[..., -1] *= 2.0**-12
    if seed % 4 == 3:
        sign = 1  # Where a sum is nearly exact, cancelling hides what little it rounds.
    places = np.random.default_rng(seed).permutation(length)
    values = np.concatenate([half, sign * half], -1)[..., places]
    return np.moveaxis(values, -1, axis).astype(spec.dtype)


class _Trial:
    """Runs one sample's inputs as each side of a disagreement does."""

    def __init__(self, use: Use, found: Disagreement) -> None:
        assert use.op is not None
        self.use = use
        self.found = found
        self.races = found.sides[0].stage.races
        self.op, largest = use.op.for_witness(use.specs(use.sizes.large)[:-1])
        self.specs = [use.op.for_witness(side.specs[:-1])[1] for side in found.sides]
        self.axes = self.op.axes(largest)
        # For each operand, the axes that grow; along the others it may be broadcast.
        self.growing = [
            [
                axis
                for axis, label in enumerate(labels)
                if label in use.growing and spec.shape[axis] > 1
            ]
            for spec, labels in zip(largest, self.axes.inputs)
        ]

    def _one_sample(self, position: int, rng: np.random.Generator, seed: int) -> np.ndarray:
        labels = self.axes.inputs[position]
        first = self.specs[0][position]
        shape = list(first.shape)
        for axis in () if self.races else self.growing[position]:
            if labels[axis] not in self.use.summed:
                layout = self.use.layout(labels[axis])
                shape[axis] = int(layout.outer * layout.inner)
        spec = Spec(tuple(shape), first.dtype)
        if not is_float(spec.dtype):
            # Every key is visible, and every index is the same.
            return np.full(spec.shape, spec.dtype.kind == "b", spec.dtype)
        summed = [axis for axis, label in enumerate(labels) if label in self.axes.actions]
        if self.op.linear and summed:
            longest = max(summed, key=shape.__getitem__)
            return _cancelling(rng, spec, longest, seed, sign=1 if position else -1)
        return rng.standard_normal(spec.shape, F32).astype(spec.dtype)

    def _grown(self, x: np.ndarray, position: int, shape: Sequence[int], side: Side) -> np.ndarray:
        """Copies of the sample along the kept axes, and masked terms along the summed ones."""
        for axis in self.growing[position]:
            label = self.axes.inputs[position][axis]
            if label in self.use.summed:
                widths = [(0, 0)] * x.ndim
                widths[axis] = (side.padding, shape[axis] - x.shape[axis] - side.padding)
                x = np.pad(x, widths, constant_values=np.asarray(self.op.masked_term, x.dtype))
            else:
                outer, inner = map(int, self.use.layout(label)[:2])
                run, place = np.divmod(np.arange(shape[axis]), shape[axis] // outer)
                x = x.take(run * inner + place % inner, axis)
        return x

    def _own_part(self, result: np.ndarray, labels: Labels, side: Side) -> np.ndarray:
        shorter = self.found.sides[0].specs[-1].shape
        for axis in self.use.output.axes:
            if labels[axis] in self.use.summed:
                indices = side.padding + np.arange(shorter[axis])
            else:
                outer, inner = map(int, self.use.layout(labels[axis])[:2])
                sample = side.sample if labels[axis] == side.along else 0
                runs = np.arange(outer) * (result.shape[axis] // outer) + sample * inner
                indices = np.add.outer(runs, np.arange(inner)).ravel()
            result = result.take(indices, axis)
        return result

    def run(self, seed: int) -> list[np.ndarray]:
        rng = np.random.default_rng(seed)
        inputs = [self._one_sample(position, rng, seed) for position in range(len(self.growing))]
        inputs = self.op.witness_inputs(inputs, rng)
        if self.races:
            contexts = [Context(self.use.device, key=run_key(2 * seed + run)) for run in (0, 1)]
            return [np.asarray(self.op(context, *jax.device_put(inputs))) for context in contexts]
        results = []
        for side, specs in zip(self.found.sides, self.specs):
            grown = [self._grown(x, i, specs[i].shape, side) for i, x in enumerate(inputs)]
            result = np.asarray(self.op(Context(self.use.device), *jax.device_put(grown)))
            results.append(self._own_part(result, self.axes.outputs[0], side))
        return results

    def run_orders(self, seed: int) -> list[np.ndarray]:
        """Some sums of such products, in each side's order."""
        rng = np.random.default_rng(seed)
        live = self.found.sides[0].stage.terms
        a, b = (
            _cancelling(rng, Spec((_SAMPLE_SUMS, live), BF16), -1, seed, sign) for sign in (-1, 1)
        )
        results = []
        for run, (side, order) in enumerate(zip(self.found.sides, self.found.orders)):
            after = side.stage.terms - live - side.padding
            terms = np.pad(a.astype(F32) * b.astype(F32), [(0, 0), (side.padding, after)])
            total = ops.sum(terms, -1, device=self.use.device, order=order, key=2 * seed + run)
            results.append(np.asarray(total))
        return results


def _what_differs(left: Side, right: Side) -> str:
    if left.stage.races:
        return "in two runs"
    if right.padding:
        return "with and without padding in front"
    if right.sample:
        return f"on copies of one sample, rows 0 and {right.sample}"
    if left.size == right.size:
        return "one token alone and among the others"
    return f"one sample at sizes {left.size} and {right.size}"


def witness(use: Use, found: Disagreement) -> Witness:
    trial = _Trial(use, found)
    left, right = found.sides
    call = f"{use.name} of {', '.join(map(str, right.specs[:-1]))}"
    description = f"{call}, {_what_differs(left, right)}"
    elements = max(math.prod(spec.shape) for spec in right.specs)
    products = math.prod(right.specs[-1].shape) * right.stage.terms if trial.op.multiplies else 0
    too_large = elements > _MOST_ELEMENTS or products > _MOST_PRODUCTS
    ways = [] if too_large else [(description, trial.run)]
    if trial.op.linear and trial.op.multiplies and left.stage.variant == right.stage.variant:
        reason = "is too large to run" if too_large else "rounds the change away on these inputs"
        stand_in = f"{call} {reason}, so {_SAMPLE_SUMS} sums were added in both orders"
        ways.append((stand_in, trial.run_orders))
    if not ways:
        raise LimitError(f"A witness for {call} is past the size limit. Audit smaller shapes.")
    for (description, run), seed in itertools.product(ways, range(_ATTEMPTS)):
        first, second = run(seed)
        found_witness = Witness(description, first, second, compare(first, second))
        if found_witness.differs:
            break
    return found_witness


def neighbours_witness(op: Op, device: Device, spec: Spec, axis: int) -> Witness:
    """Runs an op of one operand twice, with larger values after the first item along `axis`."""
    usual = np.random.default_rng(0).standard_normal(spec.shape, F32)
    larger = usual.copy()
    np.moveaxis(larger, axis, 0)[1:] *= 3
    first, second = (
        np.asarray(op(Context(device), jax.device_put(x.astype(spec.dtype)))).take(0, axis)
        for x in (usual, larger)
    )
    description = f"{op.name} of {spec}, one token beside two sets of others"
    return Witness(description, first, second, compare(first, second))
