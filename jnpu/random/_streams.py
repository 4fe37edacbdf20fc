"""The one op behind every draw: Philox blocks, turned into floats and laid out as a stream."""

import dataclasses
import enum
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._axes import Action, Axes, Label
from .._chips.device import Device
from .._chips.files import get_soc, list_socs
from .._chips.soc import Soc
from .._dtypes import F32, F64, I32, U64, Spec
from .._errors import UnmodelledOpError
from .._numerics import elementary
from .._numerics.philox import philox
from .._numerics.rounding import choose, from_bits, narrow, pin
from .._order.hints import materialize
from .._order.order import cdiv
from .._plan.plan import Plan, Signature
from .._plan.routing import Route
from ..ops._op import Arrays, Op, Specs, broadcast
from ._strides import Piece

_ON_EVERY_CHIP = ("stateless_random_normal_v2", "stateless_random_uniform_v2")
_BLOCKS_AT_ONCE = 2**17


class Values(enum.Enum):
    """What the words of a block become."""

    LOW_BITS = "a fraction in [0, 1) from a word's low bits"
    UNIT = "cuRAND's fraction in (0, 1]"
    NORMAL_OF_LOW_BITS = "Box-Muller of two of the first kind"
    NORMAL_OF_UNIT = "Box-Muller of two of the second"

    @property
    def normal(self) -> bool:
        return self in (Values.NORMAL_OF_LOW_BITS, Values.NORMAL_OF_UNIT)


class Counting(enum.Enum):
    """Element `i` takes lane `i % 4` of block `i // 4`. This says what that number counts."""

    WHOLE_COUNTER = "up from the 128-bit counter"
    HIGH_HALF = "the counter's high half, beside a quarter of the offset"


