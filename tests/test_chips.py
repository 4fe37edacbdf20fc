import dataclasses
import pickle
from pathlib import Path

import jax
import pytest
from helpers import BF16, spec

import jnpu
from jnpu import Device, Order, get_soc, load_soc, ops


@pytest.mark.parametrize(
    ("typed", "name", "cores"),
    [
        ("ascend910b", "Ascend910B1", (24, 48)),
        ("910B", "Ascend910B1", (24, 48)),
        (" atlas  a2 ", "Ascend910B1", (24, 48)),
        ("Ascend910B", "Ascend910B", (30, 30)),
        ("ascend910b3", "Ascend910B3", (20, 40)),
        ("910C", "Ascend910_9391", (24, 48)),
        ("Atlas 200I/500 A2", "Ascend310B1", (1, 1)),
        ("Atlas 350", "Ascend950PR_9599", (36, 72)),
        ("350", "Ascend350_355e", (16, 32)),
        ("IPV350", "Ascend035", (1, 1)),
        ("ascend950pr_957b", "Ascend950PR_957b", (28, 56)),
        ("A6", "Ascend960DT_968B7", (64, 64)),
    ],
)
def test_names_that_people_type(typed, name, cores):
    soc = get_soc(typed)
    assert (soc.name, (soc.cube_cores, soc.vector_cores)) == (name, cores)


def test_every_variant_loads_under_its_own_name():
    assert len(jnpu.list_socs()) == 12
    assert all(get_soc(name).name == name for name in jnpu.list_socs(variants=True))


VARIANTS = [
    ("Ascend310B", "1 2 3 4", 1, 1),
    ("Ascend310P", "1", 10, 10 + 8),
    ("Ascend310P", "3 5 7", 8, 8 + 7),
    ("Ascend910", "A ProA PremiumA", 32, 32),
    ("Ascend910", "B ProB", 30, 30),
    ("Ascend910B", "1 2 2C", 24, 48),
    ("Ascend910B", "3 4 4-1", 20, 40),
    ("Ascend910_", "9391 9392 9381 9382", 24, 48),
    ("Ascend910_", "9372 9362 9363", 20, 40),
    ("Ascend950PR_", "9599", 36, 72),
    ("Ascend950DT_", "9591 9592 9595 9596 95A1 95A2", 36, 72),
    ("Ascend950PR_", "9589 958b", 32, 64),
    ("Ascend950DT_", "9581 9581x 9582 9582x 9583 9584 9585 9586 9587 9588", 32, 64),
    ("Ascend950PR_", "9579 957b 957bx 957c 957d", 28, 56),
    ("Ascend950DT_", "9571 9572 9573 9574 9575 9576 9577 9578", 28, 56),
    ("Ascend950DT_", "950x 950y", 8, 16),
    ("Ascend950PR_", "950z", 4, 8),
    ("Ascend350_", "355e", 16, 32),
    ("Ascend350_", "354f", 14, 28),
    ("Ascend960DT_", "966B7", 54, 54),
    ("Ascend", "035 035A 035B", 1, 1),
]


def test_every_published_variant_has_its_cores():
    published = {
        prefix + ending: (cube, vector)
        for prefix, endings, cube, vector in VARIANTS
        for ending in endings.split()
    }
    socs = map(get_soc, jnpu.list_socs(variants=True))
    known = [soc for soc in socs if soc.basis("cube_cores") == "documented"]
    assert {soc.name: (soc.cube_cores, soc.vector_cores) for soc in known} == published
    assert sum(soc.family == "ascend950" for soc in known) == 35
    assert [get_soc(name).buffer_kib for name in ("035", "035A", "035B")] == [32, 128, 256]


def test_an_unknown_chip_suggests_the_nearest():
    with pytest.raises(jnpu.ChipError, match="Did you mean 'ascend950'"):
        Device("asend950")


def test_unknown_fields_are_labelled():
    assert (
        get_soc("ascend610lite").basis("cube_cores")
        == get_soc("ascend960pr").basis("cube_cores")
        == "assumed"
    )
    assert (
        get_soc("Ascend960DT_966B7").basis("cube_cores")
        == get_soc("ascend950").basis("cube.hf32_bits")
        == "documented"
    )
    assert (
        get_soc("ascend960dt").basis("cube.hf32_bits") == get_soc("toy").basis("arch") == "assumed"
    )
    assert "not a real chip" in str(Device("toy"))


