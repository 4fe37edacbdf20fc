"""A tensor on the "npu" device."""

from __future__ import annotations

import copy
import functools
import warnings
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from . import private, session

if TYPE_CHECKING:
    from .cells import Cell

NPU = "npu"


@functools.cache
def the_card() -> torch.device:
    return torch.device(NPU, 0)


@functools.cache
def _warn_once_of_float64() -> None:
    warnings.warn("The NPU has no float64 here, so the result is float32.", stacklevel=3)


class NpuTensor(torch.Tensor):
    """Wraps the CPU tensor that holds its values, so views and in-place ops are PyTorch's own.

    Attributes:
        host: the values. While a function is traced it may be a meta tensor, which has none.
        cell: while a function is traced, the value in JAX's program.
    """

    host: torch.Tensor
    cell: Cell | None = None
    dispatch: Callable[..., Any]
    read: Callable[[NpuTensor], torch.Tensor]
    """`backend.py` sets these two: what runs an op, and what gives values to Python."""

    __torch_function__ = private.no_torch_function

    def __new__(cls, host: torch.Tensor) -> NpuTensor:
        if torch.is_inference_mode_enabled() and not host.is_inference():
            with torch.inference_mode(False):  # A view of an ordinary tensor is one itself.
                tensor = private.wrapper(cls, host, the_card())
        else:
            tensor = private.wrapper(cls, host, the_card())
        tensor.host = host
        return tensor

    def __init__(self, host: torch.Tensor) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return NpuTensor.dispatch(op, args, kwargs or {})

    def become(self, other: NpuTensor) -> None:
        """Takes another tensor's storage and layout, as `resize_` and `out=` need."""
        private.set_layout(self, other)
        self.host = other.host
        self.cell = other.cell

    @property
    def data(self) -> torch.Tensor:
        return private.data_of(self)

    @data.setter
    def data(self, other: torch.Tensor) -> None:
        if not isinstance(other, NpuTensor):
            raise RuntimeError(f"A tensor on {the_card()} cannot take data on {other.device}.")
        self.become(other)

    # With these two, `Module.to` swaps parameters in place, so tied weights stay tied.

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["host"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, torch.Tensor], *_: Any) -> NpuTensor:
        return NpuTensor(inner["host"])

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """As on a card, asking for float64 gives float32, unless the call also names a device."""
        asks_for_float64 = any(each is torch.float64 for each in (*args[:1], kwargs.get("dtype")))
        names_device = "device" in kwargs or (args and not isinstance(args[0], torch.dtype))
        if asks_for_float64 and not names_device and self.dtype != torch.float64:
            _warn_once_of_float64()
            return super().to(torch.float32, copy=kwargs.get("copy", False))
        return super().to(*args, **kwargs)

    def double(self, **options: Any) -> torch.Tensor:
        return self.to(torch.float64, **options)

    def tolist(self) -> Any:
        with private.without_torch_function():
            return NpuTensor.read(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if not force and session.sessions.entered is None:
            raise TypeError(f"can't convert {the_card()} device type tensor to numpy. Use .cpu().")
        with private.without_torch_function():
            return NpuTensor.read(self).numpy().copy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.numpy(), dtype)

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.host.untyped_storage()

    def data_ptr(self) -> int:
        return self.host.data_ptr()

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else object.__format__(self, spec)

    def __repr__(self) -> str:
        details = [f"device='{the_card()}'"]
        if self.grad_fn is not None:
            details.append(f"grad_fn=<{type(self.grad_fn).__name__}>")
        elif self.requires_grad:
            details.append("requires_grad=True")
        return f"{repr(self.host).removesuffix(')')}, {', '.join(details)})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As torch_npu's tensors do, it loads anywhere with `map_location` and `weights_only`."""
        if isinstance(self, torch.nn.Parameter):
            return private.rebuild_parameter, (self.data, self.requires_grad, OrderedDict())
        return private.rebuild_on_device, (
            self.host,
            self.dtype,
            str(the_card()),
            self.requires_grad,
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        own = {name: value for name, value in vars(self).items() if name not in ("host", "cell")}
        vars(twin).update(copy.deepcopy(own, memo))
        if self.is_leaf and self.grad is not None and not isinstance(self, torch.nn.Parameter):
            twin.grad = self.grad.clone()
        return twin
