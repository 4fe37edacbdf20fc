"""Lists `.pt` files, which are loaded with weights only, and reads them piece by piece."""

import functools
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .._compare import as_numbers
from .._dtypes import Spec
from .._errors import MissingExtraError
from .._from_torch import torch_side
from .._leaf_order import has_own_order, leaves_in_order
from .entries import PIECE, Entry, Listing, Values, check_size, reading

_MOST_MAPPED_BYTES = 2**25


def load(path: Path) -> Any:
    try:
        saved = torch_side("saved")
    except MissingExtraError as error:
        raise MissingExtraError(f"{path} is a PyTorch file. {error}") from None
    with reading(path):
        return saved.load(path)


class Mappings:
    """Keeps the latest file mapped.

    A page that has been read counts as the process's memory until its file is unmapped. So after
    every `_MOST_MAPPED_BYTES` the file is mapped afresh.
    """

    def __init__(self) -> None:
        self._path: Path | None = None
        self._leaves: dict[str, Any] = {}
        self._bytes_read = 0

    def _leaf(self, path: Path, name: str) -> np.ndarray:
        is_due = self._bytes_read >= _MOST_MAPPED_BYTES and zipfile.is_zipfile(path)
        if path != self._path or is_due:
            self._path = None
            self._leaves = {}  # Frees the old file before the new one is loaded.
            self._leaves = dict(leaves_in_order(load(path)))
            self._path = path
            self._bytes_read = 0
        if name not in self._leaves:
            raise ValueError("it holds no single tensor")
        return as_numbers(self._leaves[name], "it")

    def _pieces(self, path: Path, name: str, size: int) -> Iterator[np.ndarray]:
        stretch = _MOST_MAPPED_BYTES // 8  # A whole number of pieces.
        with reading(path):
            for first in range(0, size, stretch):
                part = self._leaf(path, name).reshape(-1)[first : first + stretch]
                self._bytes_read += part.nbytes
                for start in range(0, len(part), PIECE):
                    yield part[start : start + PIECE]

    def open(self, path: Path, name: str = "") -> Values:
        with reading(path):
            array = self._leaf(path, name)
            check_size(array.size)
            if array.flags.c_contiguous:
                return Values(Spec.of(array), self._pieces(path, name, array.size))
            self._bytes_read += array.nbytes
            return Values.of(array)


def list_torch(path: Path, mappings: Mappings) -> Listing:
    """Tensors and numbers. Text, such as a checkpoint's notes, is no result."""
    tree = load(path)
    is_tensor = torch_side("saved").is_tensor
    entries = {
        name: Entry(functools.partial(mappings.open, path, name))
        for name, leaf in leaves_in_order(tree)
        if is_tensor(leaf) or isinstance(leaf, int | float | complex)
    }
    return Listing(entries, has_own_order(tree), is_unnamed=is_tensor(tree))