@dataclasses.dataclass(frozen=True)
class Draw(Op):
    """Takes a key `[..., 2]` and a counter `[..., 4]` of uint32 words, and gives `[..., *shape]`.

    Attributes:
        stream: how a linear stream counts, or the pieces of a strided one.
    """

    name: str
    values: Values
    stream: Counting | tuple[Piece, ...]
    shape: tuple[int, ...]
    dtype: np.dtype

    random = True

    def check(self, device: Device, operands: Specs) -> Signature:
        soc = device.soc
        engine = require_op(self.name, soc)
        basis = soc.basis("random.stateless_ops")
        route = Route(self.name, (self.dtype,), self.dtype, engine, basis)
        leading = broadcast(*(words.shape[:-1] for words in operands))
        return Signature(Spec(leading + self.shape, self.dtype), route)

    def retyped(self, dtype: np.dtype) -> Op | None:
        return None  # Another dtype would be another stream.

    def axes(self, operands: Specs) -> Axes:
        leading = range(len(operands[0].shape) - 1)
        drawn = [("drawn", axis) for axis in range(len(self.shape))]
        inputs = ((*leading, "key"), (*leading, "counter"))
        actions: dict[Label, Action] = dict.fromkeys(["key", "counter", *drawn], Action.OTHER)
        return Axes(inputs, ((*leading, *drawn),), actions)

    def kernel(self, plan: Plan, operands: Arrays, key: Array | None) -> Array:
        seed, counter = operands
        shape = broadcast(seed.shape[:-1], counter.shape[:-1]) + self.shape
        words = counter.astype(U64)
        low = words[..., 0:1] | words[..., 1:2] << 32
        high = words[..., 2:3] | words[..., 3:4] << 32
        quarter_offset = (low >> 2) + (low & 3 != 0).astype(U64)  # Rounded up.
        if isinstance(self.stream, Counting):
            first = low if self.stream is Counting.WHOLE_COUNTER else quarter_offset
            return self._linear(seed, first, high).reshape(shape)
        parts = [
            _strided(seed, quarter_offset + np.uint64(piece.offset // 4), piece, self.values)
            for piece in self.stream
        ]
        return materialize(jnp.concatenate(parts, -1)).reshape(shape)

    def _linear(self, seed: Array, low: Array, high: Array) -> Array:
        size = math.prod(self.shape)
        blocks = cdiv(size, 4)
        if self.values.normal:
            blocks = min(blocks, _BLOCKS_AT_ONCE)

        def chunk(number: Array) -> Array:
            block = number * np.uint64(blocks) + lax.iota(U64, blocks)
            if self.stream is Counting.WHOLE_COUNTER:
                carry = (low + block < low).astype(U64)
                words = _words(seed, low + block, high + carry)
            else:
                words = _words(seed, low, block)
            values = _blocks(words, self.values, self.dtype)
            return values.reshape(*values.shape[:-2], -1)

        return _in_chunks(chunk, size)


def require_op(name: str, soc: Soc) -> str:
    """The engine on which `soc` runs a random op."""
    if soc.random.stateless_ops:
        return "aicore"
    if name in _ON_EVERY_CHIP and soc.aicpu.present:
        return "aicpu"
    chips = map(get_soc, list_socs())
    families = [chip.family for chip in chips if chip.real and chip.random.stateless_ops]
    raise UnmodelledOpError(f"{soc} does not have this op. It runs on {', '.join(families)}.")


def _low_bits(word: Array, count: int) -> Array:
    """The low `count` bits as a fraction in [0, 1)."""
    return from_bits(word & np.uint32(2**count - 1), I32).astype(F32) * np.float32(2.0**-count)


def _unit(word: Array) -> Array:
    """cuRAND's fraction in (0, 1]. The product is exact, so fusing it changes nothing."""
    return pin(word.astype(F32) * np.float32(2.0**-32) + np.float32(2.0**-33))


def _box_muller(size: Array, turn: Array) -> Array:
    """Pairs along a new last axis, the sine first. Every step rounds to a normal float32."""

    def rounded(x: Array) -> Array:
        return pin(x.astype(F32))

    logarithm = rounded(elementary.log_of_positive(size.astype(F64)))
    radius = materialize(rounded(elementary.sqrt(logarithm.astype(F64) * -2.0)))
    angle = materialize(turn * np.float32(2 * math.pi))
    sine_and_cosine = elementary.sin_cos_within_a_turn(angle.astype(F64))
    return _by_lane([rounded(x) * radius for x in sine_and_cosine])


def _by_lane(values: Sequence[Array]) -> Array:
    """Interleaves along a new last axis. A stack would repeat the work for each lane."""
    shape = (*values[0].shape, len(values))
    lane = lax.broadcasted_iota(I32, shape, len(shape) - 1)
    result = jnp.broadcast_to(values[0][..., None], shape)
    for number, value in enumerate(values[1:], 1):
        result = choose(lane == number, jnp.broadcast_to(value[..., None], shape), result)
    return result


def _words(seed: Array, low: Array, high: Array) -> list[Array]:
    """The four words of each block. `low` and `high` are the counters' uint64 halves."""
    low, high = jnp.broadcast_arrays(low, high)
    words = philox((seed[..., :1], seed[..., 1:]), (low, low >> 32, high, high >> 32), U64)
    return jnp.broadcast_arrays(*words)


def _blocks(words: Sequence[Array], kind: Values, dtype: np.dtype) -> Array:
    """One value for each word, as [..., blocks, 4]."""
    lanes = _by_lane(words)
    if kind is Values.UNIT:
        values = _unit(lanes)
    elif kind is Values.LOW_BITS:
        values = _low_bits(lanes, jnp.finfo(dtype).nmant)
    else:
        pairs = materialize(lanes).reshape(*lanes.shape[:-2], -1, 2)
        size, turn = lax.unstack(pairs, pairs.ndim - 1)
        if kind is Values.NORMAL_OF_UNIT:
            values = _box_muller(_unit(size), _unit(turn))
        else:
            above_zero = lax.max(_low_bits(size, 23), np.float32(1e-7))
            values = _box_muller(above_zero, _low_bits(turn, 23))
    # Flattened first, the kernel would redo a whole block's work for each lane.
    return materialize(narrow(values, dtype)).reshape(lanes.shape)


def _strided(seed: Array, first: Array, piece: Piece, kind: Values) -> Array:
    """With `row, thread = divmod(i, threads)`, element `i` takes lane `row % 4` of that thread's
    block `first + row // 4`."""
    if kind is Values.UNIT:
        return _unit(_strided_words(seed, first, piece))

    def four_rows(turn: Array) -> Array:
        words = _words(seed, first + turn, lax.iota(U64, piece.threads))
        values = materialize(_blocks(words, kind, F32).mT)  # [..., 4, threads]
        return values.reshape(*values.shape[:-2], -1)

    return _in_chunks(four_rows, piece.size)


def _strided_words(seed: Array, first: Array, piece: Piece) -> Array:
    """Philox is so cheap that a block for each element beats storing and transposing the blocks."""
    element = lax.iota(U64, piece.size)
    # A product and a shift divide exactly, as a piece has at most 2**30 elements. JAX 0.12 takes
    # time in proportion to the size to compile a true division by a constant.
    shift = 30 + piece.threads.bit_length()
    row = element * np.uint64(cdiv(1 << shift, piece.threads)) >> shift
    thread = element - row * np.uint64(piece.threads)
    words = _words(seed, first + (row >> 2), thread)
    odd, upper = (jnp.broadcast_to(row & bit != 0, words[0].shape) for bit in (1, 2))
    return choose(upper, choose(odd, words[3], words[2]), choose(odd, words[1], words[0]))


def _in_chunks(chunk: Callable[[Array], Array], size: int) -> Array:
    """The first `size` values of chunks 0, 1, ... Box-Muller's arrays then stay in cache."""
    one_chunk = jax.eval_shape(chunk, np.uint64(0))
    *leading, length = one_chunk.shape
    if size <= length:
        return chunk(jnp.uint64(0))[..., :size]

    def place(number: Any, out: Array, values: Array) -> Array:
        start = number * length
        return lax.dynamic_update_slice_in_dim(out, values, start, -1, allow_negative_indices=False)

    def fill(number: Array, out: Array) -> Array:
        return place(number, out, chunk(number.astype(U64)))

    whole, rest = divmod(size, length)
    out = lax.fori_loop(0, whole, fill, jnp.zeros((*leading, size), one_chunk.dtype))
    return place(whole, out, chunk(jnp.uint64(whole))[..., :rest]) if rest else out
