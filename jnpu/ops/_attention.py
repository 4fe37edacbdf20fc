"""Fused attention."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .._axes import Action, Axes
from .._chips.device import Device
from .._dtypes import BOOL, F32, I32, Spec
from .._errors import ArgumentError, DtypeError, UnmodelledOpError, whole_number
from .._plan.attention import Attending, attention_stages
from .._plan.cube import cube_format
from .._plan.plan import Plan, Signature, Stage
from .._plan.promises import Claim
from .._plan.routing import route_op
from ._attention_kernel import Options, Visibility, attend
from ._attention_tangent import attention_tangent
from ._call import call_op, with_rank
from ._elementwise import add_tangents
from ._kernels import require_modelled
from ._op import Arrays, Context, Op, Specs, Tangents, broadcast
from ._sequences import Lengths, checked_lengths, from_pages, packed, unpacked

_LABELS = {"q": "qd", "k": "kd", "v": "ke", "mask": "qk", "lengths": "ij"}
STATISTICS = 2


@dataclasses.dataclass(frozen=True)
class Attention(Op):
    """Takes `q[..., kv heads, group, queries, D]`, and `k` and `v[..., kv heads, 1, keys, D]`.

    Attributes:
        names: of its operands, among which may also be a "mask", and the "lengths" `[..., 1, 2]`:
            each sequence's numbers of queries and of keys.
        page: the keys in a block of a paged cache, or 0.
    """

    options: Options
    names: tuple[str, ...]
    page: int = 0

    name = "attention"
    multiplies = True
    fused_derivative = True

    def check(self, device: Device, operands: Specs) -> Signature:
        q, k, v = operands[:3]
        require_modelled(q.dtype)
        if not q.dtype == k.dtype == v.dtype:
            raise DtypeError("q, k and v must have one dtype. Cast them.")
        rows = (*broadcast(*(x.shape[:-2] for x in operands)), q.shape[-2])
        output = Spec((*rows, v.shape[-1]), q.dtype)
        if self.options.with_statistics:
            output = Spec((*rows, v.shape[-1] + STATISTICS), F32)
        return Signature(output, route_op("batch_matmul", q.dtype, device))

    def stages(self, device: Device, operands: Specs) -> tuple[Stage, ...]:
        q, k = operands[:2]
        launch = Attending(q.shape, k.shape, self.options.training, self.page)
        return attention_stages(device, cube_format("batch_matmul", q.dtype, device), launch)

    def claim(self, device: Device, operands: Specs) -> Claim | None:
        return Claim("attention", operands[1].shape[-2])

    def for_witness(self, operands: Specs) -> tuple[Op, Specs]:
        # With a mask of its own, any keys can be hidden.
        q, k, v = operands[:3]
        mask = Spec((*[1] * (len(q.shape) - 1), k.shape[-2]), BOOL)
        options = self.options._replace(visibility=Visibility())
        return Attention(options, ("q", "k", "v", "mask"), self.page), [q, k, v, mask]

    def axes(self, operands: Specs) -> Axes:
        actions = {"k": Action.SUM, "d": Action.SUM}
        if self.options.visibility[:2] != (None, None):
            actions["q"] = Action.PLACE
        inputs = [_LABELS[name] for name in self.names]
        return Axes.trailing(len(operands[0].shape), inputs, "qe", **actions)

    def kernel(self, plan: Plan, operands: Arrays, key: Array | None) -> Array:
        q, k, v = operands[:3]
        if k.shape[-2] == 0:
            return jnp.zeros((), plan.output.dtype)
        named = dict(zip(self.names, operands))
        return attend(plan, self.options, q, k, v, named.get("mask"), named.get("lengths"))

    def jvp(self, context: Context, result: Array, operands: Arrays, tangents: Tangents) -> Array:
        if self.options.with_statistics:
            raise UnmodelledOpError("Attention's statistics have no derivative.")
        moved = {name: each for name, each in zip(self.names, tangents) if each is not None}
        tangent = attention_tangent(context, self.options, dict(zip(self.names, operands)), moved)
        return add_tangents(context, result, tangent)


class Request(NamedTuple):
    """The static arguments of `attention`."""

    scale: float | None
    visibility: Visibility
    training: bool
    query_lengths: Lengths | None = None
    key_lengths: Lengths | None = None
    with_statistics: bool = False


def _checked_scale(scale: object, size: int) -> float:
    if scale is None:
        return 1 / math.sqrt(max(size, 1))
    if not isinstance(scale, int | float | np.floating):
        raise ArgumentError(f"scale={scale!r} must be a number.")
    return float(scale)


def _in_one_launch(
    context: Context,
    request: Request,
    page: int,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    lengths: Array | None,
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

    given = {"q": q, "k": k, "v": v, "mask": mask, "lengths": lengths}
    operands = {name: grouped(x) for name, x in given.items() if x is not None}
    scale = _checked_scale(request.scale, q.shape[-1])
    options = Options(scale, request.visibility, request.training, request.with_statistics)
    result = Attention(options, tuple(operands), page)(context, *operands.values())
    return lax.reshape(result, (*scores[:-1], result.shape[-1]))


def attend_to_sequences(
    context: Context,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    table: Array | None,
    *,
    request: Request,
) -> Array:
    """Packed and paged sequences become one batch, padded to the longest."""
    query_lengths, key_lengths = request.query_lengths, request.key_lengths
    if key_lengths is None:
        if table is not None or query_lengths is not None:
            raise ArgumentError("query_lengths and block_table need key_lengths as well.")
        return _in_one_launch(context, request, 0, q, k, v, mask, None)

    page = 0
    is_packed = query_lengths is not None and q.ndim != 4
    if query_lengths is not None and is_packed:
        q = unpacked("q", q, query_lengths)
    if table is not None:
        page = k.shape[-2]
        k, v = (from_pages(x, table, key_lengths) for x in (k, v))
    elif is_packed:
        k, v = unpacked("k", k, key_lengths), unpacked("v", v, key_lengths)
    longest = max(key_lengths)
    if (
        not q.ndim == k.ndim == 4
        or not len(q) == len(k) == len(key_lengths)
        or k.shape[2] < longest
    ):
        raise ArgumentError(
            f"{Spec.of(q)} and {Spec.of(k)} do not hold {len(key_lengths)} sequences of up to "
            f"{longest} keys, as [batch, heads, tokens, size]."
        )
    k, v = k[..., :longest, :], v[..., :longest, :]
    if mask is not None:
        mask = mask[..., :longest]

    own_queries = query_lengths or (q.shape[2],) * len(q)
    if len(own_queries) != len(q) or max(own_queries) > q.shape[2]:
        raise ArgumentError(f"query_lengths do not fit {Spec.of(q)} and key_lengths.")
    pairs = list(zip(own_queries, key_lengths))
    lengths = (
        None if set(pairs) == {(q.shape[2], longest)} else jnp.asarray(pairs, I32)[:, None, None]
    )
    result = _in_one_launch(context, request, page, q, k, v, mask, lengths)
    if is_packed:
        return packed(result, own_queries)
    if min(own_queries) == q.shape[2]:
        return result
    is_query = np.arange(q.shape[2]) < np.array(own_queries)[:, None]
    return jnp.where(is_query[:, None, :, None], result, 0)


def _visibility(causal: bool, window: Any) -> Visibility:
    if window is None:
        window = (None, None)
    if not isinstance(window, Sequence) or len(window) != 2:
        raise ArgumentError(f"window={window!r} must be a pair: (keys before, keys after).")
    before, after = (None if side is None else whole_number("window", side) for side in window)
    return Visibility(before, min(after or 0, 0) if causal else after)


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
    window: tuple[int | None, int | None] | None = None,
    query_lengths: Sequence[int] | None = None,
    key_lengths: Sequence[int] | None = None,
    block_table: ArrayLike | None = None,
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
        window: how many keys a query sees before and after its own place. None is any number.
        query_lengths: of sequences that are packed end to end. `q` and the result are then
            `[heads, tokens, size]`, and so are `k` and `v` unless they are paged. A `q` with a
            batch axis is padded instead, and its padding gives zeros.
        key_lengths: of each sequence. Below level 3, the inference kernel cuts every sequence's
            keys as it does the longest's. Lengths are Python integers, and so static.
        block_table: `[sequences, blocks]`, each sequence's blocks in a paged cache. `k` and `v` are
            then `[blocks, heads, block size, size]`.

    Example:
        >>> import jnpu, numpy as np
        >>> q, v = np.zeros((2, 4), np.float16), np.float16([[2], [4]])
        >>> print(jnpu.ops.attention(q, q, v, causal=True, device=jnpu.Device("950")).tolist())
        [[2.0], [3.0]]
    """
    if kernel not in ("inference", "training"):
        raise ArgumentError(f"kernel={kernel!r} is not defined. Use 'inference' or 'training'.")
    request = Request(
        scale,
        _visibility(bool(causal), window),
        kernel == "training",
        checked_lengths("query_lengths", query_lengths),
        checked_lengths("key_lengths", key_lengths),
    )
    return call_op(attend_to_sequences, device, None, q, k, v, mask, block_table, request=request)
