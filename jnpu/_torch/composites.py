"""Ops that torch_npu writes in other ops, and moves between devices and dtypes."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._errors import DtypeError
from .._order.order import cdiv, power_of_two_at_least
from .._plan.routing import route_cast
from . import arrays, private, session
from .dispatch import by_rule, composite, dispatch, exactly, host_of, launch
from .rules.attention import own
from .rules.table import RULES, aten
from .tensor import NPU, NpuTensor

_WIDEST_HEAD = 512
_FEWEST_KEY_SLOTS = 256
_QUERIES_IN_A_BAND = 128
_MOST_BANDS = 4
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)

# Ops that stay whole. Autograd would otherwise cut them up first, in ways that follow the shapes.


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


WHOLE = {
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
    if now.tracing or now.listener:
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


# Copies and casts


def _widens(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether the cast is exact, or only between integers."""
    if source == torch.bool or target == torch.bool:
        return True
    if not arrays.is_inexact(source):
        return not arrays.is_inexact(target)
    return source in _FLOATS[1:] and target == torch.float32


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    now = session.current()
    op, options = aten._to_copy.default, {"dtype": dtype}
    if x.dtype == dtype:
        return x
    if now.tracing and not arrays.is_inexact(dtype) and _widens(x.dtype, dtype):
        return exactly(now, op, [x], options)
    if now.tracing or now.listener or not _widens(x.dtype, dtype):
        return by_rule(now, op, RULES[op], [x], options)
    if arrays.is_inexact(x.dtype) or arrays.is_inexact(dtype):
        dtypes = map(arrays.numpy_dtype, (x.dtype, dtype))
        route_cast(*dtypes, now.target(now.scope).device).required()
    return exactly(now, op, [x], options)


