"""Mends what PyTorch does with raw storage, of which a device written in Python has none."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from . import private
from .tensor import NPU, NpuTensor

_BEFORE_PYTORCHS_OWN = 5
_OWN_ATTRIBUTES = ("host", "cell", "_is_param")


def _restore(storage: Any, location: str) -> Any:
    """`torch.load` keeps the storage on the CPU, marked for the tensors that are built on it."""
    if location.partition(":")[0] != NPU:
        return None
    getattr(storage, "_untyped_storage", storage).belongs_on_npu = True
    return storage


def _rebuilding_on_device(rebuild: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(rebuild)
    def rebuild_tensor(*args: Any) -> torch.Tensor:
        host = rebuild(*args)
        return NpuTensor(host) if hasattr(host.untyped_storage(), "belongs_on_npu") else host

    return rebuild_tensor


def _keeping_attachments(swap: Callable[..., None]) -> Callable[..., None]:
    """`Module.to` swaps a parameter with its moved copy, which lacks its hooks and attributes."""

    @functools.wraps(swap)
    def swap_tensors(parameter: torch.Tensor, moved: torch.Tensor) -> None:
        is_ours = isinstance(parameter, NpuTensor) or isinstance(moved, NpuTensor)
        attributes = {k: v for k, v in vars(parameter).items() if k not in _OWN_ATTRIBUTES}
        swap(parameter, moved)
        if is_ours and isinstance(parameter, torch.nn.Parameter):
            vars(parameter).update(attributes)
            private.reattach_hooks(parameter)

    return swap_tensors


def mend() -> None:
    torch.serialization.register_package(_BEFORE_PYTORCHS_OWN, lambda storage: None, _restore)
    private.wrap_tensor_rebuilding(_rebuilding_on_device)
    torch.utils.swap_tensors = _keeping_attachments(torch.utils.swap_tensors)
    # Pinning only speeds up a copy to a real card.
    torch.Tensor.pin_memory = lambda tensor, device=None: tensor.clone()
