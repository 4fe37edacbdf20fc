"""How PyTorch's CUDA kernel shares a draw among a GPU's threads, which the 950 imitates."""

from typing import NamedTuple, Self

import numpy as np

from .._errors import ArgumentError, LimitError, whole_number
from .._order.order import cdiv

_THREADS_PER_BLOCK = 256
_PIECE_BYTES = 2**31
_MOST_PIECES = 8


class Piece(NamedTuple):
    """A part of the output that one launch of the kernel fills."""

    size: int
    threads: int
    offset: int


class Gpu(NamedTuple):
    sm_count: int
    threads_per_sm: int

    @classmethod
    def checked(cls, sm_count: int, threads_per_sm: int) -> Self:
        threads_per_sm = whole_number("threads_per_sm", threads_per_sm, least=_THREADS_PER_BLOCK)
        if threads_per_sm % _THREADS_PER_BLOCK:
            raise ArgumentError(
                f"threads_per_sm={threads_per_sm} must be a multiple of 256, such as 1536."
            )
        return cls(whole_number("sm_count", sm_count, least=1), threads_per_sm)

    def threads(self, size: int) -> int:
        """Whole blocks, up to as many as the GPU holds at once."""
        resident = self.sm_count * (self.threads_per_sm // _THREADS_PER_BLOCK)
        return _THREADS_PER_BLOCK * min(cdiv(size, _THREADS_PER_BLOCK), resident)

    def _advance(self, size: int) -> int:
        """Each thread takes four words of its stream at a time."""
        return 4 * cdiv(size, 4 * self.threads(size)) if size else 0

    def pieces(self, size: int, dtype: np.dtype) -> tuple[list[Piece], int]:
        """The pieces of a draw, and how far the draw advances the offset."""
        if size * dtype.itemsize > _MOST_PIECES * _PIECE_BYTES:
            raise LimitError(f"{size:,} {dtype} values are past the op's limit of 16 GiB.")
        sizes = _halved(size, dtype)
        # A draw that is cut first skips the offsets that it would have taken whole.
        offset = self._advance(size) if len(sizes) > 1 else 0
        pieces = []
        for part in sizes:
            pieces.append(Piece(part, self.threads(part), offset))
            offset += self._advance(part)
        return pieces, offset


H20 = Gpu(sm_count=78, threads_per_sm=2048)
"""The GPU that the chip always acts as."""


def _halved(size: int, dtype: np.dtype) -> list[int]:
    """Halves until the last element of each part begins within reach of an int32."""
    if (size - 1) * dtype.itemsize + 1 < _PIECE_BYTES:
        return [size]
    return _halved(size // 2, dtype) + _halved(size - size // 2, dtype)
