"""The verdict rule: what the model shows, what the vendor promises, and what a level defines."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import BF16, F32, assert_same_bits, changed, normal, spec
from jax import lax

import jnpu
from jnpu import Device, audit, ops


def linear(w, x):
    return jnp.einsum("mk,nk->mn", x, w)


def audit_linear(device, k, n, dtype=BF16, **options):
    args = spec(n, k, dtype=dtype), spec(4, k, dtype=dtype)
    return audit(linear, *args, device=device, in_axes=(None, 0), **options)


def verdicts(report):
    return [(finding.axis, finding.basis, finding.cure) for finding in report.findings]


@pytest.mark.parametrize(("chip", "level", "k"), [("910b", 0, 64), ("950", 2, 8192)])
def test_a_matmul_within_its_floor_or_its_promise_passes_outright(chip, level, k):
    report = audit_linear(Device(chip, level), k, 512)
    assert report.ok
    assert not report.by_definition


def test_what_the_model_does_not_show_and_nobody_promises_is_a_finding():
    report = audit_linear(Device("910b"), 384, 512)
    assert verdicts(report) == [
        ("run", "unpromised", 1),
        ("position", "unpromised", 2),
        ("batch", "unpromised", 3),
    ]
    assert str(report).count("matmul: run, position and batch. Level 3 cures it.") == 1
    with pytest.raises(jnpu.ArgumentError, match="modelled order"):
        report.findings[0].witness()


def test_a_pass_by_definition_says_so_in_the_first_line():
    report = audit_linear(Device("910b", 3), 384, 512)
    assert (report.ok, report.by_definition) == (True, ("matmul",))
    assert "rests on the level's definition" in str(report).splitlines()[0]
    assert any("level 3 keeps its promise for matmul" in each for each in report.assumptions)


def test_an_assumed_order_is_admitted_and_a_documented_one_is_not():
    def caveats(device):
        report = audit(lambda x: ops.rms_norm(x, device=device), spec(4, 512), device=device)
        assert report.ok
        return [each for each in report.assumptions if "order of additions" in each]

    assert caveats(Device("950", 3)) == []
    assert caveats(Device("960dt", 3)) == [
        "On Ascend960DT_968B7, the order of additions of rms_norm is assumed."
    ]


def test_promises_borrowed_from_another_chip_are_admitted():
    def caveats(chip):
        return " ".join(audit_linear(Device(chip, 2), 8192, 512).assumptions)

    assert "inferred from other chips" in caveats("350")
    assert "inferred from other chips" not in caveats("950")


def test_a_finding_carries_the_basis_of_its_rule():
    assert audit_linear(Device("910b", 1), 1024, 512).findings[0].basis == "assumed"
    assert audit_linear(Device("950", 1), 8192, 512).findings[0].basis == "documented"


def test_never_is_not_cured_by_definition():
    def multiply(x, index):
        return jnp.ones(8).at[index].multiply(x)

    args = spec(64), spec(64, dtype="int32")
    report = audit(multiply, *args, device=Device("950", 3), check="run")
    assert verdicts(report) == [("run", "unpromised", None)]
    assert audit(multiply, *args, device=Device("910b", 1), check="run").ok


def test_toy_has_no_unpromised_findings():
    assert audit_linear(Device("toy"), 24, 8).ok


def test_a_wide_mean_on_the_950_changes_with_the_row_count():
    def mean(x):
        return x.mean(-1)

    (finding,) = audit(mean, spec(4, 4096), device=Device("950", 2)).findings
    assert (finding.sizes, finding.cure) == ((32, 33), 3)
    assert finding.witness().differs
    assert audit(mean, spec(4, 4096), device=Device("950", 3)).ok


def test_a_float32_router_races_on_24_cores():
    def races(chip):
        report = audit_linear(Device(chip), 7168, 256, F32, check="run")
        return [finding for finding in report.findings if finding.basis != "unpromised"]

    (finding,) = races("910B2")
    assert (finding.cure, finding.witness().differs) == (1, True)
    assert races("910B3") == []


def test_a_race_in_a_narrow_range_of_sizes_is_found():
    report = audit_linear(Device("910B2"), 6144, 128, F32)
    assert (report.findings[0].axis, report.findings[0].sizes) == ("run", (64, 64))


def test_every_sample_is_judged():
    """Sample 0 never reaches the last tiles, which stream-K alone cuts."""

    def project(w, x):
        return x @ w

    args = spec(4096, 5120, dtype=BF16), spec(2, 256, 4096, dtype=BF16)
    options = {"in_axes": (None, 0), "max_batch": 3, "check": "batch"}
    report = audit(project, *args, device=Device("950", 1), **options)
    assert [finding.cure for finding in report.findings if finding.sizes] == [2]


def test_an_op_with_its_own_device_is_named_as_such():
    def fn(x):
        return ops.matmul(x, np.ones((128, 64), F32), device=Device("toy", 1))

    report = audit(fn, spec(4, 128), device=Device("toy", 3), max_batch=64)
    assert "Set the level of matmul on its own device" in str(report).splitlines()[0]
    assert {finding.own_device for finding in report.findings} == {str(Device("toy", 1))}


def test_keys_of_the_host_generator_never_pass():
    def noise(seeds, impl):
        return jax.vmap(lambda seed: jax.random.bits(jax.random.key(seed, impl=impl), (4,)))(seeds)

    seeds, device = spec(4, dtype="uint32"), Device("toy", 3)
    assert audit(lambda seeds: noise(seeds, "threefry2x32"), seeds, device=device).ok
    with pytest.raises(jnpu.UnmodelledOpError, match="random_bits"):
        audit(lambda seeds: noise(seeds, "rbg"), seeds, device=device)
    assert not audit(
        lambda seeds: noise(seeds, "rbg"), seeds, device=device, host=["random_bits"]
    ).ok


def experts(x, gate, w, unsort=True):
    chosen = lax.top_k(x @ gate, 2)[1].ravel()
    order = jnp.argsort(chosen)
    rows = jnp.round(x * 9).astype(w.dtype)[order // 2]
    y = lax.ragged_dot(rows, w, jnp.bincount(chosen, length=4), preferred_element_type="int32")
    return (y[jnp.argsort(order)] if unsort else y).reshape(-1, 2, 8).sum(1)


def test_sorting_by_expert_is_no_coupling_if_it_is_undone():
    x, gate = normal(0, 8, 16), normal(1, 16, 4)
    w = (normal(2, 4, 16, 8) * 25).astype("int8")
    options = {"device": Device("a3", 3), "in_axes": (0, None, None)}
    assert audit(experts, x, gate, w, **options).ok
    assert not audit(experts, x, gate, w, kwargs={"unsort": False}, **options).ok
    run = jnpu.emulate(experts, Device("a3", 3))
    assert_same_bits(run(x[3:4], gate, w), run(x, gate, w)[3:4])
    assert changed(run(x[3:4], gate, w, False), run(x, gate, w, False)[3:4])


def test_adding_rows_back_needs_only_level_1():
    def combine(y):
        tokens = jnp.repeat(jnp.arange(len(y)), 4)
        return jnp.zeros((len(y), 32), y.dtype).at[tokens].add(y.reshape(-1, 32))

    y = spec(8, 4, 32, dtype=BF16)
    assert audit(combine, y, device=Device("910b"), check="run").cure == 1
    assert audit(combine, y, device=Device("910b")).cure == 3


def test_keyword_inputs():
    def fn(x, *, scale, power):
        return (x * scale) ** power

    options = {"device": Device("toy", 3), "kwargs": {"scale": spec(4, 6), "power": 2}}
    assert audit(fn, spec(4, 6), in_axes={"x": 0, "scale": 0}, **options).ok
    with pytest.raises(jnpu.ArgumentError, match="Did you mean 'scale'"):
        audit(fn, spec(4, 6), in_axes={"x": 0, "scales": 0}, **options)


def test_one_cause_is_said_once_with_its_lines_under_it():
    def fn(w, x):
        hidden = x @ w
        return hidden @ w

    text = str(audit(fn, spec(64, 64), spec(2, 64), device=Device("toy", 1), in_axes=(None, 0)))
    assert " ".join(text.split()).count("K is rotated") == 1
    assert text.count("test_audit_verdicts.py:") == 2
    assert __file__ not in text
    assert "Not examined: length, padding, the number of ranks" in text.split("\n\n")[-1]
