"""What a dump lists. Listing reads no values, so a dump may be far larger than memory."""

import contextlib
import dataclasses
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
import safetensors

from .._dtypes import Spec
from .._errors import ArgumentError, DtypeError, LimitError

PIECE = 2**16
"""Elements that are compared at a time. All temporaries of a piece stay in cache."""

MOST_ELEMENTS = 2**36

_DAMAGED = (
    ValueError,
    EOFError,
    DtypeError,
    RuntimeError,  # An encrypted archive, or nesting without end.
    MemoryError,
    zipfile.BadZipFile,
    zlib.error,
    TokenError,
    safetensors.SafetensorError,
)


class UnreadableError(ArgumentError):
    """A file, or one tensor in it, cannot be read. The message names the file."""


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever a damaged file raises into one kind of error."""
    try:
        yield
    except UnreadableError:
        raise
    except OSError as error:
        raise UnreadableError(f"{path}: {error.strerror or error}.") from None
    except _DAMAGED as error:
        reason = str(error).rstrip(".")
        raise UnreadableError(f"{path}: cannot be read as plain arrays: {reason}.") from None


def check_inside(path: Path, folder: Path) -> None:
    """Refuses a file that a name or a symbolic link puts outside `folder`, and pipes or devices."""
    with reading(path):
        target = path.resolve()
        if not target.is_relative_to(folder.resolve()):
            raise UnreadableError(f"{path}: leads out of the dump's folder, and is not followed.")
        target.stat()
        if not target.is_file():
            raise UnreadableError(f"{path}: is not a plain file.")


def printable(name: str) -> str:
    """A name from a dump must not add lines to a report, or steer the terminal."""
    return name if name.isprintable() else ascii(name)


def check_size(size: int) -> None:
    if size > MOST_ELEMENTS:
        raise LimitError(f"{size:,} elements are past the limit of {MOST_ELEMENTS:,}")


class Values(NamedTuple):
    """An open tensor: flat pieces of `PIECE` elements, in row-major order."""

    spec: Spec
    pieces: Iterator[np.ndarray]

    @classmethod
    def of(cls, array: np.ndarray) -> "Values":
        check_size(array.size)
        flat = array.reshape(-1)
        pieces = (flat[start : start + PIECE] for start in range(0, array.size, PIECE))
        return cls(Spec.of(array), pieces)


@dataclasses.dataclass(frozen=True)
class Entry:
    """One tensor of a dump, or one number among a call's arguments.

    Attributes:
        open: gives its values, or raises `UnreadableError`. None if they were not dumped.
        summary: what msprobe noted of it, such as its shape and its mean.
        is_argument: whether it is such a number, which `summary` then holds.
    """

    open: Callable[[], Values] | None = None
    summary: Mapping[str, Any] | None = None
    is_argument: bool = False

    @classmethod
    def unreadable(cls, error: UnreadableError) -> "Entry":
        message = str(error)

        def refuse() -> Values:
            raise UnreadableError(message)

        return cls(refuse)


class Listing(NamedTuple):
    """A dump's entries by path, in its order.

    Attributes:
        has_order: whether that order is its author's, and not merely that of sorted names.
        is_unnamed: whether it is a file whose arrays have no names.
        passed_over: the files in a folder that are of no known format.
    """

    entries: dict[str, Entry]
    has_order: bool = False
    is_unnamed: bool = False
    passed_over: tuple[str, ...] = ()
