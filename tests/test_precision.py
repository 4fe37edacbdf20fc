"""Precision modes, float32 lowered on the cube, and bfloat16 casts on old chips."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import BF16, F16, F32, assert_same_bits, changed, normal, spec
from jax import lax
from reference import through_float16

import jnpu
from jnpu import Device, Order, emulate, ops
from jnpu._cli import main
from jnpu._cli.arguments import add_device_options, device_from

V1, V2 = "ge.exec.precision_mode", "ge.exec.precision_mode_v2"
KEPT = Device("ascend910b", 1)
FORCED = Device("ascend910b", 1, precision="force_fp16")
ALLOWED = Device("ascend910b", 1, precision="allow_fp32_to_fp16")
OLD = ["ascend310b", "ascend310p", "ascend610lite", "ascend910"]

MODELLED = [
    (V1, "must_keep_origin_dtype", None),
    (V1, "force_fp16", "force_fp16"),
    (V1, "allow_fp32_to_fp16", "allow_fp32_to_fp16"),
    (V1, "", None),
    (V2, "origin", None),
    (V2, "fp16", "force_fp16"),
    (V2, "", None),
]
REFUSED = [
    (V1, "allow_fp32_to_bf16 force_fp32 cube_fp16in_fp32out", "does not model"),
    (V1, "allow_mix_precision allow_mix_precision_fp16 allow_mix_precision_bf16", "does not model"),
    (V2, "cube_fp16in_fp32out mixed_float16 mixed_bfloat16 mixed_hif8 cube_hif8", "does not model"),
    (V1, "origin fp16 mixed_float16 x", "E10001"),
    (V2, "force_fp16 allow_fp32_to_fp16 must_keep_origin_dtype x", "E10001"),
]


def from_flags(*flags):
    parser = argparse.ArgumentParser()
    add_device_options(parser)
    return device_from(parser.parse_args(flags))


def as_flag(option, value):
    return f"--{option.removeprefix('ge.exec.')}={value}"


@pytest.mark.parametrize(("option", "value", "mode"), MODELLED)
def test_every_spelling_of_a_mode(option, value, mode):
    device = Device.from_options("910b", {option: value})
    assert device.precision == mode
    assert device == from_flags(as_flag(option, value)) == Device("910b", precision=value or None)
    assert (device == Device("910b")) == (mode is None)


@pytest.mark.parametrize(("option", "values", "message"), REFUSED)
def test_other_modes_are_refused(option, values, message):
    for value in values.split():
        with pytest.raises(jnpu.ArgumentError, match=message):
            Device.from_options("910B3", {option: value})
        with pytest.raises(jnpu.ArgumentError, match=message):
            from_flags(as_flag(option, value))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Device.from_options("950", {V1: "force_fp16", V2: "fp16"}), "E10056"),
        (lambda: from_flags("--precision_mode=force_fp16", "--precision_mode_v2=fp16"), "E10056"),
        (lambda: Device.from_options("950", {V2: "fp16"}, precision="origin"), "not both"),
        (lambda: Device.from_options("950", {"ge.socVersion": "Ascend910B3"}), "but the chip is"),
        (lambda: Device("950", precision="origin", allow_fp16=True), "contradicts"),
        (lambda: Device("950", precision="fp16", hf32=True), "HF32"),
        (lambda: Device("950", precision="mixed_float16"), "does not model"),
    ],
)
def test_options_that_conflict(make, message):
    with pytest.raises(jnpu.ArgumentError, match=message):
        make()


@pytest.mark.parametrize(
    "name",
    [
        "ge.exec.allow_hf32",
        "ge.exec.modify_mixlist",
        "ge.exec.op_precision_mode",
        "ge.opSelectImplmode",
        "ge.fusionSwitchFile",
        "ge.aicoreNum",
        "ge.quant_dumpable",
    ],
)
def test_an_option_that_may_change_numerics_is_never_ignored(name):
    harmless = {"ge.exec.enableDump": "1", "ge.op_compiler_cache_dir": "x", "ge.exec.deviceId": "0"}
    assert Device.from_options("950", harmless | {V1: "", V2: "origin"}) == Device("950")
    with pytest.raises(jnpu.ArgumentError, match=name):
        Device.from_options("950", harmless | {name: "1"})


def test_the_command_audits_in_the_mode(tmp_path, capsys):
    (path := tmp_path / "square.py").write_text("def square(x):\n    return x @ x.T @ x\n")
    command = ["audit", f"{path}:square", "--input", "f32[4,8]", "--soc", "310p", "--level", "3"]
    main([*command, "--precision_mode_v2=fp16"])
    assert "precision='force_fp16'" in capsys.readouterr().out
    assert main([*command, "--precision_mode=allow_mix_precision"]) == 2
    assert "does not model" in capsys.readouterr().err


INDEX = np.array([2, 0, 2, 2, 1], np.int32)
OPS = {
    "matmul": (lambda d, a, b, c: ops.matmul(a, b, bias=c, device=d), [(3, 40), (40, 5), (5,)]),
    "conv2d": (
        lambda d, x, w, b: ops.conv2d(x, w, bias=b, device=d),
        [(1, 2, 4, 4), (3, 2, 2, 2), (3,)],
    ),
    "attention": (lambda d, q, k: ops.attention(q, k, k, device=d), [(2, 3, 8), (2, 9, 8)]),
    "sum": (lambda d, x: ops.sum(x, -1, device=d), [(9, 40)]),
    "mean": (lambda d, x: ops.mean(x, -1, device=d), [(9, 40)]),
    "cumsum": (lambda d, x: ops.cumsum(x, device=d), [(3, 40)]),
    "softmax": (lambda d, x: ops.softmax(x, device=d), [(3, 40)]),
    "rms_norm": (lambda d, x, g: ops.rms_norm(x, g, device=d), [(3, 9), (9,)]),
    "layer_norm": (lambda d, x, g: ops.layer_norm(x, g, g, device=d), [(3, 9), (9,)]),
    "index_add": (lambda d, x, u: ops.index_add(x, INDEX, u, device=d), [(3, 4), (5, 4)]),
    "all_reduce": (lambda d, x: ops.all_reduce(x, device=d), [(4, 6)]),
    "div": (lambda d, a, b: ops.div(a, b, device=d), [(9,), (9,)]),
    "real_div": (lambda d, a, b: ops.real_div(a, b, device=d), [(9,), (9,)]),
    "scalar": (lambda d, a: ops.mul(a, 0.1, device=d), [(40,)]),
}


def operands(name, dtype=F32):
    return [normal(seed, *shape, dtype=dtype) for seed, shape in enumerate(OPS[name][1])]


def in_float16(fn, *args):
    results = fn(*(x.astype(F32).astype(F16) for x in args))
    return jax.tree.map(lambda y: np.asarray(y).astype(F32).astype(args[0].dtype), results)


@pytest.mark.parametrize("name", OPS)
def test_force_fp16_runs_every_op_in_float16(name):
    op, args = OPS[name][0], operands(name)
    result = op(FORCED, *args)
    assert_same_bits(result, in_float16(lambda *xs: op(KEPT, *xs), *args))
    assert changed(result, op(KEPT, *args)) > 0.5


@pytest.mark.parametrize("name", ["matmul", "conv2d", "sum", "rms_norm", "div", "scalar"])
def test_force_fp16_takes_bfloat16_where_the_chip_has_none(name):
    op, args, plain = OPS[name][0], operands(name, BF16), Device("310p")
    expected = in_float16(lambda *xs: op(plain, *xs), *args)
    assert_same_bits(op(Device("310p", precision="fp16"), *args), expected)
    with pytest.raises(jnpu.DtypeError, match="bfloat16"):
        op(plain, *args)


@pytest.mark.parametrize("name", ["matmul", "conv2d", "sum", "softmax", "rms_norm", "div"])
def test_allow_fp32_to_fp16_lowers_only_the_cube(name):
    op, args = OPS[name][0], operands(name)
    like, unlike = (FORCED, KEPT) if name in ("matmul", "conv2d") else (KEPT, FORCED)
    assert_same_bits(op(ALLOWED, *args), op(like, *args))
    assert changed(op(ALLOWED, *args), op(unlike, *args)) > 0.5


def test_allow_fp32_to_fp16_prefers_hf32_if_that_is_allowed_too():
    op, args = OPS["matmul"][0], operands("matmul")
    both = Device("ascend910b", 1, hf32=True, precision="allow_fp32_to_fp16")
    assert_same_bits(op(both, *args), op(Device("ascend910b", 1, hf32=True), *args))
    assert changed(op(both, *args), op(ALLOWED, *args)) > 0.5


@pytest.mark.parametrize("dtypes", [(BF16, BF16), (F32, BF16), (BF16, F32)])
@pytest.mark.parametrize("name", ["rms_norm", "div"])
def test_allow_fp32_to_fp16_raises_bfloat16_that_the_chip_lacks(name, dtypes):
    op = OPS[name][0]
    args = [x.astype(dtype) for x, dtype in zip(operands(name), dtypes)]
    wide = np.asarray(op(Device("310p"), *(x.astype(F32) for x in args)))
    result = op(Device("310p", precision="allow_fp32_to_fp16"), *args)
    assert_same_bits(result, wide.astype(op(KEPT, *args).dtype))


@pytest.mark.parametrize("mode", ["fp16", "allow_fp32_to_fp16"])
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("name", OPS)
def test_a_mode_gives_every_op_and_its_gradient_to_the_310p(name, dtype, mode):
    def shapes(device):
        def loss(*args):
            result = OPS[name][0](device, *args)
            return result.astype(F32).sum(), result

        return jax.eval_shape(jax.grad(loss, has_aux=True), *operands(name, dtype))

    assert shapes(Device("310p", 1, precision=mode)) == shapes(KEPT)


def test_a_mode_keeps_the_dtype_that_was_asked_for():
    x, w = normal(0, 3, 40, dtype=BF16), normal(1, 40, 5, dtype=BF16)
    half = ops.matmul(x.astype(F16), w.astype(F16), device=KEPT)
    assert_same_bits(ops.matmul(x, w, device=FORCED, out_dtype=F32), half.astype(F32))
    assert_same_bits(ops.sum(np.int32([2049, 2]), device=FORCED), np.int32(2051))
    assert ops.sum(np.float32([6e4, 6e4]), device=FORCED) == np.inf
    assert ops.sum(np.float32([6e4, 6e4]), device=Device("310p", precision="fp16")) == 65504


@pytest.mark.parametrize("name", ["matmul", "conv2d", "softmax", "rms_norm", "div"])
def test_gradients_run_in_the_mode(name):
    op, args = OPS[name][0], operands(name)

    @jax.jit
    def gradients(device, *args):
        result, pull_back = jax.vjp(lambda *xs: op(device, *xs), *args)
        return pull_back(jnp.asarray(normal(9, *result.shape)).astype(result.dtype))

    lowered, kept = gradients(FORCED, *args), gradients(KEPT, *args)
    assert_same_bits(lowered, tuple(through_float16(np.asarray(x)) for x in lowered))
    assert changed(lowered[0], kept[0]) > 0.5
    if name in ("matmul", "conv2d"):  # The derivatives of the others have float32 steps.
        assert_same_bits(lowered, in_float16(lambda *xs: gradients(KEPT, *xs), *args))


def small_model(x, w):
    h = jnp.maximum(jnp.tanh(x @ w), x[:, :5])
    return (h * h).sum(-1) + jnp.exp(h).max(-1)


def test_emulate_runs_a_whole_model_in_the_mode():
    args = normal(0, 20, 40), normal(1, 40, 5) / 6
    for fn in (small_model, jax.grad(lambda x, w: (jnp.sin(x @ w) * x[:, :5]).sum(), 1)):
        result = emulate(fn, FORCED)(*args)
        assert_same_bits(result, in_float16(emulate(fn, KEPT), *args))
        assert changed(result, emulate(fn, KEPT)(*args)) > 0.5


def test_grad_commutes_with_emulate_in_a_mode():
    x, w = normal(0, 20, 40), normal(1, 40, 5) / 6

    def loss(w):
        return small_model(x, w).sum()

    inside = emulate(jax.grad(loss), FORCED)(w)
    assert_same_bits(jax.grad(emulate(loss, FORCED))(w), inside)
    assert changed(inside, emulate(jax.grad(loss), KEPT)(w)) > 0.5


def test_comparisons_are_lowered_and_copies_are_not():
    x = np.float32([1, 1 + 2**-20])

    def fn(x):
        return x[0] == x[1], x[::-1]

    assert_same_bits(emulate(fn, FORCED)(x), (np.True_, x[::-1]))
    assert_same_bits(emulate(fn, KEPT)(x), (np.False_, x[::-1]))


def test_routes_follow_the_mode():
    def route(op, dtype, chip, mode):
        found = jnpu.route(op, dtype, device=Device(chip, precision=mode))
        return found.out_dtype.name, found.engine, bool(found.refusal)

    modes = "origin", "allow_fp32_to_fp16", "fp16"
    half, single = ("float16", "aicore", False), ("float32", "aicore", False)
    assert [route("exp", F32, "910b", mode) for mode in modes] == [single, single, half]
    on_the_ai_cpu = "float32", "aicpu", False
    assert [route("sort", F32, "910", mode) for mode in modes] == [on_the_ai_cpu, half, half]
    refused = "bfloat16", "aicpu", True
    assert [route("exp", BF16, "310p", mode) for mode in modes] == [refused, single, half]
    found = [
        jnpu.routes(jnp.sort, spec(9), device=Device("910", precision=mode)) for mode in modes[:2]
    ]
    assert [[entry.op for entry in entries] for entries in found] == [["sort"], []]


@pytest.mark.parametrize("device", [FORCED, ALLOWED])
def test_plans_follow_the_mode(device):
    def plan(device):
        return jnpu.plan(ops.matmul, spec(8, 64), spec(64, 8), device=device)

    assert (plan(device).order, plan(KEPT).order) == (Order(step=16), Order(step=4))
    total = jnpu.plan(ops.sum, spec(99), device=device)
    assert total.inputs[0].dtype == (F16 if device == FORCED else F32)


def test_a_lowered_depthwise_convolution_has_the_310ps_error():
    # A 310P3 gave a normalised mean squared error of 1.14e-7. Rounded operands alone give 0.7e-7.
    rng = np.random.default_rng(0)
    x, w = (rng.uniform(-1, 1, shape).astype(F32) for shape in [(2, 512, 19), (512, 1, 4)])

    def conv(x, w):
        return lax.conv_general_dilated(x, w, (1,), "VALID", feature_group_count=512)

    def in_float64(x, w):
        return sum(x[:, :, i : i + 16].astype(float) * w[:, 0, i, None] for i in range(4))

    result = np.asarray(emulate(conv, Device("Ascend310P3", allow_fp16=True))(x, w))
    rounded = in_float64(through_float16(x), through_float16(w)).astype(F32)
    assert_same_bits(result, through_float16(rounded))
    exact = in_float64(x, w)
    assert 1e-7 < ((result - exact) ** 2).sum() / (exact**2).sum() < 1.3e-7


def test_which_lowered_results_pass_through_float16():
    x, bias = np.full((1, 1, 1, 1), 300, F32), np.float32([1 + 2**-20])
    old = Device("ascend310p", allow_fp16=True)
    assert ops.conv2d(x, x, device=old).item() == 65504
    assert ops.conv2d(0 * x, x, bias=bias, device=old).item() == 1
    assert ops.matmul(x, x, device=old).item() == 90000
    assert ops.matmul(0 * x, x, bias=bias, device=old).item() == bias[0]
    assert ops.matmul(x, x, device=ALLOWED).item() == np.inf
    assert ops.matmul(x, x, device=Device("ascend910b", allow_fp16=True)).item() == 90000


@pytest.mark.parametrize("chip", OLD)
@pytest.mark.parametrize(("source", "target"), [(F32, BF16), (BF16, F16)])
def test_old_chips_refuse_bfloat16_casts(chip, source, target):
    x = normal(0, 8, dtype=source)

    def cast(x):
        return x.astype(target)

    assert "bfloat16" in jnpu.route("cast", source, target, device=Device(chip)).refusal
    assert [entry.engine for entry in jnpu.routes(cast, x, device=Device(chip))] == ["refused"]
    with pytest.raises(jnpu.DtypeError, match=r"bfloat16(?s:.*)test_precision.py"):
        emulate(cast, Device(chip))(x)
    assert_same_bits(emulate(cast, KEPT)(x), reference.store(x.astype(F32), target))
