"""The axes that language models add: the number of tokens, spare slots, and padding in front."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import BF16, F32, changed, normal, spec
from programs_causal import ACAUSAL, CAUSAL

import jnpu
from jnpu import Device, audit, ops

CURED = Device("toy", 3)


def along_length(fn, *args, device=CURED, length_axes=0, check="length", **options):
    return audit(fn, *args, device=device, length_axes=length_axes, check=check, **options)


@pytest.mark.parametrize("name", [*CAUSAL, *ACAUSAL])
def test_tokens_may_look_back_but_not_ahead(name):
    report = along_length((CAUSAL | ACAUSAL)[name], spec(4, 6), max_length=40)
    assert report.ok == (name in CAUSAL), report
    assert report.cure is None


def test_the_last_token_may_be_the_result():
    assert along_length(lambda x: jnp.sin(x.cumsum(0)[-1]), spec(4, 6), max_length=40).ok


def test_the_first_length_that_changes_a_token_is_named():
    w = normal(0, 64, 8)
    device = Device("toy", 1)
    (finding,) = along_length(lambda x: x @ w, spec(4, 64), device=device).findings
    first = finding.sizes[1]
    x = normal(1, first, 64)
    run = jnpu.emulate(lambda x: x @ w, device)
    alone = np.concatenate([run(token[None]) for token in x])
    assert changed(run(x[:-1]), alone[:-1]) == 0
    assert changed(run(x), alone) > 0
    assert f"length: first at {first}" in " ".join(repr(finding).split())


def attend(q, k, v, live):
    return ops.attention(q, k, v, mask=live, device=Device("910b", 3))


def test_spare_slots_change_fused_attention_past_4096_keys():
    keys = spec(1, 2, 1024, 64)
    args = spec(1, 2, 1, 64), keys, keys, spec(1, 1, 1, 1024, dtype=bool)
    options = {"device": Device("910b", 3), "length_axes": (None, 2, 2, 3)}
    assert along_length(attend, *args, max_length=4096, **options).ok
    (finding,) = along_length(attend, *args, max_length=8192, **options).findings
    assert (finding.sizes, finding.cure) == ((4096, 4097), None)
    assert finding.witness().differs


def test_prefill_and_decoding_take_different_blocks_on_the_910b():
    def causal(level, x):
        return ops.attention(x, x, x, causal=True, device=Device("910b", level))

    def shown(level):
        x = spec(8, 16, 64, dtype=BF16)
        options = {"device": Device("910b", level), "length_axes": 1, "max_length": 2000}
        report = along_length(lambda x: causal(level, x), x, **options)
        return [finding for finding in report.findings if finding.basis != "unpromised"]

    (finding,) = shown(2)
    assert (finding.cure, finding.witness().differs) == (3, True)
    assert shown(3) == []


def test_a_long_float32_sum_of_products_on_the_950_minds_its_zeros():
    def mix(weights, values):
        return jnp.tril(weights) @ values

    options = {"device": Device("950", 3), "length_axes": ((0, 1), 0)}
    (finding,) = along_length(mix, spec(8, 8), spec(8, 16), **options).findings
    assert (finding.sizes, finding.cure) == ((2047, 2048), None)
    report = along_length(mix, spec(8, 8, dtype=BF16), spec(8, 16, dtype=BF16), **options)
    assert report.ok
    assert any("no vendor promises it" in each for each in report.assumptions)


@pytest.mark.parametrize(("dtype", "moved"), [(BF16, True), (F32, False)])
def test_padding_in_front_moves_terms_between_cube_steps(dtype, moved):
    """The 950 adds float32 products one by one, so zeros in front change nothing."""

    def mix(weights, values):
        return jnp.dot(jnp.tril(weights), values, preferred_element_type=F32)

    device = Device("950", 3)
    args = spec(8, 8, dtype=dtype), spec(8, 16, dtype=dtype)
    options = {"length_axes": ((0, 1), 0), "check": ("padding",), "max_length": 200}
    report = along_length(mix, *args, device=device, **options)
    assert [finding.axis for finding in report.findings] == ["padding"] * moved
    assert all(finding.witness().differs for finding in report.findings)

    weights, values = normal(0, 99, 99, dtype=dtype), normal(1, 99, 16, dtype=dtype)
    padded = np.pad(weights, (3, 0)), np.pad(values, [(3, 0), (0, 0)])
    run = jnpu.emulate(mix, device)
    assert (changed(run(*padded)[3:], run(weights, values)) > 0) == moved


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"check": "length"}, "go together"),
        ({"length_axes": 0, "check": "batch"}, "go together"),
        ({"max_length": 9}, "needs length_axes"),
        ({"length_axes": 2}, "axis 2"),
        ({"length_axes": 0, "max_length": 10**9}, "past the limit"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(jnpu.Error, match=message):
        audit(jax.nn.relu, spec(4, 6), device=CURED, **options)
