"""Where a chip cuts or rotates the K axis of a matmul."""

import functools
import math
from typing import Any

from .._chips.device import Device
from .._chips.soc import Basis, Soc, weakest
from .._order.order import Order, cdiv, round_up
from .plan import Stage

Grid = tuple[int, int, int]


def cube_step(soc: Soc, form: str) -> int:
    return {"float32": soc.cube.float32_step, "hf32": soc.cube.hf32_step}.get(form, soc.cube.step)


def _step_basis(soc: Soc, form: str) -> Basis:
    # The only published cube outputs are for these two modes, and they pin down the step.
    basis = soc.basis(f"cube.{form}_step" if form in ("float32", "hf32") else "cube.step")
    return (
        "measured"
        if basis == "documented" and soc.cube.probed and form in ("float32", "hf32")
        else basis
    )


def _tiles(grid: Grid, tile: tuple[int, int]) -> int:
    return grid[0] * cdiv(grid[1], tile[0]) * cdiv(grid[2], tile[1])


@functools.lru_cache(maxsize=1024)
def _rotations(cores: int, chunk: int, chunks: int, step: int) -> tuple[Order, ...]:
    return tuple(Order(start=chunk * (core % chunks), step=step) for core in range(cores))


def uncut_stage(soc: Soc, form: str, depth: int, name: str = "K") -> Stage:
    """One core runs the whole axis as a chain of cube steps."""
    step = cube_step(soc, form)
    cause = f"One accumulator runs along {name}, taking {step} {form} product{'s' * (step > 1)} in each step."
    return Stage(depth, (Order(step=step),), name=name, cause=cause, basis=_step_basis(soc, form))


def matmul_stage(device: Device, form: str, grid: Grid, depth: int, linear_layout: bool) -> Stage:
    """The orders of a (batch, M, N) output. `linear_layout` means a plain A and a transposed B."""
    soc, rules, cores = device.soc, device.soc.matmul, device.soc.cube_cores
    step, four_bytes = cube_step(soc, form), form in ("float32", "hf32")
    slice_span = (
        rules.float32_span if form == "float32" and depth >= 2 * rules.float32_span > 0 else None
    )
    tiles = _tiles(grid, rules.tile)

    def stage(orders: tuple[Order, ...], cause: str, field: str, **placement: Any) -> Stage:
        basis = weakest(soc.order_basis, soc.basis(f"matmul.{field}"))
        return Stage(depth, orders, name="K", cause=cause, basis=basis, **placement)

    def streamed(slices: int) -> Order:
        span = cdiv(depth, slices)
        return Order(span, slice_span if slice_span and span > slice_span else None, step=step)

    if device.level < 3 and rules.split_chunk and cores > 1:
        few_tiles = 2 * _tiles(grid, rules.split_tile) < cores and not linear_layout
        small = (
            four_bytes
            and max(grid[1:]) <= rules.split_small_side
            and depth >= rules.split_small_min_k
        )
        if small or (few_tiles and depth >= rules.split_chunk * cores):
            span = round_up(
                cdiv(depth, cores),
                max(1, rules.split_chunk // 2) if four_bytes else rules.split_chunk,
            )
            cause = f"The output is too small to occupy {cores} cores, so K is split into slices of {span}."
            return stage((Order(span, step=step),), cause, "split_chunk")

    chunks = cdiv(depth, rules.rotate_chunk)
    if device.level < 2 and 0 < rules.rotate_min_k <= depth and min(tiles, cores, chunks) > 1:
        cause = (
            f"K is rotated: each of {cores} cores starts its output tiles at another chunk of K."
        )
        orders = _rotations(cores, rules.rotate_chunk, chunks, step)[:tiles]
        return stage(orders, cause, "rotate_min_k", grid=grid, tile=rules.tile)

    whole = Order(slice_span, step=step)
    if device.level < 2 and rules.stream_min_k and tiles:
        depth_16_bit = depth * 2 if four_bytes else depth
        counted = _tiles(grid, rules.stream_float32_tile) if form == "float32" else tiles
        if 2 * counted <= cores and depth_16_bit >= max(
            rules.stream_min_k, rules.stream_k_per_core * cores
        ):
            cause = f"Stream-K: there are too few output tiles for {cores} cores, so K is cut into {cores // counted}."
            return stage((streamed(cores // counted),), cause, "stream_min_k")
        tail = tiles % cores
        aligned = grid[0] == 1 and math.prod(grid) == tiles * math.prod(rules.tile)
        if (
            aligned
            and depth_16_bit >= rules.stream_min_k
            and tiles >= cores
            and 0 < 2 * tail <= cores
        ):
            cause = f"Stream-K: in the last {tail} of {tiles} output tiles only, K is cut into {cores // tail}."
            orders = whole, streamed(cores // tail)
            return stage(orders, cause, "stream_min_k", grid=grid, tile=rules.tile, tail=tail)

    if slice_span:
        return stage(
            (whole,),
            f"A long float32 K is cut into slices of {slice_span}, at every level.",
            "float32_span",
        )
    return uncut_stage(soc, form, depth)


def conv_stage(device: Device, form: str, depth: int, weight_gradient: bool) -> Stage:
    """A convolution is a matmul over its patches. Only the weight gradient is shared among cores."""
    soc = device.soc
    if not weight_gradient:
        return uncut_stage(soc, form, depth, "the window")
    step, racing = cube_step(soc, form), device.level == 0 and "conv_backward" in soc.races
    order = Order(
        round_up(cdiv(max(depth, 1), soc.cube_cores), 16),
        step=step,
        merge="arrival" if racing else "chain",
    )
    cause = "Cores add their shares of the weight gradient " + (
        "as they arrive." if racing else "in order."
    )
    return Stage(
        depth,
        (order,),
        name="the window",
        cause=cause,
        basis=soc.basis("races") if racing else "assumed",
    )
