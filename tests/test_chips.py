import dataclasses
import pickle

import jax
import pytest

import jnpu
from jnpu import Device, get_soc, load_soc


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
    assert Device.from_options("950", {"ge.exec.precision_mode": "x"}).level == 0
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
        ("format = 2", "reads format 1"),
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
