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

_FLOAT8 = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}


def _read(path: Path) -> dict[str, np.ndarray]:
    """The arrays by name; that of a .npy file is ""."""
    if path.suffix.lower() == ".safetensors":
        return {
            name: np.frombuffer(
                tensor["data"], as_dtype(_FLOAT8.get(tensor["dtype"], tensor["dtype"]))
            ).reshape(tensor["shape"])
            for name, tensor in safetensors.deserialize(path.read_bytes())
        }
    with path.open("rb") as file:
        loaded = np.load(file, allow_pickle=False)
        arrays = (
            {"": loaded}
            if isinstance(loaded, np.ndarray)
            else {name: np.asarray(loaded[name]) for name in loaded}
        )
    # NumPy saves bfloat16 as two anonymous bytes.
    return {
        name: array.view(BF16) if array.dtype == "V2" else array for name, array in arrays.items()
    }


def _checked_read(path: Path) -> dict[str, np.ndarray]:
    if path.suffix.lower() not in (".npy", ".npz", ".safetensors"):
        raise ArgumentError(
            f"{path}: expected a .npy, .npz or .safetensors file. Pickles, such as .pt, are never read."
        )
    try:
        return _read(path)
    except OSError as error:
        raise ArgumentError(f"{path}: {error.strerror or error}.") from None
    except (
        ValueError,
        EOFError,
        DtypeError,
        zipfile.BadZipFile,
        zlib.error,
        TokenError,
        safetensors.SafetensorError,
    ) as error:
        reason = "it holds Python objects, or is no NumPy file" if "pickle" in str(error) else error
        raise ArgumentError(f"{path}: cannot be read as plain arrays: {reason}.") from None


def run(options: argparse.Namespace) -> int:
    """Compares two dumps bit for bit, array by array. Exits with 1 if they differ."""
    left, right = (_checked_read(Path(name)) for name in options.files)
    lone = len(left) == len(right) == 1 and "" in left | right
    result = compare(*left.values(), *right.values()) if lone else compare(left, right)
    print(result)
    return int(not result.equal)
