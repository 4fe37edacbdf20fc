"""Ops that are written in other ops, where PyTorch has no decomposition that suits."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._order.order import cdiv
from . import private, session
from .copies import cast, copy_, on_device
from .dispatch import composite, dispatch, exactly, host_of
from .rules.table import aten
from .tensor import NpuTensor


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
        cast(numbers if is_whole else cast(numbers, torch.float32) * step + start, out.dtype)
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
    out.become(cast(places(rows)[:, None] == places(columns), out.dtype))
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


@composite(aten.max_unpool2d.default, aten.max_unpool3d.default)
def _unpool(x: Tensor, places: Tensor, size: Sequence[int], *_: Any) -> Tensor:
    planes = x.shape[: -len(size)]
    values, places = (each.flatten(-len(size)) for each in (x, places))
    return x.new_zeros(*planes, math.prod(size)).scatter(-1, places, values).view(*planes, *size)


@composite(aten._adaptive_avg_pool3d.default)
def _adaptive_pool(x: Tensor, size: Sequence[int]) -> Tensor:
    """One axis after the other."""
    means = x.float()
    for axis, places in zip((-3, -2, -1), size):
        length = x.shape[axis]
        bounds = [(i * length // places, cdiv((i + 1) * length, places)) for i in range(places)]
        windows = [means.narrow(axis, start, end - start) for start, end in bounds]
        means = torch.stack([window.mean(axis) for window in windows], axis)
    return means.to(x.dtype)


@composite(aten.addbmm.default)
def _addbmm(added: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Tensor:
    """The stack joins K."""
    return torch.addmm(added, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors)


@composite(aten.embedding_renorm_.default)
def _renorm_rows(table: Tensor, tokens: Tensor, most: float, order: float) -> Tensor:
    rows = tokens.unique()
    return table.index_put_((rows,), table[rows].renorm(order, 0, most))


@composite(aten.put_.default)
def _put(x: Tensor, places: Tensor, values: Tensor, accumulate: bool = False) -> Tensor:
    flat = x.reshape(-1).index_put((places.reshape(-1),), values.reshape(-1), accumulate)
    return copy_(x, flat.view(x.shape))


@composite(aten.index_reduce.default)
def _index_reduce(
    x: Tensor, dim: int, index: Tensor, rows: Tensor, *how: str, **options: Any
) -> Tensor:
    shape = [-1 if axis == dim % max(x.ndim, 1) else 1 for axis in range(x.ndim)]
    return x.scatter_reduce(dim, index.view(shape).expand(rows.shape).long(), rows, *how, **options)


@composite(aten.angle.default)
def _angle(x: Tensor) -> Tensor:
    if x.is_complex():
        return torch.atan2(x.imag, x.real)
    angles = (x < 0).to(torch.result_type(x, math.pi)) * math.pi
    return torch.where(x.isnan(), x, angles)
