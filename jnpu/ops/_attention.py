"""Fused attention."""

import dataclasses
import functools
import math
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .._axes import Action, Axes
from .._chips.device import Device
from .._dtypes import BOOL, F32, Spec
from .._errors import ArgumentError, DtypeError
from .._plan.attention import attention_stages
from .._plan.cube import cube_format
from .._plan.plan import Plan, Signature, Stage
from .._plan.promises import Claim
from .._plan.routing import route_op
from ._attention_kernel import attend, up_to_diagonal
from ._call import call_op, with_rank
from ._elementwise import add_tangents, cast, compute
from ._kernels import finish, require_modelled
from ._matmul import Matmul
from ._op import Arrays, Context, Op, Specs, Tangents, broadcast
from ._softmax import Softmax
from ._sum import sum_over


@dataclasses.dataclass(frozen=True)
class Attention(Op):
    """Takes `q[..., kv heads, group, queries, D]`, `k` and `v[..., kv heads, 1, keys, D]`, and
    maybe a mask.

    Attributes:
        training: whether it is the training kernel, and not the inference one.
    """

    scale: float
    causal: bool
    training: bool = False

    name = "attention"
    multiplies = True

    def check(self, device: Device, operands: Specs) -> Signature:
        q, k, v = operands[:3]
        require_modelled(q.dtype)
        if not q.dtype == k.dtype == v.dtype:
            raise DtypeError("q, k and v must have one dtype. Cast them.")
        batch = broadcast(*(x.shape[:-2] for x in operands))
        output = Spec((*batch, q.shape[-2], v.shape[-1]), q.dtype)
        return Signature(output, route_op("batch_matmul", q.dtype, device))

    def stages(self, device: Device, operands: Specs) -> tuple[Stage, ...]:
        q, k = operands[:2]
        operand_format = cube_format("batch_matmul", q.dtype, device)
        return attention_stages(device, operand_format, q.shape, k.shape, self.training)

    def claim(self, device: Device, operands: Specs) -> Claim | None:
        return Claim("attention", operands[1].shape[-2])

    def for_witness(self, operands: Specs) -> tuple[Op, Specs]:
        # With a mask of its own, any keys can be hidden.
        q, k, v = operands[:3]
        mask = Spec((*[1] * (len(q.shape) - 1), k.shape[-2]), BOOL)
        return dataclasses.replace(self, causal=False), [q, k, v, mask]

    def axes(self, operands: Specs) -> Axes:
        actions = {"k": Action.SUM, "d": Action.SUM}
        if self.causal:
            actions["q"] = Action.PLACE
        inputs = ("qd", "kd", "ke", "qk")[: len(operands)]
        return Axes.trailing(len(operands[0].shape), inputs, "qe", **actions)

    def kernel(self, plan: Plan, operands: Arrays, key: Array | None) -> Array:
        q, k, v, *mask = operands
        if k.shape[-2] == 0:
            return jnp.zeros((), q.dtype)
        rounds_away = self.training and q.dtype != F32
        result = attend(plan, q, k, v, next(iter(mask), None), self.scale, self.causal, rounds_away)
        return finish(plan, result)

    def jvp(self, context: Context, result: Array, operands: Arrays, tangents: Tangents) -> Array:
        """The derivative of the unfused form: the order of the backward kernel is not published."""
        q, k, v, *mask = operands
        dq, dk, dv, *dmask = tangents
        mul = functools.partial(compute, context, "mul")

        def product(a: Array, b: Array, transposed: bool) -> Array:
            return Matmul(transposed, F32)(context, cast(context, a, q.dtype), b)

        def scores_of(a: Array, b: Array) -> Array:
            return mul(product(a, b, transposed=True), self.scale)

        weights = self._weights(context, scores_of(q, k), *mask)
        dscores = [
            scores_of(a, b) for a, b in ((dq, k), (q, dk)) if a is not None and b is not None
        ]
        dscores += [tangent for tangent in dmask if tangent is not None]
        terms = []
        if dscores:
            moved = add_tangents(context, weights, *dscores)
            centred = compute(context, "sub", moved, sum_over(context, mul(moved, weights), [-1]))
            terms.append(product(mul(centred, weights), v, transposed=False))
        if dv is not None:
            terms.append(product(weights, dv, transposed=False))
        return add_tangents(context, result, *terms)

    def _weights(self, context: Context, scores: Array, mask: Array | None = None) -> Array:
        queries, keys = scores.shape[-2:]
        visible = up_to_diagonal(scores.shape, keys - queries if self.causal else keys)
        if mask is not None and mask.dtype == BOOL:
            visible &= mask
        elif mask is not None:
            scores = compute(context, "add", scores, cast(context, mask, F32))
            visible &= mask != -np.inf
        lowest = np.finfo(F32).min  # Not -inf, so that a row with nothing visible stays finite.
        softmax = Softmax("softmax", -1, in_attention_backward=True)
        weights = softmax(context, jnp.where(visible, scores, lowest))
        return jnp.where(visible, weights, 0)


