"""The grouped matmul of a mixture of experts, and the gradient of its weights."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from .._axes import Action, Axes
from .._chips.device import Device
from .._dtypes import BF16, F32, FLOAT8, I8, I32, Spec, as_dtype
from .._errors import ArgumentError, DtypeError, UnmodelledOpError
from .._numerics.rounding import bits, from_bits
from .._order.additions import load_term
from .._order.cube import contract
from .._order.hints import read_slice
from .._order.integers import integer_product
from .._plan.cube import cube_format
from .._plan.matmul import uncut_stage
from .._plan.plan import Plan, Signature, Stage
from .._plan.promises import Claim
from .._plan.routing import route_op
from ._call import call_op
from ._elementwise import add_tangents, cast
from ._group_tiles import Tiles, fill_by_tiles, in_order, tile_height
from ._kernels import cube_load, each_launch, finish, require_modelled
from ._op import Arrays, Context, Op, Specs, Tangents, broadcast
from ._scaling import Factors, check_integer_factors, scale_integers
from ._sum import unbroadcast


def _check_floats(a: Spec, b: Spec, device: Device) -> None:
    if a.dtype in FLOAT8:
        cube_format("matmul", a.dtype, device)  # Raises if the chip lacks it.
        raise UnmodelledOpError("jnpu does not model a float8 grouped matmul.")
    require_modelled(a.dtype)
    if a.dtype != b.dtype:
        raise DtypeError(f"The operands must have one dtype, not {a.dtype} and {b.dtype}.")


def _items(stack: Array, numbers: Array) -> Array:
    return read_slice(stack, [numbers, *[0] * (stack.ndim - 1)], (numbers.size, *stack.shape[1:]))


def _rows(x: Array, numbers: Array) -> Array:
    """Those that lie outside are zeros."""
    x, numbers = lax.optimization_barrier((x, numbers))  # As in `read_slice`.
    return from_bits(bits(x).at[numbers].get(mode="fill", fill_value=0), x.dtype)


@dataclasses.dataclass(frozen=True)
class GroupedMatmul(Op):
    """Takes `x[..., M, K]`, `w[..., G, K, N]` and the running totals of the groups, `[..., G]`.

    Attributes:
        transposed: whether `w` is `[..., G, N, K]`.
        factors: names further operands: `[..., G, N]`, or `[..., M, 1]` for the tokens' scale.
    """

    transposed: bool
    dtype: np.dtype
    factors: tuple[str, ...] = ()

    name = "grouped_matmul"
    multiplies = True

    def check(self, device: Device, operands: Specs) -> Signature:
        x, w, ends, *others = operands
        factors = Factors.of(self.factors, others)
        if x.dtype == w.dtype == I8:
            check_integer_factors(factors, self.dtype)
        else:
            _check_floats(x, w, device)
            require_modelled(self.dtype)
            if factors.scale or factors.token_scale or (others and not factors.has_float_bias):
                raise DtypeError("Floats take no scales, and a float bias.")
        depth, columns = w.shape[-2:][:: -1 if self.transposed else 1]
        if x.shape[-1] != depth or ends.shape[-1] != w.shape[-3]:
            raise ArgumentError("The shapes must be x[M, K], w[groups, K, N] and sizes[groups].")
        leading = [each.shape[:-2] for each in (x, *others)]
        batch = broadcast(*leading, w.shape[:-3], ends.shape[:-1])
        output = Spec((*batch, x.shape[-2], columns), self.dtype)
        return Signature(output, route_op("matmul", x.dtype, device))

    def stages(self, device: Device, operands: Specs) -> tuple[Stage, ...]:
        x = operands[0]
        if x.dtype == I8:
            return ()
        return (uncut_stage(cube_format("matmul", x.dtype, device), x.shape[-1]),)

    def claim(self, device: Device, operands: Specs) -> Claim | None:
        return None if operands[0].dtype == I8 else Claim("grouped_matmul", operands[0].shape[-1])

    def axes(self, operands: Specs) -> Axes:
        leading = range(len(operands[0].shape) - 2)
        of_factors = ["mj" if name == "token_scale" else "gn" for name in self.factors]
        inputs = ("mk", "gnk" if self.transposed else "gkn", "g", *of_factors)
        actions = {"m": Action.GROUPS, "k": Action.SUM, "g": Action.OTHER}
        labels = tuple((*leading, *letters) for letters in inputs)
        return Axes(labels, ((*leading, "m", "n"),), dict(actions.items()))

    def kernel(self, plan: Plan, operands: Arrays, key: Array | None) -> Array:
        if 0 in operands[1].shape:
            return jnp.zeros((), self.dtype)
        ranks = (2, 3, 1, *[2] * len(self.factors))
        return each_launch(functools.partial(self._one_launch, plan), operands, ranks)

    def _one_launch(self, plan: Plan, x: Array, w: Array, ends: Array, *others: Array) -> Array:
        factors = Factors.of(self.factors, others)
        rows = len(x)

        def product(groups: Array, row_numbers: Array) -> Array:
            own_rows, weights = _rows(x, row_numbers), _items(w, groups)
            if x.dtype == I8:
                return integer_product(own_rows, weights, self.transposed)
            load = cube_load(plan.device, cube_format("matmul", x.dtype, plan.device), x.dtype)
            bias = load_term(_items(factors.bias, groups))[:, None] if others else None
            sums = contract(own_rows, weights, plan.stages[0], load, self.transposed, bias)
            return bits(finish(plan, sums))

        empty = jnp.zeros(
            plan.output.shape[-2:], I32 if x.dtype == I8 else f"u{self.dtype.itemsize}"
        )
        sums = fill_by_tiles(product, ends, x.shape[1], empty)
        if x.dtype != I8:
            return from_bits(sums, self.dtype)
        ends = in_order(ends, rows)
        row_numbers = lax.iota(I32, rows)[:, None]
        groups = jnp.sum(ends[:-1] <= row_numbers, 1)
        by_row = factors._replace(token_scale=None).given()
        factors = factors._replace(**{name: each[groups] for name, each in by_row.items()})
        result = scale_integers(plan, sums, factors, lone_scale=False)
        return jnp.where(row_numbers < ends[-1], result, 0)

    def jvp(self, context: Context, result: Array, operands: Arrays, tangents: Tangents) -> Array:
        x, w, ends = operands[:3]
        dx, dw, _, *dbias = tangents
        if x.dtype == I8:
            raise UnmodelledOpError("A quantised grouped matmul has no derivative.")
        product = GroupedMatmul(self.transposed, self.dtype)
        terms = [
            product(context, a, b, ends)
            for a, b in ((dx, w), (x, dw))
            if a is not None and b is not None
        ]
        if dbias and dbias[0] is not None:  # Each row takes its group's, times one.
            ones = jnp.ones((*x.shape[:-1], 1), x.dtype)
            as_weights = cast(context, dbias[0], x.dtype)[..., None, :]
            terms.append(GroupedMatmul(False, self.dtype)(context, ones, as_weights, ends))
        return add_tangents(context, result, *terms)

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
        _check_floats(a, b, device)
        batch = broadcast(a.shape[:-2], b.shape[:-2], ends.shape[:-1])
        output = Spec((*batch, ends.shape[-1], a.shape[-1], b.shape[-1]), self.dtype)
        return Signature(output, route_op("matmul", a.dtype, device))

    def stages(self, device: Device, operands: Specs) -> tuple[Stage, ...]:
        a = operands[0]
        operand_format = cube_format("matmul", a.dtype, device)
        return (uncut_stage(operand_format, a.shape[-2], "a group's rows"),)

    def axes(self, operands: Specs) -> Axes:
        leading = range(len(operands[0].shape) - 2)
        labels = tuple((*leading, *letters) for letters in ("mk", "mn", "g"))
        return Axes(labels, ((*leading, *"gkn"),), {"m": Action.OTHER, "g": Action.OTHER})

    def kernel(self, plan: Plan, operands: Arrays, key: Array | None) -> Array:
        dtype = operands[0].dtype
        load = cube_load(plan.device, cube_format("matmul", dtype, plan.device), dtype)

        def one_launch(a: Array, b: Array, ends: Array) -> Array:
            operand_format = cube_format("matmul", dtype, plan.device)
            height = tile_height(len(a), len(ends), 0.5, operand_format.step)
            tiles = Tiles.of(ends, len(a), height)
            schedule = uncut_stage(operand_format, height)

            def add_tile(number: Array, out: Array) -> Array:
                # Steps count from the group's first row, and zeros follow its last.
                tile = tiles.take(number)
                left, right = (_rows(x, tile.row_numbers(height)) for x in (a, b))
                total = contract(left.T, right, schedule, load, bias=_items(out, tile.group)[0])
                return lax.dynamic_update_index_in_dim(out, total, tile.group, 0)

            count = jnp.sum(tiles.rows > 0, dtype=I32)
            return lax.fori_loop(
                np.int32(0), count, add_tile, jnp.zeros(plan.output.shape[-3:], F32)
            )

        if not operands[0].shape[-2]:
            return jnp.zeros((), self.dtype)
        return finish(plan, each_launch(one_launch, operands, ranks=(2, 2, 1)))


def multiply_groups(
    context: Context,
    x: Array,
    w: Array,
    ends: Array,
    factors: Factors,
    transposed: bool,
    out_dtype: Any,
) -> Array:
    """`grouped_matmul`, given the groups' running totals."""
    if (x.ndim, w.ndim, ends.ndim) != (2, 3, 1):
        given = ", ".join(str(Spec.of(operand)) for operand in (x, w, ends))
        raise ArgumentError(
            f"grouped_matmul takes x[M, K], w[groups, K, N] and integer sizes[groups], not {given}."
        )
    operands = factors.given()
    for name, factor in operands.items():
        wanted = (len(x),) if name == "token_scale" else (len(w), w.shape[1 if transposed else 2])
        if factor.shape != wanted:
            raise ArgumentError(f"{name} must have the shape {wanted}, not {factor.shape}.")
    if factors.token_scale is not None:
        operands["token_scale"] = factors.token_scale[:, None]
    usual = x.dtype
    if x.dtype == I8:
        usual = I32 if factors.scale is None else BF16
    op = GroupedMatmul(transposed, as_dtype(out_dtype or usual), tuple(operands))
    return op(context, x, w, ends.astype(I32), *operands.values())


