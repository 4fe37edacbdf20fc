"""The triangular solve that linear attention uses."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from .._axes import Action, Axes
from .._chips.device import Device
from .._dtypes import I32, Spec
from .._errors import ArgumentError, DtypeError
from .._numerics.elementwise import fused
from .._order.additions import load_term
from .._order.order import Order
from .._plan.plan import Plan, Signature, Stage
from .._plan.promises import Claim
from .._plan.routing import route_op
from ._call import call_op, with_rank
from ._elementwise import add_tangents
from ._kernels import finish, require_modelled
from ._matmul import Matmul
from ._op import Arrays, Context, Op, Specs, Tangents, broadcast
from ._sum import unbroadcast


@dataclasses.dataclass(frozen=True)
class LowerSolve(Op):
    """Solves `a[..., N, N] @ x = b[..., N, M]`, reading only the lower triangle of `a`."""

    unit_diagonal: bool

    name = "solve_triangular"

    def check(self, device: Device, operands: Specs) -> Signature:
        a, b = operands
        require_modelled(a.dtype)
        if a.dtype != b.dtype:
            raise DtypeError("a and b must have one dtype. Cast them.")
        if not a.shape[-2] == a.shape[-1] == b.shape[-2]:
            raise ArgumentError("The shapes must be a[..., N, N] and b[..., N, M].")
        output = Spec((*broadcast(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]), b.dtype)
        return Signature(output, route_op("other", a.dtype, device))

    def stages(self, device: Device, operands: Specs) -> tuple[Stage, ...]:
        cause = "Substitution takes each unknown's rounded product off the later rows in turn."
        terms = operands[0].shape[-1]
        return (Stage(terms, (Order(),), name="a row", cause=cause, basis="assumed"),)

    def claim(self, device: Device, operands: Specs) -> Claim | None:
        return None  # Each output has its own short sum.

    def axes(self, operands: Specs) -> Axes:
        rank = len(operands[0].shape)
        return Axes.trailing(rank, ("ij", "im"), "im", i=Action.OTHER, j=Action.OTHER)

    def kernel(self, plan: Plan, operands: Arrays, key: Array | None) -> Array:
        a, b = map(load_term, operands)
        size = a.shape[-1]
        row_numbers = lax.iota(I32, size)[:, None]

        def eliminate(j: Array, rest: Array) -> Array:
            column = lax.dynamic_index_in_dim(a, j, -1)
            unknown = lax.dynamic_index_in_dim(rest, j, -2)
            if not self.unit_diagonal:
                unknown = fused("div", unknown, lax.dynamic_index_in_dim(column, j, -2))
            later = fused("sub", rest, fused("mul", column, unknown))
            return jnp.where(row_numbers > j, later, jnp.where(row_numbers == j, unknown, rest))

        b = jnp.broadcast_to(b, (*broadcast(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]))
        return finish(plan, lax.fori_loop(0, size, eliminate, b))

    def jvp(self, context: Context, result: Array, operands: Arrays, tangents: Tangents) -> Array:
        da, db = tangents
        moved = None
        if da is not None:
            read_part = jnp.tril(da, -1 if self.unit_diagonal else 0)
            moved = Matmul(False, result.dtype)(context, read_part, jnp.negative(result))
        return self(context, operands[0], add_tangents(context, result, db, moved))

    def transpose(
        self, context: Context, cotangent: Array, position: int, operands: Sequence[Any]
    ) -> Array:
        a, b = operands
        return unbroadcast(context, _upper_solve(context, self, a.mT, cotangent), b)


def _upper_solve(context: Context, op: LowerSolve, a: Array, b: Array) -> Array:
    """Read backwards, an upper triangle is a lower one."""
    return jnp.flip(op(context, jnp.flip(a, (-2, -1)), jnp.flip(b, -2)), -2)


def solve(context: Context, a: Array, b: Array, *, lower: bool, unit_diagonal: bool) -> Array:
    if min(a.ndim, b.ndim) < 2:
        raise ArgumentError(f"solve_triangular takes matrices, not {Spec.of(a)} and {Spec.of(b)}.")
    rank = max(a.ndim, b.ndim)
    op = LowerSolve(unit_diagonal)
    a, b = with_rank(a, rank), with_rank(b, rank)
    return op(context, a, b) if lower else _upper_solve(context, op, a, b)


def solve_triangular(
    a: ArrayLike, b: ArrayLike, *, device: Device, lower: bool = True, unit_diagonal: bool = False
) -> Array:
    """The `x` of `a @ x = b`, by substitution in float32. The order is assumed.

    Args:
        a: `[..., N, N]`. Only one triangle is read.
        b: `[..., N, M]`.
        device: the chip.
        lower: which triangle.
        unit_diagonal: take the diagonal to hold ones.

    Example:
        >>> import jnpu, numpy as np
        >>> a, b = np.float32([[2, 0], [1, 1]]), np.float32([[4], [3]])
        >>> print(jnpu.ops.solve_triangular(a, b, device=jnpu.Device("950")).ravel())
        [2. 1.]
    """
    return call_op(solve, device, None, a, b, lower=bool(lower), unit_diagonal=bool(unit_diagonal))
