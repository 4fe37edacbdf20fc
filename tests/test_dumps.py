"""`jnpu compare` on folders, PyTorch's files and msprobe's dumps; and faulty dumps."""

import os
import shutil
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from msprobe_dumps import SAMPLE, drop_values, edit_index
from safetensors.numpy import save_file

import jnpu
from jnpu._cli import main
from jnpu._dtypes import BF16, F16, F32
from jnpu._dumps.entries import PIECE, Values
from jnpu._dumps.pieces import Tolerance, difference

RANK = Path("step0", "rank0")
SILU = "Functional.silu.1.forward"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda command: (main(command.split()), "".join(capsys.readouterr()))


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def statistics(name):
    (Path(name) / RANK).mkdir(parents=True)
    shutil.copy(SAMPLE / RANK / "dump.json", name / RANK)
    edit_index(name, drop_values)


@pytest.mark.parametrize("dtype", [F32, F16, BF16])
@pytest.mark.parametrize("kind", ["near", "unrelated", "huge", "tiny", "special", "zeros"])
def test_pieces_give_what_compare_and_isclose_give(dtype, kind):
    rng = np.random.default_rng(0)
    x, noise = rng.standard_normal((2, 3, PIECE // 2))
    y = noise if kind == "unrelated" else x + 0.01 * noise
    y[0] = x[0]
    info = jnpu._dtypes.jnp.finfo(dtype)
    scale = {"huge": float(info.max) / 8, "tiny": float(info.tiny)}.get(kind, 1)
    x, y = (x * scale).astype(dtype), (y * scale).astype(dtype)
    if kind == "special":
        x[1, :4] = [np.nan, np.inf, np.inf, 0.0]
        y[1, :4] = [np.nan, np.inf, 1, -0.0]
    if kind == "zeros":
        x[:] = 0
    expected = jnpu.compare(x, y)
    found = difference(Values.of(x), Values.of(y), "", Tolerance(0.01, 0.001))
    for name in ("size", "count", "max_ulps", "first_index"):
        assert getattr(found.bits, name) == getattr(expected, name)
    for name in ("max_abs", "max_rel"):
        assert getattr(found.bits, name) == pytest.approx(getattr(expected, name), 1e-6, abs=0)
    assert 1 - found.bits.cosine == pytest.approx(1 - expected.cosine, 1e-4, nan_ok=True)
    far = ~np.isclose(x.astype(float), y.astype(float), 0.01, 0.001, equal_nan=True)
    assert found.beyond == far.sum()
    assert found.first_beyond == next(map(tuple, np.argwhere(far)), None)


def test_dtypes_and_tolerances(run):
    np.save("a.npy", np.array([1, 2, 100], BF16))
    np.save("same.npy", np.array([1, 2, 100], F16))
    np.save("near.npy", np.array([1, 2.01, 100.5], F32))
    np.save("nan.npy", np.array([1, np.nan, 100], F32))
    status, text = run("compare a.npy same.npy")
    assert status == 0
    assert "equal values" in text
    statuses = {
        "near.npy": 1,
        "near.npy --rtol 0.01": 0,
        "near.npy --rtol 0.001": 1,
        "near.npy --atol 0.1": 1,
        "near.npy --atol 0.5": 0,
        "nan.npy --atol 1e30": 1,
        "near.npy --rtol nan": 2,
        "near.npy --atol -1": 2,
    }
    assert {rest: run(f"compare a.npy {rest}")[0] for rest in statuses} == statuses
    assert "first at [2]" in run("compare a.npy near.npy --atol 0.1")[1].splitlines()[0]


def test_large_integers_are_not_rounded_into_agreement(run):
    np.save("a.npy", np.array([2**60 + 2]))
    np.save("b.npy", np.array([2**60]))
    np.save("float.npy", np.array([2.0**60]))
    assert run("compare a.npy b.npy --atol 1")[0] == 1
    assert run("compare a.npy float.npy")[0] == 2


def test_a_folder_goes_by_number_and_past_what_it_cannot_read(run):
    for value, folder in enumerate("ab"):
        os.mkdir(folder)
        for name in ("layer10", "layer2", "cut", "shaped"):
            np.save(f"{folder}/{name}.npy", np.full(3, value, F32))
    os.rename("b/layer2.npy", "b/layer2.NPY")
    Path("a/notes.txt").touch()
    status, text = run("compare a b")
    assert status == 1
    assert "not read: 1" in text
    os.truncate("b/cut.npy", 130)
    np.save("b/shaped.npy", np.zeros(4, F32))
    np.save("b/extra.npy", 0)
    np.save("a/link.npy", 0)
    np.save("outside.npy", 0)
    os.symlink("../outside.npy", "b/link.npy")
    status, text = run("compare a b")
    assert status == 2
    assert text.startswith("6 of 6 elements differ (100%), first at layer2[0]")
    for cause in ("cut off", "different shapes", "Only one of them has extra", "leads out"):
        assert cause in text


def test_comparing_nothing_is_an_error(run):
    os.mkdir("empty")
    np.savez("none.npz")
    for name in ("empty", "none.npz"):
        status, text = run(f"compare {name} {name}")
        assert status == 2
        assert "Nothing was compared" in text


def test_large_arrays_are_read_in_pieces(run):
    x = np.ones(2**22, F32)
    np.savez("a.npz", x=x)
    x[-1] = 2
    save_file({"x": x}, "b.safetensors")
    tracemalloc.start()
    _, text = run("compare a.npz b.safetensors")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert f"first at ['x'][{2**22 - 1}]" in text
    assert peak < x.nbytes / 4


def test_statistics_are_compared_in_the_order_of_execution(run):
    statistics("a")
    statistics("b")
    os.rename("b" / RANK, "b/step0/proc77")
    index = Path("b/step0/proc77/dump.json")
    index.write_text(index.read_text().replace(", ", ",\r\n"), encoding="utf-8-sig")
    for other in ("b", "b/step0", "b/step0/proc77", index):
        status, text = run(f"compare a {other}")
        assert status == 0
        assert "do not prove equal bits" in text

    def nudge(calls):
        for name in ("Functional.linear.0.backward", "Tensor.sum.0.forward"):
            calls[name]["output"][0]["Max"] *= 1.001

    edit_index("a", nudge)
    status, text = run("compare a b")
    assert status == 1
    assert "first at Tensor.sum.0.forward.output.0" in text
    assert run("compare a b --rtol 0.01")[0] == 0
    edit_index(
        "a", lambda calls: calls["Tensor.softmax.0.forward"]["input_args"][1].update(value=0)
    )
    assert run("compare a b --rtol 0.01")[0] == 1
    status, text = run("replay a")
    assert status == 2
    assert "only statistics" in text


def test_a_step_on_one_side_only_is_an_error(run):
    statistics("a")
    statistics("b")
    shutil.copytree("a/step0", "a/step1")
    status, text = run("compare a b")
    assert status == 2
    assert "of 57 tensors are equal" in text
    assert "Only one of them has step1/rank0/Functional.linear.0" in text


@pytest.mark.parametrize("command", ["compare a a", "replay a"])
@pytest.mark.parametrize(
    ("index", "message"),
    [
        ('{"data": {"Torch.mm.0.forward": {"inp', "cut off"),
        ("", "cut off"),
        ("[]", 'no object named "data"'),
        ('{"data": {}}', "Nothing was"),
        ('{"data": {"x": 3}}', "in x, it is not an object"),
        ('{"data": {"x": {}, "x": {}}}', "same name"),
        ('{"data": {"x": {"input_args": 3}}}', "input_args is not a list"),
        ('{"data": {"x": {"output": [{"type": "torch.Tensor", "shape": [-1]}]}}}', "valid shape"),
        pytest.param("[" * 100_000, "not an msprobe dump", id="deep"),
    ],
)
def test_a_malformed_index_gets_one_message(run, command, index, message):
    os.mkdir("a")
    Path("a/dump.json").write_text(index)
    status, text = run(command)
    assert status == 2
    assert text.count("jnpu: error:") == 1
    assert message in text


def test_a_huge_index_is_refused(run):
    os.mkdir("a")
    Path("a/dump.json").touch()
    os.truncate("a/dump.json", 2**28 + 1)
    assert "past the limit" in run("replay a")[1]


@pytest.mark.parametrize("command", ["compare a a", "replay a"])
def test_without_torch_there_is_one_message(run, monkeypatch, command):
    shutil.copytree(SAMPLE, "a")
    monkeypatch.setitem(sys.modules, "torch", None)
    status, text = run(command)
    assert status == 2
    assert len(text.splitlines()) == 1
    assert "torch extra" in text


def test_compare_takes_torch_tensors(torch, card):
    card("ascend910b")
    x = torch.tensor([[1.0, 2.0], [3.0, 4.0]], dtype=torch.bfloat16, requires_grad=True)
    assert jnpu.compare({"x": x.to("npu")}, {"x": np.array([[1, 2], [3, 4]], BF16)})
    assert jnpu.compare(x, x.T).first_index == (0, 1)
    with pytest.raises(jnpu.ArgumentError, match="no plain values"):
        jnpu.compare(x.to("meta"), x)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_pt_files_load_with_weights_only(run, torch, monkeypatch):
    monkeypatch.setattr("jnpu._dumps.torch_files._MOST_MAPPED_BYTES", 8 * PIECE)
    x = torch.arange(5.0 * PIECE).reshape(5, -1)
    torch.save({"z": x, "a": [x.T], "note": "text"}, "a.pt")
    x[4, 7] = 0
    torch.save({"z": x, "a": [x.T]}, "b.PTH", _use_new_zipfile_serialization=False)
    status, text = run("compare a.pt b.PTH")
    assert status == 1
    assert "first at ['z'][4, 7]" in text.splitlines()[0]
    assert "first at ['a'][0][7, 4]" in text
    torch.save(Trap(), "trap.pt")
    status, text = run("compare trap.pt trap.pt")
    assert status == 2
    assert "Python objects" in text
    assert not os.path.exists("sprung")


@pytest.mark.parametrize("command", ["compare a b", "replay b --soc 950"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("gone", "No such file"),
        ("cut", "cut off"),
        ("link", "leads out"),
        ("up", "not followed"),
        ("absolute", "not followed"),
    ],
)
def test_a_faulty_tensor_is_reported_and_the_others_are_read(run, torch, command, fault, message):
    shutil.copytree(SAMPLE, "a")
    shutil.copytree(SAMPLE, "b")
    file = RANK / "dump_tensor_data" / f"{SILU}.output.0.pt"
    outside = ("a" / file).resolve()
    names = {"up": f"../../../../a/{file}", "absolute": str(outside)}
    if fault in names:
        edit_index("b", lambda calls: calls[SILU]["output"][0].update(data_name=names[fault]))
    elif fault == "cut":
        os.truncate("b" / file, 900)
    else:
        os.remove("b" / file)
    if fault == "link":
        os.symlink(outside, "b" / file)
    status, text = run(command)
    assert status == 2
    assert text.count("jnpu: error:") == 1
    assert message in text
    assert "all 1,186 elements have equal bits" in text or "7 equal" in text


def test_the_sample_replays_and_a_planted_fault_is_named(run, torch):
    shutil.copytree(SAMPLE, "a")
    shutil.copytree(SAMPLE, "b")
    assert run("compare a b") == (0, "all 1,202 elements have equal bits\n")
    status, text = run("replay a --soc 950")
    assert status == 0
    assert "8 equal, 0 rounding, 0 wrong, 14 skipped" in text
    file = "b" / RANK / "dump_tensor_data" / f"{SILU}.output.0.pt"
    torch.save(torch.load(file) * 1.05, file)
    status, text = run("replay b --soc 950")
    assert status == 1
    assert text.startswith(f"wrong: {SILU}")
    assert "1 wrong" in text
    status, text = run("compare a b")
    assert status == 1
    assert f"first at {SILU}.output.0[" in text


def test_a_dump_that_lacks_a_skipped_calls_file_is_damaged(run, torch):
    shutil.copytree(SAMPLE, "a")
    os.remove("a" / RANK / "dump_tensor_data" / "Tensor.sum.0.backward.input.0.pt")
    status, text = run("replay a --soc 950")
    assert status == 2
    assert "damaged in 1 of its calls. Tensor.sum.0.backward" in text
