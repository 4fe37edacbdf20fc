"""Ops that stay whole. Autograd would otherwise cut them up, in ways that follow the shapes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._errors import DtypeError
from .._order.order import cdiv, power_of_two_at_least
from . import arrays, private, session
from .dispatch import composite, host_of, launch
from .rules.attention import own
from .rules.table import aten
from .tensor import NpuTensor

_WIDEST_HEAD = 512
_FEWEST_KEY_SLOTS = 256
_QUERIES_IN_A_BAND = 128
_MOST_BANDS = 4
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.ndim != 2 or x.ndim == 0 or (bias is not None and bias.ndim != 1):
        product = matmul(x, weight.t())
        return product if bias is None else product + bias
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    product = torch.mm(rows, weight.t()) if bias is None else torch.addmm(bias, rows, weight.t())
    return aten._unsafe_view(product, [*x.shape[:-1], len(weight)])


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """A stack of matrices times one matrix is always a single tall matmul."""
    if 0 in (a.ndim, b.ndim):
        raise RuntimeError("both arguments to matmul need to be at least 1D")
    if a.ndim == b.ndim == 1:
        return torch.dot(a, b)
    if b.ndim == 1:
        return matmul(a, b[:, None]).squeeze(-1)
    if a.ndim == 1:
        return matmul(a[None], b).squeeze(-2)
    if b.ndim == 2:
        return torch.mm(a, b) if a.ndim == 2 else linear(a, b.t())
    stack = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (x.expand(*stack, -1, -1).reshape(math.prod(stack), *x.shape[-2:]) for x in (a, b))
    return aten._unsafe_view(torch.bmm(a, b), [*stack, a.shape[-2], b.shape[-1]])


def _fuses(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """Whether torch_npu calls the training kernel."""
    now = session.current()
    target = now.target(now.scope)
    if not target.device.soc.torch.fused_attention or not q.ndim == k.ndim == v.ndim == 4:
        return False
    width = q.shape[-1]
    takes_width = width <= (256 if target.compatible else _WIDEST_HEAD)
    takes_dtype = q.dtype in _FLOATS and (q.dtype != torch.float32 or width % 4 == 0)
    groups_heads = k.shape[:-1] == v.shape[:-1] and k.shape[1] and q.shape[1] % k.shape[1] == 0
    takes_mask = mask is None or mask.dtype == torch.bool
    return bool(takes_width and takes_dtype and groups_heads and takes_mask)


def _repeated_heads(x: Tensor, heads: int) -> Tensor:
    batch, own_heads, *rest = x.shape
    if own_heads == heads:
        return x
    return x[:, :, None].expand(-1, -1, heads // own_heads, -1, -1).reshape(batch, heads, *rest)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if attn_mask is not None and attn_mask.dtype not in (torch.bool, q.dtype):
        raise DtypeError(
            f"attn_mask must be bool or {q.dtype}, as the query is, not {attn_mask.dtype}."
        )
    if _fuses(q, k, v, attn_mask) and not dropout_p:
        # A lone key is seen either way. Saying so keeps a one-token call's trace like the others.
        lone_key = attn_mask is None and k.shape[-2] == q.shape[-2] == 1
        if session.current().tracing:  # Likewise, whether or not the model repeats shared heads.
            k, v = (_repeated_heads(x, q.shape[1]) for x in (k, v))
        return own.attention(q, k, v, attn_mask, is_causal or lone_key, scale)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=q.dtype).masked_fill(~attn_mask, -math.inf)
    options = {"scale": scale, "enable_gqa": enable_gqa}
    return private.attention_in_steps(q, k, v, attn_mask, dropout_p, is_causal, **options)[0]


WHOLE: dict[private.Op, Callable[..., Tensor]] = {
    aten.linear.default: linear,
    aten.matmul.default: matmul,
    aten.scaled_dot_product_attention.default: attention,
}
for _op, _function in WHOLE.items():
    composite(_op)(_function)


@composite(own.attention.default)
def _attend_to_a_growing_cache(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None
) -> Any:
    """Hidden slots change no bits in this kernel, so a few cache sizes can serve all lengths."""
    now = session.current()
    keys = k.shape[-2]
    if now.tracing or now.listener or (now.watching and now.watching.watcher.matches_ops):
        return NotImplemented
    if causal and mask is None and q.shape[-2] == keys >= 2 * _QUERIES_IN_A_BAND:
        return _attend_in_bands(q, k, v, scale)
    if causal or not 0 < q.shape[-2] < keys:
        return NotImplemented
    slots = max(_FEWEST_KEY_SLOTS, power_of_two_at_least(keys))
    visible = np.ones(keys, bool) if mask is None else arrays.to_numpy(host_of(mask))
    visible = np.broadcast_to(visible, (*visible.shape[:-1], keys))
    k, v = (_with_spare_slots(arrays.to_numpy(host_of(x)), -2, slots) for x in (k, v))
    arguments = q, k, v, _with_spare_slots(visible, -1, slots), False, scale
    return launch(own.attention.default, arguments, {})


def _attend_in_bands(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    """For the same reason, a band of queries need not read the keys after its last."""
    tokens = q.shape[-2]
    height = max(_QUERIES_IN_A_BAND, cdiv(tokens, _MOST_BANDS))
    bands = []
    for start in range(0, tokens, height):
        end = min(start + height, tokens)
        visible = NpuTensor(torch.from_numpy(np.tri(end - start, end, start, bool)))
        arguments = q[..., start:end, :], k[..., :end, :], v[..., :end, :], visible, False, scale
        bands.append(launch(own.attention.default, arguments, {}))
    return torch.cat(bands, -2)


def _with_spare_slots(values: np.ndarray, axis: int, slots: int) -> NpuTensor:
    shape = list(values.shape)
    shape[axis] = slots
    padded = np.zeros(shape, values.dtype)
    padded[tuple(map(slice, values.shape))] = values
    return NpuTensor(arrays.from_numpy(padded))
