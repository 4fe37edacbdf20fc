import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import BF16, assert_same_bits, line_of, spec

import jnpu
from jnpu import Device, ops

TABLE = json.loads((Path(__file__).parent / "data" / "real_div.json").read_text())
ENTRIES = {
    "plain": {},
    "mode_real": {"mode": 0},
    "mode_trunc": {"mode": 1},
    "scalar_true": {"is_scalar": True},
    "scalar_false": {"is_scalar": False},
}


def test_the_real_div_truth_table():
    assert len(TABLE["rows"]) == 660
    for soc, entry, a, b, out_dtype, engine in TABLE["rows"]:
        route = jnpu.route("real_div", a, b, device=Device(soc), **ENTRIES[entry])
        assert (route.out_dtype.name, route.engine) == (out_dtype, engine), (soc, entry, a, b)


def test_other_chips_and_dtypes_follow_the_same_rules():
    for soc, entry, a, b, *expected in TABLE["rows"]:
        for twin in {"ascend950": ("350", "960dt", "960pr"), "ascend310p": ("310b",)}.get(soc, ()):
            route = jnpu.route("real_div", a, b, device=Device(twin), **ENTRIES[entry])
            assert [route.out_dtype.name, route.engine] == expected
    route = jnpu.route("real_div", "bool", "f64", device=Device("950"), mode=7)
    assert (route.out_dtype.name, route.engine) == ("bool", "aicore")
    strided = [
        jnpu.route("real_div", dtype, device=Device(chip)).strided
        for chip in ("950", "910b")
        for dtype in ("f32", "f64")
    ]
    assert strided == [True, False, False, False]


@pytest.mark.parametrize(
    ("op", "dtypes", "options", "on_core"),
    [
        ("add", ["c64"], {}, "910b 950"),
        ("add", ["i64", "i8"], {}, "310b 310p 910 910b 950"),
        ("mul", ["f64"], {}, "950"),
        ("equal", ["u32"], {}, "310b 310p 910"),
        ("less_equal", ["u64"], {}, "610lite 950"),
        ("reduce_sum", ["i32"], {}, "310b 910 910b 950"),
        ("argmax", ["i64"], {}, "910 910b 950"),
        ("gather", ["u32"], {}, "310b 310p 610lite 910 910b"),
        ("scatter_add", ["f32"], {}, "310p 910 910b 950"),
        ("sort", ["f32"], {}, "310b 310p 610lite 910b 950"),
        ("sort", ["f16"], {"stable": True}, "310p 910 910b 950"),
        ("sort", ["f16"], {"shape": (4, 1)}, "310b 610lite 950"),
        ("sort", ["f16"], {"shape": (100001,)}, "310p 910 910b 950"),
        ("topk", ["f16"], {"shape": (40000,), "k": 7}, "310b 310p 610lite 910b 950"),
        ("cast", ["u8", "bool"], {}, "950"),
        ("cast", ["f32", "i8"], {}, "310p 910b 950"),
        ("cast", ["f32", "bool"], {}, "310b 310p 910 910b 950"),
        ("cast", ["f64", "f32"], {}, "950"),
        ("cast", ["f32", "f64"], {}, ""),
    ],
)
def test_engines(op, dtypes, options, on_core):
    chips = "310b", "310p", "610lite", "910", "910b", "950"
    assert (
        " ".join(
            c
            for c in chips
            if jnpu.route(op, *dtypes, device=Device(c), **options).engine == "aicore"
        )
        == on_core
    )


ROW = {"shape": (64, 24320)}  # 95 KiB in float32