def test_devices_are_immutable_hashable_pytrees():
    device = Device("ascend910b", 2, hf32=True)
    assert (
        len(
            {
                device,
                Device("A2", 2, hf32=True),
                pickle.loads(pickle.dumps(device)),
                device.at_level(3),
            }
        )
        == 2
    )
    assert jax.jit(lambda pair: pair)((device, device.soc)) == (device, device.soc)
    assert (device.hccl_mode, dataclasses.replace(device, level=0).hccl_mode) == ("strict", "false")
    with pytest.raises(dataclasses.FrozenInstanceError):
        device.level = 1


@pytest.mark.parametrize(
    ("chip", "options", "message"),
    [
        ("ascend910b", {"level": 4}, "level=4 is not defined"),
        ("ascend910b", {"level": "1"}, "level='1'"),
        ("ascend310b", {"level": 1}, "highest level is 0"),
        ("ipv350", {"level": 3}, "highest level is 0"),
        ("ascend310p", {"hf32": True}, "allow_fp16=True"),
        ("ascend950", {"overflow": "saturate"}, "ieee"),
        ("ascend910", {"hccl": "strict"}, "does not support"),
        ("ascend910b", {"hccl": "STRICT", "overflow": "saturate"}, "needs overflow='ieee'"),
        ("ascend910b", {"hccl": "maybe"}, "not defined"),
        ("ascend910b", {"hf32": "no"}, "True or False"),
    ],
)
def test_bad_devices(chip, options, message):
    with pytest.raises(jnpu.ArgumentError, match=message):
        Device(chip, **options)


FLAG, LEVEL = "ge.deterministic", "ge.deterministicLevel"


@pytest.mark.parametrize("flag", [None, "0", "1", "2", "yes"])
@pytest.mark.parametrize("level", [None, "0", "1", "2", "3", "4", "-1", "1.0", ""])
def test_every_cell_of_the_options_table(flag, level):
    options = {name: value for name, value in ((FLAG, flag), (LEVEL, level)) if value is not None}
    valid = {(None, None): 0, ("0", None): 0, (None, "0"): 0, ("0", "0"): 0, ("1", None): 1}
    valid |= {("1", "1"): 1, ("1", "2"): 2, ("1", "3"): 3}
    if (flag, level) in valid:
        assert Device.from_options("Ascend910B3", options) == Device(
            "Ascend910B3", valid[flag, level]
        )
        return
    if flag in ("2", "yes"):
        message = f"'{flag}' for {FLAG} is"
    else:
        message = (
            "both zero or both non-zero"
            if level in ("0", "1", "2", "3")
            else f"'{level}' for {LEVEL} is"
        )
    with pytest.raises(jnpu.ArgumentError, match=f"E10001.*{message}"):
        Device.from_options("Ascend910B3", options)


def test_a_misspelt_option_is_not_taken_as_off():
    assert Device.from_options("950", {"ge.exec.enableDump": "1"}).level == 0
    with pytest.raises(jnpu.ArgumentError, match="Did you mean"):
        Device.from_options("950", {"ge.deterministic_level": "2"})


CHIP_FILE = """format = 1
extends = "Ascend910B3"
name = "mine"
cube_cores = 12
assumed = ["cube_cores"]

[promotion]
scalar_rules = "widen"

[aicore]
real_div = ["f32", "int16"]
"""


@pytest.mark.parametrize(
    "saved",
    [
        CHIP_FILE,
        "\ufeff" + CHIP_FILE.replace("\n", "\r\n"),
        CHIP_FILE.replace('"f32"', '" F32"').replace("widen", "Widen"),
    ],
)
def test_a_file_alone_adds_a_chip(tmp_path, saved):
    (path := tmp_path / "chip.toml").write_bytes(saved.encode())
    soc = load_soc(path)
    assert (soc.name, soc.cube_cores, soc.vector_cores, soc.basis("cube_cores")) == (
        "mine",
        12,
        40,
        "assumed",
    )
    engines = [
        jnpu.route("real_div", dtype, device=Device(soc)).engine
        for dtype in ("int16", "float32", "float16")
    ]
    assert engines == ["aicore", "aicore", "aicpu"]
    five = jax.numpy.float32(5)
    assert jnpu.ops.div(five, 3.0, device=Device(soc)) != jnpu.ops.div(
        five, 3.0, device=Device("Ascend910B3")
    )


FORMAT_1 = Path(__file__).parent / "data" / "chips_format_1"


def matmul_order(soc, m, k, n):
    a, b = spec(m, k, dtype=BF16), spec(k, n, dtype=BF16)
    return jnpu.plan(ops.matmul, a, b, device=Device(soc, 1)).order_at(-1, -1)


