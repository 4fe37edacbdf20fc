"""Choosing the experts of each token."""

import dataclasses
import functools
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .._axes import Axes
from .._chips.device import Device
from .._dtypes import F16, F32, I32, Spec
from .._errors import ArgumentError, whole_number
from .._numerics.elementwise import decay, fused
from .._order.additions import load_term, loaded
from .._order.hints import materialize
from .._order.order import Order, power_of_two_at_least
from .._order.vector import sum_axis
from .._plan.plan import Plan, Signature, Stage
from .._plan.promises import Claim
from .._plan.serving import lanes_stage
from ._activations import one_plus_decay
from ._call import call_op
from ._elementwise import cast, compute
from ._kernels import finish, offered_route
from ._op import Arrays, Context, Op, Specs
from ._sum import sum_over


@dataclasses.dataclass(frozen=True)
class Scores(Op):
    """The float32 score of each expert, along the last axis.

    Attributes:
        kind: "softmax"; "softmax by reciprocal", which multiplies by `1 / sum`; "sigmoid"; or
            "shares", which divides by `sum + eps`.
    """

    kind: str
    eps: float = 0.0

    name = "moe_gate"
    fused_derivative = True

    def check(self, device: Device, operands: Specs) -> Signature:
        (x,) = operands
        return Signature(Spec(x.shape, F32), offered_route(self.name, "moe", x.dtype, device))

    def stages(self, device: Device, operands: Specs) -> tuple[Stage, ...]:
        terms = operands[0].shape[-1]
        if self.kind == "sigmoid":
            return ()
        if self.kind != "shares":
            return (lanes_stage(device, terms, "the experts"),)
        order = Order(lanes=power_of_two_at_least(terms))
        cause = "The chosen weights are added by pairs."
        return (Stage(terms, (order,), name="the choices", cause=cause, basis="assumed"),)

    def claim(self, device: Device, operands: Specs) -> Claim | None:
        return None if self.kind == "sigmoid" else Claim("moe", operands[0].shape[-1])

    def axes(self, operands: Specs) -> Axes:
        return Axes.aligned([len(operands[0].shape)], [-1])

    def kernel(self, plan: Plan, operands: Arrays, key: Array | None) -> Array:
        return materialize(finish(plan, self._scores(plan, load_term(operands[0]))))

    def _scores(self, plan: Plan, x: Array) -> Array:
        if self.kind == "sigmoid":
            return fused("div", 1.0, one_plus_decay(x))
        if self.kind != "shares":
            x = materialize(decay(x, materialize(jnp.max(x, -1, keepdims=True))))
        total = sum_axis(x, -1, plan.stages[0].form, load=loaded)[..., None]
        if self.kind == "softmax by reciprocal":
            return fused("mul", x, materialize(fused("div", 1.0, total)))
        return fused("div", x, fused("add", total, self.eps))

    def jvp(self, context: Context, result: Array, operands: Arrays, tangents: Any) -> Array:
        do = functools.partial(compute, context)
        moved = cast(context, tangents[0], F32)

        def row_sum(terms: Array) -> Array:
            return sum_over(context, terms, [-1])

        if self.kind == "sigmoid":
            return do("mul", moved, do("mul", result, do("sub", 1, result)))
        if self.kind == "shares":
            total = do("add", row_sum(operands[0]), self.eps)
            return do("div", do("sub", moved, do("mul", row_sum(moved), result)), total)
        return do("mul", do("sub", moved, row_sum(do("mul", moved, result))), result)


class Gate(NamedTuple):
    """The options of `moe_gate`."""

    k: int
    score: str = "softmax"
    groups: int | None = None
    best_groups: int = 1
    group_score: str = "max"
    scale: float = 1.0
    eps: float = 1e-20


def _check_gate(gate: Gate, logits: Array, bias: Array | None) -> None:
    if logits.ndim < 1 or (bias is not None and bias.shape != logits.shape[-1:]):
        raise ArgumentError("moe_gate takes logits[..., experts] and a bias[experts].")
    if gate.score not in ("softmax", "sigmoid") or gate.group_score not in ("max", "top2"):
        raise ArgumentError("score is 'softmax' or 'sigmoid', and group_score is 'max' or 'top2'.")
    experts = logits.shape[-1]
    groups = 1 if gate.groups is None else whole_number("groups", gate.groups, least=1)
    if experts % groups or whole_number("best_groups", gate.best_groups, least=1) > groups:
        raise ArgumentError(f"{experts} experts do not make {gate.best_groups} of {groups} groups.")
    within_reach = experts // groups * gate.best_groups
    if whole_number("k", gate.k, least=1) > within_reach:
        raise ArgumentError(f"k={gate.k} is more than the {within_reach} experts to choose from.")