@pytest.mark.parametrize(
    ("op", "dtype", "sizes", "on_ai_cpu"),
    [
        ("sort", "f16", {"shape": (100000,)}, ""),
        ("sort", "f16", {"shape": (1, 4), "axis": 0}, "310p 910 910b"),
        ("topk", "f16", {"shape": (2, 16384), "k": 7}, ""),
        ("topk", "f16", {"shape": (32769,), "k": 7}, "910"),
        ("topk", "f16", {"shape": (32769,), "k": 8}, ""),
        ("topk", "i64", {"shape": (3250, 20)}, "310p 910 910b"),
        ("topk", "i64", {"shape": (3251, 20)}, "310p 910 910b 950"),
        ("topk", "i64", {"shape": (3251, 22)}, "310p 910 910b"),
        ("topk", "i64", {"shape": (1249999, 20)}, "310p 910 910b 950"),
        ("topk", "i64", {"shape": (1250000, 20)}, "310p 910 910b"),
        # Over 3000 KiB and 2000 indices, only the last axis has a fast path.
        ("gather_elements", "f32", {"shape": (3000, 256), "axis": 0}, ""),
        ("gather_elements", "f32", {"shape": (3001, 256), "axis": 0}, "310p 910 910b"),
        ("gather_elements", "f32", {"shape": (3001, 256)}, ""),
        ("gather_elements", "f32", {"shape": (8000, 100), "axis": 0, "index_shape": (20, 100)}, ""),
        (
            "gather_elements",
            "f32",
            {"shape": (8000, 100), "axis": 0, "index_shape": (21, 100)},
            "310p 910 910b",
        ),
        # Whole blocks of indices need only a row within half the buffer.
        ("gather_elements", "f32", ROW | {"index_shape": (64, 80000)}, ""),
        ("gather_elements", "f32", {"shape": (64, 24321), "index_shape": (64, 80000)}, "910b"),
        # Else the rows that fill a block must fit together: 2 rows for 68 indices, 8 for 65.
        ("gather_elements", "f32", {"shape": (64, 24115), "index_shape": (64, 68)}, ""),
        ("gather_elements", "f32", {"shape": (64, 24116), "index_shape": (64, 68)}, "910b"),
        ("gather_elements", "f32", ROW | {"index_shape": (64, 65)}, "310p 910 910b"),
        ("gather_elements", "f32", {"shape": (2**20, 512), "index_shape": (1, 8)}, "310p 910 910b"),
        ("gather_elements", "i8", {"shape": (2**30,), "index_shape": (8,)}, "310p 910 910b"),
        ("scatter_add", "f32", {"shape": (3, 47999), "index_shape": (3, 9)}, ""),
        ("scatter_add", "f32", {"shape": (3, 48000), "index_shape": (3, 9)}, "310p"),
        ("scatter_add", "f32", {"shape": (2, 9)}, "310p"),
        ("scatter_add", "f32", {"shape": (9, 9), "axis": 0}, "310p"),
        ("scatter_add", "f32", {"shape": (4, 5, 6), "axis": 1, "index_shape": (4, 9, 6)}, "310p"),
        ("scatter_add", "f32", {"shape": (4, 5, 6), "index_shape": (3, 5, 9)}, "310p"),
        ("scatter_add", "f32", {"shape": (4, 5, 6), "index_shape": (4, 3, 6)}, "310p 910b"),
        (
            "scatter_add",
            "f32",
            {"shape": (4, 5, 6), "axis": 1, "index_shape": (4, 5, 3)},
            "310p 910b",
        ),
        ("scatter_add", "f32", {"shape": (65, 32768)}, ""),
        ("scatter_add", "f32", {"shape": (3, 32769), "index_shape": (3, 10000)}, ""),
        ("scatter_add", "f32", {"shape": (3, 32769), "index_shape": (3, 10001)}, "910"),
        ("scatter_add", "f32", {"shape": (64, 32769), "index_shape": (64, 1)}, "910"),
    ],
)
def test_sizes_that_leave_the_ai_core(op, dtype, sizes, on_ai_cpu):
    chips = "310p", "910", "910b", "950"
    routes = {chip: jnpu.route(op, dtype, device=Device(chip), **sizes) for chip in chips}
    assert [chip for chip in chips if routes[chip].engine == "aicpu"] == on_ai_cpu.split()


