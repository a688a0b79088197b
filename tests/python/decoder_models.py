"""Seeded random models of the families that vary Llama, each with every option that its publisher uses."""

import copy
import functools

import pytest
import torch
import transformers

from tiny_models import VOCABULARY, byte_tokenizer, randomise

_SIZES = {
    "vocab_size": VOCABULARY,
    "bos_token_id": 0,
    "pad_token_id": 1,
    "eos_token_id": 2,
    "hidden_size": 60,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "intermediate_size": 77,
    "max_position_embeddings": 256,
    "rms_norm_eps": 0.03,
}
_ROPE = {"rope_type": "default", "rope_theta": 500.0}
_GEMMA = {"head_dim": 14, "query_pre_attn_scalar": 14, "sliding_window": 9}
_GEMMA3 = _GEMMA | {
    "num_hidden_layers": 7,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 8.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
    },
}
_GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 10,
    "global_head_dim": 26,
    "sliding_window": 9,
    "final_logit_softcapping": 5.0,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "rope_theta": 900.0, "partial_rotary_factor": 0.25},
        "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
    },
}
_GEMMA4_SMALL = _GEMMA4 | {
    "num_hidden_layers": 5,
    "layer_types": [
        "sliding_attention",
        "sliding_attention",
        "full_attention",
        "sliding_attention",
        "full_attention",
    ],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 12,
    "vocab_size_per_layer_input": VOCABULARY,
}
_GEMMA4_LARGE = _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.5,
    "logits_scaling": 1.7,
    "rope_parameters": _ROPE,
}
_MINISTRAL = {
    "head_dim": 14,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 500.0,
        "factor": 16.0,
        "original_max_position_embeddings": 16,
        "beta_fast": 4.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 0.7,
        "llama_4_scaling_beta": 0.4,
    },
}
_TOWER = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
_PIXTRAL = {"vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 8}, "tie_word_embeddings": False}

# name: (model_type, its settings), and then the model_type and settings of what adds towers to it.
CASES = {
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 5.0}),
    "gemma3": ("gemma3_text", _GEMMA3),
    "gemma3-vision": ("gemma3_text", _GEMMA3, "gemma3", {"vision_config": _TOWER, "mm_tokens_per_image": 4}),
    "gemma4-small": (
        "gemma4_text",
        _GEMMA4_SMALL,
        "gemma4",
        {
            "vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4},
            "audio_config": {"hidden_size": 16, "num_hidden_layers": 1, "output_proj_dims": 8},
        },
    ),
    "gemma4-large": ("gemma4_text", _GEMMA4_LARGE | {"hidden_size_per_layer_input": 0}),
    "gemma4-unified": (
        "gemma4_unified_text",
        _GEMMA4_LARGE,
        "gemma4_unified",
        {
            "vision_config": {"patch_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8},
            "audio_config": {"audio_embed_dim": 8},
        },
    ),
    "phi3": (
        "phi3",
        {"sliding_window": 9, "original_max_position_embeddings": 256, "rope_parameters": _ROPE},
    ),
    "phi4-mini": (
        "phi3",
        {
            "hidden_size": 84,
            "tie_word_embeddings": True,
            "original_max_position_embeddings": 32,
            "rope_parameters": {
                "rope_type": "longrope",
                "rope_theta": 500.0,
                "partial_rotary_factor": 0.75,
                "original_max_position_embeddings": 32,
                "short_factor": [1.0, 1.2, 1.5, 1.9, 2.4],
                "long_factor": [1.1, 2.0, 3.5, 5.0, 8.0],
            },
        },
    ),
    "granite3": ("granite", _GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granite4": (
        "granitemoehybrid",
        _GRANITE
        | {
            "layer_types": ["attention"] * 2,
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "shared_intermediate_size": 77,
            "position_embedding_type": "rope",
            "mamba_n_heads": 4,
            "tie_word_embeddings": True,
        },
    ),
    "ministral3": ("ministral3", _MINISTRAL),
    "ministral3-vision": ("ministral3", _MINISTRAL, "mistral3", _PIXTRAL),
    "mistral-small3": (
        "mistral",
        {"head_dim": 14, "sliding_window": None, "rope_parameters": _ROPE},
        "mistral3",
        _PIXTRAL,
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 5, "rope_parameters": _ROPE}),
    "muse-glimmer": (
        "muse_glimmer_text",
        {
            "num_hidden_layers": 5,
            "head_dim": 14,
            "sliding_window": 9,
            "final_logit_softcapping": 2.0,
            "output_multiplier": 0.8,
            "qk_scale_factor": 1.9,
            "rope_parameters": _ROPE,
        },
        "muse_glimmer",
        {"vision_config": _TOWER, "out_hidden_size": 64, "projector_hidden_size": 8},
    ),
}


def build(text_type, settings, whole_type=None, towers=None, head="CausalLM"):
    """Attention is eager, since transformers' other kinds leave out soft caps."""
    for name in filter(None, (text_type, whole_type)):
        if name not in transformers.CONFIG_MAPPING:
            pytest.skip(f"transformers {transformers.__version__} has no {name}")
    config = transformers.AutoConfig.for_model(text_type, **copy.deepcopy(_SIZES | settings))
    if whole_type:
        config = transformers.AutoConfig.for_model(whole_type, text_config=config, **copy.deepcopy(towers))
    auto_class = (
        "AutoModel" if not head else "AutoModelForImageTextToText" if whole_type else f"AutoModelFor{head}"
    )
    model = randomise(getattr(transformers, auto_class).from_config(config, attn_implementation="eager"))
    generator = torch.Generator(model.device).manual_seed(0)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5, generator=generator)
    return model


def variant(case, head="CausalLM", **changes):
    text_type, settings, *whole = CASES[case]
    return build(text_type, settings | changes, *whole, head=head)


def save(model, folder):
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """saved(case): a folder and its model, made once. Leave them unchanged."""

    @functools.cache
    def make(case):
        model = variant(case)
        return save(model, tmp_path_factory.mktemp(case)), model

    return make
