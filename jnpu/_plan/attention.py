"""How a chip shares attention's keys among cores."""

import math
from typing import Any, NamedTuple

from .._chips.device import Device
from .._chips.soc import Soc, weakest
from .._order.order import Order, cdiv, round_up
from .cube import CubeFormat
from .matmul import uncut_stage
from .plan import Stage


class _Keys(NamedTuple):
    """How keys are cut and in what blocks they go by, why, and the chip's field that says so."""

    order: Order
    cause: str
    field: str


TRAINING_BLOCK = 1024

_ONE_CORE = "One core takes all the keys."
_BY_BATCH = "Keys are shared among the cores that the batch leaves free."


class Attending(NamedTuple):
    """What decides the order of one launch.

    Attributes:
        q: the shape `[..., kv heads, group, queries, D]`.
        k: the shape `[..., kv heads, 1, keys, D]`.
        page: the keys in a block of a paged cache, or 0.
    """

    q: tuple[int, ...]
    k: tuple[int, ...]
    training: bool
    page: int


def span_of_share(soc: Soc, keys: Any, shares: int) -> Any:
    """Whole blocks. `keys` is a number, or an array of them."""
    return round_up(cdiv(keys, shares), soc.vector.attention_block)


def cuts_by_count(device: Device, training: bool) -> bool:
    """Whether each sequence's cut follows its own number of keys, and nothing else."""
    return device.level == 3 and not training


def _in_shares(soc: Soc, keys: int, shares: int, cause: str) -> _Keys:
    span = span_of_share(soc, max(keys, 1), shares)
    order = Order(span, step=soc.vector.attention_block)
    return _Keys(order, cause if span < keys else _ONE_CORE, "attention_spans")


def _decoding(soc: Soc, keys: int, heads: int, group: int, page: int) -> _Keys:
    """One query for each sequence. `group` query heads share a key-value head."""
    rules, cores = soc.vector, soc.vector_cores
    block = rules.decode_blocks[0][1]
    for least_group, size in rules.decode_blocks:
        if group >= least_group:
            block = size
    if page:
        worth_a_cut = keys > 2 * rules.decode_part_keys
    else:
        worth_a_cut = keys >= rules.decode_split_min_keys or group == 1
    if worth_a_cut and 0 < 100 * heads < rules.decode_split_percent * cores:
        parts = min(cores // heads, keys // rules.decode_part_keys)
        if parts > 1:
            order = Order(round_up(cdiv(keys, parts), page or 1), step=block)
            return _Keys(order, f"Decoding: {_BY_BATCH.lower()}", "decode_part_keys")
    return _Keys(Order(step=block), "Decoding takes the keys in long blocks.", "decode_blocks")


def _key_stage(device: Device, launch: Attending) -> Stage:
    soc, rules = device.soc, device.soc.vector
    q, k, training, page = launch
    group, queries = q[-3:-1]
    keys = k[-2]
    if training:
        cause = f"The training kernel takes the keys in blocks of {TRAINING_BLOCK}, at every level."
        cut = _Keys(Order(step=TRAINING_BLOCK), cause, "prefill_block")
    elif cuts_by_count(device, training):
        cut = _in_shares(soc, keys, rules.attention_spans, "Keys are cut by their count alone.")
    elif rules.prefill_block and queries != 1:
        cause = f"Prefill takes the keys in blocks of {rules.prefill_block}."
        cut = _Keys(Order(step=rules.prefill_block), cause, "prefill_block")
    else:
        heads = math.prod(map(max, q[:-3], k[:-3]))  # Key-value heads, over the whole batch.
        if rules.decode_blocks and queries == 1:
            cut = _decoding(soc, keys, heads, group, page)
        else:
            cut = _in_shares(soc, keys, max(1, soc.cube_cores // max(heads, 1)), _BY_BATCH)
    basis = weakest(soc.order_basis, soc.basis(f"vector.{cut.field}"))
    return Stage(keys, (cut.order,), name="the keys", cause=cut.cause, basis=basis)


def attention_stages(
    device: Device, operand_format: CubeFormat, launch: Attending
) -> tuple[Stage, ...]:
    """The keys, whose steps are blocks; a score's products; a block's weights; and its values."""
    soc = device.soc
    keys = launch.k[-2]
    over_keys = _key_stage(device, launch)
    block = min(over_keys.order.step, over_keys.order.span or keys, keys)
    block_weights = Stage(
        block,
        (Order(lanes=soc.vector.lanes, tree="fold"),),
        name="a block's weights",
        cause="One core folds the weights of a block.",
        basis="assumed",
    )
    return (
        over_keys,
        uncut_stage(operand_format, launch.q[-1], "the head"),
        block_weights,
        uncut_stage(operand_format, block, "a block's values"),
    )
