"""Moves values between PyTorch's CPU tensors and NumPy or JAX, without copies where it can."""

import functools
from typing import Any

import numpy as np
import torch

from .._dtypes import Spec, as_dtype, is_float
from .._errors import DtypeError

_SAME_WIDTH = {1: torch.uint8, 2: torch.int16}


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return as_dtype(str(dtype).removeprefix("torch."))


@functools.cache
def torch_dtype(dtype: np.dtype) -> torch.dtype:
    found = getattr(torch, np.dtype(dtype).name, None)
    if not isinstance(found, torch.dtype):
        raise DtypeError(f"PyTorch has no dtype {dtype}.")
    return found


def spec_of(tensor: torch.Tensor) -> Spec:
    return Spec(tuple(tensor.shape), numpy_dtype(tensor.dtype))


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


@functools.cache
def is_foreign(dtype: np.dtype) -> bool:
    """Whether NumPy itself lacks it, as it does bfloat16."""
    return is_float(dtype) and dtype.type not in (np.float16, np.float32, np.float64)


def as_plain_numpy(host: torch.Tensor) -> np.ndarray:
    """A view of a CPU tensor, as integers if NumPy lacks its dtype."""
    if is_foreign(numpy_dtype(host.dtype)):
        return host.view(_SAME_WIDTH[host.itemsize]).numpy()
    return host.numpy(force=True)


def to_numpy(host: torch.Tensor) -> np.ndarray:
    """A view of a CPU tensor."""
    return as_plain_numpy(host).view(numpy_dtype(host.dtype))


def from_numpy(array: np.ndarray) -> torch.Tensor:
    """A view of a writable array."""
    if is_foreign(array.dtype):
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(torch_dtype(array.dtype))
    return torch.from_numpy(array)


def copied(array: Any) -> torch.Tensor:
    return from_numpy(np.array(array))


def meta(spec: Spec) -> torch.Tensor:
    return torch.empty(spec.shape, dtype=torch_dtype(spec.dtype), device="meta")
