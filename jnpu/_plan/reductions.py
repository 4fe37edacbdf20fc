"""The orders of the vector unit's reductions, of scatters and of collectives."""

import functools

from .._chips.device import Device
from .._chips.soc import Basis, Soc, weakest
from .._order.order import Order, TreeKind, cdiv, power_of_two_at_least, round_up
from .plan import Stage
from .sum_tiling import buffered_span


def _basis(soc: Soc, *fields: str) -> Basis:
    return weakest(soc.order_basis, soc.basis(*fields))


def _shared_span(soc: Soc, terms: int, rows: int) -> int | None:
    """Rows are dealt to cores first; a long row is cut among the cores that are left."""
    if terms <= soc.vector.tile:
        return None
    shares = soc.vector_cores // max(rows, 1)
    return round_up(cdiv(terms, shares), soc.vector.lanes) if shares > 1 else None


def sum_stage(device: Device, terms: int, rows: int, name: str) -> Stage:
    """`rows` is the number of outputs."""
    soc = device.soc
    basis = _basis(soc, "vector.tile")
    if device.level == 3:
        span = soc.vector.tile if terms > soc.vector.tile else None
        cause = f"The row is cut every {span} terms, whatever the batch."
    elif soc.vector.sum_buffer:
        span = buffered_span(soc, terms, rows)
        cause = "Rows share a buffer and are cut to fit it, so the cut follows the row count."
        basis = _basis(soc, "vector.sum_buffer")
    else:
        span = _shared_span(soc, terms, rows)
        cause = f"There are too few rows for {soc.vector_cores} cores, so the cores share each row."
    if span is None:
        cause = "One core folds the whole row."
    order = Order(span, lanes=soc.vector.lanes, tree="fold", merge="fold")
    return Stage(terms, (order,), name=name, cause=cause, basis=basis)


def cumsum_stage(device: Device, terms: int, rows: int) -> Stage:
    span = None if device.level == 3 else _shared_span(device.soc, terms, rows)
    if span is None:
        cause = "One core scans the whole row with Sklansky's parallel prefix."
    else:
        cause = "There are too few rows for the cores, so each row is scanned in slices."
    order = Order(span, lanes=power_of_two_at_least(span or terms))
    return Stage(terms, (order,), name="the row", cause=cause, basis="assumed")


def softmax_stage(device: Device, terms: int, rows: int) -> Stage:
    soc, rules = device.soc, device.soc.vector
    low, high = (per_core * soc.vector_cores for per_core in rules.softmax_rows_per_core)
    if device.level < 3 and terms <= rules.softmax_short_row and not low <= rows <= high:
        order = Order(tree="fold")
        cause = f"Short rows use a transposed kernel unless there are {low} to {high} of them."
    else:
        order = Order(lanes=max(rules.lanes, power_of_two_at_least(terms) // 2), tree="fold")
        cause = "One core adds the row: one fold, then pairs."
    basis = _basis(soc, "vector.softmax_short_row")
    return Stage(terms, (order,), name="the row", cause=cause, basis=basis)


def norm_stages(device: Device, terms: int, centres: bool) -> tuple[Stage, ...]:
    """The sum of the squares, after that of the row itself if the norm `centres` it."""
    soc = device.soc
    tree: TreeKind = "chain" if terms <= soc.vector.norm_chain_max else "fold"
    order = Order(lanes=soc.vector.lanes, tree=tree)
    basis = "assumed" if centres else _basis(soc, "vector.norm_chain_max")
    cause = "One core adds the row, at every level."
    names = ("the row", "its squares") if centres else ("the squares",)
    return tuple(Stage(terms, (order,), name=name, cause=cause, basis=basis) for name in names)


def atomic_stage(
    device: Device, kind: str, terms: int, span: int = 1, on_core: bool = True
) -> Stage:
    """Contributions that several cores add to one address: in arrival order where `kind` races."""
    soc = device.soc
    if device.level == 0 and kind in soc.races and on_core:
        order = Order(span, merge="arrival")
        cause = "Cores add to one address atomically, in the order in which they arrive."
        return Stage(terms, (order,), name="updates", cause=cause, basis=soc.basis("races"))
    cause = "Updates are added in index order."
    return Stage(terms, (Order(span),), name="updates", cause=cause, basis="assumed")


@functools.cache
def _ring(ranks: int) -> tuple[Order, ...]:
    return tuple(Order(start=rank) for rank in range(ranks))


def collective_stage(device: Device, ranks: int, size: int) -> Stage:
    soc, mode = device.soc, device.hccl_mode
    if mode == "strict":
        basis = soc.basis("hccl_strict") if device.hccl else "assumed"
        cause = "Strict HCCL folds the ranks in one order for every element."
        return Stage(ranks, (Order(tree="fold"),), name="ranks", cause=cause, basis=basis)
    if mode == "false" and "all_reduce" in soc.races:
        cause = "Without HCCL_DETERMINISTIC, the ranks' contributions are added as they arrive."
        order = Order(1, merge="arrival")
        return Stage(ranks, (order,), name="ranks", cause=cause, basis=soc.basis("races"))
    cause = "A ring cuts the buffer into one slice per rank and starts each slice at another rank."
    grid = (1, 1, size)
    tile = (1, max(1, cdiv(size, ranks)))
    return Stage(ranks, _ring(ranks), grid, tile, name="ranks", cause=cause, basis="assumed")
