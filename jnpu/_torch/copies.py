"""Moves between devices and dtypes."""

from typing import Any

import torch
from torch import Tensor

from .._plan.routing import route_cast
from . import arrays, session
from .dispatch import by_rule, composite, exactly, host_of
from .rules.table import RULES, aten
from .tensor import NPU, NpuTensor

_HALVES = (torch.float16, torch.bfloat16)


def _widens(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether the cast is exact, or only between integers."""
    if source == torch.bool or target == torch.bool:
        return True
    if not arrays.is_inexact(source):
        return not arrays.is_inexact(target)
    return source in _HALVES and target == torch.float32


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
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
    converted = cast(x, dtype or x.dtype)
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
    source = cast(on_device(source), target.dtype)
    if now.tracing:
        now.tracing.write(on_device(target), source)
    else:
        host_of(target).copy_(host_of(source))
    return target
