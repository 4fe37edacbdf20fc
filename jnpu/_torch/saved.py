"""Reads `.pt` files, and gives tensors' values to NumPy."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._errors import ArgumentError
from . import arrays
from .tensor import NpuTensor


def load(path: Path) -> Any:
    """Tensors and plain containers. The values are mapped, and so are read only when used."""
    is_mappable = zipfile.is_zipfile(path)  # The format before PyTorch 1.6 is not.
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=is_mappable)
    except OSError:
        raise
    except pickle.UnpicklingError:  # PyTorch's message advises unpickling.
        raise ValueError("it holds Python objects, or is no PyTorch file") from None
    except Exception:  # Damage can surface as any error, with a message about PyTorch's insides.
        raise ValueError("it is cut off, or is no PyTorch file") from None


def values_of(tensor: Any) -> np.ndarray:
    """A view, if the tensor is on the CPU or the emulated card."""
    if not isinstance(tensor, torch.Tensor):
        raise ArgumentError(f"Expected a tensor, not a {type(tensor).__name__}.")
    host = tensor.host if isinstance(tensor, NpuTensor) else tensor
    if host.is_meta or host.is_quantized or host.is_nested or host.layout != torch.strided:
        raise ArgumentError("A meta, quantized, nested or sparse tensor has no plain values.")
    return arrays.to_numpy(host.detach().cpu().resolve_neg())


def is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)
