import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import jnpu
from jnpu import npu


@pytest.fixture(autouse=True)
def _fresh_switches(monkeypatch):
    monkeypatch.setattr(npu, "_switches", npu._Switches(compatible=False))


def set_level(level):
    with pytest.warns(UserWarning) as caught:
        npu.set_deterministic_level(level)
    assert "use_deterministic_algorithms" in str(caught[-1].message)
    return len(caught)


def test_the_level_and_the_flag_are_coupled():
    assert (npu._get_deterministic_level(), npu.are_deterministic_algorithms_enabled()) == (
        0,
        False,
    )
    assert [set_level(level) for level in (0, 2, 3, 0)] == [1, 2, 1, 2]
    npu.use_deterministic_algorithms(True)
    assert npu._get_deterministic_level() == 1


@pytest.mark.parametrize(("read_while_off", "level"), [(False, 2), (True, 1)])
def test_reading_the_level_stores_it(read_while_off, level):
    set_level(2)
    npu.use_deterministic_algorithms(False)
    assert npu.device("910b").level == 0
    if read_while_off:
        assert npu._get_deterministic_level() == 0
    npu.use_deterministic_algorithms(True)
    assert npu.device("910b").level == level


def test_a_refused_level_changes_nothing():
    with pytest.raises(RuntimeError, match="0/1/2/3"):
        npu.set_deterministic_level(4)
    with pytest.raises(jnpu.Error, match="integer"):
        npu.set_deterministic_level(1.0)
    assert (npu._get_deterministic_level(), npu.are_deterministic_algorithms_enabled()) == (
        0,
        False,
    )


def test_a_device_is_a_snapshot_and_ignores_the_compatible_flag():
    set_level(3)
    device = npu.device("910b", hf32=True)
    assert not npu.are_compatible_impl_enabled()
    npu.use_compatible_impl(True)
    assert npu.are_compatible_impl_enabled()
    assert npu.device("910b", hf32=True) == device
    set_level(0)
    assert device == jnpu.Device("910b", 3, hf32=True) != npu.device("910b", hf32=True)


def test_threads_never_see_half_an_update():
    """A torn update between levels 0 and 3 would show, or store, level 1."""

    def work(worker):
        seen = set()
        for turn in range(3000):
            npu.set_deterministic_level(3 * ((worker + turn) % 2))
            seen |= {npu._get_deterministic_level(), npu.device("toy").level}
        return seen

    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(8) as pool:
        assert set().union(*pool.map(work, range(8))) == {0, 3}
