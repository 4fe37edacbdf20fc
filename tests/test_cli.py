import json

import numpy as np
import pytest
from helpers import BF16, F32, normal
from safetensors.numpy import save_file

import jnpu
from jnpu._cli import main, selfcheck

MODEL = """import jax, jax.numpy as jnp

def project(w, x):
    return x @ w

def setup():
    return project, (jnp.zeros((200, 70)), jnp.zeros((2, 200))), {"in_axes": (None, 0), "max_batch": 40}

def broken(x):
    return x.nothing
"""


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "model.py").write_text(MODEL)

    def run(command):
        return main(command.split()), "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("chip", ["ascend910b", "ascend950"])
def test_the_demo_shows_each_level_curing_one_more_column(run, chip):
    status, text = run(f"demo --soc_version={chip}")
    cells = [line.split()[2:] for line in text.splitlines() if line.startswith("level")]
    assert status == 0
    assert [[cell == "same" for cell in row] for row in cells] == [
        [column < level for column in range(3)] for level in range(4)
    ]


def test_socs_and_route(run):
    assert all(name in run("socs")[1] for name in (*jnpu.list_socs(), "not a real chip"))
    rows = {
        line.split()[0]: line.split()[1:3]
        for line in run("route real_div INT32 i32")[1].splitlines()
    }
    assert [rows[f"ascend{chip}"] for chip in ("310p", "910b", "950")] == [
        ["aicpu", "int32"],
        ["aicore", "float32"],
        ["aicore", "int32"],
    ]


def test_audit_exits_with_1_on_findings(run):
    command = "audit model.py:project --input bf16[9216,512] --input bf16[4,9216] --in-axes None,0 --soc_version=Ascend910B3"
    status, text = run(f"{command} --deterministic=1 --deterministic_level=2")
    assert (status, "model.py:4" in text, "Ascend910B3 at level 2" in text) == (1, True, True)
    assert run(f"{command} --level 3")[0] == 0
    status, text = run("audit model.py:setup --soc toy --format json")
    assert (status, json.loads(text)["max_batch"]) == (1, 40)


def test_compare_reads_each_format(run):
    x = normal(0, 3, 4, dtype=BF16)
    y = x.copy()
    y[1, 2] += 1
    np.save("x.npy", x)
    np.savez("y.npz", w=y)
    save_file({"w": x}, "x.safetensors")
    np.save("little.npy", x.astype(F32))
    np.save("big.npy", np.asfortranarray(x.astype(">f4")))
    assert run("compare x.npy x.safetensors")[0] == run("compare little.npy big.npy")[0] == 0
    status, text = run("compare x.safetensors y.npz")
    assert (status, "1 of 12" in text, "['w'][1, 2]" in text) == (1, True, True)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("demo --soc ascend901b", "Did you mean 'ascend910b'"),
        ("demo --soc mine.toml", "mine.toml: No such file"),
        ("route ad f32", "Did you mean 'add'"),
        ("route add floaty", "not a dtype"),
        ("audit model.py", "FILE:FUNCTION"),
        ("audit model.py:projet", "Did you mean 'project'"),
        ("audit model.py:project", "--input"),
        ("audit model.py:project --input f32(3)", "must look like"),
        ("audit model.py:broken --input f32[3]", "at model.py:10"),
        ("audit model.py:setup --deterministic_level 2", "both zero or both non-zero"),
        ("audit model.py:setup --soc 310b --level 1", "highest level is 0"),
        ("compare objects.npy objects.npy", "Python objects"),
        ("compare model.py model.py", "never read"),
        ("compare cut.safetensors gone.npy", "cannot be read"),
        ("compare gone.npy gone.npy", "No such file"),
    ],
)
def test_a_mistake_gets_one_message(run, tmp_path, command, message):
    np.save("objects.npy", np.array([{}]))
    (tmp_path / "cut.safetensors").write_bytes(b"\x10\0\0")
    status, text = run(command)
    assert (status, text.count("jnpu: error:"), "Traceback" in text) == (2, 1, False)
    assert message in text


def test_the_selfcheck_can_fail(run, monkeypatch):
    monkeypatch.setattr(selfcheck, "CASES", {"cumsum": lambda: np.zeros(3)})
    status, text = run("selfcheck")
    assert (status, "DIFFERS" in text) == (1, True)
