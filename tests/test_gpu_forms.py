"""The forms that a GPU takes, forced on this host, give the bits of the forms that a CPU takes."""

import functools
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import BF16, F16, F32, assert_same_bits, changed, slow, spiced

from jnpu import Device, ops
from jnpu._cli import main
from jnpu._order import cube_arrays, platform
from jnpu.ops import _op

TOY, A2, A5 = Device("toy", 1), Device("ascend910b", 1), Device("ascend950", 1)


@pytest.fixture
def in_form(monkeypatch):
    """Runs `fn` in the CPU's forms or in the GPU's, whatever the host."""

    def run(cpu, fn):
        monkeypatch.setattr(_op, "lowering_for", lambda _: platform.lowering_for(cpu))
        jax.clear_caches()
        return fn()

    yield run
    jax.clear_caches()


def product(device, *shapes, dtype=BF16, **options):
    a, b = (spiced(seed, shape, dtype, special=True) for seed, shape in enumerate(shapes))
    bias = spiced(2, b.shape[-2 if options.get("transpose_b") else -1], F32)
    return lambda: ops.matmul(a, b, bias=bias, device=device, out_dtype=F32, **options)


PRODUCTS = {
    "rotated": product(TOY, (37, 75), (75, 130)),
    "rotated stack": product(TOY, (3, 20, 64), (3, 64, 70)),
    "one row, transposed": product(A2, (1, 1024), (300, 1024), dtype=F16, transpose_b=True),
    "uneven split": product(TOY, (3, 300), (300, 9)),
    "stream-K of float32": product(A5, (5, 8200), (8200, 7), dtype=F32),
}

QUICK = ("rotated", "uneven split")


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in PRODUCTS])
def test_matmuls_with_few_and_with_many_outputs(name, in_form, monkeypatch):
    expected = in_form(True, PRODUCTS[name])
    # As if the outputs were few; as if the sums needed several passes; and as if they did not fit.
    for room in (2**25, 5 * expected.size, 1):
        monkeypatch.setattr(cube_arrays, "_STORED_SUMS", room)
        assert_same_bits(in_form(False, PRODUCTS[name]), expected)


@pytest.mark.parametrize("dtype", [BF16, slow(F32)])
def test_scatters_with_skewed_and_stray_indices_in_any_arrival_order(dtype, in_form):
    index = np.random.default_rng(0).zipf(1.5, 300) % 12 - 1
    x, updates = spiced(0, (9, 5), dtype), spiced(1, (300, 5), dtype, special=True)
    add = functools.partial(ops.index_add, x, updates=updates, device=A2.at_level(0))

    def runs():
        each = jax.vmap(lambda index, key: add(index, key=key), (None, 0))
        return jax.jit(each)(index, np.arange(3, dtype="u4"))

    expected = in_form(True, runs)
    assert changed(expected[0], expected[1]) > 0
    assert_same_bits(in_form(False, runs), expected)


@pytest.mark.slow
def test_every_op_gives_the_shipped_digests(in_form):
    assert in_form(False, lambda: main(["selfcheck"])) == 0


def test_programs_for_cuda_run_few_loop_passes(monkeypatch, everyday_promotion):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    from gpu_passes import loop_passes, workloads

    counts = [loop_passes(*workload) for workload in workloads().values()]
    most = [(362, 0), (8, 0), (22, 0), (128, 0), (4, 0), (0, 5), (0, 3)]
    assert (np.array(counts) <= most).all()

    monkeypatch.setattr(_op, "lowering_for", lambda _: platform.lowering_for(True))
    jax.clear_caches()
    assert loop_passes(*workloads()["index_add, 16384 rows"])[0] > 16384
    jax.clear_caches()