def test_a_whole_file_of_format_1_keeps_its_own_rules():
    soc = load_soc(FORMAT_1 / "ascend910b.toml", "Ascend910B3")
    assert (soc.name, soc.cube_cores, soc.races[0]) == ("Ascend910B3", 20, "index_add")
    assert "index_put" not in soc.races
    assert soc.promises.matmul.run == "open"
    for sizes in ((256, 512, 256), (512, 28672, 8192)):
        assert matmul_order(soc, *sizes) != matmul_order("Ascend910B3", *sizes)
    assert matmul_order(soc, 256, 512, 256) == Order(step=16)
    assert matmul_order(soc, 256, 4096, 256) == Order(start=256, step=16)


def test_the_fields_that_format_1_spelt_otherwise():
    soc = load_soc(FORMAT_1 / "ascend950.toml")
    assert set(soc.races) == {"index_add", "index_put", "scatter_add"}
    assert (soc.promises.sum.batch, soc.promises.layer_norm.batch) == (3, "open")
    assert matmul_order(soc, 1, 4608, 1024) == Order(512, step=16)


def test_a_file_of_format_1_that_extends_a_chip_takes_its_present_rules(tmp_path):
    (path := tmp_path / "chip.toml").write_text('format = 1\nextends = "ascend910b"')
    assert matmul_order(load_soc(path), 256, 512, 256) == Order(start=256, step=16)


def test_a_file_of_format_2_sets_the_new_fields(tmp_path):
    (path := tmp_path / "chip.toml").write_text(
        """format = 2
        extends = "Ascend910B3"
        races = ["scatter_add"]
        [matmul]
        atomic_splits = [{ cores = 20, k = 64, n = 8, rows = [[2, 3]], span = 16 }]
        [promises]
        sum = { run = 0, batch = "never", floor = 8 }
        """
    )
    soc = load_soc(path)
    assert soc.races == ("scatter_add",)
    assert dataclasses.astuple(soc.promises.sum)[:4] == (0, "open", "never", 8)
    assert soc.promises.matmul == get_soc("910b").promises.matmul
    plans = [
        jnpu.plan(ops.matmul, spec(rows, 64), spec(8, 64), transpose_b=True, device=Device(soc))
        for rows in (1, 2, 3, 4)
    ]
    assert [plan.races for plan in plans] == [False, True, True, False]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cube_core = 3", "unknown field 'cube_core'. Did you mean 'cube_cores'"),
        ("cube_cores = '3'", "'cube_cores' must be an integer"),
        ("cube_cores = 0", "'cube_cores' must be from 1"),
        ("cube_cores = true", "'cube_cores' must be an integer"),
        ("cube = 3", "'cube' must be a table"),
        ("[cube]\nstep = 5", "'cube.step' must be one of"),
        ("[matmul]\ntile = [4]", "'matmul.tile' must hold 2"),
        ("[matmul]\nrotate_chunk = 10", "'matmul.rotate_chunk' must be a multiple"),
        ("[aicore]\nadd = ['flaot32']", "'aicore.add': 'flaot32' is not a dtype"),
        ("assumed = ['cube.stp']", "'assumed' lists 'cube.stp'"),
        ("format = 3", "reads formats 1 and 2"),
        ("format = 2\nlevel3_documented = []", "unknown field 'level3_documented'"),
        ("level3_documented = ['fft']", "'level3_documented' must list some of"),
        ("[promises]\nsum = { run = 4 }", "'promises.sum.run' must be one of"),
        ("[matmul]\natomic_splits = [{ k = 1 }]", "'matmul.atomic_splits.cores' is missing"),
        ("cube_cores 3", "line 2"),
    ],
)
def test_a_wrong_file_names_itself_and_the_field(tmp_path, text, message):
    (path := tmp_path / "chip.toml").write_text(f'extends = "910b"\n{text}')
    with pytest.raises(jnpu.ChipError, match=f"chip.toml: .*{message}"):
        load_soc(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"name = 'x'", "is missing"),
        (b"extends = 'z'", "'extends'"),
        ("a = 1".encode("utf-16"), "UTF-8"),
    ],
)
def test_unreadable_files(tmp_path, content, message):
    if content:
        (tmp_path / "chip.toml").write_bytes(content)
    with pytest.raises(jnpu.ChipError, match=f"chip.toml: .*{message}"):
        load_soc(tmp_path / "chip.toml")
