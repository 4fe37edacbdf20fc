"""Registers "npu" with PyTorch's dispatcher."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._errors import ArgumentError
from . import (
    autocast,
    card,
    composites,
    private,
    rules,
    sampling,
    session,
    storage,
    training,
    whole,
)
from .dispatch import dispatch
from .rules.table import aten
from .tensor import NpuTensor

assert composites and rules and sampling and training  # Importing them fills the tables.


def _read(tensor: NpuTensor) -> torch.Tensor:
    tracing = session.current().tracing
    return tracing.read(tensor) if tracing else tensor.host


def _dispatching(op: private.Op) -> Callable[..., Any]:
    return lambda *args, **kwargs: dispatch(op, args, kwargs)


@functools.cache
def register() -> list[torch.library.Library]:
    """The kernels stay registered while the cache holds their libraries."""
    if taken_by := private.other_backend():
        raise ArgumentError(
            f"PyTorch has room for one custom device, and {taken_by!r} has taken it. "
            "jnpu cannot run beside a real torch_npu."
        )
    private.register_backend(card.module())
    storage.mend()
    NpuTensor.dispatch = dispatch
    NpuTensor.read = _read

    kernels = torch.library.Library("aten", "IMPL")
    # Every other factory is one of these, followed by an op that `NpuTensor` intercepts.
    for factory in (aten.empty.memory_format, aten.empty_strided.default):
        kernels.impl(factory, _dispatching(factory), private.DEVICE_KEY)

    def copy_from(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> Any:
        """`torch.tensor(..., device="npu")` copies with Python's dispatch switched off."""
        return dispatch(aten.copy_.default, (target, source), {})

    kernels.impl("_copy_from", copy_from, private.DEVICE_KEY)
    for op, function in whole.WHOLE.items():
        kernels.impl(op, function, private.AUTOGRAD_KEY)
    autocast.register(kernels)
    fallbacks = torch.library.Library("_", "IMPL")
    fallbacks.fallback(torch.library.fallthrough_kernel, private.AUTOCAST_KEY)
    # Whatever else has no tensor to intercept it, such as `tril_indices`.
    fallbacks.fallback(lambda op, *args, **kwargs: dispatch(op, args, kwargs), private.DEVICE_KEY)
    return [kernels, fallbacks]
