"""Hugging Face models with default settings: tiny ones to run, and full-width ones to audit."""

from typing import NamedTuple

import torch
import transformers as hf

TEXT = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
TWO_LAYERS = {"num_hidden_layers": 2}
MIXED_LAYERS = {"layer_types": ["linear_attention", "full_attention"]}


class Model(NamedTuple):
    """A class, the settings that make it tiny, and those that only make it shallow."""

    build: type
    tiny: dict
    shallow: dict = TWO_LAYERS
    inputs: str = "prompt"

    def made(self, settings):
        torch.manual_seed(0)
        return self.build(self.build.config_class(**settings)).eval()

    def example(self, config):
        """Two samples. A prompt's second has padding in front."""
        draw = {"generator": torch.Generator().manual_seed(1)}
        tokens = torch.randint(3, 90, (2, 6), **draw)
        if self.inputs == "image":
            side = getattr(config, "image_size", 32)
            return {"pixel_values": torch.randn(2, 3, side, side, **draw)}
        if self.inputs == "audio":
            shape = (2, config.num_mel_bins, 2 * config.max_source_positions)
            return {"input_features": torch.randn(shape, **draw), "decoder_input_ids": tokens}
        mask = torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]])
        inputs = {"input_ids": tokens * mask, "attention_mask": mask}
        return inputs | {"decoder_input_ids": tokens[:, :3]} if self.inputs == "pair" else inputs


# fmt: off
MODELS = {
    "Llama": Model(hf.LlamaForCausalLM, DECODER),
    "Qwen3": Model(hf.Qwen3ForCausalLM, DECODER),
    "Qwen3-MoE": Model(hf.Qwen3MoeForCausalLM, DECODER | EXPERTS | {"num_experts": 4}),
    "Mixtral": Model(hf.MixtralForCausalLM, DECODER | {"num_local_experts": 4}),
    "DeepSeek-V3": Model(
        hf.DeepseekV3ForCausalLM,
        TEXT | EXPERTS | {
            "num_key_value_heads": 4, "n_routed_experts": 8, "n_group": 2, "topk_group": 1,
            "first_k_dense_replace": 1, "kv_lora_rank": 8, "q_lora_rank": 8, "v_head_dim": 8,
            "qk_rope_head_dim": 4, "qk_nope_head_dim": 4,
        },
        TWO_LAYERS | {"first_k_dense_replace": 1},
    ),
    "GPT-OSS": Model(
        hf.GptOssForCausalLM,
        DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4},
    ),
    "Gemma3": Model(hf.Gemma3ForCausalLM, DECODER | {"sliding_window": 4}),
    "Qwen3-Next": Model(
        hf.Qwen3NextForCausalLM,
        DECODER | EXPERTS | MIXED_LAYERS | {
            "num_experts": 4, "shared_expert_intermediate_size": 16, "linear_key_head_dim": 8,
            "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
        },
        TWO_LAYERS | MIXED_LAYERS,
    ),
    "Mamba2": Model(
        hf.Mamba2ForCausalLM,
        {
            "vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2, "num_heads": 8,
            "head_dim": 8, "state_size": 8, "n_groups": 2, "chunk_size": 4,
        },
    ),
    "BERT": Model(hf.BertForMaskedLM, TEXT, inputs="text"),
    "T5": Model(
        hf.T5ForConditionalGeneration,
        {
            "vocab_size": 96, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4,
            "decoder_start_token_id": 0,
        },
        {"num_layers": 2},
        inputs="pair",
    ),
    "ViT": Model(
        hf.ViTForImageClassification, TEXT | {"image_size": 16, "patch_size": 4}, inputs="image"
    ),
    "Whisper": Model(
        hf.WhisperForConditionalGeneration,
        {
            "vocab_size": 96, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1,
            "encoder_attention_heads": 4, "decoder_attention_heads": 4, "encoder_ffn_dim": 48,
            "decoder_ffn_dim": 48, "num_mel_bins": 8, "max_source_positions": 10, "pad_token_id": 0,
            "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1,
            "begin_suppress_tokens": None,
        },
        {"encoder_layers": 1, "decoder_layers": 1},
        inputs="audio",
    ),
    "ResNet": Model(
        hf.ResNetForImageClassification,
        {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
        {"depths": [1, 1, 1, 1]},
        inputs="image",
    ),
}
# fmt: on
