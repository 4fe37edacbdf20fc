"""Where a chip cuts or rotates the K axis of a matmul. docs/levels.md lists the rules.

A rule asks about the level and K before it looks at M. The audit can then see that many matmuls
take one order at every batch size, without planning each size.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from .._chips.device import Device
from .._chips.soc import AtomicSplit, Interval, MatmulRules, Tile, weakest
from .._order.order import Order, cdiv, round_down, round_up
from .._order.schedule import Grid
from .cube import CubeFormat
from .plan import Stage

Layout = Literal["plain", "linear", "a transposed", "both transposed"]
"""How the operands are stored. "linear" is a plain A with a transposed B."""

_FRACTAL = 16  # The cube pads rows and columns to a multiple of this.


class Product(NamedTuple):
    """One launch of `[matrices, M, K] @ [matrices, K, N]`."""

    device: Device
    operand_format: CubeFormat
    matrices: int
    m: int
    k: int
    n: int
    layout: Layout
    has_bias: bool

    @property
    def rules(self) -> MatmulRules:
        return self.device.soc.matmul

    @property
    def cores(self) -> int:
        return self.device.soc.cube_cores

    @property
    def step(self) -> int:
        return self.operand_format.step

    @property
    def four_bytes(self) -> bool:
        return self.operand_format.four_bytes

    @property
    def chunk(self) -> int:
        """The terms of one partial sum, where K is split."""
        return max(1, self.rules.split_chunk // 2) if self.four_bytes else self.rules.split_chunk

    @property
    def grid(self) -> Grid:
        return self.matrices, self.m, self.n

    def tiles(self, tile: Tile) -> int:
        return self.matrices * cdiv(self.m, tile[0]) * cdiv(self.n, tile[1])

    def stage(self, field: str, cause: str, *orders: Order, **placement: Any) -> Stage:
        """A stage that is known as well as the chip's `matmul.<field>`."""
        soc = self.device.soc
        basis = weakest(soc.order_basis, soc.basis(f"matmul.{field}"))
        return Stage(self.k, orders, name="K", cause=cause, basis=basis, **placement)


def _within(size: int, interval: Interval) -> bool:
    return interval[0] <= size <= interval[1]


# Splits of K, as on the 910B


def tuned_splits(product: Product) -> list[AtomicSplit]:
    """The rows of the tuning table that this device and layout may pick, whatever the sizes."""
    is_router = product.four_bytes and product.layout == "linear" and not product.has_bias
    if product.device.level > 0 or not is_router:
        return []
    name = product.device.soc.name
    rows = product.rules.atomic_splits
    return [row for row in rows if row.cores == product.cores and name not in row.except_on]


def _atomic_split(product: Product) -> Stage | None:
    for row in tuned_splits(product):
        if (row.k, row.n, 1) != (product.k, product.n, product.matrices):
            continue
        if any(_within(product.m, rows) for rows in row.rows):
            cause = "Cores take slices of K and add them to the output as they arrive."
            order = Order(row.span, step=product.step, merge="arrival")
            return product.stage("atomic_splits", cause, order)
    return None


