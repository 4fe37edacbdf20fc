"""How a chip shares attention's keys among cores."""

import math

from .._chips.device import Device
from .._chips.soc import weakest
from .._order.order import Order, cdiv, round_up
from .matmul import uncut_stage
from .plan import Stage


def _key_stage(device: Device, keys: int, heads: int) -> Stage:
    """`heads` counts key-value heads over the whole batch."""
    soc, rules = device.soc, device.soc.vector
    shares = rules.attention_spans if device.level == 3 else max(1, soc.cube_cores // max(heads, 1))
    span = round_up(cdiv(max(keys, 1), shares), rules.attention_block)
    reason = (
        "by their count alone" if device.level == 3 else "by how many cores the batch leaves free"
    )
    cause = (
        f"Keys are cut into spans of {span}, {reason}."
        if span < keys
        else "One core takes all the keys."
    )
    order = Order(span, step=rules.attention_block)
    basis = weakest(soc.order_basis, soc.basis("vector.attention_spans"))
    return Stage(keys, (order,), name="the keys", cause=cause, basis=basis)


def attention_stages(
    device: Device, operand_format: str, q: tuple[int, ...], k: tuple[int, ...]
) -> tuple[Stage, ...]:
    """The keys, whose steps are blocks; a score's products; a block's weights; and its values.

    `q` is the shape `[..., kv heads, group, queries, D]`, and `k` is `[..., kv heads, 1, keys, D]`.
    """
    soc = device.soc
    keys = k[-2]
    over_keys = _key_stage(device, keys, math.prod(map(max, q[:-3], k[:-3])))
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
        uncut_stage(soc, operand_format, q[-1], "the head"),
        block_weights,
        uncut_stage(soc, operand_format, block, "a block's values"),
    )
