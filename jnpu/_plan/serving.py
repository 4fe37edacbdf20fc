"""The kernels among which a chip picks by the number of rows, whatever the level."""

import dataclasses

from .._chips.device import Device
from .._chips.soc import weakest
from .._dtypes import BF16, F32, Spec
from .._order.order import Order, cdiv
from .matmul import Product, matmul_stage
from .plan import Stage
from .reductions import norm_stages

# Add + RMS norm: which sum of its two inputs it squares, and which it scales.
ROUNDED = "rounded sum"
UNROUNDED = "unrounded sum"
UNROUNDED_SQUARES = "unrounded squares"

DECODE = "decode"
EXPANSION = "expansion"

_EXPANSION_ALIGN = 32


def add_norm_stage(device: Device, rows: int, x: Spec) -> Stage:
    soc, rules = device.soc, device.soc.fused
    terms = x.shape[-1]
    if not rules.add_norm_rounds_twice:
        (as_rms_norm,) = norm_stages(device, terms, centres=False)
        return dataclasses.replace(as_rms_norm, variant=UNROUNDED, basis="assumed")

    span = None
    variant = ROUNDED
    cause = "One core adds the squares of the rounded sum."
    advice = ""
    longest, tile = (
        pair[1] if x.dtype == F32 else pair[0]
        for pair in (rules.add_norm_longest_row, rules.add_norm_tile)
    )
    if 0 < longest < terms:
        span = cdiv(terms, cdiv(terms, tile))
        variant = UNROUNDED_SQUARES if x.dtype == BF16 else ROUNDED
        cause = "A long row goes by in tiles, whatever the batch."
    elif x.dtype == BF16 and 0 < rules.add_norm_unrounded_above < terms and rows > soc.vector_cores:
        variant = UNROUNDED
        cause = (
            f"With more rows than its {soc.vector_cores} vector cores, the chip takes a kernel "
            "that normalises the sum before it is rounded to bfloat16."
        )
        advice = "Add first, and then call rms_norm."
    return Stage(
        terms,
        (Order(span, lanes=soc.vector.lanes),),
        name="the squares",
        cause=cause,
        basis=weakest(soc.order_basis, soc.basis("fused.add_norm_unrounded_above")),
        variant=variant,
        advice=advice,
    )


def lanes_stage(device: Device, terms: int, name: str) -> Stage:
    """A row that one core adds as a chain in each lane."""
    soc = device.soc
    cause = "One core adds a token's terms, whatever the batch."
    basis = weakest(soc.order_basis, soc.basis("promises.moe"))
    return Stage(terms, (Order(lanes=soc.vector.lanes),), name=name, cause=cause, basis=basis)


def _takes_decode_kernel(product: Product) -> bool:
    rules = product.device.soc.quantized
    if not rules.decode_rows or product.operand_format.name != "int8":
        return False
    low, high = rules.decode_skips_k
    is_skipped_layer = low <= product.k <= high and product.n >= rules.decode_skips_min_n
    if is_skipped_layer and product.m <= rules.decode_skips_rows:
        return False
    return product.m <= rules.decode_rows


def integer_stage(product: Product, has_token_scale: bool) -> Stage:
    """An exact sum has no order, but the scales can be applied in two."""
    soc = product.device.soc
    if has_token_scale and _takes_decode_kernel(product):
        limit = soc.quantized.decode_rows
        return Stage(
            product.k,
            (Order(),),
            name="K",
            cause=(
                f"For up to {limit} rows the chip may take its decode kernel, which multiplies the "
                "two scales first. The other kernel applies one after the other."
            ),
            basis=soc.basis("quantized.decode_rows"),
            variant=DECODE,
            advice="Take the int32 result, and apply the scales yourself.",
        )
    cause = "Integer sums are exact, in any order."
    return Stage(product.k, (Order(),), name="K", cause=cause, basis=product.operand_format.basis)


def weight_only_stage(product: Product, most_expanded_rows: int) -> Stage:
    """`most_expanded_rows` is 0 if the weights' form rules the expansion out."""
    aligned = product.k % _EXPANSION_ALIGN == 0 and product.n % _EXPANSION_ALIGN == 0
    if not (most_expanded_rows and aligned and product.m <= most_expanded_rows):
        return matmul_stage(product)
    soc = product.device.soc
    return Stage(
        product.k,
        (Order(lanes=soc.vector.lanes, tree="fold"),),  # Of the row's own sum, for the offset.
        name="K",
        cause=(
            f"For up to {most_expanded_rows} rows the chip expands the activations into integer "
            "matrices. With more, it rounds the weights to 16 bits instead."
        ),
        basis=soc.basis("quantized.expansion_rows"),
        variant=EXPANSION,
        advice="Dequantise the weights yourself, and use an ordinary matmul.",
    )
