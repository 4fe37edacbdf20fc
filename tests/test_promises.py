"""What each level promises, on every chip that has levels, beside a lower level that breaks it."""

import os
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import CHIPS_WITH_LEVELS, F16, F32, assert_same_bits, changed, normal, slow
from hypothesis import given, settings
from hypothesis import strategies as st

import jnpu
from jnpu import Device, ops

OWN_RULES = ("ascend910b", "ascend950")  # The other chips borrow theirs, with other numbers.
every_chip = pytest.mark.parametrize(
    "chip", [chip if chip in OWN_RULES else slow(chip) for chip in CHIPS_WITH_LEVELS]
)


@every_chip
def test_level_1_ignores_the_key(chip):
    x, index, updates = normal(0, 4, 16), np.arange(200) % 4, normal(1, 200, 16)

    def share(level):
        return changed(
            *(
                ops.index_add(x, index, updates, device=Device(chip, level), key=key)
                for key in (0, 1)
            )
        )

    on_core = jnpu.route("scatter_add", F32, device=Device(chip)).engine == "aicore"
    assert share(0) > 0.3 if on_core else share(0) == 0
    assert share(1) == share(2) == share(3) == 0


@every_chip
def test_level_2_ignores_the_row_position(chip):
    soc = jnpu.get_soc(chip)
    rows = 256 * (soc.cube_cores + 1) if soc.matmul.stream_min_k else 256
    copies, b = (
        np.broadcast_to(normal(0, 4096, dtype=F16), (rows, 4096)),
        normal(1, 4096, 256, dtype=F16),
    )
    copies = jnp.asarray(copies)
    for level in (1, 2):
        options = {"device": Device(chip, level), "out_dtype": F32}
        plan, result = jnpu.plan(ops.matmul, copies, b, **options), ops.matmul(copies, b, **options)
        plans_differ = plan.order_at(0, 0) != plan.order_at(-1, 0)
        assert plans_differ == (level == 1 and soc.cube_cores > 1)
        assert (
            changed(result[0], result[-1]) > 0.3
            if plans_differ
            else changed(result[:1], result) == 0
        )


@every_chip
@pytest.mark.parametrize("name", ["matmul", "sum", "cumsum", "softmax", "attention"])
def test_level_3_ignores_the_batch_size(chip, name):
    soc = jnpu.get_soc(chip)
    switch = soc.vector.softmax_rows_per_core[0] * soc.vector_cores
    weights, cache = normal(1, 12288, 256, dtype=F16), normal(2, 1, 1, 1100, 16)
    op, x, few = {
        "matmul": (
            lambda x, d: ops.matmul(x, weights, device=d, out_dtype=F32),
            normal(0, 1100, 12288, dtype=F16),
            1,
        ),
        "sum": (lambda x, d: ops.sum(x, -1, device=d), normal(0, 80, 40000), 7),
        "cumsum": (lambda x, d: ops.cumsum(x, device=d), normal(0, 80, 17000), 1),
        "softmax": (
            lambda x, d: ops.softmax(x, device=d),
            normal(3, switch, 8),
            switch - 1,
        ),
        "attention": (
            lambda x, d: ops.attention(x, cache, cache, device=d),
            normal(0, 64, 1, 1, 16),
            1,
        ),
    }[name]
    lower = 1 if soc.matmul.stream_min_k and name == "matmul" else 2
    for level in (lower, 3):
        device = Device(chip, level, allow_fp16=True)
        stages = [jnpu.plan(op, batch, device).stages[0] for batch in (x[:few], x)]
        orders = [stage.form for stage in stages]
        share = changed(op(x[:few], device), op(x, device)[:few])
        assert (orders[0] != orders[1]) == (share > 0)
        assert (share > 0) == (level < 3 and (soc.cube_cores > 1 or name == "softmax"))


