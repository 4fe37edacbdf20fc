"""The audit against emulation, on random programs. JNPU_PROGRAMS=2000 runs a full campaign."""

import collections
import os

import pytest
from programs import Case, verdict
from programs_causal import CausalCase

pytestmark = pytest.mark.usefixtures("everyday_promotion")

CAMPAIGN = int(os.environ.get("JNPU_PROGRAMS", 80))


def sound_verdicts(kind, count):
    by_verdict = collections.defaultdict(list)
    for seed in range(count):
        by_verdict[verdict(kind.drawn(seed))].append(seed)
    print({name: len(found) for name, found in by_verdict.items()})
    assert by_verdict["false pass"] == by_verdict["false cure"] == []
    assert by_verdict["pass"]
    assert by_verdict["finding"]
    return by_verdict


@pytest.mark.parametrize("kind", [Case, CausalCase])
def test_no_pass_is_contradicted_and_every_cure_cures(kind):
    sound_verdicts(kind, 8)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Case, CausalCase])
def test_under_4_percent_of_a_campaigns_alarms_are_false(kind):
    by_verdict = sound_verdicts(kind, CAMPAIGN)
    alarms = len(by_verdict["false alarm"])
    assert alarms < 0.04 * (alarms + len(by_verdict["finding"]))
