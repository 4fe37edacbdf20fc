import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import BF16, F32, normal, slow
from safetensors.numpy import save_file

import jnpu
from jnpu._cli import main, selfcheck

MODEL = """import jax, jax.numpy as jnp

def project(w, x):
    return x @ w

def setup():
    return project, (jnp.zeros((200, 70)), jnp.zeros((2, 200))), OPTIONS

def broken(x):
    return x.nothing

def quits(x):
    raise SystemExit(0)

OPTIONS = {"in_axes": (None, 0), "max_batch": 40}
"""

CHATTY = """import os, sys, jax

print("importing")

def total(x):
    print("tracing")
    sys.__stdout__.write("holding on to the stream")
    os.write(1, b"from an extension")
    with jax.named_scope("\\u6ce8"):
        return x.sum(1)
"""


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "model.py").write_text(MODEL)

    def run(command):
        return main(command.split()), "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("chip", ["ascend910b", slow("ascend950")])
def test_the_demo_shows_each_level_curing_one_more_column(run, chip):
    status, text = run(f"demo --soc_version={chip}")
    rows = [line.split()[2:] for line in text.splitlines() if line.startswith("level")]
    assert status == 0
    assert len(rows) == 4
    for level, row in enumerate(rows):
        assert [cell == "same" for cell in row] == [column < level for column in range(3)]


def test_socs_and_route(run):
    _, text = run("socs")
    assert all(name in text for name in (*jnpu.list_socs(), "not a real chip"))
    _, text = run("route real_div INT32 i32")
    rows = [line.split()[:3] for line in text.splitlines()]
    assert ["ascend310p", "aicpu", "int32"] in rows
    assert ["ascend910b", "aicore", "float32"] in rows
    assert ["ascend950", "aicore", "int32"] in rows


def test_audit_exits_with_1_on_findings(run):
    command = (
        "audit model.py:project --input bf16[9216,512] --input bf16[4,9216] "
        "--in-axes None,0 --soc_version=Ascend910B3"
    )
    status, text = run(f"{command} --deterministic=1 --deterministic_level=2")
    assert status == 1
    assert "model.py:4" in text
    assert "Ascend910B3 at level 2" in text
    assert run(f"{command} --level 3")[0] == 0
    status, text = run("audit model.py:setup --soc toy --format json")
    assert status == 1
    assert json.loads(text)["max_batch"] == 40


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
    assert status == 1
    assert "1 of 12" in text
    assert "['w'][1, 2]" in text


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
        ("audit model.py:quits --input f32[3]", "nothing was audited.\n  at model.py:13"),
        ("audit script.py:main", "called sys.exit(None)"),
        ("audit model.py:setup --deterministic_level 2", "both zero or both non-zero"),
        ("audit model.py:setup --soc 310b --level 1", "highest level is 0"),
        ("compare objects.npy objects.npy", "Python objects"),
        ("compare model.py model.py", "never read"),
        ("compare cut.safetensors gone.npy", "cannot be read"),
        ("compare cut.npy cut.npy", "cannot be read"),
        ("compare gone.npy gone.npy", "No such file"),
    ],
)
def test_a_mistake_gets_one_message(run, tmp_path, command, message):
    np.save("objects.npy", np.array([{}]))
    np.save("cut.npy", np.zeros(3))
    with open("cut.npy", "ab") as file:
        file.write(b"\x93NUM")
    (tmp_path / "script.py").write_text("import sys; sys.exit()")
    (tmp_path / "cut.safetensors").write_bytes(b"\x10\0\0")
    status, text = run(command)
    assert status == 2
    assert text.count("jnpu: error:") == 1
    assert "Traceback" not in text
    assert message in text


def save_several(name, *arrays):
    with open(name, "wb") as file:
        for array in arrays:
            np.save(file, array)


