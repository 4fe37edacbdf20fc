"""The audit against emulation, on random programs. JNPU_PROGRAMS=2000 runs a full campaign."""

import collections
import os

import pytest
from programs import Case, verdict
from programs_causal import CausalCase

pytestmark = pytest.mark.usefixtures("everyday_promotion")

CAMPAIGN = int(os.environ.get("JNPU_PROGRAMS", 100))
SEEDS = [range(8), pytest.param(range(8, CAMPAIGN), marks=pytest.mark.slow)]


@pytest.mark.parametrize("kind", [Case, CausalCase])
@pytest.mark.parametrize("seeds", SEEDS, ids=["quick", "campaign"])
def test_no_pass_is_contradicted_and_every_cure_cures(kind, seeds):
    by_verdict = collections.defaultdict(list)
    for seed in seeds:
        by_verdict[verdict(kind.drawn(seed))].append(seed)
    print({name: len(found) for name, found in by_verdict.items()})
    assert by_verdict["false pass"] == by_verdict["false cure"] == []
    assert by_verdict["pass"]
    alarms = len(by_verdict["false alarm"])
    assert alarms < 0.04 * (alarms + len(by_verdict["finding"]))