def _in_best_groups(context: Context, ranks: Array, gate: Gate) -> Array:
    """`ranks`, with -inf for the experts of the other groups."""
    assert gate.groups is not None
    by_group = lax.reshape(ranks, (*ranks.shape[:-1], gate.groups, ranks.shape[-1] // gate.groups))
    if gate.group_score == "max" or by_group.shape[-1] == 1:
        standing = by_group.max(-1)
    else:
        first, second = jnp.split(lax.top_k(by_group, 2)[0], 2, -1)
        standing = compute(context, "add", first, second)[..., 0]
    best = lax.top_k(standing, gate.best_groups)[1][..., None]
    numbers = lax.broadcasted_iota(I32, (*best.shape[:-1], gate.groups), best.ndim - 1)
    is_kept = (best == numbers).any(-2)
    return lax.reshape(jnp.where(is_kept[..., None], by_group, -np.inf), ranks.shape)


def _fits_the_fast_kernel(experts: int, k: int) -> bool:
    """The general softmax kernel ranks float16 logits by their rounded scores."""
    return experts <= 1024 and experts % 8 == 0 and k <= 8


def choose_experts(
    context: Context, logits: Array, bias: Array | None, *, gate: Gate
) -> tuple[Array, Array, Array]:
    """The weights, the experts, and the float32 scores of all experts."""
    _check_gate(gate, logits, bias)
    kind = gate.score
    if kind == "softmax" and (gate.groups or bias is not None or gate.scale != 1):
        kind = "softmax by reciprocal"
    scores = Scores(kind)(context, logits)

    ranks = lax.stop_gradient(scores)
    if (
        kind == "softmax"
        and logits.dtype == F16
        and not _fits_the_fast_kernel(logits.shape[-1], gate.k)
    ):
        ranks = cast(context, ranks, F16)
    if bias is not None:
        lined_up = lax.expand_dims(
            cast(context, lax.stop_gradient(bias), F32), range(ranks.ndim - 1)
        )
        ranks = compute(context, "add", ranks, lined_up)
    if gate.groups and gate.best_groups < gate.groups:
        ranks = _in_best_groups(context, ranks, gate)
    experts = lax.top_k(ranks, gate.k)[1]

    weights = _own_columns(scores, experts)
    if kind == "sigmoid":
        weights = Scores("shares", float(gate.eps))(context, weights)
    if gate.scale != 1:
        weights = compute(context, "mul", weights, float(gate.scale))
    return cast(context, weights, logits.dtype), experts, scores


def _own_columns(x: Array, columns: Array) -> Array:
    """`take_along_axis` of columns that differ, so that the gradient has nothing to add."""
    rows = tuple(range(x.ndim - 1))
    numbers = lax.GatherDimensionNumbers((), (x.ndim - 1,), (x.ndim - 1,), rows, rows)
    return lax.gather(x, columns[..., None], numbers, (1,) * x.ndim, unique_indices=True)


def moe_gate(
    logits: ArrayLike,
    k: int,
    *,
    device: Device,
    score: Literal["softmax", "sigmoid"] = "softmax",
    bias: ArrayLike | None = None,
    groups: int | None = None,
    best_groups: int = 1,
    group_score: Literal["max", "top2"] = "max",
    scale: float = 1.0,
    eps: float = 1e-20,
) -> tuple[Array, Array]:
    """Each token's `k` weights and int32 experts, best first. Of equal scores the lower one wins.

    With the defaults this is the chip's plain softmax kernel. Any other option takes its grouped
    kernel, whose softmax multiplies by the reciprocal of the sum.

    Args:
        logits: `[..., experts]`.
        k: how many experts a token takes.
        device: the chip.
        score: softmax weights are left as they are, and sigmoid ones are scaled to sum to 1.
        bias: `[experts]`, added to the scores to choose, but not to weigh.
        groups, best_groups: cut the experts into equal groups, and choose from the best few.
        group_score: a group's best score, or the sum of its best two.
        scale: multiplies the weights.
        eps: added to the sum of the sigmoid weights.

    Example:
        >>> import jnpu, numpy as np
        >>> print(*jnpu.ops.moe_gate(np.float16([[0, 0, 0, 0]]), 2, device=jnpu.Device("910b")))
        [[0.25 0.25]] [[0 1]]
    """
    gate = Gate(k, score, groups, best_groups, group_score, scale, eps)
    weights, experts, _ = call_op(choose_experts, device, None, logits, bias, gate=gate)
    return weights, experts
