"""Keeps large operands on JAX's accelerator, until they are written to or freed."""

import weakref
from collections.abc import Callable, Hashable, Iterable

import jax
import numpy as np
import torch

_WORTH_KEEPING = 2**14  # Elements.


def has_accelerator() -> bool:
    """On the CPU, JAX reads PyTorch's memory where it lies."""
    return jax.default_backend() != "cpu"


class Resident:
    """The copies of one session. Every write to its tensors must be reported."""

    def __init__(self) -> None:
        self._views: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, jax.Array]]
        self._views = weakref.WeakKeyDictionary()

    def __bool__(self) -> bool:
        return bool(self._views)

    def copy_of(
        self, host: torch.Tensor, values: Callable[[torch.Tensor], np.ndarray]
    ) -> jax.Array | np.ndarray:
        if host.numel() < _WORTH_KEEPING:
            return values(host)
        views = self._views.setdefault(host.untyped_storage(), {})
        view = host.storage_offset(), host.shape, host.stride(), host.dtype
        if view not in views:
            with jax.enable_x64(True):
                views[view] = jax.device_put(values(host), may_alias=False).block_until_ready()
        return views[view]

    def forget(self, hosts: Iterable[torch.Tensor]) -> None:
        for host in hosts:
            self._views.pop(host.untyped_storage(), None)