@composite(aten._to_copy.default)
def _to_copy(x: Tensor, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    converted = _cast(x, dtype or x.dtype)
    stays = options.get("device") is None or options["device"].type == NPU
    if converted is not x and stays and options.get("memory_format") is None:
        return converted
    return exactly(session.current(), aten._to_copy.default, [converted], options)


def on_device(x: Tensor) -> Tensor:
    """A CPU tensor as one on the device, which may share its memory."""
    if isinstance(x, NpuTensor):
        return x
    now = session.current()
    return now.tracing.adopt(x) if now.tracing else NpuTensor(x.detach())


@composite(aten.copy_.default)
def copy_(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    now = session.current()
    if not isinstance(source, NpuTensor):
        if source.is_meta and not now.tracing:
            raise NotImplementedError("Cannot copy out of meta tensor; no data!")
        source = source.detach().to(target.dtype)  # The host converts what it sends.
    source = _cast(on_device(source), target.dtype)
    if now.tracing:
        now.tracing.write(on_device(target), source)
    else:
        host_of(target).copy_(host_of(source))
    return target


# Others


@composite(aten.arange.start_out)
def _arange(start: Any, end: Any, step: Any = 1, *, out: NpuTensor) -> Tensor:
    count = len(torch.arange(start, end, step, device="meta"))
    is_whole = all(float(number).is_integer() for number in (start, step))
    first, stride = (int(start), int(step)) if is_whole else (0, 1)
    dtype = out.dtype if is_whole and not out.is_floating_point() else torch.int64
    bounds = first, first + count * stride, stride
    options = {"dtype": dtype, "device": out.device}
    numbers = exactly(session.current(), aten.arange.start_step, bounds, options)
    out.become(
        _cast(numbers if is_whole else _cast(numbers, torch.float32) * step + start, out.dtype)
    )
    return out


@composite(aten.arange.out)
def _arange_from_zero(end: Any, *, out: NpuTensor) -> Tensor:
    return _arange(0, end, out=out)


@composite(aten.resize_.default)
def _resize(x: NpuTensor, shape: Sequence[int], **options: Any) -> Any:
    """Memory that came from JAX cannot grow."""
    if x.host.untyped_storage().resizable() and not session.current().tracing:
        return NotImplemented
    resized = x.new_zeros(shape)
    kept = min(x.numel(), resized.numel())
    if kept:
        resized.view(-1)[:kept] = x.reshape(-1)[:kept]
    x.become(resized)
    return x


@composite(aten.eye.m_out)
def _eye(rows: int, columns: int, *, out: NpuTensor) -> Tensor:
    places = functools.partial(torch.arange, device=out.device)
    out.become(_cast(places(rows)[:, None] == places(columns), out.dtype))
    return out


@composite(aten.eye.out)
def _square_eye(size: int, *, out: NpuTensor) -> Tensor:
    return _eye(size, size, out=out)


@composite(aten.histc.default)
def _histc(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Any:
    """Models count integers this way on any accelerator, though the CPU takes only floats."""
    now = session.current()
    if now.tracing:
        return now.tracing.exactly(aten.histc.default, (x, bins, low, high), {})
    return NpuTensor(torch.histc(host_of(x).double(), bins, low, high).to(x.dtype))


def _without_masks(indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    expanded: list[Tensor | None] = []
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            expanded += on_device(index).nonzero().unbind(1)
        else:
            expanded.append(index)
    return expanded


def _has_mask(indices: Sequence[Tensor | None]) -> bool:
    return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices)


@composite(aten.index.Tensor)
def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    now = session.current()
    if not (now.tracing or now.listener) or not _has_mask(indices):
        return NotImplemented
    return aten.index(x, _without_masks(indices))


@composite(aten.index_put.default)
def _index_put(x: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Any:
    if not _has_mask(indices):
        if accumulate:
            _check_bounds(aten.index, x, indices)
        return NotImplemented
    if len(indices) == 1 and values.numel() == 1 and not accumulate:
        mask = indices[0].reshape(*indices[0].shape, *[1] * (x.ndim - indices[0].ndim))
        return x.masked_fill(on_device(mask).bool(), on_device(values).reshape(()))
    return aten.index_put(x, _without_masks(indices), values, accumulate)


@composite(aten.index_put_.default, aten._index_put_impl_.default)
def _index_put_in_place(
    x: Tensor, indices: Any, values: Tensor, accumulate: bool = False, *_: Any
) -> Any:
    now = session.current()
    if not (accumulate or now.tracing or now.listener):
        return NotImplemented
    return copy_(x, aten.index_put(x, indices, values, accumulate))


def _check_bounds(read: private.Op, x: Tensor, *place: Any) -> None:
    """JAX would drop an index that is out of range. Reading there raises PyTorch's error."""
    if not session.current().tracing:
        everywhere = torch.zeros((), dtype=torch.bool).expand(x.shape)
        read(
            everywhere, *private.tree_map(lambda p: host_of(p) if torch.is_tensor(p) else p, place)
        )


@composite(aten.index_add.default)
def _index_add(x: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> Any:
    _check_bounds(aten.index_select, x, dim, index)
    return NotImplemented


@composite(aten.scatter_add.default, aten.scatter_reduce.two)
def _scatter_add(x: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> Any:
    _check_bounds(aten.gather, x, dim, index)
    return NotImplemented


@composite(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
def _batch_norm(x: Tensor, gamma: Any, beta: Any, mean: Any, variance: Any, *options: Any) -> Any:
    op = aten._native_batch_norm_legit_functional.default
    *results, new_mean, new_variance = dispatch(op, (x, gamma, beta, mean, variance, *options), {})
    for running, new in ((mean, new_mean), (variance, new_variance)):
        if new is not None:
            copy_(running, new)
    return results


@composite(aten._native_batch_norm_legit.no_stats)
def _batch_norm_without_statistics(x: Tensor, gamma: Any, beta: Any, *options: Any) -> Any:
    return _batch_norm(x, gamma, beta, None, None, *options)


@composite(aten._amp_foreach_non_finite_check_and_unscale_.default)
def _unscale(gradients: Sequence[Tensor], found: Tensor, inverse_scale: Tensor) -> None:
    for gradient in gradients:
        found.masked_fill_(~gradient.isfinite().all(), 1.0)
        gradient.mul_(inverse_scale.reshape(()))


@composite(aten._amp_update_scale_.default)
def _update_scale(
    scale: Tensor, streak: Tensor, found: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    if found.item():
        streak.zero_()
        return scale.mul_(backoff)
    if streak.add_(1).item() == interval:
        streak.zero_()
        grown = scale * growth
        scale.copy_(torch.where(grown.isfinite(), grown, scale))
    return scale