def _checked_scale(scale: object, size: int) -> float:
    if scale is None:
        return 1 / math.sqrt(max(size, 1))
    if not isinstance(scale, int | float | np.floating):
        raise ArgumentError(f"scale={scale!r} must be a number.")
    return float(scale)


def _attention(
    context: Context,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    *,
    causal: bool,
    scale: float | None,
    training: bool,
) -> Array:
    shapes = ", ".join(str(Spec.of(x)) for x in (q, k, v))
    layout = "[..., heads, tokens, size]"
    ranks_agree = 2 <= q.ndim == k.ndim == v.ndim
    if not ranks_agree or q.shape[-1] != k.shape[-1] or k.shape[:-1] != v.shape[:-1]:
        raise ArgumentError(f"attention needs q, k and v laid out as {layout}, but got {shapes}.")
    rank = max(q.ndim, 3)
    heads, kv_heads = (with_rank(x, rank).shape[-3] for x in (q, k))
    if kv_heads == 0 or heads % kv_heads:
        raise ArgumentError(
            f"attention of {shapes}: {heads} query heads cannot share {kv_heads} key-value heads. "
            f"The layout is {layout}."
        )
    scores = (*broadcast(q.shape[:-3], k.shape[:-3]), *q.shape[-3:-1], k.shape[-2])
    if mask is not None and broadcast(mask.shape, scores) != scores:
        raise ArgumentError(
            f"The mask {Spec.of(mask)} does not broadcast to the scores' shape {scores}."
        )
    if mask is not None and mask.dtype != BOOL:
        require_modelled(mask.dtype)

    def grouped(x: Array) -> Array:
        """Splits the heads into key-value heads and those that share each."""
        *batch, own_heads, rows, columns = with_rank(x, rank).shape
        groups = (1, 1) if own_heads == 1 else (kv_heads, own_heads // kv_heads)
        return lax.reshape(x, (*batch, *groups, rows, columns))

    op = Attention(_checked_scale(scale, q.shape[-1]), causal, training)
    result = op(context, *(grouped(x) for x in (q, k, v, mask) if x is not None))
    return lax.reshape(result, (*scores[:-1], v.shape[-1]))


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    device: Device,
    mask: ArrayLike | None = None,
    causal: bool = False,
    scale: float | None = None,
    kernel: Literal["inference", "training"] = "inference",
) -> Array:
    """`softmax(q @ k.T * scale + mask) @ v`.

    Keys go by in blocks, with a running maximum. Below level 3 the inference kernel may first share
    them among the cores that the batch leaves free; at level 3 its cut follows their count alone.

    Args:
        q: `[..., heads, queries, size]`.
        k, v: `[..., heads, keys, size]`. If they have fewer heads than `q`, consecutive query heads
            share one.
        device: the chip and its level.
        mask: broadcasts to `[..., heads, queries, keys]`. True keeps a key; floats are added to the
            scores. A query that sees no key gives zeros.
        causal: the last query sees every key, so a chunk of queries can follow a cache.
        scale: `1 / sqrt(size)` by default.
        kernel: "training" is what PyTorch runs, even to decode. At every level it takes blocks of
            1024 keys, shares none, and rounds ties away from zero.

    Example:
        >>> import jnpu, numpy as np
        >>> q, v = np.zeros((2, 4), np.float16), np.float16([[2], [4]])
        >>> print(jnpu.ops.attention(q, q, v, causal=True, device=jnpu.Device("950")).tolist())
        [[2.0], [3.0]]
    """
    if kernel not in ("inference", "training"):
        raise ArgumentError(f"kernel={kernel!r} is not defined. Use 'inference' or 'training'.")
    options = {"causal": bool(causal), "scale": scale, "training": kernel == "training"}
    return call_op(_attention, device, None, q, k, v, mask, **options)