def test_ops_and_routes_hand_on_their_sizes():
    def scatter_engine(rows, axis):
        x, index = spec(rows, 9), spec(rows, 9, dtype="int32")
        return jnpu.plan(ops.scatter_add, x, index, x, axis=axis, device=Device("310p")).engine

    assert [scatter_engine(*case) for case in ((3, 1), (2, 1), (3, 0))] == [
        "aicore",
        "aicpu",
        "aicpu",
    ]

    def gather_engines(axis):
        x, index = spec(3001, 256), spec(3001, 256, dtype="int32")
        found = jnpu.routes(
            lambda x, i: jnp.take_along_axis(x, i, axis), x, index, device=Device("910b")
        )
        return [entry.engine for entry in found if entry.op == "gather_elements"]

    assert [gather_engines(axis) for axis in (0, 1)] == [["aicpu"], []]


def test_an_index_shape_needs_the_rank_of_the_shape():
    with pytest.raises(jnpu.ArgumentError, match="as many axes"):
        jnpu.route("scatter_add", "f32", device=Device("910b"), shape=(3, 4), index_shape=(3,))


def test_a_route_is_the_dispatch_decision_even_if_the_kernel_refuses():
    route = jnpu.route("log", "bf16", device=Device("310p"))
    assert route.engine == "aicore"
    assert "refuses bfloat16" in route.refusal
    assert jnpu.route("tanh", "int8", device=Device("310p")).out_dtype == "float32"
    with pytest.raises(jnpu.DtypeError, match="does not offer rms_norm"):
        jnpu.route("rms_norm", "f16", device=Device("310b"))
    with pytest.raises(jnpu.ArgumentError, match="Did you mean 'real_div'"):
        jnpu.route("realdiv", "f16", device=Device("310b"))


@pytest.mark.parametrize(
    ("operands", "expected"),
    [
        (("i8", "u8"), "int16"),
        (("f16", "bf16"), "float32"),
        (("i64", "f16"), "float16"),
        (("u64", "c64"), "complex128"),
        (("i64", 2.5), "float32"),
        (("bool", 2), "int64"),
        (("i8", 1000), "int8"),
        (("f16", np.zeros((), np.float32)), "float16"),
        (("i32", np.zeros((), np.float64)), "float64"),
        ((jnp.float16, 1.0, BF16), "float32"),
    ],
)
def test_result_type(operands, expected):
    assert jnpu.result_type(*operands) == expected


@pytest.mark.parametrize("pair", [("u32", "f32"), ("c64", "u16"), ("float8_e5m2", "f16")])
def test_pairs_without_a_common_dtype(pair):
    with pytest.raises(jnpu.DtypeError, match="no common dtype"):
        jnpu.result_type(*pair)


def order(keys):
    return jnp.argsort(keys, stable=True)


def test_a_silent_trip_to_the_ai_cpu():
    device, keys = Device("ascend910b"), np.random.default_rng(0).integers(0, 2, 256, np.int32)
    (entry,) = jnpu.routes(order, spec(256, dtype="int32"), device=device)
    assert (entry.op, entry.dtypes, entry.engine, entry.source.line) == (
        "sort",
        ("int32",),
        "aicpu",
        line_of(order, "argsort"),
    )

    def cured(keys):
        return order(keys.astype(jnp.float32))

    assert not jnpu.routes(cured, keys, device=device)
    assert ("sort", "aicore") in [
        (entry.op, entry.engine)
        for entry in jnpu.routes(cured, keys, device=device, everything=True)
    ]
    assert_same_bits(jnpu.emulate(cured, device)(keys), order(keys))


def test_routes_lists_every_refusal_and_unknown_op():
    def fn(x, y):
        return jnp.exp(x), y @ y, jnp.linalg.cholesky(y)

    found = jnpu.routes(fn, spec(3, dtype=BF16), spec(3, 3), device=Device("310p"))
    assert [(entry.op, entry.engine) for entry in found] == [
        ("exp", "refused"),
        ("dot_general", "refused"),
        ("cholesky", "unknown"),
    ]
    assert "allow_fp16=True" in str(found)
