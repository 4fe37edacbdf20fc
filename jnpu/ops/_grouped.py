"""The grouped matmul of a mixture of experts, and the gradient of its weights."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from .._axes import Action, Axes
from .._chips.device import Device
from .._dtypes import F32, I32, Spec, as_dtype
from .._errors import ArgumentError, DtypeError
from .._order.axes import pad_axis
from .._order.cube import contract
from .._order.hints import read_slice
from .._order.order import cdiv, power_of_two_at_least
from .._plan.cube import cube_format
from .._plan.matmul import uncut_stage
from .._plan.plan import Plan, Signature, Stage
from .._plan.promises import Claim
from .._plan.routing import route_op
from ._call import call_op
from ._elementwise import add_tangents, cast
from ._kernels import cube_load, each_launch, finish, require_modelled
from ._op import Arrays, Context, Op, Specs, Tangents, broadcast
from ._sum import unbroadcast

_TILE_ROWS = (4, 256)


def _check_floats(a: Spec, b: Spec) -> None:
    require_modelled(a.dtype)
    if a.dtype != b.dtype:
        raise DtypeError(f"The operands must have one dtype, not {a.dtype} and {b.dtype}.")


def _bounds(ends: Array, rows: int) -> tuple[Array, Array]:
    """Where each group starts and ends, kept in order and within the rows."""
    ends = lax.cummax(jnp.clip(ends, 0, rows).astype(I32))
    return jnp.concatenate([jnp.zeros(1, I32), ends[:-1]]), ends


@dataclasses.dataclass(frozen=True)
class GroupedMatmul(Op):
    """Takes `x[..., M, K]`, `w[..., G, K, N]` and the running totals of the groups, `[..., G]`.

    Attributes:
        transposed: whether `w` is `[..., G, N, K]`.
    """

    transposed: bool
    dtype: np.dtype

    name = "grouped_matmul"
    multiplies = True

    def check(self, device: Device, operands: Specs) -> Signature:
        x, w, ends = operands
        _check_floats(x, w)
        require_modelled(self.dtype)
        depth, columns = w.shape[-2:][:: -1 if self.transposed else 1]
        if x.shape[-1] != depth or ends.shape[-1] != w.shape[-3]:
            raise ArgumentError("The shapes must be x[M, K], w[groups, K, N] and sizes[groups].")
        batch = broadcast(x.shape[:-2], w.shape[:-3], ends.shape[:-1])
        output = Spec((*batch, x.shape[-2], columns), self.dtype)
        return Signature(output, route_op("matmul", x.dtype, device))

    def stages(self, device: Device, operands: Specs) -> tuple[Stage, ...]:
        x = operands[0]
        return (uncut_stage(device.soc, cube_format("matmul", x.dtype, device), x.shape[-1]),)

    def claim(self, device: Device, operands: Specs) -> Claim | None:
        return Claim("grouped_matmul", operands[0].shape[-1])

    def axes(self, operands: Specs) -> Axes:
        leading = range(len(operands[0].shape) - 2)
        inputs = ("mk", "gnk" if self.transposed else "gkn", "g")
        actions = {"m": Action.GROUPS, "k": Action.SUM, "g": Action.OTHER}
        labels = tuple((*leading, *letters) for letters in inputs)
        return Axes(labels, ((*leading, "m", "n"),), dict(actions.items()))

    def kernel(self, plan: Plan, operands: Arrays, key: Array | None) -> Array:
        dtype = operands[0].dtype
        load = cube_load(plan.device, cube_format("matmul", dtype, plan.device), dtype)

        def one_launch(x: Array, w: Array, ends: Array) -> Array:
            """Each group is cut into tiles of rows, so the cost follows the rows alone."""
            rows, groups = x.shape[0], w.shape[0]
            usual_load = power_of_two_at_least(cdiv(rows, max(groups, 1))) // 2
            height = int(np.clip(usual_load, *_TILE_ROWS))
            starts, ends = _bounds(ends, rows)
            tiles = cdiv(ends - starts, height)
            tile_ends = jnp.cumsum(tiles, dtype=I32)
            x = pad_axis(x, 0, rows + height)

            def fill_tile(tile: Array, out: Array) -> Array:
                # A group's last tile reaches into the next group, whose tiles then overwrite it.
                group = jnp.sum(tile_ends <= tile, dtype=I32)
                first = starts[group] + (tile - tile_ends[group] + tiles[group]) * height
                own_rows = read_slice(x, [first, 0], (height, x.shape[1]))
                weights = read_slice(w, [group, 0, 0], (1, *w.shape[1:]))[0]
                product = contract(own_rows, weights, plan.stages[0], load, self.transposed)
                return lax.dynamic_update_slice(out, product, [first, np.int32(0)])

            empty = jnp.zeros((rows + height, plan.output.shape[-1]), F32)
            out = lax.fori_loop(np.int32(0), tile_ends[-1], fill_tile, empty)[:rows]
            return jnp.where(lax.iota(I32, rows)[:, None] < ends[-1], out, 0)

        if 0 in operands[1].shape:
            return jnp.zeros((), self.dtype)
        return finish(plan, each_launch(one_launch, operands, ranks=(2, 3, 1)))

    def jvp(self, context: Context, result: Array, operands: Arrays, tangents: Tangents) -> Array:
        x, w, ends = operands
        dx, dw, _ = tangents
        left = None if dx is None else self(context, dx, w, ends)
        right = None if dw is None else self(context, x, dw, ends)
        return add_tangents(context, result, left, right)

    def transpose(
        self, context: Context, cotangent: Array, position: int, operands: Sequence[Any]
    ) -> Array:
        x, w, ends = operands
        cotangent = cast(context, cotangent, x.dtype)
        if position == 0:
            gradient = GroupedMatmul(not self.transposed, x.dtype)(context, cotangent, w, ends)
            return unbroadcast(context, gradient, x)
        left, right = (cotangent, x) if self.transposed else (x, cotangent)
        return unbroadcast(context, GroupedGradient(w.dtype)(context, left, right, ends), w)


@dataclasses.dataclass(frozen=True)
class GroupedGradient(Op):
    """For each group of the rows of `a[..., M, K]` and `b[..., M, N]`, their `a.T @ b`."""

    dtype: np.dtype

    name = "grouped_matmul_backward"
    multiplies = True
    orders_its_outputs = False

    def check(self, device: Device, operands: Specs) -> Signature:
        a, b, ends = operands
        _check_floats(a, b)
        batch = broadcast(a.shape[:-2], b.shape[:-2], ends.shape[:-1])
        output = Spec((*batch, ends.shape[-1], a.shape[-1], b.shape[-1]), self.dtype)
        return Signature(output, route_op("matmul", a.dtype, device))

    def stages(self, device: Device, operands: Specs) -> tuple[Stage, ...]:
        a = operands[0]
        operand_format = cube_format("matmul", a.dtype, device)
        return (uncut_stage(device.soc, operand_format, a.shape[-2], "a group's rows"),)

    def axes(self, operands: Specs) -> Axes:
        leading = range(len(operands[0].shape) - 2)
        labels = tuple((*leading, *letters) for letters in ("mk", "mn", "g"))
        return Axes(labels, ((*leading, *"gkn"),), {"m": Action.OTHER, "g": Action.OTHER})

    def kernel(self, plan: Plan, operands: Arrays, key: Array | None) -> Array:
        dtype = operands[0].dtype
        load = cube_load(plan.device, cube_format("matmul", dtype, plan.device), dtype)

        def one_launch(a: Array, b: Array, ends: Array) -> Array:
            rows = a.shape[0]

            def one_group(bounds: tuple[Array, Array]) -> Array:
                # Steps count from the group's first row, and zeros follow its last.
                start, end = bounds
                inside = lax.iota(I32, rows)[:, None] < end - start
                left, right = (jnp.where(inside, jnp.roll(x, -start, 0), 0) for x in (a, b))
                return contract(left.T, right, plan.stages[0], load)

            return lax.map(one_group, _bounds(ends, rows))

        return finish(plan, each_launch(one_launch, operands, ranks=(2, 2, 1)))


def _grouped_matmul(
    context: Context, x: Array, w: Array, sizes: Array, *, transposed: bool, out_dtype: Any
) -> Array:
    if (x.ndim, w.ndim, sizes.ndim) != (2, 3, 1) or sizes.dtype.kind not in "iu":
        given = ", ".join(str(Spec.of(operand)) for operand in (x, w, sizes))
        raise ArgumentError(
            f"grouped_matmul takes x[M, K], w[groups, K, N] and integer sizes[groups], not {given}."
        )
    dtype = x.dtype if out_dtype is None else as_dtype(out_dtype)
    return GroupedMatmul(transposed, dtype)(context, x, w, lax.cumsum(sizes.astype(I32)))


def grouped_matmul(
    x: ArrayLike,
    w: ArrayLike,
    group_sizes: ArrayLike,
    *,
    device: Device,
    transpose_b: bool = False,
    out_dtype: DTypeLike | None = None,
) -> Array:
    """Multiplies consecutive groups of rows, each by its own matrix.

    Each output is one chain of cube steps along K, at every level. So a row's result does not
    depend on its group's size, and one compilation serves all sizes.

    Args:
        x: `[M, K]`. Rows after the last group give zeros.
        w: `[groups, K, N]`.
        group_sizes: `[groups]`, integers.
        device: the chip.
        transpose_b: take `w[groups, N, K]`.
        out_dtype: by default the operands' dtype.

    Example:
        >>> import jnpu, numpy as np
        >>> x, w = np.ones((3, 1), np.float16), np.float16([[[2]], [[5]]])
        >>> print(jnpu.ops.grouped_matmul(x, w, [1, 2], device=jnpu.Device("910b")).ravel())
        [2. 5. 5.]
    """
    options = {"transposed": bool(transpose_b), "out_dtype": out_dtype}
    return call_op(_grouped_matmul, device, None, x, w, group_sizes, **options)
