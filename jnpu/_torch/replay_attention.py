"""The bounds of attention.

A kernel may round its queries, keys, scores and probabilities to the operands' dtype. Those
roundings are independent, and their worst case would hide any fault in bfloat16. So they are added
as squares, and 3u of that root is allowed: about seven standard deviations.
"""

import inspect
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .replay_bounds import Case, F, NotReplayableError, Slack, finite, reordering

_MOST_SCORES = 2**26


class _Attended(NamedTuple):
    """Each with its slack. `is_blind` marks the queries that see no key."""

    result: Tensor
    slack: Tensor
    weights: Tensor
    weights_slack: Tensor
    is_blind: Tensor


def _attended(case: Case, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> _Attended:
    """`bias` is added to the scores, and is -inf for a hidden key."""
    products = scale * q @ k.mT
    scores = products + bias
    p = finite(scores.softmax(-1))  # [..., queries, keys]
    result = p @ v

    # The variance of each score, in units of u squared. It moves the result by p x (v - result).
    variance = products.square() + finite(scores).square()
    variance += 2 * scale**2 * q.square() @ k.square().mT
    moved = p.square() * variance
    of_scores = moved @ v.square() - 2 * result * (moved @ v)
    of_scores += result.square() * moved.sum(-1, keepdim=True)
    of_terms = 2 * p.square() @ v.square()
    slack = 3 * case.u * (of_scores.clamp(min=0) + of_terms).sqrt()

    # Float32 sums in another order, and probabilities that underflow.
    score_error = reordering(q.shape[-1]) * abs(scale) * q.abs() @ k.abs().mT
    relative = 2 * score_error + reordering(k.shape[-2]) + 32 * F
    slack += (p * relative) @ v.abs()
    info = torch.finfo(case.emulated[0].dtype)
    slack += p.clamp(max=info.smallest_normal * info.eps) @ v.abs()

    spread = (variance + moved.sum(-1, keepdim=True)).sqrt()
    is_blind = scores.amax(-1, keepdim=True) == -math.inf
    return _Attended(result, slack, p, p * (3 * case.u * spread + 2 * relative), is_blind)


def _bias(hidden: Tensor) -> Tensor:
    """From a mask that is True where it hides, or that is added."""
    return torch.where(hidden, -math.inf, 0.0) if hidden.dtype == torch.bool else hidden.double()


def _future(queries: int, keys: int) -> Tensor:
    return torch.ones(queries, keys, dtype=torch.bool).triu(1)


def _check_scores(count: int) -> None:
    if count > _MOST_SCORES:
        raise NotReplayableError(f"it is past the limit of {_MOST_SCORES:,} scores in a call")


def check_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    *_: Any,
    **__: Any,
) -> None:
    if dropout_p:
        raise NotReplayableError("it is random")
    _check_scores(math.prod(query.shape[:-1]) * key.shape[-2])


def attention(
    case: Case,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Slack:
    """Kernels disagree on a query that sees no key, so any result stands there."""
    if enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
        value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
    bias = torch.zeros(())
    mask = case.given(3, "attn_mask")
    if mask is not None:
        bias = _bias(~mask if mask.dtype == torch.bool else mask)
    if is_causal:
        bias = bias + _bias(_future(query.shape[-2], key.shape[-2]))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    found = _attended(case, query, key, value, bias, scale)
    return found.slack.masked_fill(found.is_blind, math.inf)


def _multi_head_arguments(args: Any, kwargs: Any) -> dict[str, Any]:
    bound = inspect.signature(functional.multi_head_attention_forward).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def check_multi_head(*args: Any, **kwargs: Any) -> None:
    given = _multi_head_arguments(args, kwargs)
    if given["training"] and given["dropout_p"]:
        raise NotReplayableError("it is random")
    has_extra_keys = any(given[name] is not None for name in ("bias_k", "static_k", "static_v"))
    is_unusual = given["add_zero_attn"] or given["use_separate_proj_weight"]
    if has_extra_keys or is_unusual or given["query"].ndim != 3:
        raise NotReplayableError("only batched, plain multi-head attention has a bound")
    _check_scores(math.prod(given["query"].shape[:2]) * given["num_heads"] * len(given["key"]))


def multi_head(case: Case, *args: Any, **kwargs: Any) -> list[Slack]:
    """Three projections, attention, and one more projection. msprobe dumps it as one call."""
    given = _multi_head_arguments(args, kwargs)
    masks = _multi_head_arguments(case.args, case.kwargs)
    queries, batch, width = given["query"].shape
    heads = given["num_heads"]
    weights = given["in_proj_weight"].chunk(3)
    biases = [None] * 3 if given["in_proj_bias"] is None else given["in_proj_bias"].chunk(3)
    q, k, v = (  # [batch, heads, tokens, width of a head]
        functional.linear(given[name], weight, bias).unflatten(2, (heads, -1)).permute(1, 2, 0, 3)
        for name, weight, bias in zip(("query", "key", "value"), weights, biases)
    )

    bias = torch.zeros(())
    if masks["attn_mask"] is not None:
        bias = _bias(masks["attn_mask"])
    if bias.ndim == 3:
        bias = bias.unflatten(0, (batch, heads))
    if masks["key_padding_mask"] is not None:
        bias = bias + _bias(masks["key_padding_mask"])[:, None, None]
    found = _attended(case, q, k, v, bias, q.shape[-1] ** -0.5)

    def joined(x: Tensor) -> Tensor:
        return x.permute(2, 0, 1, 3).reshape(queries, batch, -1)

    out = given["out_proj_weight"]
    inner = joined(found.result)
    squares = joined(found.slack).square() + (3 * case.u * inner).square()
    slack = (squares @ out.square().T).sqrt()
    slack += 2 * reordering(width) * joined(found.weights @ v.abs()) @ out.abs().T
    if given["out_proj_bias"] is not None:
        slack += 2 * case.u * given["out_proj_bias"].abs()
    slack = slack.masked_fill(joined(found.is_blind).any(-1, keepdim=True), math.inf)

    of_weights = found.weights_slack.masked_fill(found.is_blind, math.inf)
    return [slack, of_weights.mean(1) if given["average_attn_weights"] else of_weights]
