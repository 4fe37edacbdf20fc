"""The one primitive behind every random op: Philox blocks, turned into floats and laid out as a stream."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._chips.device import Device
from .._chips.files import get_soc, list_socs
from .._chips.soc import Soc
from .._dtypes import F32, F64, I32, U64, Spec
from .._errors import LimitError, UnmodelledOpError
from .._numerics import elementary
from .._numerics.philox import philox
from .._numerics.rounding import choose, from_bits, narrow, pin
from .._order.hints import materialize
from .._order.order import cdiv
from .._plan.plan import Plan, Signature
from .._plan.routing import Route
from ..ops._primitive import Op, broadcast

H20_MULTIPROCESSORS = 78
_ON_EVERY_CHIP = ("stateless_random_normal_v2", "stateless_random_uniform_v2")
_BLOCKS_AT_ONCE = 2**17
_PIECE_BYTES, _MOST_PIECES = 2**31 - 1, 8


class Piece(NamedTuple):
    """A part of a strided output that one launch of PyTorch's CUDA kernel would fill."""

    size: int
    offset: int


def threads(size: int, multiprocessors: int = H20_MULTIPROCESSORS) -> int:
    return 256 * min(cdiv(size, 256), 8 * multiprocessors)


def strided_pieces(
    size: int, dtype: np.dtype, multiprocessors: int = H20_MULTIPROCESSORS
) -> tuple[list[Piece], int]:
    """The pieces of a strided draw, and how far the draw advances the offset."""

    def step(size: int) -> int:
        return 4 * cdiv(size, 4 * threads(size, multiprocessors)) if size else 0

    def halved(size: int) -> list[int]:
        fits = 1 + (size - 1) * dtype.itemsize <= _PIECE_BYTES
        return [size] if fits else halved(size // 2) + halved(size - size // 2)

    if size * dtype.itemsize > _MOST_PIECES * (_PIECE_BYTES + 1):
        raise LimitError(f"{size:,} {dtype} values are past the op's limit of 16 GiB.")
    sizes = halved(size)
    pieces, offset = [], step(size) if len(sizes) > 1 else 0
    for part in sizes:
        pieces.append(Piece(part, offset))
        offset += step(part)
    return pieces, offset


def require_op(name: str, soc: Soc) -> str:
    """The engine on which `soc` runs a random op."""
    if soc.random.stateless_ops:
        return "aicore"
    if name in _ON_EVERY_CHIP and soc.aicpu.present:
        return "aicpu"
    chips = [
        family
        for family in list_socs()
        if get_soc(family).real and get_soc(family).random.stateless_ops
    ]
    raise UnmodelledOpError(f"{soc} does not have this op. It runs on {', '.join(chips)}.")


def _check(
    device: Device, key: Spec, counter: Spec, *, name: str, shape: Any, dtype: np.dtype, **_: Any
) -> Signature:
    route = Route(
        name,
        (dtype,),
        dtype,
        require_op(name, device.soc),
        device.soc.basis("random.stateless_ops"),
    )
    return Signature(Spec(broadcast(key.shape[:-1], counter.shape[:-1]) + shape, dtype), route)


def _low_bits(word: Array, count: int) -> Array:
    """The low `count` bits as a fraction in [0, 1)."""
    return from_bits(word & np.uint32(2**count - 1), I32).astype(F32) * np.float32(2.0**-count)


def _unit(word: Array) -> Array:
    """cuRAND's fraction in (0, 1]. The product is exact, so fusing it changes nothing."""
    return pin(word.astype(F32) * np.float32(2.0**-32) + np.float32(2.0**-33))


def _box_muller(size: Array, turn: Array) -> Array:
    """Pairs along a new last axis, the sine first. Every step is rounded to float32; none is subnormal."""

    def rounded(x: Array) -> Array:
        return pin(x.astype(F32))

    logarithm = rounded(elementary.log_of_positive(size.astype(F64)))
    radius = materialize(rounded(elementary.sqrt(logarithm.astype(F64) * -2.0)))
    angle = materialize(turn * np.float32(2 * math.pi))
    return _by_lane(
        [rounded(x) * radius for x in elementary.sin_cos_within_a_turn(angle.astype(F64))]
    )


def _by_lane(values: Sequence[Array]) -> Array:
    """Interleaves along a new last axis. A select is one kernel; a stack would repeat the work per lane."""
    shape = (*values[0].shape, len(values))
    lane, result = (
        lax.broadcasted_iota(I32, shape, len(shape) - 1),
        jnp.broadcast_to(values[0][..., None], shape),
    )
    for number, value in enumerate(values[1:], 1):
        result = choose(lane == number, jnp.broadcast_to(value[..., None], shape), result)
    return result


def _words(key: Array, low: Array, high: Array) -> list[Array]:
    """The four words of each block. `low` and `high` are the counters' uint64 halves."""
    low, high = jnp.broadcast_arrays(low, high)
    return jnp.broadcast_arrays(
        *philox((key[..., :1], key[..., 1:]), (low, low >> 32, high, high >> 32), U64)
    )


def _blocks(words: Sequence[Array], form: str, dtype: np.dtype) -> Array:
    """One value for each word, as [..., blocks, 4]."""
    if form in ("low bits", "unit"):
        values = (
            _unit(_by_lane(words))
            if form == "unit"
            else _low_bits(_by_lane(words), jnp.finfo(dtype).nmant)
        )
    else:
        size, turn = lax.unstack(
            materialize(_by_lane(words)).reshape(*words[0].shape[:-1], -1, 2), words[0].ndim
        )
        if form == "normal of unit":
            values = _box_muller(_unit(size), _unit(turn))
        else:
            values = _box_muller(
                lax.max(_low_bits(size, 23), np.float32(1e-7)), _low_bits(turn, 23)
            )
    # Flattened first, the kernel would redo a whole block's work for each lane.
    return materialize(narrow(values, dtype)).reshape(*words[0].shape, 4)


def _strided(key: Array, first: Array, size: int, width: int, form: str) -> Array:
    """Element `i` takes lane `row % 4` of its thread's block `row // 4`, where `row, thread = divmod(i, width)`."""
    if form == "unit":
        # Philox is so cheap that a block for each element beats storing the blocks and transposing them.
        # The division is a product: JAX 0.12 takes time in proportion to `size` to compile one by a constant.
        element, shift = lax.iota(U64, size), 30 + width.bit_length()
        row = (
            element * np.uint64(cdiv(1 << shift, width)) >> shift
        )  # Exact, as a piece has at most 2**30 elements.
        words = _words(key, first + (row >> 2), element - row * np.uint64(width))
        odd, upper = (jnp.broadcast_to(row & bit != 0, words[0].shape) for bit in (1, 2))
        return _unit(
            choose(upper, choose(odd, words[3], words[2]), choose(odd, words[1], words[0]))
        )

    def four_rows(turn: Array) -> Array:
        values = materialize(_blocks(_words(key, first + turn, lax.iota(U64, width)), form, F32).mT)
        return values.reshape(*values.shape[:-2], -1)

    return _in_chunks(four_rows, size)


def _linear(
    key: Array, low: Array, high: Array, size: int, form: str, dtype: np.dtype, layout: str
) -> Array:
    """Element `i` takes lane `i % 4` of block `i // 4`, which counts up the whole counter or its high half."""
    blocks = min(cdiv(size, 4), _BLOCKS_AT_ONCE) if form.startswith("normal") else cdiv(size, 4)

    def chunk(number: Array) -> Array:
        block = number * np.uint64(blocks) + lax.iota(U64, blocks)
        halves = (
            (low + block, high + (low + block < low).astype(U64))
            if layout == "linear"
            else (low, block)
        )
        values = _blocks(_words(key, *halves), form, dtype)
        return values.reshape(*values.shape[:-2], -1)

    return _in_chunks(chunk, size)


def _in_chunks(chunk: Callable[[Array], Array], size: int) -> Array:
    """The first `size` values of chunks 0, 1, ... Box-Muller's intermediate arrays then stay in cache."""
    shape = jax.eval_shape(chunk, np.uint64(0))
    whole, rest = divmod(size, shape.shape[-1])
    if size <= shape.shape[-1]:
        return chunk(jnp.uint64(0))[..., :size]

    def place(number: Any, out: Array, values: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(
            out, values, number * shape.shape[-1], -1, allow_negative_indices=False
        )

    out = jnp.zeros((*shape.shape[:-1], size), shape.dtype)
    out = lax.fori_loop(
        0, whole, lambda number, out: place(number, out, chunk(number.astype(U64))), out
    )
    return place(whole, out, chunk(jnp.uint64(whole))[..., :rest]) if rest else out


def _kernel(
    plan: Plan,
    key: Array,
    counter: Array,
    *,
    shape: Any,
    dtype: np.dtype,
    form: str,
    layout: Any,
    **_: Any,
) -> Array:
    """`layout` is "linear", "by block" or (multiprocessors, pieces)."""
    size, lead = math.prod(shape), broadcast(key.shape[:-1], counter.shape[:-1])
    wide = counter.astype(U64)
    low, high = (wide[..., i : i + 1] | wide[..., i + 1 : i + 2] << 32 for i in (0, 2))
    quarter_offset = (low >> 2) + (low & 3 != 0).astype(U64)
    if isinstance(layout, str):
        first = low if layout == "linear" else quarter_offset
        return _linear(key, first, high, size, form, dtype, layout).reshape(lead + shape)
    multiprocessors, pieces = layout
    parts = [
        _strided(
            key,
            quarter_offset + np.uint64(piece.offset // 4),
            piece.size,
            threads(piece.size, multiprocessors),
            form,
        )
        for piece in pieces
    ]
    return materialize(jnp.concatenate(parts, -1)).reshape(lead + shape)


draw_p = Op("draw", check=_check, kernel=_kernel, mixes=lambda *specs, **_: [(-1,), (-1,)])
