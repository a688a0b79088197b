"""Tiny encoders in the forms that their publishers save them in."""

import json

import torch
from sentence_transformers.sentence_transformer.modules import Dense, Normalize

import decoder_models
import tiny_models
from test_sentence_models import PROMPTS, edit, save_embedder

_GEMMA = decoder_models.CASES["gemma3"][1] | {"use_bidirectional_attention": True, "sliding_window": 10}
BIDIRECTIONAL = {
    "gemma3_text": _GEMMA,
    "qwen2": {"is_causal": False, "vocab_size": 303},
    "llama": {"is_causal": False},
}


def save_bidirectional(folder, family, **settings):
    """An embedder that is a decoder with no mask. Gemma gets EmbeddingGemma's two Dense modules."""
    model = decoder_models.build(family, BIDIRECTIONAL[family], head="")
    source, width = decoder_models.save(model, folder / "source"), model.config.hidden_size
    (source / "chat_template.jinja").unlink()
    shapes = [(width, 91), (91, width)] if family == "gemma3_text" else []
    dense = [tiny_models.randomise(Dense(*shape, False, torch.nn.Identity())) for shape in shapes]
    return save_embedder(
        source, folder / "model", after=[*dense, Normalize()], length=70, prompts=PROMPTS, **settings
    )


def as_nvidia_saves_it(folder):
    names = {"model_type": "llama_bidirec", "architectures": ["LlamaBidirectionalModel"]}
    edit(folder / "config.json", lambda old: {key: old[key] for key in old if key != "is_causal"} | names)


def save_published_nomic(folder, **changes):
    """With only the keys that Nomic's own code reads. transformers saves the published tensor names."""
    rotary = {"rope_type": "default", "rope_theta": 77.0}
    settings = {
        "head_dim": 18,
        "layer_norm_eps": 0.01,
        "rope_parameters": rotary,
        "max_position_embeddings": 2048,
    }
    oracle = tiny_models.make(folder, "nomic_bert", **(settings | changes)).model
    config = {
        "model_type": "nomic_bert",
        "architectures": ["NomicBertModel"],
        "vocab_size": 301,
        "n_embd": 54,
        "n_layer": 2,
        "n_head": 3,
        "n_inner": 77,
        "n_positions": 8192,
        "max_trained_positions": oracle.config.max_position_embeddings,
        "type_vocab_size": 2,
        "layer_norm_epsilon": 0.01,
        "activation_function": "swiglu",
        "rotary_emb_base": 77,
        "rotary_emb_fraction": 1.0,
        "rotary_emb_scale_base": None,
        "rotary_scaling_factor": oracle.config.rope_parameters.get("factor"),
    }
    unset = "causal prenorm qkv_proj_bias mlp_fc1_bias mlp_fc2_bias rotary_emb_interleaved"
    (folder / "config.json").write_text(json.dumps(config | dict.fromkeys(unset.split(), False)))
    return oracle
