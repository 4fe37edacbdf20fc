"""Unmodified Hugging Face models on the device, and under the audit."""

import copy

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from torch_models import MODELS  # noqa: E402

import jnpu  # noqa: E402
from jnpu import Device  # noqa: E402

QUICK = ("Llama", "Qwen3-MoE")
NAMES = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in MODELS]
TRAINED = ["BERT", "T5", "ViT", "ResNet", "Qwen3-MoE", "Qwen3-Next", "Mamba2"]


def on_card(inputs):
    return {name: tensor.to("npu") for name, tensor in inputs.items()}


def assert_agrees(actual, expected):
    """With the CPU, whose orders are others, so only to rounding error."""
    scale = max(float(expected.abs().max()), 1e-3)
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=1e-4 * scale)


@pytest.fixture
def pair(name, card):
    card("950", level=1, conv_hf32=False)
    model = MODELS[name].made(MODELS[name].tiny)
    return model, copy.deepcopy(model).to("npu"), MODELS[name].example(model.config)


@pytest.mark.parametrize("name", NAMES)
def test_a_model_agrees_with_the_cpu(name, pair):
    on_cpu, on_npu, inputs = pair
    with torch.no_grad():
        logits, expected = on_npu(**on_card(inputs)).logits, on_cpu(**inputs).logits
    assert logits.isfinite().all()
    live = inputs["attention_mask"].bool() if MODELS[name].inputs == "prompt" else ...
    assert_agrees(logits.cpu()[live], expected[live])
    if on_cpu.can_generate():
        inputs.pop("decoder_input_ids", None)
        options = {"max_new_tokens": 3, "do_sample": False}
        generated = on_npu.generate(**on_card(inputs), **options)
        assert generated.tolist() == on_cpu.generate(**inputs, **options).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAINED)
def test_gradients_agree_with_the_cpu(name, pair):
    on_cpu, on_npu, inputs = pair
    inputs.pop("attention_mask", None)
    on_cpu(**inputs).logits.sin().mean().backward()
    on_npu(**on_card(inputs)).logits.sin().mean().backward()
    expected, actual = (
        torch.cat([p.grad.cpu().ravel() for p in model.parameters() if p.grad is not None])
        for model in (on_cpu, on_npu)
    )
    assert_agrees(actual, expected)
    torch.nn.utils.clip_grad_norm_(on_npu.parameters(), 1.0)
    torch.optim.AdamW(on_npu.parameters()).step()
    assert all(p.isfinite().all() for p in on_npu.parameters())


def audit_at_full_width(name, device, settings=None, **options):
    with torch.device("meta"):
        model = MODELS[name].made(settings or MODELS[name].shallow).bfloat16()
    inputs = {
        key: x.bfloat16() if x.is_floating_point() else x
        for key, x in MODELS[name].example(model.config).items()
    }
    return jnpu.audit(model, kwargs=inputs, in_axes=0, device=device, max_batch=64, **options)


@pytest.mark.parametrize("name", NAMES)
def test_a_model_audits_without_false_coupling(name):
    report = audit_at_full_width(name, Device("910b", 1))
    assert [finding for finding in report.findings if finding.cure is None] == []
    assert report.cure == 3
    assert all("transformers/models" in finding.source for finding in report.findings)


def test_two_layers_of_a_small_qwen3_do_not_pass_at_level_0():
    settings = {"num_hidden_layers": 2, "hidden_size": 1024, "intermediate_size": 3072}
    settings |= {"num_attention_heads": 16, "num_key_value_heads": 8}
    report = audit_at_full_width("Qwen3", Device("910B3"), settings, length_axes=1, max_length=512)
    assert [finding for finding in report.findings if finding.cure is None] == []
    assert "model.layers.0.mlp.down_proj" in {finding.scope for finding in report.findings}
