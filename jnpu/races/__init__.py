"""Races in a threaded executor that misses a write-after-read dependency on a carried buffer.

The input is an ordinary JAX function with `while_loop`, `scan` and `cond`. Each equation is an
instruction that may run as soon as the values that it names are ready.

`reuse` says which results keep their buffer from one run of their instruction to the next:
"branch" (those that a `cond` branch computes and yields), "all" or "none".

`mode` is the executor: "parallel" (the faulty analysis), "hazards" (with the missed edges added),
"sequential" (an edge from each instruction to the next) or "trace" (one thread, in program order).
"""

from ._explain import Conflict, Explanation, explain
from ._run import Samples, outcomes, sample

__all__ = ["Conflict", "Explanation", "Samples", "explain", "outcomes", "sample"]