def _strips(product: Product) -> Stage | None:
    rules = product.rules
    if not rules.strip_elements or product.four_bytes or product.layout not in ("plain", "linear"):
        return None
    for side in (product.k, product.n):
        if not _within(side, rules.strip_sides) or side % rules.strip_side_align:
            return None
    if not (_within(product.k, rules.strip_k) or product.n < rules.strip_n_below):
        return None
    if product.matrices != 1 or not 0 < product.m <= rules.strip_max_rows:
        return None
    span = round_down(rules.strip_elements // round_up(product.m, _FRACTAL), rules.strip_align)
    if not 0 < span < product.k:
        return None
    cause = "One core takes K in strips that fit its buffer, so their length follows the row count."
    return product.stage("strip_elements", cause, Order(span, step=product.step))


def _dealt(product: Product, cores: int, field: str, reason: str) -> Stage | None:
    """Chunks go to the cores in consecutive runs, and the first cores take one more."""
    chunks = cdiv(product.k, product.chunk)
    cores = min(cores, chunks)
    if cores < 2:
        return None
    each, left_over = divmod(chunks, cores)
    order = Order(each * product.chunk, product.chunk, step=product.step, longer=left_over)
    return product.stage(field, f"{reason}, so K is split among the cores.", order)


def _small_output(product: Product) -> Stage | None:
    rules = product.rules
    if not product.operand_format.is_true_float32 or product.k < rules.split_small_min_k:
        return None
    if product.matrices != 1 or max(product.m, product.n) > rules.split_small_side:
        return None
    cores = product.cores
    if rules.split_small_cores:
        for_depth = (product.k - rules.split_small_min_k) // rules.split_small_k_per_core
        for_output = cdiv(product.m, _FRACTAL) + cdiv(product.n, _FRACTAL)
        cores = min(cores, rules.split_small_cores + for_depth + for_output)
    return _dealt(product, cores, "split_small_side", "The float32 output is small")


def _is_deep(product: Product) -> bool:
    return 0 < product.rules.deep_min_k <= product.k and product.matrices == 1


def _chunks_in_one_core(product: Product) -> Stage | None:
    if not _is_deep(product) or product.tiles(product.rules.deep_tile) < product.cores:
        return None
    cause = "K is very long and the output fills the cores, so each core adds K in chunks."
    return product.stage("deep_tile", cause, Order(product.chunk, step=product.step))


def _across_cores(product: Product) -> Stage | None:
    rules, cores = product.rules, product.cores
    long_enough = product.layout != "linear" and product.k >= rules.split_chunk * cores
    if long_enough and 2 * product.tiles(rules.split_tile) < cores:
        return _dealt(product, cores, "split_chunk", "The output has too few tiles")
    like_a_gradient = product.layout == "a transposed" and product.matrices == 1
    if like_a_gradient and _within(product.k, rules.split_transposed_k):  # noqa: SIM102
        if max(product.m, product.n) <= rules.split_transposed_side:
            reason = "A is transposed and the output is small"
            return _dealt(product, cores, "split_transposed_side", reason)
    if _is_deep(product):
        return _dealt(product, cores, "deep_min_k", "K is very long")
    return None


@functools.lru_cache(maxsize=1024)
def _rotations(cores: int, chunk: int, chunks: int, step: int) -> tuple[Order, ...]:
    return tuple(Order(start=chunk * (core % chunks), step=step) for core in range(cores))


def _rotation(product: Product) -> Stage | None:
    rules, cores = product.rules, product.cores
    if not 0 < rules.rotate_min_k <= product.k:
        return None
    chunks = cdiv(product.k, rules.rotate_chunk)
    tiles = product.tiles(rules.tile)
    if min(cores, chunks, tiles) < 2:
        return None
    cause = f"K is rotated: each of {cores} cores starts its output tiles at another chunk of K."
    orders = _rotations(cores, rules.rotate_chunk, chunks, product.step)[:tiles]
    return product.stage("rotate_min_k", cause, *orders, grid=product.grid, tile=rules.tile)


# Stream-K, as on the 950


def _sliced(product: Product, slices: int = 1) -> Order:
    """K in equal slices. Within one, true float32 is cut again, at every level."""
    span = cdiv(product.k, slices) if slices > 1 else None
    piece = product.rules.float32_span
    if piece and product.operand_format.is_true_float32:
        return Order(span, piece, step=product.step, join=True)
    return Order(span, step=product.step)


def _as_16_bit_terms(product: Product, terms: int) -> int:
    return 2 * terms if product.four_bytes else terms


def _stream_every_tile(product: Product) -> Stage | None:
    rules, cores = product.rules, product.cores
    if not rules.stream_min_k:
        return None
    depth = _as_16_bit_terms(product, round_up(product.k, rules.stream_k_align))
    if depth < max(rules.stream_min_k, rules.stream_k_per_core * cores):
        return None
    # True float32 counts smaller tiles for this test, but not for the number of slices.
    tested_tile = (
        rules.stream_float32_tile if product.operand_format.is_true_float32 else rules.tile
    )
    if not 0 < 2 * product.tiles(tested_tile) <= cores:
        return None
    cause = f"Stream-K: the output has too few tiles for {cores} cores, so they share K."
    return product.stage(
        "stream_min_k", cause, _sliced(product, cores // product.tiles(rules.tile))
    )


def _stream_last_tiles(product: Product) -> Stage | None:
    rules, cores = product.rules, product.cores
    if not 0 < rules.stream_min_k <= _as_16_bit_terms(product, product.k):
        return None
    tiles = product.tiles(rules.tile)
    tail = tiles % cores
    whole_tiles = product.matrices == 1 and product.m * product.n == tiles * math.prod(rules.tile)
    if not whole_tiles or tiles < cores or not 0 < 2 * tail <= cores:
        return None
    cause = "Stream-K: the last output tiles would leave cores idle, so only their K is shared."
    orders = _sliced(product), _sliced(product, cores // tail)
    placement = {"grid": product.grid, "tile": rules.tile, "tail": tail}
    return product.stage("stream_min_k", cause, *orders, **placement)


_Rule = Callable[[Product], Stage | None]
_SPLITS: tuple[_Rule, ...] = (_strips, _small_output, _chunks_in_one_core, _across_cores)
_BY_POSITION: tuple[_Rule, ...] = (_rotation, _stream_every_tile, _stream_last_tiles)


def matmul_stage(product: Product) -> Stage:
    """The first rule that holds decides."""
    level = product.device.level
    rules: list[_Rule] = [_atomic_split]
    if level < 3 and product.rules.split_chunk:
        rules += _SPLITS
    if level < 2:
        rules += _BY_POSITION
    for rule in rules:
        if stage := rule(product):
            return stage

    order = _sliced(product)
    if order.inner_span and product.k >= 2 * order.inner_span:
        cause = f"A long float32 K is cut every {order.inner_span} terms, at every level."
        return product.stage("float32_span", cause, order)
    return uncut_stage(product.operand_format, product.k, order=order)


def uncut_stage(
    operand_format: CubeFormat, terms: int, name: str = "K", order: Order | None = None
) -> Stage:
    """One core runs the whole axis as a chain of cube steps."""
    kind, step, basis = operand_format
    products = f"{step} {kind} products" if step > 1 else f"1 {kind} product"
    cause = f"One accumulator runs along {name}, taking {products} in each step."
    orders = (order or Order(step=step),)
    return Stage(terms, orders, name=name, cause=cause, basis=basis)


def conv_stage(
    device: Device, operand_format: CubeFormat, terms: int, weight_gradient: bool
) -> Stage:
    """A convolution is a matmul over its patches. Cores share only the weight gradient."""
    soc = device.soc
    name = "the window"
    if not weight_gradient:
        return uncut_stage(operand_format, terms, name)
    share = round_up(cdiv(max(terms, 1), soc.cube_cores), _FRACTAL)
    step = operand_format.step
    if device.level == 0 and "conv_backward" in soc.races:
        order = Order(share, step=step, merge="arrival")
        cause = "Cores add their shares of the weight gradient as they arrive."
        return Stage(terms, (order,), name=name, cause=cause, basis=soc.basis("races"))
    cause = "Cores add their shares of the weight gradient in order."
    return Stage(terms, (Order(share, step=step),), name=name, cause=cause, basis="assumed")
