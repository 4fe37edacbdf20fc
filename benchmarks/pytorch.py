"""The "npu" device beside PyTorch's own CPU kernels. Needs the torch extra and transformers."""

import copy
import functools
from typing import Any

import jax
from harness import report, seconds

import jnpu

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _decoding(model: Any, prompt: Any) -> functools.partial[Any]:
    cache = model(prompt).past_key_values
    return functools.partial(model, prompt[:, :1], past_key_values=cache)


def _compilations(model: Any, prompt: Any) -> None:
    """Each count is of all kernels since the start, so the second includes the first."""
    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    for tokens in (10, 200):
        model.generate(prompt, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False)
        compiled = sum(name.endswith("backend_compile_duration") for name in events)
        print(f"generating {tokens} tokens: {compiled} kernels compiled", flush=True)


def pytorch() -> None:
    import torch
    import transformers as hf

    jnpu.npu.install("Ascend910B3", level=3)
    torch.set_grad_enabled(False)
    on_cpu = hf.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    on_npu = copy.deepcopy(on_cpu).bfloat16().to("npu")
    tokens = torch.randint(100, 9000, (1, 512), generator=torch.manual_seed(0))
    sides = [(on_npu, tokens.to("npu")), (on_cpu, tokens)]
    _compilations(on_npu, tokens[:, :32].to("npu"))
    report("SmolLM2, prefill of 512", *(functools.partial(*side) for side in sides))
    report("SmolLM2, decoding step", *(_decoding(model, ids[:, :64]) for model, ids in sides))

    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "vocab_size": 128256}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    with torch.device("meta"):
        large = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=80, **sizes, **heads))
    call = functools.partial(jnpu.audit, large.bfloat16().eval(), tokens[:, :16])
    print(f"audit of 80 layers: {seconds(lambda: call(device=jnpu.Device('910b', 1)).ok):.1f} s")
