"""Lists `.npy`, `.npz` and `.safetensors` files, and reads their arrays piece by piece."""

import contextlib
import functools
import json
import math
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import safetensors

from .._compare import as_numbers
from .._dtypes import BF16, Spec, as_dtype
from .entries import PIECE, Entry, UnreadableError, Values, check_size, reading

_FLOAT8 = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_HEADER_READERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
    (3, 0): np.lib.format.read_array_header_2_0,  # It differs only in the names of fields.
}

Opener = Callable[[], contextlib.AbstractContextManager[IO[bytes]]]


class _Stored(NamedTuple):
    """Where and how an array lies in a stream."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    is_column_major: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def _take(stream: IO[bytes], count: int, dtype: np.dtype) -> np.ndarray:
    data = stream.read(count * dtype.itemsize)
    if len(data) < count * dtype.itemsize:
        raise ValueError("it is cut off")
    return as_numbers(np.frombuffer(data, dtype))


def _pieces(path: Path, opener: Opener, stored: _Stored) -> Iterator[np.ndarray]:
    with reading(path), opener() as stream:
        stream.seek(stored.offset)
        if stored.is_column_major:
            flat = _take(stream, stored.size, stored.dtype)
            yield from Values.of(flat.reshape(stored.shape, order="F")).pieces
            return
        for start in range(0, stored.size, PIECE):
            yield _take(stream, min(PIECE, stored.size - start), stored.dtype)


def _values(path: Path, opener: Opener, stored: _Stored) -> Values:
    with reading(path):
        check_size(stored.size)
        dtype = as_numbers(np.empty(0, stored.dtype), "it").dtype
    return Values(Spec(stored.shape, dtype), _pieces(path, opener, stored))


def _in_file(path: Path, stored: _Stored) -> Entry:
    return Entry(functools.partial(_values, path, lambda: path.open("rb"), stored))


def _header(stream: IO[bytes]) -> _Stored:
    version = np.lib.format.read_magic(stream)
    if version not in _HEADER_READERS:
        raise ValueError(f"NumPy's format has no version {version}")
    shape, is_column_major, dtype = _HEADER_READERS[version](stream)
    if dtype.hasobject:
        raise ValueError("it holds Python objects")
    if any(size < 0 for size in shape):
        raise ValueError(f"{shape} is no shape")
    if dtype == "V2":  # NumPy saves bfloat16 as two anonymous bytes.
        dtype = BF16
    return _Stored(stream.tell(), shape, dtype, is_column_major)


def _list_npy(path: Path) -> list[Entry]:
    """Each `numpy.save` to an open file appends one more array."""
    entries: list[Entry] = []
    size = path.stat().st_size
    with path.open("rb") as file:
        while not entries or file.tell() < size:
            stored = _header(file)
            end = stored.offset + stored.size * stored.dtype.itemsize
            if end > size:
                raise ValueError("it is cut off")
            entries.append(_in_file(path, stored))
            file.seek(end)
    return entries


class Archives:
    """Keeps the latest archive open, since opening one reads its whole index."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._archive: zipfile.ZipFile | None = None

    def open(self, path: Path) -> zipfile.ZipFile:
        if self._archive is None or path != self._path:
            self.close()
            self._archive = zipfile.ZipFile(path)
            self._path = path
        return self._archive

    def close(self) -> None:
        if self._archive is not None:
            self._archive.close()
        self._archive = None


def _member(path: Path, name: str, archives: Archives) -> Values:
    def opener() -> IO[bytes]:
        return archives.open(path).open(name)

    with reading(path), opener() as stream:
        stored = _header(stream)
    return _values(path, opener, stored)


def list_numpy(path: Path, archives: Archives) -> list[Entry] | dict[str, Entry]:
    """As for `numpy.load`, the first bytes tell an archive from an array."""
    with path.open("rb") as file:
        is_archive = file.read(2) == b"PK"
    if not is_archive:
        return _list_npy(path)
    members = archives.open(path).namelist()
    entries = {
        name.removesuffix(".npy"): Entry(functools.partial(_member, path, name, archives))
        for name in members
    }
    if len(entries) < len(members):
        raise ValueError("two of its arrays have the same name")
    return entries


def list_safetensors(path: Path) -> dict[str, Entry]:
    # The library checks the header, but gives NumPy neither bfloat16 nor a piece at a time.
    with path.open("rb") as file, safetensors.safe_open(path, "numpy") as checked:
        names = sorted(checked.keys())  # The format has no order, and sorted names say so.
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    entries = {}
    for name in names:
        tensor = header[name]
        offset = 8 + length + tensor["data_offsets"][0]
        try:
            with reading(path):
                dtype = as_dtype(_FLOAT8.get(tensor["dtype"], tensor["dtype"]))
            entries[name] = _in_file(path, _Stored(offset, tuple(tensor["shape"]), dtype))
        except UnreadableError as error:
            entries[name] = Entry.unreadable(error)
    return entries
