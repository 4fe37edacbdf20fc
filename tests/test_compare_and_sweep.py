import os
import socket
import subprocess
import sys
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from helpers import BF16, F32, changed, normal

import jnpu
from jnpu import Device, compare


def test_compare_measures_each_kind_of_distance():
    x = np.array([[1, 2], [0, np.nan]], F32)
    y = np.array([[1, 2 + 2.0**-21], [-0.0, np.nan]], F32)
    result = compare(x, y)
    assert not result
    assert result.count == 2
    assert result.changed == 0.5
    assert result.first_index == (0, 1)
    assert result.max_ulps == 2
    assert result.max_abs == 2.0**-21
    assert result.max_rel == pytest.approx(2.0**-22)
    assert result.cosine == pytest.approx(1)
    assert compare(x, x.copy()).equal
    assert compare(np.array([1, 0], BF16), np.array([0, 1], BF16)).cosine == 0


@pytest.mark.parametrize(
    ("x", "y", "ulps"),
    [
        (F32.type(1e-45), F32.type(-1e-45), 2),
        (np.nan, 1.0, np.inf),
        (np.int8(-128), np.int8(127), 255),
        (True, False, 1),
        (1j, 1j + 2.0**-1074, 1),
    ],
)
def test_ulps(x, y, ulps):
    assert compare(x, y).max_ulps == ulps


def test_compare_names_the_leaf():
    x = {"a": np.zeros(3), "b": [np.zeros((2**18 + 5,), F32), np.zeros(0)], "act": jax.nn.relu}
    y = jax.tree.map(lambda leaf: leaf if callable(leaf) else leaf.copy(), x)
    y["b"][0][-1] = 1
    result = compare(x, y)
    assert result.first_path == "['b'][0]"
    assert result.first_index == (2**18 + 4,)
    assert result.leaves["['a']"].equal
    with pytest.raises(jnpu.ArgumentError, match=r"f64\[3\] and f32\[3\] at \['a'\]"):
        compare(x, y | {"a": np.zeros(3, F32)})
    with pytest.raises(jnpu.ArgumentError, match=r"Only one of them has \['c'\]"):
        compare(x, y | {"c": 1})


@pytest.mark.parametrize(
    ("x_names", "y_names", "expected"),
    [
        ("stem layers.10 head", "stem layers.10 head", "stem layers.10 head"),
        (
            "layers.1 layers.10 layers.2",
            "layers.1 layers.10 layers.2",
            "layers.1 layers.2 layers.10",
        ),
        ("b c a", "c b a", "b c a"),
        ("a b c", "c a b", "c a b"),
    ],
)
def test_leaves_come_in_the_users_order(x_names, y_names, expected):
    x = {"model": [dict.fromkeys(x_names.split(), 0)], "nothing": None}
    y = {"model": [dict.fromkeys(y_names.split(), 1)], "nothing": {}}
    paths = [f"['model'][0]['{name}']" for name in expected.split()]
    result = compare(x, y)
    assert list(result.leaves) == paths
    assert result.first_path == paths[0]


def test_layers_that_jax_has_sorted_come_in_the_order_of_their_numbers():
    def layers(scale):
        return {f"layers.{i}": scale * max(i - 1, 0) for i in range(12)}

    for fn in (layers, jax.jit(layers)):
        assert compare(fn(0), fn(1)).first_path == "['layers.2']"


def scattered(updates):
    return {"sums": jax.ops.segment_sum(updates, np.arange(64) % 4, 4), "name": "static"}


def small_sweep(fn=scattered, runs=1301):
    devices = [Device("910b"), Device("910b", 1)]
    return jnpu.sweep(fn, normal(0, 64, 8), devices=devices, runs=runs, key=jax.random.key(1))


def test_a_sweep_records_runs_that_can_be_replayed(caplog):
    chex.clear_trace_counter()
    with jax.log_compiles():
        result = small_sweep(chex.assert_max_traces(scattered, n=3))
    assert sum("Compiling jit(one)" in message for message in caplog.messages) == 2
    assert list(result.distinct.values()) == [1301, 1]
    first, last = (
        jnpu.emulate(scattered, Device("910b"), result.key(run))(normal(0, 64, 8))["sums"]
        for run in (0, 1300)
    )
    table = result.to_pandas().set_index(["level", "run"])
    assert table.loc[0, 1300].tolist()[-3:] == [
        changed(first, last),
        compare(first, last).max_ulps,
        last[0, 0],
    ]
    assert (small_sweep(runs=3).records == result.records[:, :3]).all()


WORKER = """
import sys, jax, numpy

address, rank, file = sys.argv[1:]
jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)

from test_compare_and_sweep import small_sweep

numpy.save(file, small_sweep().records)
"""


def test_two_processes_equal_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    folders = [Path(jnpu.__file__).parents[1], Path(__file__).parent]
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",  # Two processes cannot share one GPU.
        "PYTHONPATH": os.pathsep.join(map(str, folders)),
    }
    files = [tmp_path / f"{rank}.npy" for rank in range(2)]
    workers = [
        subprocess.Popen([sys.executable, "-c", WORKER, address, str(rank), file], env=environment)
        for rank, file in enumerate(files)
    ]
    try:
        assert [worker.wait(120) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    expected = small_sweep().records
    for file in files:
        assert (np.load(file) == expected).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"runs": 10**9}, "past the limit"),
        ({"devices": []}, "at least one"),
        ({"devices": ["910b"]}, "not a Device"),
    ],
)
def test_bad_sweeps(options, message):
    with pytest.raises(jnpu.Error, match=message):
        jnpu.sweep(scattered, normal(0, 64, 8), **{"devices": [Device("toy")]} | options)
