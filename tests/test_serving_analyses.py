"""The fused and the quantised ops under `audit`, and JAX's own forms of them under `emulate`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import BF16, F32, assert_same_bits, changed, line_of, normal, spec
from jax import lax

import jnpu
from jnpu import Device, ops

A2, A5 = Device("Ascend910B3", 3), Device("ascend950", 3)
I8, E4M3, E5M2 = map(np.dtype, ("int8", jnp.float8_e4m3fn, jnp.float8_e5m2))


def fused_norm(device, x, gamma):
    return ops.add_rms_norm(x, x[:, ::-1], gamma, device=device)[0]  # the line


def separate_norm(device, x, gamma):
    return ops.rms_norm(ops.add(x, x[:, ::-1], device=device), gamma, device=device)


def w8a8(device, x, w, scale):
    codes, token_scale = ops.dynamic_quantize(x, device=device)
    return ops.quantized_matmul(codes, w, scale, token_scale=token_scale, device=device)  # the line


def w8a16(device, x, w, scale):
    return ops.weight_quantized_matmul(x, w, scale, device=device)  # the line


def audit(fn, device, *args, **options):
    in_axes = (0, *[None] * (len(args) - 1))
    return jnpu.audit(
        functools.partial(fn, device), *args, device=device, in_axes=in_axes, **options
    )


def layer(depth, columns):
    return spec(4, depth, dtype=BF16), spec(depth, columns, dtype=I8), spec(columns, dtype=BF16)


NORM = spec(4, 4096, dtype=BF16), spec(4096, dtype=BF16)


@pytest.mark.parametrize(
    ("fn", "args", "switches", "advice"),
    [
        (fused_norm, NORM, (41,), "rms_norm"),
        (w8a8, layer(256, 32), (257,), "int32"),
        (w8a8, layer(13056, 1504), (17, 257), "int32"),
        (w8a16, layer(256, 32), (65,), "Dequantise"),
    ],
)
def test_a_switch_of_kernel_has_its_line_size_witness_and_advice(fn, args, switches, advice):
    report = audit(fn, A2, *args)
    (finding,) = report.findings
    assert (finding.axis, finding.switches, finding.cure) == ("batch", switches, None)
    assert finding.source.line == line_of(fn, "# the line")
    assert advice in finding.advice
    assert advice in str(report)
    assert finding.witness().differs
    assert jnpu.Report.from_json(report.to_json()).findings[0].advice == finding.advice
    assert audit(fn, A5, *args).ok
    assert audit(fn, A2, *args, max_batch=switches[0] - 1).ok


def test_an_add_and_then_rms_norm_passes_and_so_do_other_widths_and_dtypes():
    assert audit(separate_norm, A2, *NORM).ok
    for width, dtype in ((2000, BF16), (12289, BF16), (4096, F32)):
        assert audit(fused_norm, A2, spec(4, width, dtype=dtype), spec(width, dtype=dtype)).ok


def test_a_switch_is_found_along_the_length_too():
    def over_tokens(x, gamma):
        return fused_norm(A2, x[0], gamma)

    x = spec(1, 8, 4096, dtype=BF16)
    options = {"in_axes": (None, None), "length_axes": (1, None), "check": ("length",)}
    report = jnpu.audit(over_tokens, x, NORM[1], device=A2, **options)
    assert [finding.when for finding in report.findings] == ["length: first at 41"]


@pytest.mark.parametrize(
    ("shared", "own"),
    [
        [functools.partial(ops.dynamic_quantize, block=(n, 128)) for n in (128, 1)],
        [functools.partial(ops.mx_quantize, axis=axis) for axis in (0, 1)],
    ],
)
def test_scales_that_tokens_share_are_found_with_a_witness(shared, own):
    x = spec(4, 256, dtype=BF16)
    (finding,) = audit(lambda device, x: shared(x, device=device), A5, x).findings
    assert (finding.cure, finding.basis) == (None, "program")
    assert "own scales" in finding.advice
    assert finding.witness().differs
    assert audit(lambda device, x: own(x, device=device), A5, x).ok


def mixture(device, x, router, w):
    weights, experts = ops.moe_gate(
        ops.matmul(x, router, device=device), 2, groups=2, device=device
    )
    rows, places, sizes = ops.moe_permute(x, experts, len(w), device=device)
    hidden = ops.swiglu(ops.grouped_matmul(rows, w, sizes, device=device), device=device)
    return ops.moe_unpermute(hidden, places, weights, device=device), rows


def test_routing_is_no_coupling_unless_the_sorted_rows_escape():
    args = [spec(*shape, dtype=BF16) for shape in [(4, 64), (64, 8), (8, 64, 32)]]
    assert audit(lambda *args: mixture(*args)[0], A2, *args).ok
    assert [f.basis for f in audit(mixture, A2, *args).findings] == ["program"]


def test_ragged_dot_and_its_gradients_are_the_grouped_matmuls():
    x, w, sizes = (
        normal(0, 40, 48, dtype=BF16),
        normal(1, 3, 48, 8, dtype=BF16),
        np.int32([25, 0, 12]),
    )

    def both(product, x, w):
        y, pull_back = jax.vjp(lambda x, w: product(x, w, sizes), x, w)
        return y, pull_back(y)

    emulated = jnpu.emulate(functools.partial(both, lax.ragged_dot), A2)(x, w)
    assert_same_bits(emulated, both(functools.partial(ops.grouped_matmul, device=A2), x, w))
    plain = both(lax.ragged_dot, x.astype(F32), w.astype(F32))
    for ours, theirs in zip(*map(jax.tree.leaves, (emulated, plain))):
        np.testing.assert_allclose(ours.astype(F32), theirs, atol=0.02 * np.abs(theirs).max())

    stack = jnpu.emulate(jax.vmap(lax.ragged_dot), A2)(x[None], w[None], sizes[None])
    assert_same_bits(stack[0], emulated[0])


def test_int8_with_a_float_result_is_summed_exactly():
    a = np.random.default_rng(0).integers(100, 128, (4, 9000), I8)
    product = functools.partial(jnp.dot, preferred_element_type=F32)
    exact = jnpu.emulate(product, A2)(a, a.T)
    assert_same_bits(exact, (a.astype(np.int64) @ a.T).astype(F32))
    assert changed(exact, jnpu.emulate(product, A5)(a.astype(F32), a.T.astype(F32))) > 0


def test_float8_dot_general_runs_on_the_chips_that_have_it():
    a, b = normal(0, 3, 200).astype(E4M3), normal(1, 200, 9).astype(E5M2)
    product = functools.partial(lax.dot, preferred_element_type=F32)
    assert_same_bits(jnpu.emulate(product, A5)(a, b), ops.matmul(a, b, device=A5))
    assert "32 float8_e4m3fn products" in str(jnpu.plan(ops.matmul, a, b, device=A5))
    assert jnpu.emulate(lax.dot, A5)(a, a.T).dtype == E4M3
    with pytest.raises(jnpu.DtypeError, match="has no float8_e4m3fn"):
        jnpu.emulate(product, A2)(a, b)


@pytest.mark.parametrize("left_side", [False, True])
@pytest.mark.parametrize(("lower", "transpose_a"), [(True, False), (True, True), (False, False)])
def test_triangular_solve_takes_every_side_and_triangle(left_side, lower, transpose_a):
    a, b = normal(0, 5, 5) + 4 * np.eye(5, dtype=F32), normal(1, 5, 5)
    options = {"left_side": left_side, "lower": lower, "transpose_a": transpose_a}
    solve = functools.partial(lax.linalg.triangular_solve, **options)
    emulated = jnpu.emulate(solve, A5)(a, b)
    np.testing.assert_allclose(emulated, solve(a, b), atol=1e-5)
    if left_side and not transpose_a:
        assert_same_bits(emulated, ops.solve_triangular(a, b, lower=lower, device=A5))


def test_the_memory_of_attentions_gradient_is_linear_in_the_tokens():
    def memory(tokens):
        loss = lambda *qkv: ops.attention(*qkv, causal=True, device=A2).astype(F32).sum()  # noqa: E731
        gradient = jax.jit(jax.grad(loss, (0, 1, 2))).lower(*[spec(1, tokens, 16, dtype=BF16)] * 3)
        return gradient.compile().memory_analysis().temp_size_in_bytes

    assert memory(65536) < 5 * memory(16384)
