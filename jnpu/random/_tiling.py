"""How the random ops share their output among cores. It never changes a value."""

from typing import NamedTuple

from .._chips.device import Device, checked_device
from .._errors import ArgumentError, suggestion, whole_number
from .._order.order import cdiv, round_up
from ._streams import require_op, threads

_OPS = ("stateless_random_normal_v2", "stateless_random_normal_v3", "stateless_uniform")
_LEAST_PER_CORE = 256


class Tiling(NamedTuple):
    """In elements: each core's share, the last core's share, and what a core holds at once.

    `stateless_uniform` has no buffer tile: its cores share `threads` virtual GPU threads instead.
    """

    cores: int
    per_core: int
    tail: int
    buffer_tile: int | None
    threads: int | None = None


def tiling(op: str, n: int, *, device: Device, tensor_parameters: int = 0) -> Tiling:
    """How `device` tiles `n` elements of a random op, given by name or as the function.

    For normal V3, `tensor_parameters` counts how many of `mean` and `stdev` hold more than one element.
    """
    name, soc = getattr(op, "__name__", op), checked_device(device).soc
    if name not in _OPS:
        raise ArgumentError(
            f"No tiling is published for {name!r}.{suggestion(str(name), _OPS)} Use one of {_OPS}."
        )
    if tensor_parameters not in (0, 1, 2):
        raise ArgumentError(f"tensor_parameters={tensor_parameters!r} must be 0, 1 or 2.")
    require_op("tiling", soc)
    n, rules, buffer = whole_number("n", n, least=0), soc.random, soc.buffer_kib * 1024
    align = dict(zip(_OPS, (rules.normal_v2_align, rules.normal_v3_align, rules.uniform_align)))[
        name
    ]
    per_core = max(_LEAST_PER_CORE, round_up(cdiv(n, soc.vector_cores), align))
    cores = max(1, cdiv(n, per_core))
    shares = cores, per_core, n - per_core * (cores - 1)
    if name == "stateless_uniform":
        return Tiling(*shares, None, threads(n))
    if name == "stateless_random_normal_v3":
        return Tiling(*shares, buffer // (4 * (5 + tensor_parameters)) // 32 * 32)
    room, align = (buffer - 8192) // 20, rules.normal_v2_tile_align
    return Tiling(
        *shares,
        round_up(room, align) if rules.normal_v2_tile_rounding == "up" else room // align * align,
    )
