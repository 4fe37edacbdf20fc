"""Runs PyTorch's own table of ops and samples on the device. As a script, lists the refused."""

import collections
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

import jnpu

DTYPES = (torch.float32, torch.bfloat16)
TOLERANCES = {torch.float32: 2e-4, torch.bfloat16: 2**-5}
RANDOM = ("rand", "dropout", "bernoulli", "multinomial", "normal", "uniform", "cauchy", "rrelu")
RANDOM += ("exponential", "geometric", "fractional_max_pool", "lowrank", "multi_head_attention")
UNINITIALISED = ("empty", "resize")
# These need CUDA itself, or storage beyond the tensor, which no move to a device keeps.
NOT_FOR_ANY_CARD = ("jiterator", "partial_views")


def samples(info, dtype):
    """The first, the middle and the last."""
    torch.manual_seed(0)
    given = list(info.sample_inputs("cpu", dtype))
    chosen = sorted({0, len(given) // 2, len(given) - 1}) if given else []
    return [(given[i].input, given[i].args, given[i].kwargs) for i in chosen]


def call(info, sample, convert):
    first, args, kwargs = tree_map(convert, sample)
    if info.name == "tensor_split":  # PyTorch wants these indices on the CPU.
        args = sample[1]
    return [x for x in tree_leaves(info(first, *args, **kwargs)) if x is not None]


def on_card(value):
    if isinstance(value, torch.Tensor):
        return value.to("npu")
    return "npu" if isinstance(value, str | torch.device) and str(value) == "cpu" else value


def copied(value):
    return value.clone() if isinstance(value, torch.Tensor) else value


def widened(value):
    return value.float() if getattr(value, "dtype", None) == torch.bfloat16 else copied(value)


def is_close(actual, expected, tolerance):
    actual, expected = (torch.as_tensor(x).cpu() for x in (actual, expected))
    if actual.shape != expected.shape:
        return False
    if not (expected.is_floating_point() or expected.is_complex()):
        return torch.equal(actual, expected)
    actual, expected = (
        x.to(torch.cdouble if x.is_complex() else torch.double) for x in (actual, expected)
    )
    finite = expected[expected.isfinite()].abs()
    scale = max(float(finite.max()), 1.0) if finite.numel() else 1.0
    return torch.allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True)


def agrees(info, sample, dtype):
    """In bfloat16, with the CPU's own result or with its float32 one."""
    actual = call(info, sample, on_card)
    expected = call(info, sample, copied)
    dtypes = [[getattr(x, "dtype", None) for x in results] for results in (actual, expected)]
    if "_norm" in info.name:  # As on other accelerators, a norm's statistics are float32.
        dtypes = [each[:1] for each in dtypes]
    # On a card, asking for float64 gives float32.
    if dtypes[0] != dtypes[1] and torch.float64 not in dtypes[1]:
        return False

    def is_close_to(results):
        return all(is_close(a, b, TOLERANCES[dtype]) for a, b in zip(actual, results))

    return is_close_to(expected) or is_close_to(call(info, sample, widened))


def outcome(info, dtype):
    try:
        return (
            "agrees"
            if all(agrees(info, each, dtype) for each in samples(info, dtype))
            else "differs"
        )
    except jnpu.Error:
        return "refused"
    except Exception as error:
        return f"crashes: {error!r}"[:200]


def sweep(infos=op_db):
    """For each outcome, the ops and dtypes that have it."""
    jnpu.npu.install("950", key=0, level=0, conv_hf32=False)
    found = collections.defaultdict(list)
    for info in infos:
        if any(word in info.full_name for word in (*RANDOM, *UNINITIALISED, *NOT_FOR_ANY_CARD)):
            continue
        for dtype in DTYPES:
            if dtype in info.supported_dtypes("cpu"):
                with warnings.catch_warnings(action="ignore"):
                    found[outcome(info, dtype)].append((info.full_name, dtype))
    return found


if __name__ == "__main__":
    chosen = [info for info in op_db if info.full_name in sys.argv[1:]]
    for name, entries in sweep(chosen or op_db).items():
        print(name, len(entries), *([] if name == "agrees" else sorted({op for op, _ in entries})))
