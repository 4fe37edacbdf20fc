"""How the random ops share their output among cores. It never changes a value."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._chips.device import Device, checked_device
from .._errors import ArgumentError, suggestion, whole_number
from .._order.order import cdiv, round_up
from ._streams import require_op
from ._strides import H20

_OPS = ("stateless_random_normal_v2", "stateless_random_normal_v3", "stateless_uniform")
_LEAST_PER_CORE = 256
_FLOAT32_BUFFERS = 5
_V2_RESERVED_BYTES = 8192


class Tiling(NamedTuple):
    """In elements: each core's share, the last core's share, and what a core holds at once.

    `stateless_uniform` has no buffer tile: its cores share `threads` virtual GPU threads instead.

    Example:
        >>> from jnpu import Device, random
        >>> shares = random.tiling("stateless_random_normal_v2", 1000, device=Device("ascend950"))
        >>> shares.cores, shares.per_core, shares.tail
        (4, 256, 232)
    """

    cores: int
    per_core: int
    tail: int
    buffer_tile: int | None
    threads: int | None = None


def tiling(
    op: str | Callable[..., Any], n: int, *, device: Device, tensor_parameters: int = 0
) -> Tiling:
    """How a chip tiles the output of a random op.

    Args:
        op: the function or its name: one of the two linear normals, or `stateless_uniform`.
        n: how many elements are drawn.
        device: a chip of the 950 family.
        tensor_parameters: for normal V3, how many of `mean` and `stdev` hold more than one element.

    Example:
        >>> from jnpu import Device, random
        >>> random.tiling("stateless_uniform", 1000, device=Device("ascend950"))
        Tiling(cores=4, per_core=256, tail=232, buffer_tile=None, threads=1024)
    """
    name = str(getattr(op, "__name__", op))
    soc = checked_device(device).soc
    if name not in _OPS:
        raise ArgumentError(
            f"No tiling is published for {name!r}.{suggestion(name, _OPS)} Use one of {_OPS}."
        )
    if tensor_parameters not in (0, 1, 2):
        raise ArgumentError(f"tensor_parameters={tensor_parameters!r} must be 0, 1 or 2.")
    require_op("tiling", soc)
    n = whole_number("n", n, least=0)
    rules = soc.random
    buffer_bytes = soc.buffer_kib * 1024

    def shares(align: int) -> tuple[int, int, int]:
        per_core = max(_LEAST_PER_CORE, round_up(cdiv(n, soc.vector_cores), align))
        cores = max(1, cdiv(n, per_core))
        return cores, per_core, n - per_core * (cores - 1)

    if name == "stateless_uniform":
        return Tiling(*shares(rules.uniform_align), None, H20.threads(n))
    if name == "stateless_random_normal_v3":
        room = buffer_bytes // (4 * (_FLOAT32_BUFFERS + tensor_parameters))
        return Tiling(*shares(rules.normal_v3_align), room // 32 * 32)
    room = (buffer_bytes - _V2_RESERVED_BYTES) // (4 * _FLOAT32_BUFFERS)
    align = rules.normal_v2_tile_align
    tile = round_up(room, align) if rules.normal_v2_tile_rounding == "up" else room // align * align
    return Tiling(*shares(rules.normal_v2_align), tile)
