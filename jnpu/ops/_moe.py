"""Sorting tokens by expert, and combining what the experts make of them.

What only moves rows is plain JAX, so the audit follows it as it does a user's own routing.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .._axes import Action, Axes
from .._chips.device import Device
from .._dtypes import BOOL, F32, I32, Spec
from .._errors import ArgumentError, whole_number
from .._numerics.elementwise import fused
from .._numerics.rounding import flush, widen_flushed
from .._order.hints import materialize
from .._order.order import Order
from .._order.row_blocks import in_row_blocks
from .._plan.plan import Plan, Signature, Stage
from .._plan.promises import Claim
from .._plan.routing import route_op
from ._call import call_op
from ._elementwise import add_tangents, cast, compute
from ._kernels import finish, offered_route, require_modelled
from ._op import Arrays, Context, Op, Specs, Tangents, broadcast
from ._sum import unbroadcast


@dataclasses.dataclass(frozen=True)
class Combine(Op):
    """Adds `rows[..., k, H]` along `k`, each times its weight `[..., k, 1]` if there are any."""

    dtype: np.dtype

    name = "moe_unpermute"

    def check(self, device: Device, operands: Specs) -> Signature:
        *batch, _, width = broadcast(*(x.shape for x in operands))
        route = offered_route(self.name, "moe", operands[0].dtype, device)
        return Signature(Spec((*batch, 1, width), self.dtype), route)

    def stages(self, device: Device, operands: Specs) -> tuple[Stage, ...]:
        cause = "One core adds a token's choices in their order."
        basis = device.soc.basis("promises.moe")
        terms = operands[0].shape[-2]
        return (Stage(terms, (Order(),), name="the choices", cause=cause, basis=basis),)

    def claim(self, device: Device, operands: Specs) -> Claim | None:
        return Claim("moe", operands[0].shape[-2])

    def axes(self, operands: Specs) -> Axes:
        return Axes.aligned([len(x.shape) for x in operands], [-2], Action.SUM)

    def kernel(self, plan: Plan, operands: Arrays, key: Array | None) -> Array:
        if not operands[0].shape[-2]:
            return jnp.zeros((), self.dtype)
        return in_row_blocks(functools.partial(self._of_tokens, plan), operands, plan.output, -3)

    def _of_tokens(self, plan: Plan, rows: Array, weights: Array | None = None) -> Array:
        terms = widen_flushed(rows)
        if weights is not None:
            # A weight of 0 skips its row, even a NaN. Adding -0 changes nothing.
            is_first = lax.broadcasted_iota(I32, weights.shape, rows.ndim - 2) == 0
            skipped = jnp.where(is_first, F32.type(0), F32.type(-0.0))
            terms = jnp.where(widen_flushed(weights) == 0, skipped, fused("mul", rows, weights))
        # Unlike other sums, this chain starts at its first term, and so can end at -0.
        choices = jnp.unstack(materialize(terms), axis=-2)
        total = functools.reduce(lambda a, b: flush(a + b), choices)
        return finish(plan, jnp.expand_dims(total, -2))

    def jvp(self, context: Context, result: Array, operands: Arrays, tangents: Tangents) -> Array:
        terms = [
            self(context, *operands[:position], tangent, *operands[position + 1 :])
            for position, tangent in enumerate(tangents)
            if tangent is not None
        ]
        return add_tangents(context, result, *terms)

    def transpose(
        self, context: Context, cotangent: Array, position: int, operands: Sequence[Any]
    ) -> Array:
        gradient = cast(context, cotangent, F32)
        if len(operands) == 2:
            gradient = compute(context, "mul", gradient, cast(context, operands[1 - position], F32))
        like = operands[position]
        gradient = jnp.broadcast_to(gradient, broadcast(gradient.shape, like.shape))
        return unbroadcast(context, gradient, like)


@dataclasses.dataclass(frozen=True)
class Repeat(Op):
    """Copies `tokens[..., 1, H]` for each choice. Its gradient adds them as `Combine` does."""

    choices: int

    name = "moe_permute"

    def check(self, device: Device, operands: Specs) -> Signature:
        (x,) = operands
        output = Spec((*x.shape[:-2], self.choices, x.shape[-1]), x.dtype)
        return Signature(output, route_op("gather", x.dtype, device))

    def retyped(self, dtype: np.dtype) -> Op | None:
        return None

    def axes(self, operands: Specs) -> Axes:
        return Axes.aligned([len(operands[0].shape)], [-2])

    def kernel(self, plan: Plan, operands: Arrays, key: Array | None) -> Array:
        return operands[0]

    def jvp(self, context: Context, result: Array, operands: Arrays, tangents: Any) -> Array:
        return self(context, tangents[0])

    def transpose(
        self, context: Context, cotangent: Array, position: int, operands: Sequence[Any]
    ) -> Array:
        return unbroadcast(context, Combine(cotangent.dtype)(context, cotangent), operands[0])


def _check_choices(name: str, rows: Array, choices: Array | None) -> None:
    if choices is None or (rows.ndim, choices.ndim) != (2, 2) or choices.dtype.kind not in "iu":
        raise ArgumentError(f"{name} takes a matrix of rows, and integers [tokens, choices].")


def sort_by_expert(context: Context, tokens: Array, experts: Array) -> tuple[Array, Array, Array]:
    """The sorted rows; for each row, its slot `token * k + choice`; and for each slot, its row."""
    _check_choices("moe_permute", tokens, experts)
    if len(tokens) != len(experts):
        raise ArgumentError(f"There are {len(tokens)} tokens, but experts for {len(experts)}.")
    slots = jnp.argsort(experts.ravel(), stable=True).astype(I32)
    places = jnp.argsort(slots, stable=True).astype(I32)
    copies = Repeat(experts.shape[1])(context, tokens[:, None])
    copies = lax.reshape(copies, (experts.size, tokens.shape[1]))
    return _rows_at(copies, slots, lax.GatherScatterMode.PROMISE_IN_BOUNDS), slots, places


def _rows_at(rows: Array, places: Array, mode: lax.GatherScatterMode) -> Array:
    """Each row is taken once at most, so the gradient has nothing to add."""
    if 0 in (len(rows), places.size):
        return jnp.zeros((*places.shape, rows.shape[1]), rows.dtype)
    numbers = lax.GatherDimensionNumbers((places.ndim,), (0,), (0,))
    sizes = (1, rows.shape[1])
    return lax.gather(
        rows, places[..., None], numbers, sizes, unique_indices=True, mode=mode, fill_value=0
    )


def _permute(context: Context, tokens: Array, experts: Array, *, count: int) -> tuple[Array, ...]:
    rows, _, places = sort_by_expert(context, tokens, experts)
    sizes = jnp.bincount(experts.ravel(), length=count).astype(I32)
    return rows, lax.reshape(places, experts.shape), sizes


def moe_permute(
    tokens: ArrayLike, experts: ArrayLike, num_experts: int, *, device: Device
) -> tuple[Array, ...]:
    """Sorts a copy of each token for each of its choices by expert, stably.

    Gives `rows[N * k, H]`, the `places[N, k]` for `moe_unpermute`, and the `group_sizes` for
    `grouped_matmul`.

    Args:
        tokens: `[N, H]`.
        experts: `[N, k]`, integers.
        num_experts: how many there are. Choices of a higher number go last, in no group.
        device: the chip.

    Example:
        >>> import jnpu, numpy as np
        >>> tokens, experts = np.float16([[10], [20]]), [[2, 0], [0, 1]]
        >>> rows, places, sizes = jnpu.ops.moe_permute(tokens, experts, 3, device=jnpu.Device("a5"))
        >>> print(rows.ravel(), places.tolist(), sizes)
        [10. 20. 20. 10.] [[3, 0], [1, 2]] [2 1 1]
    """
    count = whole_number("num_experts", num_experts, least=1)
    return call_op(_permute, device, None, tokens, experts, count=count)


def _unpermute(context: Context, rows: Array, places: Array, weights: Array | None) -> Array:
    _check_choices("moe_unpermute", rows, places)
    if weights is not None and weights.shape != places.shape:
        raise ArgumentError(f"weights must have the shape {places.shape}, not {weights.shape}.")
    require_modelled(rows.dtype)
    fills = lax.GatherScatterMode.FILL_OR_DROP
    chosen = _rows_at(rows, places, fills)
    is_present = _rows_at(jnp.ones((len(rows), 1), BOOL), places, fills)
    if weights is None:
        weights = jnp.ones(places.shape, rows.dtype)
    require_modelled(weights.dtype)
    return Combine(rows.dtype)(context, chosen, jnp.where(is_present, weights[..., None], 0))[:, 0]


def moe_unpermute(
    rows: ArrayLike, places: ArrayLike, weights: ArrayLike | None = None, *, device: Device
) -> Array:
    """Adds each token's weighted rows in the order of its choices, in float32.

    A choice is skipped if its weight is 0 or its place is past the rows.

    Args:
        rows: `[M, H]`.
        places: `[N, k]`, as `moe_permute` gives them. No two may be the same row.
        weights: `[N, k]`; ones by default.
        device: the chip.

    Example:
        >>> import jnpu, numpy as np
        >>> rows, weights = np.float16([[8], [4]]), np.float16([[0.5, 0.25]])
        >>> print(jnpu.ops.moe_unpermute(rows, [[1, 0]], weights, device=jnpu.Device("910b")))
        [[4.]]
    """
    return call_op(_unpermute, device, None, rows, places, weights)
