"""`jnpu.record` and `jnpu.overflows` on PyTorch models."""

import subprocess
import sys
from collections import OrderedDict

import pytest
from helpers import assert_same_bits

import jnpu
from jnpu import Device

torch = pytest.importorskip("torch")
nn = torch.nn
A2 = Device("ascend910b", 1)


def mlp(dtype=torch.float32):
    torch.manual_seed(0)
    layers = OrderedDict(up=nn.Linear(16, 96), act=nn.ReLU(inplace=True), down=nn.Linear(96, 16))
    return nn.Sequential(layers).to(dtype), torch.randn(40, 16).to(dtype)


def test_ranks_part_at_the_layer_whose_k_is_cut():
    model, x = mlp()
    plan = {"up": "colwise", "down": "rowwise"}
    runs = [jnpu.record(jnpu.tensor_parallel(model, n, plan), x, device=A2) for n in (1, 2, 4, 4)]
    for other in runs[:2]:
        found = jnpu.compare(other, runs[2])
        assert (found.first.scope, found.first.inputs_equal, found.unmatched) == ("down", True, ())
    assert jnpu.compare(runs[2], runs[3])


def test_a_later_write_in_place_does_not_reach_the_recording():
    model, x = mlp()
    run = jnpu.record(model, x, device=A2)
    assert run[0].values[0].min() < 0
    assert_same_bits(run.result, jnpu.emulate(model, A2)(x))
    with torch.no_grad():
        model.down.weight[0, 0] += 1
    found = jnpu.compare(run, jnpu.record(model, x, device=A2)).first
    assert (found.scope, found.inputs_equal) == ("down", False)


def test_a_backward_pass_is_recorded_on_the_chip_and_on_the_host():
    model, x = mlp()

    @jnpu.from_torch
    def step(x):
        with torch.enable_grad():
            y = model(x.requires_grad_()).view(1, 1, 40, 16)
            loss = nn.functional.scaled_dot_product_attention(y, y, y, is_causal=True).sum()
            return torch.autograd.grad(loss, x)

    chip, host = (jnpu.record(step, x, device=device) for device in (A2, None))
    matmuls = [(op.scope, op.backward) for op in chip if op.op == "matmul" and op.scope]
    assert list(dict.fromkeys(matmuls)) == [
        ("up", False),
        ("down", False),
        ("down", True),
        ("up", True),
    ]
    found = jnpu.compare(chip, host)
    assert not found.unmatched
    assert 0 < max(op.error for op in found.ops) < 1e-5


@pytest.mark.parametrize(("chip", "kind"), [("ascend910b", "inf"), ("ascend310p", "saturated")])
def test_a_hot_float16_layer_is_named(chip, kind):
    model, x = mlp(torch.float16)
    assert not jnpu.overflows(model, 100 * x, device=Device(chip, 1))
    with torch.no_grad():
        model.up.weight *= 1000
    (found, *_) = jnpu.overflows(model, 100 * x, device=Device(chip, 1))
    assert (found.op, found.scope, found.kind) == ("matmul", "up", kind)


@pytest.mark.slow
@pytest.mark.parametrize(("value", "status"), [(300, 1), (3, 0)])
def test_a_script_is_watched(tmp_path, value, status):
    script = tmp_path / "hot.py"
    script.write_text(f"import torch\nx = torch.full([5], {value}).half().npu()\n(x * x).sum()\n")
    command = [sys.executable, "-m", "jnpu", "run", "--soc", "310p", "--overflows", str(script)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status
    assert ("hot.py:3 (<module>): 5 saturated" in done.stderr) == bool(status)


@pytest.mark.slow
def test_smollm2_parts_at_an_op_that_the_audit_names():
    transformers = pytest.importorskip("transformers")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16")
    prompts = torch.arange(100, 356).view(8, 32)

    def first(device):
        runs = [jnpu.record(model, ids, device=device) for ids in (prompts[-1:], prompts)]
        return jnpu.compare(*runs, sample=7).first

    found = first(A2)
    blamed = jnpu.audit(model, prompts, device=A2, max_batch=8).findings
    assert (found.op, found.source) in {(f.op, f.source) for f in blamed if f.basis != "unpromised"}
    assert found.inputs_equal
    assert first(A2.at_level(3)) is None
