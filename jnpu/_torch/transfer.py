"""`torch_npu.contrib.transfer_to_npu`: a script that was written for CUDA runs on the NPU."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from . import card
from .tensor import NPU

_is_redirected = False


def redirected(value: Any) -> Any:
    """A CUDA device as the NPU's, once that has been asked for. Anything else stays."""
    if not _is_redirected:
        return value
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device(NPU, value.index)
    if isinstance(value, str) and re.fullmatch(r"cuda(:\d+)?", value):
        return value.replace("cuda", NPU)
    return value


def _redirecting(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        keywords = {name: redirected(value) for name, value in kwargs.items()}
        return function(*map(redirected, args), **keywords)

    return call


# fmt: off
_FACTORIES = (
    "arange", "as_tensor", "asarray", "empty", "empty_like", "empty_strided", "eye", "full",
    "full_like", "linspace", "load", "logspace", "normal", "ones", "ones_like", "rand", "rand_like",
    "randint", "randint_like", "randn", "randn_like", "randperm", "scalar_tensor",
    "set_default_device", "tensor", "tril_indices", "triu_indices", "zeros", "zeros_like",
    "is_autocast_enabled", "get_autocast_dtype",
)
_METHODS = ("to", "new_empty", "new_full", "new_ones", "new_tensor", "new_zeros")
# fmt: on


def redirect_cuda() -> None:
    global _is_redirected
    _is_redirected = True
    wrapped: list[tuple[Any, tuple[str, ...]]] = [
        (torch, _FACTORIES),
        (torch.Tensor, _METHODS),
        (torch.nn.Module, ("to", "to_empty")),
        (torch.autocast, ("__init__",)),
        (torch.amp.GradScaler, ("__init__",)),
    ]
    for owner, names in wrapped:
        for name in names:
            setattr(owner, name, _redirecting(getattr(owner, name)))
    for name, value in vars(card.module()).items():
        if not name.startswith("_"):
            is_function = callable(value) and not isinstance(value, type)
            setattr(torch.cuda, name, _redirecting(value) if is_function else value)
    for owner in (torch.Tensor, torch.nn.Module):
        owner.cuda = _redirecting(owner.npu)
    torch.Tensor.is_cuda = torch.Tensor.is_npu
    torch.jit.script = lambda function, *_, **__: function