def test_compare_reads_every_array_of_a_npy_file(run):
    zeros = np.zeros(3, BF16)
    save_several("one.npy", zeros)
    save_several("same.npy", zeros, zeros)
    save_several("other.npy", zeros, np.array([0, 0, 1], BF16))
    assert run("compare same.npy same.npy") == (0, "all 6 elements have equal bits\n")
    status, text = run("compare same.npy other.npy")
    assert status == 1
    assert "first at [1][2]" in text
    status, text = run("compare one.npy same.npy")
    assert status == 2
    assert "Only one of them has [1]" in text


def test_compare_refuses_an_array_that_another_hides(run):
    np.savez("twice.npz", w=np.zeros(3))
    with zipfile.ZipFile("twice.npz", "a") as archive, pytest.warns(UserWarning, match="Duplicate"):
        archive.writestr("w.npy", archive.read("w.npy"))
    status, text = run("compare twice.npz twice.npz")
    assert status == 2
    assert "same name" in text


@pytest.mark.parametrize(
    ("files", "first"),
    [
        ("0.npz 1.npz", "stem"),
        ("0.safetensors 1.npz", "stem"),
        ("0.safetensors 1.safetensors", "layers.2"),
    ],
)
def test_compare_follows_the_order_of_the_file(run, files, first):
    for value in (0, 1):
        arrays = {name: np.full(1, value, F32) for name in ("stem", "layers.10", "layers.2")}
        np.savez(f"{value}.npz", **arrays)
        save_file(arrays, f"{value}.safetensors")
    _, text = run(f"compare {files}")
    assert f"first at ['{first}']" in text.splitlines()[0]


def run_process(command, stdout=subprocess.PIPE, **environment):
    """In a process of its own, which has real streams."""
    clone = Path(jnpu.__file__).parents[1]
    environment = os.environ | {"PYTHONPATH": str(clone), "JAX_PLATFORMS": "cpu"} | environment
    arguments = [sys.executable, "-m", "jnpu", *command.split()]
    return subprocess.run(arguments, stdout=stdout, stderr=subprocess.PIPE, env=environment)


@pytest.fixture
def chatty_audit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "chatty.py").write_text(CHATTY)
    return "audit chatty.py:total --input f32[4,128] --soc toy"


def test_what_the_audited_code_prints_goes_to_stderr(chatty_audit):
    process = run_process(f"{chatty_audit} --format json")
    assert json.loads(process.stdout)["findings"]
    for noise in (b"importing", b"tracing", b"holding on to the stream", b"from an extension"):
        assert noise in process.stderr


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_the_report_is_utf8_in_any_locale(chatty_audit, encoding):
    process = run_process(chatty_audit, PYTHONIOENCODING=encoding)
    assert process.returncode == 1
    assert "\u6ce8" in process.stdout.decode("utf-8")


@pytest.mark.parametrize("command", ["socs --variants", "--help"])
def test_a_closed_pipe_ends_the_command_quietly(command):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        process = run_process(command, stdout=pipe, PYTHONUNBUFFERED="")
    assert process.stderr == b""
    assert process.returncode == 141


def test_the_selfcheck_can_fail(run, monkeypatch):
    monkeypatch.setattr(selfcheck, "CASES", {"cumsum": lambda: np.zeros(3)})
    status, text = run("selfcheck")
    assert status == 1
    assert "DIFFERS" in text


def test_the_command_keeps_its_compilations(tmp_path):
    environment = os.environ | {
        "XDG_CACHE_HOME": str(tmp_path / "caches"),
        "JAX_ENABLE_COMPILATION_CACHE": "true",
    }
    (tmp_path / "model.py").write_text(
        "import jax, jnpu, sys\n"
        "jax.monitoring.register_event_listener(lambda event, **_: print(event, file=sys.stderr))\n"
        "jnpu.ops.softmax(jax.numpy.ones(999), device=jnpu.Device('950'))\n"
        "def model(x): return x\n"
    )
    command = [sys.executable, "-m", "jnpu", "audit", "model.py:model", "--input", "f32[4]"]
    first, second = (
        subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True
        ).stderr
        for _ in range(2)
    )
    assert ("cache_hits" in first, "cache_hits" in second) == (False, True)
    assert any((tmp_path / "caches" / "jnpu").iterdir())
