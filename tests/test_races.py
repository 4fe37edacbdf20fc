import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import line_of
from jax import lax

import jnpu
from jnpu import races


def reported_loop(record=False):
    def update(i, x, seen):
        wide = i.astype(jnp.int32)
        following = i + 1
        x = x + wide
        if record:
            seen = seen * 10 + wide
        return following, x, seen

    def body(state):
        going = state[0] <= 5
        return *lax.cond(going, update, lambda *same: same, *state[:3]), going

    start = jnp.int16(0), jnp.int32(0), jnp.int32(0), True
    _, x, seen, _ = lax.while_loop(lambda state: (state[0] < 10) & state[3], body, start)
    return (x, seen) if record else x


def test_the_reported_loop():
    racy = {(x,) for x in range(15, 21)}
    assert races.outcomes(reported_loop) == racy
    assert races.outcomes(reported_loop, reuse="all") == racy
    assert races.outcomes(reported_loop, reuse="none") == {(15,)}
    for mode in ("hazards", "sequential", "trace"):
        assert races.outcomes(reported_loop, mode=mode) == {(15,)}
    traces = races.outcomes(reported_loop, True)
    assert len(traces) == 32
    assert (18, 12456) in traces


def test_the_explanation_names_the_missed_edge():
    explanation = races.explain(reported_loop)
    (edge,) = explanation.missed
    assert explanation.verdict == "racy"
    assert explanation.truth == (15,)
    assert explanation.overwritten == ()
    assert edge.reader_source.line == line_of(reported_loop, "astype")
    assert edge.writer_source.line == line_of(reported_loop, "i + 1")
    assert "branch 1" in edge.chain[0]
    assert "next iteration" in edge.chain[1]
    assert "-?> 1 (missed)" in str(explanation)
    assert races.explain(reported_loop, mode="hazards").verdict == "clean"


def test_samples_are_a_replayable_subset():
    samples = races.sample(reported_loop, key=jax.random.key(0), runs=4000)
    assert set(samples.counts) == races.outcomes(reported_loop)
    assert samples.finished.all()
    assert np.mean(samples.results > 15) == pytest.approx(31 / 32, abs=0.015)
    replayed = races.sample(reported_loop, keys=samples.keys[7:20])
    assert (replayed.results == samples.results[7:20]).all()


def repeat(update, start, times, in_branch=False):
    def body(state, _):
        if in_branch:
            return lax.cond(jnp.bool_(True), update, lambda *same: same, *state), None
        return update(*state), None

    return lambda: lax.scan(body, tuple(map(np.int32, start)), length=times)[0]


def race_free(i, x, y):
    i = i + 1
    return i, (x % 7 + i * i) + x, y * 2


SWAP = {(7, 14), (15, 14), (15, 30), (27, 26), (27, 54), (55, 54)}


@pytest.mark.parametrize(
    ("program", "truth", "faulty", "ordered", "verdict"),
    [
        ((lambda a, b: (b + 1, a * 2), (1, 5), 4), (7, 26), SWAP, (15, 30), "racy"),
        (
            (lambda a, b: (b, a + b), (0, 1), 10),
            (55, 89),
            {(512, 512)},
            (512, 512),
            "repeatable but wrong",
        ),
        ((race_free, (0, 0, 1), 6), (6, 101, 64), {(6, 101, 64)}, (6, 101, 64), "clean"),
    ],
)
@pytest.mark.slow
def test_more_programs(program, truth, faulty, ordered, verdict):
    bare = repeat(*program)
    in_branch = repeat(*program, in_branch=True)
    assert races.outcomes(bare, reuse="all") == races.outcomes(in_branch) == faulty
    assert races.outcomes(bare) == {truth}
    for mode in ("hazards", "sequential"):
        assert races.outcomes(bare, reuse="all", mode=mode) == {ordered}
    for explanation in (races.explain(bare, reuse="all"), races.explain(in_branch)):
        assert explanation.verdict == verdict
        assert explanation.truth == truth
        assert bool(explanation.missed) == (verdict == "racy")
        assert bool(explanation.overwritten) == (verdict == "repeatable but wrong")


def test_nested_loops_and_stacked_outputs():
    def nested(xs):
        def outer(state, x):
            state = lax.while_loop(lambda s: s[0] < x, lambda s: (s[0] + 1, s[1] + s[0] * 2), state)
            return state, state[1]

        return jax.jit(lambda: lax.scan(outer, (np.int32(0), np.int32(0)), xs, reverse=True)[1])()

    xs = np.array([4, 2], np.int32)
    assert races.outcomes(nested, xs) == {(tuple(nested(xs).tolist()),)} == {((12, 2),)}
    racy = races.outcomes(nested, xs, reuse="all")
    assert racy == {((12 + first + later, 2 + first),) for first in (0, 2) for later in (0, 2, 4)}
    assert set(races.sample(nested, xs, reuse="all", runs=500).counts) <= racy


def endless():
    """The test reads a copy of `i`; if the race makes that copy skip 2, nothing stops the loop."""
    return lax.while_loop(
        lambda s: s[1] != 2,
        lambda s: (jnp.minimum(s[0] + 1, 3), s[0] * 1),
        (np.int32(0), np.int32(0)),
    )[0]


def test_a_loop_that_a_race_keeps_from_ending_is_reported():
    assert races.outcomes(endless) == {(3,)}
    with pytest.raises(jnpu.EndlessLoopError) as raised:
        races.outcomes(endless, reuse="all")
    assert (3,) in raised.value.outcomes
    explanation = races.explain(endless, reuse="all")
    assert (explanation.verdict, explanation.endless) == ("racy", True)
    assert 0 < races.sample(endless, reuse="all", runs=500).finished.mean() < 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: races.outcomes(reported_loop, max_states=50), "more than max_states=50"),
        (lambda: races.outcomes(reported_loop, max_states=10**9), "past the limit"),
        (lambda: races.sample(reported_loop, runs=10**9), "past the limit"),
        (lambda: races.outcomes(reported_loop, mode="fast"), "mode='fast'"),
        (lambda: races.outcomes(reported_loop, max_steps=5), "Even without a race"),
    ],
)
def test_limits_and_bad_input(call, message):
    with pytest.raises(jnpu.Error, match=message):
        call()


def test_numbers_and_64_bit_arrays_reach_the_outcome():
    assert races.outcomes(lambda x, y: (x + 1, y + np.int32(2)), 1, np.int32(1)) == {(2, 3)}
    assert races.outcomes(lambda x: x, jnpu.asarray([2**40 + 1])) == {((2**40 + 1,),)}


def test_chunks_of_runs_give_what_one_chunk_gives(monkeypatch):
    def loop():
        def step(carry, _):
            i, total = carry
            return (i + 1, total + 2 * i), None

        return lax.scan(step, (np.int32(0), np.int32(0)), length=2)[0][1]

    whole = races.sample(loop, reuse="all", runs=50)
    monkeypatch.setattr("jnpu.races._run._STATES_BYTES", 1)
    assert races.sample(loop, reuse="all", runs=50).counts == whole.counts
    assert len(whole.counts) == 2
