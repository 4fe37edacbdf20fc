"""Runs a blamed op on inputs that are built to make a change of order visible."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .. import ops
from .._compare import Comparison, compare
from .._dtypes import BF16, F32, Spec, is_float
from .._errors import LimitError
from ..ops._call import run_key
from ..ops._primitive import Launch
from .lanes import Lane
from .orders import Disagreement, Use

_ATTEMPTS = 64
_MOST_ELEMENTS, _MOST_PRODUCTS = 2**27, 2**36


@dataclasses.dataclass(frozen=True, repr=False)
class Witness:
    """Two results that would be equal if the promise held: `left` and `right`, as `description` says."""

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
                lines.append(
                    f"  0x{value.view(f'u{value.itemsize}'):0{2 * value.itemsize}x} = {float(value)!r}"
                )
        return "\n".join(lines)


def _cancelling(
    rng: np.random.Generator, spec: Spec, axis: int, shuffle_seed: int, sign: int
) -> np.ndarray:
    """Each value meets its twin times `sign` along `axis`, so that only rounding errors remain of the sum."""
    length = spec.shape[axis]
    shape = (*np.delete(spec.shape, axis), (length + 1) // 2)
    half = np.ldexp(rng.standard_normal(shape, F32), rng.integers(-10, 5, shape, np.int8))
    if length % 2:
        half[..., -1] = 0
    order = np.random.default_rng(shuffle_seed).permutation(length)
    return np.moveaxis(np.concatenate([half, sign * half], -1)[..., order], -1, axis).astype(
        spec.dtype
    )


def _inputs(use: Use, specs: list[Spec], seed: int) -> list[np.ndarray]:
    rng, mixed = np.random.default_rng(seed), use.op.mixes(*specs, **use.options)
    cancels = use.op.name in ("jnpu_matmul", "jnpu_sum", "jnpu_cumsum")

    def one(position: int, spec: Spec) -> np.ndarray:
        if not is_float(spec.dtype):
            return np.full(
                spec.shape, spec.dtype.kind == "b", spec.dtype
            )  # Every key visible, every index the same.
        if cancels and mixed[position]:
            longest = max(mixed[position], key=lambda axis: spec.shape[axis])
            return _cancelling(rng, spec, longest, seed, 1 if position else -1)
        # A softmax has nothing to cancel, and its order does not depend on the dtype.
        return rng.standard_normal(spec.shape, F32).astype(
            F32 if use.op.name == "jnpu_softmax" else spec.dtype
        )

    return [one(position, spec) for position, spec in enumerate(specs)]


def _by_sample(x: np.ndarray, lane: Lane, batch: int) -> np.ndarray:
    """Gives the sample number its own axis, after `lane.axis`."""
    inner = lane.inner or x.shape[lane.axis] // batch
    return x.reshape(*x.shape[: lane.axis], -1, batch, inner, *x.shape[lane.axis + 1 :])


def _copies(x: np.ndarray, lane: Lane | None, batch: int) -> np.ndarray:
    if lane is None:
        return x
    repeated = np.repeat(_by_sample(x, lane, 1), batch, lane.axis + 1)
    return repeated.reshape(*x.shape[: lane.axis], -1, *x.shape[lane.axis + 1 :])


def _runner(use: Use, found: Disagreement, axis: str) -> tuple[str, Callable[[int, int], Any]]:
    """A description, and `run(seed, side)` for sides 0 and 1."""
    specs, (first, second) = use.specs(found.sizes[1]), found.sizes
    options = use.options | ({"dtype": F32} if use.op.name == "jnpu_conv" else {})
    shapes = f"{use.name} of {', '.join(map(str, specs[:-1]))}"
    products = (
        math.prod(specs[-1].shape)
        * found.stages[0].terms
        * (use.op.name in ("jnpu_matmul", "jnpu_attention"))
    )
    elements = max(math.prod(spec.shape) for spec in specs)

    def run_orders(seed: int, side: int) -> Any:
        spec, rng = Spec((256, found.stages[0].terms), BF16), np.random.default_rng(seed)
        a, b = (_cancelling(rng, spec, -1, seed, sign).astype(F32) for sign in (-1, 1))
        return ops.sum(a * b, -1, device=use.device, order=found.orders[side], out_dtype=F32)

    def run_twice(seed: int, side: int) -> Any:
        return use.op(
            Launch(use.device, 0, run_key(2 * seed + side)),
            *jax.device_put(_inputs(use, specs[:-1], seed)),
            **options,
        )

    def run_sample(seed: int, side: int) -> Any:
        assert use.lane
        size = found.sizes[side]
        operands = [
            _copies(x, lane, size)
            for x, lane in zip(_inputs(use, use.specs(1)[:-1], seed), use.lanes)
        ]
        result = np.asarray(use.op(Launch(use.device), *jax.device_put(operands), **options))
        return (
            _by_sample(result, use.lane, size)
            .take(found.samples[side], use.lane.axis + 1)
            .reshape(use.specs(1)[-1].shape)
        )

    if elements > _MOST_ELEMENTS or products > _MOST_PRODUCTS:
        if use.op.name != "jnpu_matmul":
            raise LimitError(
                f"A witness for {shapes} is past the size limit. Audit a shorter sequence."
            )
        return (
            f"{shapes} is too large to run, so 256 of its sums were added in both orders",
            run_orders,
        )
    if found.stages[0].races:
        return f"{shapes}, in two runs", run_twice
    if axis == "position":
        return f"{shapes}, on copies of one sample, rows 0 and {found.samples[1]}", run_sample
    return f"{shapes}, one sample in batches of {first} and {second}", run_sample


def witness(use: Use, found: Disagreement, axis: str) -> Witness:
    description, run = _runner(use, found, axis)
    for seed in range(_ATTEMPTS):
        left, right = (np.asarray(run(seed, side)) for side in (0, 1))
        if not (comparison := compare(left, right)).equal:
            break
    return Witness(description, left, right, comparison)