@every_chip
def test_level_3_ignores_trailing_zeros(chip):
    x, b = normal(0, 3, 20000, dtype=F16), normal(1, 20000, 8, dtype=F16)
    longer_x, longer_b = np.pad(x, [(0, 0), (0, 17001)]), np.pad(b, [(0, 17001), (0, 0)])

    def share(level):
        options = {"device": Device(chip, level), "out_dtype": F32}
        short, long = (
            jnp.column_stack([ops.sum(x, 1, **options), ops.matmul(x, b, **options)])
            for x, b in ((x, b), (longer_x, longer_b))
        )
        return changed(short, long)

    assert share(3) == 0
    assert share(1) > 0  # Even a lone core adds so long a K in chunks.


@pytest.mark.slow
@settings(max_examples=12)
@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 40))
def test_level_3_on_any_shape(terms, zeros, rows):
    x, b, device = normal(0, rows, terms), normal(1, terms, 70), Device("toy", 3)
    longer_x, longer_b = np.pad(x, [(0, 0), (0, zeros)]), np.pad(b, [(0, zeros), (0, 0)])
    assert_same_bits(ops.sum(longer_x, 1, device=device)[-1:], ops.sum(x[-1:], 1, device=device))
    assert_same_bits(
        ops.matmul(longer_x, longer_b, device=device)[-1:], ops.matmul(x[-1:], b, device=device)
    )


@pytest.mark.parametrize(
    ("terms", "longer", "matters"),
    [(1000, 2047, False), (2000, 2048, True), (2048, 3071, False), (3000, 3072, True)],
)
def test_trailing_zeros_matter_where_float32_k_gains_a_piece_on_the_950(terms, longer, matters):
    a, b, device = normal(0, 2, terms), normal(1, terms, 64), Device("ascend950", 3)
    zeros = (0, longer - terms)
    padded = ops.matmul(np.pad(a, [(0, 0), zeros]), np.pad(b, [zeros, (0, 0)]), device=device)
    share = changed(ops.matmul(a, b, device=device), padded)
    assert share > 0.5 if matters else share == 0


def test_vmap_is_many_launches_and_emulate_makes_it_one():
    x, b, device = normal(0, 40, 200), normal(1, 200, 70), Device("toy", 1)
    one_row = jax.vmap(lambda row: ops.matmul(row, b, device=device))
    assert_same_bits(one_row(x)[-1], ops.matmul(x[-1], b, device=device))
    assert_same_bits(jnpu.emulate(one_row, device)(x), ops.matmul(x, b, device=device))
    assert changed(one_row(x), ops.matmul(x, b, device=device)) > 0.3


def test_mapped_launches_each_number_their_own_tiles():
    x, b, device = normal(0, 3, 40, 64), normal(1, 64, 130), Device("toy", 1)
    assert_same_bits(
        jax.vmap(lambda a: ops.matmul(a, b, device=device))(x),
        np.stack([ops.matmul(a, b, device=device) for a in x]),
    )


class TestVariants(chex.TestCase):
    @chex.all_variants(with_pmap=False)
    def test_a_device_is_an_ordinary_argument(self):
        x, device = normal(0, 3, 100), Device("toy", 2)
        assert_same_bits(
            self.variant(lambda x, device: ops.sum(x, -1, device=device))(x, device),
            ops.sum(x, -1, device=device),
        )


def test_equal_devices_share_a_trace():
    chex.clear_trace_counter()
    total = jax.jit(chex.assert_max_traces(lambda x, device: ops.sum(x, -1, device=device), n=2))
    results = [total(normal(0, 8, 5000), Device("toy", level)) for level in (2, 2, 3, 3)]
    assert [changed(results[0], result) > 0 for result in results] == [False, False, True, True]


def test_a_repeated_eager_call_does_not_compile(caplog):
    def compilations():
        caplog.clear()
        with jax.log_compiles():
            ops.div(
                ops.matmul(normal(0, 3, 77), normal(1, 77, 5), device=Device("toy")),
                np.random.rand(),
                device=Device("toy"),
            )
        return sum("Compiling" in message for message in caplog.messages)

    assert compilations() > 0
    assert compilations() == 0


@pytest.mark.parametrize("flags", ["", slow("--xla_cpu_max_isa=SSE4_2")])
def test_every_op_gives_the_shipped_digest_with_and_without_fused_multiply_add(flags):
    done = subprocess.run(
        [sys.executable, "-m", "jnpu", "selfcheck"],
        env=os.environ | {"XLA_FLAGS": flags},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
