import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path

import audit_llama
import generate
import jax.numpy as jnp
import llama
import numpy as np
import pytest
import train
from helpers import changed, line_of
from safetensors.flax import save_file

from jnpu import Device

EXAMPLES = Path(__file__).parents[1] / "examples"
CONFIG = llama.Config(layers=2, width=128, hidden=160, heads=4, kv_heads=2, vocabulary=300)
needs_torch = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("torch", "transformers"))),
    reason="needs the torch extra and transformers",
)


def test_a_prompt_is_independent_of_its_batch_and_cache_at_level_3():
    weights, prompt = llama.random_weights(CONFIG, jnp.float32), np.arange(9)
    results = generate.variations(Device("toy", 3), CONFIG, weights, prompt, steps=2)
    assert [changed(results["alone"], other) for other in results.values()] == [0] * 4
    alone, among = (
        generate.greedy(Device("toy", 1), CONFIG, weights, np.tile(prompt, (n, 1)), 1, 11)[-1]
        for n in (1, 8)
    )
    assert changed(alone, among) > 0


def test_a_checkpoint_loads_from_a_folder(tmp_path):
    weights = llama.random_weights(CONFIG)
    tensors = {
        "model.embed_tokens.weight": weights["embedding"],
        "model.norm.weight": weights["norm"],
    }
    for ours, names in llama._NAMES.items():
        for i, joined in enumerate(weights["layers"][ours]):
            parts = jnp.split(joined.T, [128, 192] if ours == "qkv" else len(names))
            tensors |= {f"model.layers.{i}.{name}.weight": part for name, part in zip(names, parts)}
    save_file(tensors, tmp_path / "model.safetensors")
    fields = "num_hidden_layers hidden_size intermediate_size num_attention_heads"
    fields += " num_key_value_heads vocab_size"
    (tmp_path / "config.json").write_text(
        json.dumps(dict(zip([*fields.split(), "rope_theta", "rms_norm_eps"], CONFIG)))
    )
    config, loaded = llama.load(llama.locate(str(tmp_path)))
    assert config == CONFIG
    assert (
        changed(loaded["layers"]["qkv"], weights["layers"]["qkv"])
        == changed(loaded["head"], weights["embedding"].T)
        == 0
    )


def test_training_repeats_at_level_1_only(capsys):
    train.main()
    digests = [line.split()[-1] for line in capsys.readouterr().out.splitlines()]
    assert (len(set(digests[:3])), len(set(digests[3:]))) == (3, 1)


def test_the_large_llama_is_audited_from_shapes():
    report = audit_llama.audit("ascend950", layers=3)
    down = [f for f in report.findings if f.source.line == line_of(llama.layer, '"down"')]
    assert {(finding.count, finding.scope) for finding in down} == {(3, "mlp")}
    assert [finding.axis for finding in down if finding.sizes] == ["position", "length"]
    assert report.cure == 3


def run_example(*command):
    """In a process of its own, where the strict JAX settings do not apply."""
    return subprocess.run(
        [sys.executable, *command], cwd=EXAMPLES, capture_output=True, text=True, check=True
    ).stdout


@needs_torch
def test_a_hugging_face_model_is_blamed_on_its_own_lines():
    lines = [line for line in run_example("audit_torch.py").splitlines() if ".py:" in line]
    assert len(lines) >= 5
    assert all("modeling_llama.py" in line for line in lines)


@needs_torch
def test_the_card_owners_script_runs_on_a_cpu():
    assert (
        run_example("reveal_device.py", "--device", "cpu", "--sizes", "40").count(
            "of 40 terms, planned as"
        )
        == 2
    )


@needs_torch
@pytest.mark.slow
def test_the_w8a8_block_is_blamed_on_the_910b_and_then_cured():
    output = run_example("moe_w8a8.py")
    assert re.findall(r"level 3: (\w+) findings", output) == ["2", "no", "no"]
    changed = [int(count) for count in re.findall(r"(\d+) results change", output)]
    assert changed[0] > 0
    assert changed[1:] == [0, 0]
