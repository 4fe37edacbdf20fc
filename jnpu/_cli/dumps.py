"""`jnpu compare A B`. Nothing is unpickled."""

import argparse
import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError

import numpy as np
import safetensors

from .._compare import compare
from .._dtypes import BF16, as_dtype
from .._errors import ArgumentError, DtypeError
from .status import Status

Dump = list[np.ndarray] | dict[str, np.ndarray]
"""A file's arrays in their order. Those of a .npy file have no names."""

_FLOAT8 = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_DAMAGED = (
    ValueError,
    EOFError,
    DtypeError,
    zipfile.BadZipFile,
    zlib.error,
    TokenError,
    safetensors.SafetensorError,
)


def _read_safetensors(path: Path) -> Dump:
    tensors = dict(safetensors.deserialize(path.read_bytes()))
    arrays = {}
    for name in sorted(tensors):  # The format has no order, and sorted names tell `compare` so.
        tensor = tensors[name]
        dtype = as_dtype(_FLOAT8.get(tensor["dtype"], tensor["dtype"]))
        arrays[name] = np.frombuffer(tensor["data"], dtype).reshape(tensor["shape"])
    return arrays


def _restore_bfloat16(array: np.ndarray) -> np.ndarray:
    """NumPy saves bfloat16 as two anonymous bytes."""
    return array.view(BF16) if array.dtype == "V2" else array


def _read_numpy(path: Path) -> Dump:
    with path.open("rb") as file:
        loaded = np.load(file, allow_pickle=False)
        if not isinstance(loaded, np.ndarray):
            if len(set(loaded.files)) < len(loaded.files):
                raise ValueError("two of its arrays have the same name")
            return {name: _restore_bfloat16(np.asarray(loaded[name])) for name in loaded.files}

        # Each `numpy.save` to an open file appends one more array.
        arrays = [loaded]
        size = path.stat().st_size
        while file.tell() < size:
            arrays.append(np.lib.format.read_array(file, allow_pickle=False))
        return [_restore_bfloat16(array) for array in arrays]


_READERS = {".npy": _read_numpy, ".npz": _read_numpy, ".safetensors": _read_safetensors}


def _read(path: Path) -> Dump:
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        raise ArgumentError(
            f"{path}: expected a .npy, .npz or .safetensors file. "
            "Pickles, such as .pt, are never read."
        )
    try:
        return reader(path)
    except OSError as error:
        raise ArgumentError(f"{path}: {error.strerror or error}.") from None
    except _DAMAGED as error:
        reason = str(error)
        if "pickle" in reason:  # NumPy's message advises unpickling.
            reason = "it holds Python objects, or is no NumPy file"
        raise ArgumentError(f"{path}: cannot be read as plain arrays: {reason}.") from None


def _only_array(dump: Dump) -> np.ndarray:
    (array,) = dump.values() if isinstance(dump, dict) else dump
    return array


def run(options: argparse.Namespace) -> Status:
    """Compares two dumps bit for bit, array by array. Exits with 1 if they differ."""
    left, right = (_read(Path(name)) for name in options.files)
    one_is_unnamed = isinstance(left, list) or isinstance(right, list)
    if one_is_unnamed and len(left) == len(right) == 1:
        result = compare(_only_array(left), _only_array(right))
    else:
        result = compare(left, right)
    print(result)
    return Status.OK if result.equal else Status.FOUND