def _grouped_matmul(
    context: Context,
    x: Array,
    w: Array,
    sizes: Array,
    *factors: Any,
    transposed: bool,
    out_dtype: Any,
) -> Array:
    if sizes is None or sizes.ndim != 1 or sizes.dtype.kind not in "iu":
        raise ArgumentError(
            "grouped_matmul takes x[M, K], w[groups, K, N] and integer sizes[groups]."
        )
    ends = lax.cumsum(sizes.astype(I32))
    return multiply_groups(context, x, w, ends, Factors(*factors), transposed, out_dtype)


def grouped_matmul(
    x: ArrayLike,
    w: ArrayLike,
    group_sizes: ArrayLike,
    *,
    device: Device,
    bias: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    token_scale: ArrayLike | None = None,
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
        bias: `[groups, N]`.
        scale, token_scale: for int8, `[groups, N]` and `[M]`, applied in that order.
        transpose_b: take `w[groups, N, K]`.
        out_dtype: by default the operands' dtype. For int8, bfloat16, or int32 without a scale.

    Example:
        >>> import jnpu, numpy as np
        >>> x, w = np.ones((3, 1), np.float16), np.float16([[[2]], [[5]]])
        >>> print(jnpu.ops.grouped_matmul(x, w, [1, 2], device=jnpu.Device("910b")).ravel())
        [2. 5. 5.]
    """
    options = {"transposed": bool(transpose_b), "out_dtype": out_dtype}
    return call_op(
        _grouped_matmul, device, None, x, w, group_sizes, scale, token_scale, bias, **options
    )
