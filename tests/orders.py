"""Which order each op takes, stated again in plain Python.

These read a chip's numbers, but never its plans. test_chip_rules.py pins the numbers themselves.
"""

import numpy as np

from jnpu import Order


def cdiv(a, b):
    return (a + b - 1) // b


def up(x, multiple):
    return cdiv(x, multiple) * multiple


def down(x, multiple):
    return x - x % multiple


def cube_step(soc, form):
    return {"float32": soc.cube.float32_step, "hf32": soc.cube.hf32_step}.get(form, soc.cube.step)


def _count(sizes, tile):
    matrices, m, _, n = sizes
    return matrices * cdiv(m, tile[0]) * cdiv(n, tile[1])


def _splits(device, form, sizes, layout, biased):
    """The 910B's first five rules: each one that holds, in their order."""
    soc, rules, cores = device.soc, device.soc.matmul, device.soc.cube_cores
    matrices, m, k, n = sizes
    wide = form in ("float32", "hf32")
    chunk = rules.split_chunk // 2 if wide else rules.split_chunk
    step = cube_step(soc, form)

    def deal(most):
        chunks = cdiv(k, chunk)
        busy = min(most, chunks)
        return Order(chunk * (chunks // busy), chunk, longer=chunks % busy, step=step)

    few_tiles = _count(sizes, rules.split_tile) < cores / 2
    underfilled = k >= rules.split_chunk * cores and few_tiles and layout != "linear"
    if matrices > 1:
        if underfilled:
            yield deal(cores)
        return
    if device.level == 0 and wide and layout == "linear" and not biased:
        for row in rules.atomic_splits:
            listed = (row.cores, row.k, row.n) == (cores, k, n) and soc.name not in row.except_on
            if listed and any(low <= m <= high for low, high in row.rows):
                yield Order(row.span, step=step, merge="arrival")
    if rules.strip_elements and not wide and layout in ("plain", "linear") and m <= 256:
        large = all(side % 128 == 0 and 6144 <= side < 65536 for side in (k, n))
        if large and (9216 <= k <= 20480 or n < 16384):
            yield Order(down(196608 // up(m, 16), 256), step=step)
    if form == "float32" and max(m, n) <= rules.split_small_side and k >= rules.split_small_min_k:
        wanted = 8 + (k - 6144) // 1024 + cdiv(m, 16) + cdiv(n, 16)
        yield deal(min(cores, wanted) if soc.real else cores)
    deep = soc.real and k >= 27392
    if deep and _count(sizes, (256, 512)) >= cores:
        yield Order(chunk, step=step)
    gradient = soc.real and layout == "a transposed" and max(m, n) <= 256 and 1000 <= k <= 4608
    if underfilled or gradient or deep:
        yield deal(cores)


def _stream_slices(device, form, sizes):
    """Into how many slices the 950 cuts the K of each tile."""
    rules, cores = device.soc.matmul, device.soc.cube_cores
    matrices, m, k, n = sizes
    tiles = _count(sizes, rules.tile)
    share = 0.5 if form in ("float32", "hf32") else 1
    tested = _count(sizes, rules.stream_float32_tile) if form == "float32" else tiles
    least = share * max(rules.stream_min_k, rules.stream_k_per_core * cores)
    if device.level < 2 and up(k, rules.stream_k_align) >= least and tested <= cores / 2:
        return [cores // tiles] * tiles
    last = tiles % cores
    aligned = matrices == 1 and m % rules.tile[0] == 0 and n % rules.tile[1] == 0
    idle = tiles >= cores and 1 <= last <= cores / 2
    if device.level < 2 and aligned and idle and k >= share * rules.stream_min_k:
        return [1] * (tiles - last) + [cores // last] * last
    return [1] * tiles


def matmul(device, form, sizes, layout="plain", biased=False):
    """The order of each output tile, row-major. `sizes` are the matrices, M, K and N."""
    soc, rules = device.soc, device.soc.matmul
    k, tiles, step = sizes[2], _count(sizes, rules.tile), cube_step(soc, form)
    if rules.stream_min_k:
        pieces = {"inner_span": rules.float32_span, "join": True} if form == "float32" else {}
        return [
            Order(cdiv(k, slices) if slices > 1 else None, step=step, **pieces)
            for slices in _stream_slices(device, form, sizes)
        ]
    if device.level < 3:
        for order in _splits(device, form, sizes, layout, biased):
            if order.span < k:
                return [order] * tiles
    if device.level < 2 and k >= rules.rotate_min_k:
        chunk = rules.rotate_chunk
        starts = [chunk * (tile % soc.cube_cores % cdiv(k, chunk)) for tile in range(tiles)]
        return [Order(start=start, step=step) for start in starts]
    return [Order(step=step)] * tiles


def tile_numbers(sizes, tile):
    """Over `[matrices, M, N]`, the tile of each output."""
    matrices, m, _, n = sizes
    numbers = np.arange(_count(sizes, tile)).reshape(matrices, cdiv(m, tile[0]), -1)
    return numbers.repeat(tile[0], 1).repeat(tile[1], 2)[:, :m, :n]


def _shared_span(soc, terms, rows):
    if terms <= soc.vector.tile:
        return None
    return up(cdiv(terms, max(1, soc.vector_cores // max(rows, 1))), soc.vector.lanes)


def _buffered_span(cores, terms, rows):
    def busy(groups, pieces):
        used = groups * pieces // cdiv(groups * pieces, cores)
        return used if used <= groups else down(used, groups)

    if terms <= 64 or rows == 0:
        return None
    counts = {s: busy(cdiv(rows, s), cdiv(terms, 64)) for s in range(1, min(rows, 128) + 1)}
    sharing = max(counts, key=counts.get)
    if 20 * counts[sharing] <= 19 * cores:
        sharing = 1
    if sharing * up(terms, 8) <= 14720:
        return None
    top = down(min(14720 // sharing, terms), 8)
    spans = range(top, 63, -8)
    full = (t for t in spans if 20 * busy(cdiv(rows, sharing), cdiv(terms, t)) > 19 * cores)
    return next(full, top)


def total(device, terms, rows):
    soc = device.soc
    if device.level == 3:
        span = soc.vector.tile
    elif soc.vector.sum_buffer:
        span = _buffered_span(soc.vector_cores, terms, rows)
    else:
        span = _shared_span(soc, terms, rows)
    return Order(span, lanes=soc.vector.lanes, tree="fold", merge="fold")


def cumsum_span(device, terms, rows):
    return None if device.level == 3 else _shared_span(device.soc, terms, rows)


def softmax(device, terms, rows):
    rules, cores = device.soc.vector, device.soc.vector_cores
    low, high = rules.softmax_rows_per_core
    usual_rows = low * cores <= rows <= high * cores
    if device.level < 3 and terms <= rules.softmax_short_row and not usual_rows:
        return Order(tree="fold")
    lanes = rules.lanes
    while 2 * lanes < terms:
        lanes *= 2
    return Order(lanes=lanes, tree="fold")


def norm(device, terms):
    rules = device.soc.vector
    return Order(lanes=rules.lanes, tree="chain" if terms <= rules.norm_chain_max else "fold")


def attention(device, kv_heads, group, queries, keys):
    """The span and the block. `kv_heads` counts over the whole batch."""
    soc, block = device.soc, device.soc.vector.attention_block
    if device.level == 3:
        return up(cdiv(keys, 32), block), block
    if not soc.vector.prefill_block:
        return up(cdiv(keys, max(1, soc.cube_cores // kv_heads)), block), block
    if queries > 1:
        return keys, 1024
    block = 8192
    if group >= 5:
        block = 4096 if group < 10 else 2048
    if 5 * kv_heads < 2 * soc.vector_cores and (keys >= 2048 or group == 1):
        return cdiv(keys, min(soc.vector_cores // kv_heads, max(1, keys // 512))), block
    return keys, block
